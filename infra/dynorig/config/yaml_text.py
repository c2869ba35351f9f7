"""The one YAML reader, for stack files, recipes and `--set`. It guesses no types, and its errors quote no line."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from dynorig.config import leaks
from dynorig.config.refusal import RefusalError, refusal, shown
from dynorig_perf.text import read_text

LIMIT_BYTES = 256 * 1024
LIMIT_DEPTH = 32
LIMIT_VALUES = 20_000
TOO_DEEP = f"nests deeper than the limit of {LIMIT_DEPTH} levels.", "Flatten it."

_REMEDIES = {
    "\t": "Indent with spaces, not tabs.",
    "\u00a0": "Replace the no-break spaces, which come with text copied from a page, by plain ones.",
    "```": "Remove the Markdown fence (```).",
    "": "Check the indentation, brackets and quotes up to there.",
}
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,14}")
_FRACTION = re.compile(r"-?[0-9]+\.[0-9]*[1-9]")
# What YAML 1.1, YAML 1.2 or Pulumi's parser takes for a number, a switch or a date.
_RETYPED = re.compile(
    r"[-+]?(?:(?:[0-9][0-9_]*(?:\.[0-9_]*)?|\.[0-9][0-9_]*)(?:e[-+]?[0-9_]+)?|0[xob][0-9a-f_]+|\.inf|\.nan)"
    r"|[0-9]{4}-[0-9]{1,2}-[0-9]{1,2}(?:[t ].*)?|true|false|on|off|yes|no|",
    re.IGNORECASE,
)


class Unquoted(str):
    """A bare word such as `1.10`, `007` or `on`, as it was typed. What it means depends on its key."""


def read_yaml(path: Path, name: str) -> tuple[dict[str, Any], str]:
    """A file's top-level map, and its text."""
    if path.exists() and not path.is_file():
        raise refusal(name, "is not a regular file.", "Give the path of a YAML file.")
    text = read_text(path, limit_bytes=LIMIT_BYTES)
    try:
        tree = parse_yaml(text, name)
    except RefusalError as error:
        raise RefusalError([*error.problems, *leaks.in_lines(name, text)]) from None
    if not isinstance(tree, dict | None):
        raise refusal(name, "does not hold a map of settings.", "Write lines of `key: value`.")
    return tree or {}, text


def parse_yaml(text: str, name: str) -> Any:
    try:
        return _Reader(yaml.parse(text, Loader=_LOADER), name).document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        if "nesting depth" in str(error.problem):  # Newer parsers look ahead and stop first.
            raise refusal(_place(name, line), *TOO_DEEP) from None
        nearby = "".join(text.split("\n")[max(0, line - 1) : line + 1])
        remedy = next(remedy for sign, remedy in _REMEDIES.items() if sign in nearby)
        raise refusal(_place(name, line), f"is not valid YAML: {error.problem}.", remedy) from None
    except (yaml.YAMLError, UnicodeError):
        raise refusal(name, "holds a character that YAML does not allow.", "Remove control characters.") from None


def _place(name: str, line: int) -> str:
    return name if name.startswith("--set") else f"{name}, line {line + 1}"


def _bare(text: str) -> object:
    """Only a spelling that comes back unchanged from every parser gets a type here."""
    if text in ("null", "Null", "NULL", "~"):
        return None
    if text in ("true", "false"):
        return text == "true"
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FRACTION.fullmatch(text) and repr(float(text)) == text:
        return float(text)
    return Unquoted(text) if _RETYPED.fullmatch(text) else text


class _Reader:
    """Builds values from parser events, so that a limit stops the work as soon as it is passed."""

    def __init__(self, events: Iterator[Any], name: str) -> None:
        self._events = events
        self._name = name
        self._anchors: dict[str, Any] = {}
        self._values = 0
        self._characters = 0

    def document(self) -> Any:
        found = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                value = self._value(event, 0)
                if isinstance(value, Unquoted) and not value:
                    continue
                if found is not None:
                    raise self._refusal(event, "starts a second YAML document.", "Remove the `---` before it.")
                found = value
        return found

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                message = "has a `*` that refers to no finished anchor."
                raise self._refusal(event, message, "Define the anchor first, or put the text in quotes.")
            return self._copy(self._anchors[event.anchor or ""], event, depth)
        self._count(event, depth, getattr(event, "value", ""))
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise self._refusal(event, "has a YAML tag (`!`).", "Remove it, or put the text in quotes.")
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value = event.value if event.style or event.tag else _bare(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._until_end()]
        else:
            value = self._map(depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _map(self, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for event in self._until_end():
            if not isinstance(event, yaml.ScalarEvent):
                raise self._refusal(event, "has a key that is not text.", "Put text that has braces in quotes.")
            typed = self._value(event, depth)
            key = typed if isinstance(typed, str) else Unquoted(event.value) if typed is None else event.value
            value = self._value(next(self._events), depth)
            if key == "<<" and not event.style:
                for source in value if isinstance(value, list) else [value]:
                    if not isinstance(source, dict):
                        raise self._refusal(event, "merges something that is not a map.", "Write `<<: *anchor`.")
                    merged = source | merged
            elif key in own:
                raise self._refusal(event, f"sets {shown(key)} a second time.", "Join the two into one.")
            else:
                own[key] = value
        return merged | own

    def _copy(self, value: Any, event: Any, depth: int) -> Any:
        self._count(event, depth, value if isinstance(value, str) else "")
        if isinstance(value, dict):
            return {self._copy(key, event, depth): self._copy(item, event, depth + 1) for key, item in value.items()}
        return [self._copy(item, event, depth + 1) for item in value] if isinstance(value, list) else value

    def _until_end(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _count(self, event: Any, depth: int, text: str) -> None:
        self._values += 1
        self._characters += len(text)
        if depth > LIMIT_DEPTH:
            raise self._refusal(event, *TOO_DEEP)
        if self._values > LIMIT_VALUES or self._characters > LIMIT_BYTES:
            limits = f"{LIMIT_VALUES:,} keys and values or {LIMIT_BYTES:,} characters"
            raise self._refusal(event, f"passes the limit of {limits}, with aliases expanded.", "Make it smaller.")

    def _refusal(self, event: Any, message: str, remedy: str) -> RefusalError:
        return refusal(_place(self._name, event.start_mark.line), message, remedy)
