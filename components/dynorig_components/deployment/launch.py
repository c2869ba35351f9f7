"""Finds the command that starts a component's engine or frontend, as Kubernetes and the shell would expand it."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from dynorig_components.deployment import shell
from dynorig_components.deployment.components import Component, is_token_secret
from dynorig_components.deployment.shell import Command, ScriptError
from dynorig_components.engines import UNKNOWN

ConfigMaps = Mapping[str, Mapping[str, str]]

Programs = Mapping[tuple[str, ...], str]
"""From the words that start a program, such as `-m dynamo.vllm`, to a name for it."""

_SHELLS = ("sh", "bash", "dash", "ash")
_ONLY_PRINT = ("echo", "printf", ":", "pgrep", "pkill")
_LIMIT_SCRIPTS = 16
_SET_BY_OPERATOR = ("DYN_SYSTEM_PORT", "DYN_HTTP_PORT")
"""The operator sets these in `env`, which wins over `envFrom`."""


@dataclass(frozen=True)
class Invocation:
    """One command that starts a program."""

    program: str
    arguments: Sequence[str]
    env: Mapping[str, str]


class Container:
    """The environment and the ConfigMap files that a component's main container sees."""

    def __init__(self, component: Component, config_maps: ConfigMaps) -> None:
        self._main = component.main
        self.env = _environment(component, config_maps)
        self._files = dict(_files(component, config_maps))
        self._scripts = 0

    def read(self, path: str) -> str | None:
        """Returns the text of a file that a ConfigMap in the manifest supplies."""
        return self._files.get(posixpath.normpath(posixpath.join(self._main.get("workingDir", ""), path)))

    def invocations(self, programs: Programs, entrypoint: Sequence[str]) -> list[Invocation]:
        """Returns every command that starts one of the programs. Raises ScriptError for an unreadable script.

        `entrypoint` runs if the container has no command.
        """
        words = [*(self._main.get("command") or entrypoint), *self._main.get("args", [])]
        return list(self._search(Command([_expand(word, self.env) for word in words], self.env), programs))

    def _search(self, command: Command, programs: Programs) -> Iterator[Invocation]:
        words, env = command.words, dict(command.env)
        for index, word in enumerate(words):
            rest = words[index + 1 :]
            if word in _ONLY_PRINT:
                return
            for start, program in programs.items():
                if _plain_words(words[index : index + len(start)]) == _plain_words(start):
                    yield Invocation(program, words[index + len(start) :], env)
                    return
            if script := self._script(word, rest, first=index == 0 or words[index - 1] == "exec"):
                self._scripts += 1
                if self._scripts > _LIMIT_SCRIPTS:
                    raise ScriptError(f"it runs more than {_LIMIT_SCRIPTS} nested scripts")
                for inner in shell.commands(script[0], env, script[1]):
                    yield from self._search(inner, programs)
                return
            if assignment := re.fullmatch(r"(\w+)=(.*)", word, re.DOTALL):  # As in `env NAME=value python3`.
                env[assignment[1]] = assignment[2]

    def _script(self, word: str, rest: Sequence[str], *, first: bool) -> tuple[str, Sequence[str]] | None:
        """Returns the script that `word` runs and its arguments, if `word` is a shell or a mounted script."""
        if posixpath.basename(word) not in _SHELLS:
            text = self.read(word) if first else None
            return (text, [word, *rest]) if text and re.match(r"#!.*sh\b", text) else None
        inline = False
        for index, option in enumerate(rest):
            if option.startswith(("-", "+")):
                inline |= bool(re.fullmatch(r"-\w*c\w*", option))
            elif not (index and re.fullmatch(r"[-+]\w*o", rest[index - 1])):
                if inline:
                    return option.replace(UNKNOWN, "$(:)"), rest[index + 1 :]
                return (text, rest[index:]) if (text := self.read(option)) else None
        return None


def _plain_words(words: Sequence[str]) -> list[str]:
    """A program may be given by its path, and a Python package by its `main` module."""
    return [posixpath.basename(word).removesuffix(".main") for word in words]


def _expand(text: str, env: Mapping[str, str]) -> str:
    """Expands `$(NAME)` as Kubernetes does. It leaves an undefined name as it is."""
    budget = shell.LIMIT_CHARACTERS

    def replace(match: re.Match[str]) -> str:
        nonlocal budget
        value = env.get(match[1], match[0]) if match[1] else "$"
        budget -= len(value)
        return value if budget > 0 else UNKNOWN

    return re.sub(r"\$(?:\$|\(([\w.-]+)\))", replace, text)


def _environment(component: Component, config_maps: ConfigMaps) -> dict[str, str]:
    # Someone else's Secret may set any variable, so a script's `${NAME:-default}` is then unknown.
    env = {} if all(map(is_token_secret, component.env_secrets)) else {"*": UNKNOWN}
    for source in component.main.get("envFrom", []):
        data = config_maps.get(source.get("configMapRef", {}).get("name"), {})
        env |= {source.get("prefix", "") + name: value for name, value in data.items()}
    env = {name: value for name, value in env.items() if name not in _SET_BY_OPERATOR}
    for name, entry in component.env.items():
        if "valueFrom" in entry:
            reference = entry["valueFrom"].get("configMapKeyRef", {})
            env[name] = config_maps.get(reference.get("name"), {}).get(reference.get("key"), UNKNOWN)
        else:
            env[name] = _expand(entry.get("value", ""), env)
    return env


def _files(component: Component, config_maps: ConfigMaps) -> Iterator[tuple[str, str]]:
    for mount in component.mounts:
        source = mount.volume.get("configMap", {})
        data = config_maps.get(source.get("name"), {})
        keys = {item["path"]: item["key"] for item in source.get("items", [])} or {key: key for key in data}
        for path, key in keys.items():
            if key in data and mount.sub_path in ("", path):
                yield str(mount.path if mount.sub_path else mount.path / path), data[key]
