"""Reads and writes YAML. The reader has size limits, does not guess types, and never quotes the file in an error."""

import itertools
import re
from pathlib import Path
from typing import Any

import yaml

from dynorig.config import secrets
from dynorig.config.errors import ConfigError, config_error, shown
from dynorig_perf.text import read_text

LIMIT_BYTES = 256 * 1024
LIMIT_DEPTH = 32
_LIMIT_VALUES = 20_000
TOO_DEEP = f"nests deeper than the limit of {LIMIT_DEPTH} levels.", "Flatten it."

_REMEDIES = {
    "\t": "Indent with spaces, not tabs.",
    "\u00a0": "Replace the no-break spaces, which come with text copied from a web page, with plain ones.",
    "```": "Remove the Markdown fence (```).",
    "": "Check the indentation, brackets and quotes up to there.",
}
_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,14}|(?P<fraction>-?[0-9]+\.[0-9]*[1-9])")
# What YAML 1.1, YAML 1.2 or Pulumi's parser reads as a number, a boolean or a date.
_AMBIGUOUS = re.compile(
    r"[-+]?(?:(?:[0-9][0-9_]*(?:\.[0-9_]*)?|\.[0-9][0-9_]*)(?:e[-+]?[0-9_]+)?|0[xob][0-9a-f_]+|\.inf|\.nan)"
    r"|[0-9]{4}-[0-9]{1,2}-[0-9]{1,2}(?:[t ].*)?|true|false|on|off|yes|no|",
    re.IGNORECASE,
)
_CONSTANTS = {"null": None, "Null": None, "NULL": None, "~": None, "true": True, "false": False}


class Unquoted(str):
    """A plain scalar such as `1.10`, `007` or `on`, as it was typed. Its meaning depends on its key."""


def _scalar(text: str) -> object:
    """Gives a type only to the spellings that every YAML parser writes back unchanged."""
    if (match := _NUMBER.fullmatch(text)) and str(number := float(text) if match["fraction"] else int(text)) == text:
        return number
    return _CONSTANTS.get(text, Unquoted(text) if _AMBIGUOUS.fullmatch(text) else text)


def _mapping(loader: Any, node: yaml.MappingNode) -> dict[str, Any]:
    loader.flatten_mapping(node)
    return {
        Unquoted(key.value) if isinstance(loader.construct_object(key), Unquoted | None) else key.value: (
            loader.construct_object(value)
        )
        for key, value in node.value
    }


class _SettingsLoader(yaml.CSafeLoader):
    yaml_implicit_resolvers = {"<": [("tag:yaml.org,2002:merge", re.compile("<<$"))], None: [("plain", re.compile(""))]}
    yaml_constructors = {
        "plain": lambda _, node: _scalar(node.value),
        "tag:yaml.org,2002:str": yaml.CSafeLoader.construct_scalar,
        "tag:yaml.org,2002:merge": yaml.CSafeLoader.construct_scalar,
        "tag:yaml.org,2002:seq": yaml.CSafeLoader.construct_sequence,
        "tag:yaml.org,2002:map": _mapping,
        None: yaml.CSafeLoader.construct_undefined,
    }


def read_yaml(path: Path, name: str) -> tuple[dict[str, Any], str]:
    """Returns the file's top-level map and its text."""
    if path.exists() and not path.is_file():
        raise config_error(name, "is not a regular file.", "Give the path of a YAML file.")
    text = read_text(path, limit_bytes=LIMIT_BYTES)
    tree = parse_yaml(text, name)
    if not isinstance(tree, dict | None):
        raise config_error(name, "does not hold a map of settings.", "Write lines of `key: value`.")
    return tree or {}, text


def parse_yaml(text: str, name: str) -> Any:
    first, *others = load_documents(text, name, _SettingsLoader) or [(0, None)]
    if others:
        raise config_error(
            f"{name}, line {others[0][0]}", "starts a second YAML document.", "Remove the `---` before it."
        )
    return first[1]


def load_documents(text: str, name: str, loader: type[yaml.CSafeLoader]) -> list[tuple[int, Any]]:
    """Returns the first line and the value of each document that is not empty."""
    try:
        # The C composer recurses without a limit, so measure the depth first.
        starts, ends = yaml.CollectionStartEvent, yaml.CollectionEndEvent
        steps = (isinstance(event, starts) - isinstance(event, ends) for event in yaml.parse(text, loader))
        if any(depth > LIMIT_DEPTH + 1 for depth in itertools.accumulate(steps)):
            raise config_error(name, *TOO_DEEP)
        nodes = [node for node in yaml.compose_all(text, loader) if node.start_mark.index < node.end_mark.index]
        _check_nodes(nodes, name)
        return [(node.start_mark.line + 1, loader("").construct_document(node)) for node in nodes]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        nearby = "".join(text.split("\n")[max(0, line - 1) : line + 1])
        remedy = next(remedy for sign, remedy in _REMEDIES.items() if sign in nearby)
        where = name if name.startswith("--set") else f"{name}, line {line + 1}"
        if "nesting depth" in str(error.problem):  # Newer versions of libyaml look ahead and stop first.
            raise config_error(name, *TOO_DEEP) from None
        problems = config_error(where, f"is not valid YAML: {error.problem}.", remedy).problems
        raise ConfigError([*problems, *secrets.in_lines(name, text)]) from None
    except (yaml.YAMLError, ValueError):
        raise config_error(name, "holds a character or date that YAML does not allow.", "Remove it.") from None


def dump_yaml(*documents: Any, width: int = 120, **style: Any) -> str:
    """Writes documents that every parser reads back alike. `style` has PyYAML's options."""
    text: str = yaml.dump_all(documents, None, _QuotingDumper, sort_keys=False, width=width, **style)
    return text


def _check_nodes(nodes: list[yaml.Node], name: str) -> None:
    """Rejects what PyYAML accepts silently: duplicate keys, and aliases that expand beyond the limits."""
    waiting = [(node, 0) for node in nodes]
    characters = 0
    for node, depth in waiting:
        if isinstance(node, yaml.MappingNode):
            seen = set()
            for key, _ in node.value:
                if not isinstance(key, yaml.ScalarNode) or (key.value in seen and key.value != "<<"):
                    problem = f"it sets {shown(key.value)} a second time" if key.id == "scalar" else "a key is not text"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
            waiting += [(child, depth + 1) for pair in node.value for child in pair]
        elif isinstance(node, yaml.SequenceNode):
            waiting += [(child, depth + 1) for child in node.value]
        else:
            characters += len(node.value)
        if depth > LIMIT_DEPTH:
            raise config_error(name, *TOO_DEEP)
        if len(waiting) > _LIMIT_VALUES or characters > LIMIT_BYTES:
            limits = f"{_LIMIT_VALUES:,} keys and values or {LIMIT_BYTES:,} characters"
            raise config_error(name, f"exceeds the limit of {limits}, with aliases expanded.", "Make it smaller.")


class _QuotingDumper(yaml.SafeDumper):
    """Writes no aliases, and quotes text such as `1e3`, `y` and `n`, which other parsers read as another type."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        risky = data.lower() in ("y", "n") or data.lstrip("+-.")[:1].isdigit()
        return self.represent_scalar("tag:yaml.org,2002:str", data, "|" if "\n" in data else "'" if risky else None)


_QuotingDumper.add_representer(str, _QuotingDumper.represent_str)
