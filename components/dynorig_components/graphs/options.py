"""A worker's options, merged from its flags, variables and config files in the order that its engine uses."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import yaml

from dynorig_components.graphs.launch import WorkerCommand
from dynorig_components.graphs.shell import UNKNOWN

_COMMON = {"served_name": ("served-model-name",), "mode": ("disaggregation-mode",), "revision": ("revision",)}
# For each fact, the options that state it. The first one that is set wins.
_OPTIONS: dict[str, dict[str, tuple[str, ...]]] = {
    "vllm": _COMMON
    | {
        "model": ("model",),
        "tokenizer": ("tokenizer",),
        "tokenizer_revision": ("tokenizer-revision",),
        "context": ("max-model-len",),
        "draft": ("spec-model", "speculative-config.model"),
        "draft_revision": ("speculative-config.revision",),
        "memory_fraction": ("gpu-memory-utilization",),
        "kv_dtype": ("kv-cache-dtype",),
        "offload": ("cpu-offload-gb",),
        "file": ("config",),
    },
    "trtllm": _COMMON
    | {
        "model": ("model", "model-path"),
        "context": ("max-seq-len",),
        "draft": ("speculative-config.speculative-model-dir", "speculative-config.speculative-model"),
        "kv_dtype": ("kv-cache-config.dtype",),
        "free_memory_fraction": ("kv-cache-config.free-gpu-memory-fraction", "free-gpu-memory-fraction"),
        "file": ("extra-engine-args",),
    },
    "sglang": _COMMON
    | {
        "model": ("model-path", "model"),
        "tokenizer": ("tokenizer-path",),
        "context": ("context-length",),
        "draft": ("speculative-draft-model-path", "speculative-draft-model"),
        "draft_revision": ("speculative-draft-model-revision",),
        "memory_fraction": ("mem-fraction-static",),
        "kv_dtype": ("kv-cache-dtype",),
        "offload": ("cpu-offload-gb",),
        "file": ("config", "disagg-config"),
    },
}
# The variables that give an option its default: their prefix, and the options that have one.
_VARIABLES = {
    "vllm": ("DYN_VLLM_", {"disaggregation-mode"}),
    "sglang": ("DYN_SGL_", {"disagg-config", "disagg-config-key"}),
    "trtllm": (
        "DYN_TRTLLM_",
        {"override-engine-args", *(name for names in _OPTIONS["trtllm"].values() for name in names)},
    ),
}
_SHORTEST_ABBREVIATION = 8
_LIMIT_OPTIONS = 20_000


@dataclass
class WorkerOptions:
    engine: str
    values: dict[str, str] = field(default_factory=dict)
    """By dotted name with dashes, such as `speculative-config.model`."""
    unread_file: str | None = None
    """A config file that the worker loads and the manifest does not contain."""
    invalid_file: str | None = None
    spaced_flag: str | None = None
    """A flag with a space before its dashes, which the engine does not take for a flag."""
    hidden_flags: bool = False
    """The command has a word that is known only at run time, and it may be a flag."""

    def get(self, fact: str) -> str | None:
        """Returns None if no option states the fact, and text that contains UNKNOWN if its value is unknown."""
        for name in _OPTIONS.get(self.engine, {}).get(fact, ()):
            if self.values.get(name):
                return self.values[name]
            if UNKNOWN in self.values.get(name.rpartition(".")[0], ""):
                return UNKNOWN
        return None

    def is_on(self, name: str) -> bool:
        return self.values.get(name, "false").lower() in ("", "true", "1", "yes", "on")

    def is_off(self, name: str) -> bool:
        return self.values.get(name, "").lower() in ("false", "0", "no", "off")


def read_options(launch: WorkerCommand, read_file: Callable[[str], str | None]) -> WorkerOptions:
    engine = launch.engine
    prefix, from_env = _VARIABLES[engine]
    known = {name for names in _OPTIONS[engine].values() for name in names if "." not in name}
    variables = {_dashed(name[len(prefix) :].lower()): v for name, v in launch.env.items() if name.startswith(prefix)}
    options = WorkerOptions(engine, spaced_flag=next(filter(re.compile(r"\s+--\w").match, launch.arguments), None))
    flags = {name: value for name, value in variables.items() if name in from_env}
    for name, values in _flags(launch.arguments):
        longer = [option for option in known if option.startswith(name) and len(name) >= _SHORTEST_ABBREVIATION]
        if name.startswith("no-"):
            flags[name[3:]] = "false"
        else:
            flags[longer[0] if len(longer) == 1 else name] = values[0] if values else ""
        options.hidden_flags |= any(word.startswith(UNKNOWN) for word in values[bool(name) :])
    if engine == "trtllm" and "model-path" in flags:
        flags["model"] = flags.pop("model-path")
    options.values = dict(_flatten(flags))
    if path := options.get("file"):
        from_file = _file_options(options, path, read_file(path))
        options.values = options.values | from_file if engine == "trtllm" else from_file | options.values
    overrides = {name.partition(".")[2]: v for name, v in options.values.items() if name.startswith("override-engine-")}
    options.values |= overrides
    return options


def _file_options(options: WorkerOptions, path: str, text: str | None) -> dict[str, str]:
    if text is None:
        options.unread_file = path
        return {}
    try:
        tree = yaml.load(text, yaml.BaseLoader) or {}  # Every scalar stays text, as in a flag.
        if section := options.values.get("disagg-config-key"):
            tree = tree[section]
        found = {}
        for count, (name, value) in enumerate(_flatten(dict(tree))):
            if count > _LIMIT_OPTIONS:
                raise ValueError
            found[name] = value
        return {name: value for name, value in found.items() if value not in ("null", "~")}
    except (yaml.YAMLError, RecursionError, ValueError, TypeError, KeyError):
        options.invalid_file = path
        return {}


def _flags(words: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Yields each flag with the words that follow it. Words before the first flag come under the name ''."""
    name, values = "", list[str]()
    for word in words:
        if word.startswith("--"):
            yield name, values
            flag, equals, value = word[2:].partition("=")
            name, values = _dashed(flag), [value] if equals else []
        else:
            values.append(word)
    yield name, values


def _flatten(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in tree.items():
        name = prefix + _dashed(str(key))
        if isinstance(value, str) and value.lstrip().startswith("{"):
            try:
                # An unknown number is not valid JSON, so it is quoted first.
                value = json.loads(re.sub(rf"(:\s*){UNKNOWN}", rf'\1"{UNKNOWN}"', value), strict=False)
            except (ValueError, RecursionError):
                value = UNKNOWN if UNKNOWN in value else value
        if isinstance(value, dict) and name.count(".") < 4:
            yield name, ""
            yield from _flatten(value, f"{name}.")
        elif isinstance(value, list) and value and isinstance(value[0], str):
            yield name, value[0]
        elif isinstance(value, str | int | float):
            yield name, str(value)


def _dashed(name: str) -> str:
    return name.replace("_", "-")
