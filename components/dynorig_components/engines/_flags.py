"""Command lines: writing one from a recipe's keys, and reading any worker's, with its variables and config file."""

import contextlib
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import yaml
from pydantic import JsonValue

from dynorig_components.engines._options import Options
from dynorig_components.engines._settings import (
    UNKNOWN,
    Settings,
    cleaned,
    is_off,
    is_on,
    is_unknown,
    lookup,
    merged,
    number,
    size_in_bytes,
)
from dynorig_components.engines._table import Engine, Fact, Option
from dynorig_components.specs.serving import ServingSpec

_LIMIT_VALUES = 20_000
_LIMIT_LEVELS = 32
_OVERRIDES = "override-engine-args"


@dataclass(frozen=True)
class WorkerOptions:
    """The options that one worker's engine gets."""

    engine: Engine
    dynamo: bool = True
    arguments: Sequence[str] = ()
    flags: Settings = field(default_factory=dict)
    """From the command line and the variables, by the name in the engine's list."""
    file: Settings = field(default_factory=dict)
    settings: Settings = field(default_factory=dict)
    """The flags and the file, merged in the order that the engine uses."""
    unread_file: str | None = None
    """A config file that the worker loads and that no ConfigMap holds."""
    invalid_file: str | None = None

    def get(self, fact: Fact) -> JsonValue:
        """Returns the engine's default if no option states the fact, and None if it has none."""
        source = self.engine.facts.get(fact)
        if not isinstance(source, Option):
            return source(self.settings) if source else None
        stated = (lookup(self.settings, name) for name in source.names)
        return next((value for value in stated if value not in (None, "")), source.default)

    def text(self, fact: Fact) -> str | None:
        """Of several values, returns the first. It contains UNKNOWN where only a run could tell."""
        value = self.get(fact)
        value = next(iter(value), None) if isinstance(value, list) else value
        return None if isinstance(value, bool | dict | None) else str(value)

    def count(self, fact: Fact) -> int | None:
        """Returns a positive whole number, or None. As in vLLM, 32k is 32,000 and 32K is 32,768."""
        match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?)([kKmM]?)", self.text(fact) or "", re.ASCII)
        units = {"": 1, "k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}
        return (int(float(match[1]) * units[match[2]]) or None) if match else None

    def share(self, fact: Fact) -> float | None:
        value = number(self.get(fact))
        return value if value and 0 < value <= 1 else None

    def is_on(self, fact: Fact) -> bool:
        return is_on(self.get(fact))

    def host_cache_bytes(self, gpus: int) -> int:
        per_copy = size_in_bytes(self.get("host_cache_bytes"), self.count("model_copies") or 1)
        return per_copy + size_in_bytes(self.get("host_cache_bytes_per_gpu"), self.gpus_in_use(gpus))

    def gpus_in_use(self, gpus: int) -> int:
        """Returns how many of the worker's GPUs the engine uses: all, unless its options say fewer."""
        return min(gpus, math.prod(sizes.values())) if (sizes := self.parallel_sizes) else gpus

    @property
    def prefix_caching(self) -> bool:
        """Whether one request can speed up a later one."""
        return not (is_off(self.get("prefix_caching")) or self.is_on("no_prefix_caching"))

    @property
    def parallel_sizes(self) -> dict[str, int] | None:
        """By option, the sizes whose product is the GPUs in use. None if they cannot be known."""
        sizes = {name: number(self.settings.get(name, 1)) for name in self.engine.parallel_sizes(self.settings)}
        if not sizes or self.unread_file or self.hidden_flags or not all(size and size >= 1 for size in sizes.values()):
            return None
        return {name: math.floor(size or 1) for name, size in sizes.items()}

    @property
    def stray_words(self) -> list[str]:
        """The words before the first flag that the engine has no use for."""
        words = _split(self.arguments)[0][1][bool(self.engine.positional and not self.dynamo) :]
        return [word for word in words if not is_unknown(word)]

    @property
    def hidden_flags(self) -> bool:
        """Whether the command has a word that is known only at run time, and that may be a flag."""
        return any(word.startswith(UNKNOWN) for flag, words in _split(self.arguments) for word in words[bool(flag) :])


def read_options(
    engine: Engine,
    arguments: Sequence[str],
    *,
    dynamo: bool,
    env: Mapping[str, str] | None = None,
    read_file: Callable[[str], str | None] = lambda path: None,
) -> WorkerOptions:
    """Reads the `arguments` after the engine's command. `read_file` returns None for a file that is not known."""
    given: Settings = {flag: env[name] for name, flag in engine.variables.items() if env and name in env}
    if engine.positional and not dynamo and (stray := _split(arguments)[0][1]):
        given[engine.positional] = stray[0]
    flags = merged({}, as_flag_settings(given | settings_in(arguments), engine, dynamo))
    path = WorkerOptions(engine, settings=flags).text("config_file")
    text = read_file(path) if path else None
    file = None if text is None else _file_settings(text, flags.get("disagg-config-key"))
    if engine.file_options:
        dotted = flags.pop(engine.name, None)  # As in --trtllm.max_batch_size 8.
        settings = flags | (file or {})
        for overrides in (flags.get(_OVERRIDES), dotted):
            settings = cleaned(merged(settings, overrides)) if isinstance(overrides, dict) else settings
    else:
        file = file and as_flag_settings(file, engine, dynamo)
        settings = merged(file or {}, flags)
    unread, invalid = path if text is None else None, path if text is not None and file is None else None
    return WorkerOptions(engine, dynamo, arguments, flags, file or {}, settings, unread, invalid)


def as_flag_settings(config: Mapping[str, JsonValue], engine: Engine, dynamo: bool) -> Settings:
    """Gives each flag one spelling, however it was copied from a command line. Of two spellings the later wins."""
    options = engine.flags(dynamo)
    settings: Settings = {}
    for key, value in config.items():
        name, dot, tail = key.lstrip("-").partition(".")
        name = name.replace("_", "-")
        longer = [each for each in options if each.startswith(name) and "." not in each] if engine.abbreviations else []
        if len(longer) == 1:
            name = longer[0]
        if options.get(name, "").startswith("="):
            name = options[name][1:]
        if tail.count(".") < _LIMIT_LEVELS:
            name += dot + tail
        positive = name.removeprefix("no-")
        if name not in options and options.get(positive, "switch") != "switch" and isinstance(value, bool):
            name, value = positive, not value
        if isinstance(value, str) and (dot or options.get(name) == "map"):
            value = _from_json(value)
        settings[name] = value
    return cleaned(settings)


def settings_in(args: Sequence[str]) -> Settings:
    """Reads a command line into the form of `engineConfig`. The keys keep their dashes."""
    return {flag: values[0] if len(values) == 1 else [*values] or True for flag, values in _split(args)[1:]}


def config_settings(engine: Engine, serving: ServingSpec) -> Settings:
    """The options in a recipe's `engineConfig`."""
    config = serving.engine_config
    return cleaned(config) if engine.file_options else as_flag_settings(config, engine, serving.dynamo)


def args_settings(engine: Engine, serving: ServingSpec) -> Settings:
    """The options in a recipe's `args`. Words before the first flag are left out."""
    flags = serving.args[len(_split(serving.args)[0][1]) :]
    return read_options(engine, flags, dynamo=serving.dynamo).settings


def other_parallel_sizes(engine: Engine, serving: ServingSpec) -> dict[str, int]:
    """By option, a recipe's parallel sizes above 1, without the tensor parallel size."""
    settings = config_settings(engine, serving) | args_settings(engine, serving)
    sizes = {name: int(number(settings.get(name)) or 1) for name in list(engine.parallel_sizes(settings))[1:]}
    return {name: size for name, size in sizes.items() if size > 1}


def tensor_parallel_size(engine: Engine, serving: ServingSpec) -> int:
    """What a recipe's other parallel sizes leave of a worker's GPUs."""
    return max(1, serving.gpus_per_worker // math.prod(other_parallel_sizes(engine, serving).values()))


def command_line(engine: Engine, serving: ServingSpec, derived: Settings, defaults: Settings) -> list[str]:
    """Writes a recipe's flags. The user's settings override `defaults`, and `derived` overrides `engineConfig`."""
    in_config, in_args = config_settings(engine, serving), args_settings(engine, serving)
    unset = {name: value for name, value in defaults.items() if name not in in_args}
    return _as_flags(unset | in_config | derived, engine.flags(serving.dynamo)) + serving.args


def _file_settings(text: str, section: JsonValue) -> Settings | None:
    """Returns None unless the text is a YAML map of a sensible size."""
    try:
        tree = yaml.safe_load(text) or {}
        tree = dict(tree[section] if section else tree)
        # Through JSON, dates and other YAML types become text.
        return cleaned(json.loads(json.dumps(tree, default=str))) if _is_small(tree) else None
    except (yaml.YAMLError, RecursionError, ValueError, TypeError, KeyError, IndexError):
        return None


def _is_small(tree: Any) -> bool:
    """Whether a tree is within the limits. It stops counting there, as YAML's aliases can make a tree huge."""
    level, values = [tree], 0
    for _ in range(_LIMIT_LEVELS):
        parents = [each for each in level if isinstance(each, dict | list)]
        values += sum(map(len, parents))
        if not parents or values > _LIMIT_VALUES:
            return not parents
        level = [child for each in parents for child in (each.values() if isinstance(each, dict) else each)]
    return False


def _from_json(text: str) -> JsonValue:
    """Returns the text itself if it is not JSON."""
    with contextlib.suppress(ValueError, RecursionError):
        # An unknown number is not valid JSON, so it is quoted first.
        value: JsonValue = json.loads(re.sub(rf"(:\s*){UNKNOWN}", rf'\1"{UNKNOWN}"', text), strict=False)
        if _is_small(value):
            return value
    return UNKNOWN if is_unknown(text) else {"true": True, "false": False}.get(text.lower(), text)


def _split(args: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Returns each flag with its values. Values that precede every flag come first, under an empty name."""
    flags: list[tuple[str, list[str]]] = [("", [])]
    for arg in args:
        if flag := re.fullmatch(r"(--?[A-Za-z][\w.-]*)(?:=(.*))?", arg, re.DOTALL):
            flags.append((flag[1], [] if flag[2] is None else [flag[2]]))
        else:
            flags[-1][1].append(arg)
    return flags


def _as_flags(settings: Settings, options: Options) -> list[str]:
    """Writes the flags sorted, as Pulumi does not keep the order of keys and a new order would restart the workers."""
    args: list[str] = []
    for name, value in sorted(settings.items()):
        if value is True:
            args.append(f"--{name}")
        elif value is False:
            args += [] if options.get(name) == "switch" else [f"--no-{name}"]
        else:
            args += [f"--{name}", *map(_argument, value if isinstance(value, list) else [value])]
    return args


def _argument(value: JsonValue) -> str:
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, separators=(",", ":"))
