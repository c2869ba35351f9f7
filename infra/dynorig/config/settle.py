"""Gives each value of one layer the meaning that was typed, or refuses it by key."""

import re
from dataclasses import dataclass, field
from typing import Any

from dynorig.config import leaks
from dynorig.config.plan import Recipe
from dynorig.config.refusal import closest, one_of, shown
from dynorig.config.shapes import ANY, Shape, shape_of
from dynorig.config.yaml_text import LIMIT_DEPTH, TOO_DEEP, Unquoted
from dynorig_perf.errors import Problem

_LOWER_CASE = ("serving.engine", "hardware.instanceType", "benchmark.workload.sha256")
_WORDS = ("on", "off", "yes", "no")
_DECIMAL = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]{0,14})(?:\.[0-9]*)?|\.[0-9]+)")
_SCIENTIFIC = re.compile(_DECIMAL.pattern + r"[eE][-+]?[0-9]{1,2}")
_DIGITS = 15
_GUESSES = 20


class _UnusableError(Exception):
    """Its arguments are a problem's message and remedy."""


@dataclass
class Settler:
    """Collects problems, and leaves out the settings that have them."""

    through_pulumi: bool = False
    """Pulumi reads the same text, so a bare `1.10` cannot stay text."""
    source: str = ""
    """The file to name in messages."""
    problems: list[Problem] = field(default_factory=list)

    def section(self, tree: dict[str, Any], shape: Shape, key: str = "", depth: int = 0) -> dict[str, Any]:
        settled = {}
        for name, value in tree.items():
            path = f"{key}.{name}" if key else str(name)
            inner = shape.keys.get(name) if shape.kind == "section" else shape.item or ANY
            if leak := leaks.in_setting(path, name, value):
                self._refuse(path, leak.message, leak.remedy)
            elif inner is None:
                self._refuse(path, "is not a setting.", self._suggestion(name, shape, key))
            elif self.through_pulumi and isinstance(name, Unquoted) and name.lower() not in _WORDS:
                self._refuse(path, "is a key that Pulumi would respell.", "Put it in quotes.")
            else:
                try:
                    settled[str(name)] = self._value(value, inner, path, depth + 1)
                except _UnusableError as error:
                    self._refuse(path, *error.args)
        return settled

    def _value(self, value: Any, shape: Shape, key: str, depth: int) -> Any:
        if depth > LIMIT_DEPTH:
            raise _UnusableError(*TOO_DEEP)
        if value is None:
            return None
        if isinstance(value, Unquoted) and not value:
            raise _UnusableError("has no value.", "Give it one, delete the line, or write null to remove the setting.")
        if isinstance(value, dict):
            return self._map(value, shape, key, depth)
        if isinstance(value, list) and shape.kind in ("list", "any"):
            for item in value:
                if leak := leaks.in_setting(key, "", item):
                    raise _UnusableError(leak.message, leak.remedy)
            return [self._value(item, shape.item or ANY, key, depth + 1) for item in value]
        if shape.kind in ("section", "map"):
            raise _UnusableError(f"is {shown(value)}, not a map.", _map_example(shape, value))
        if isinstance(value, list):
            raise _UnusableError("is a list.", "Give one value.")
        return self._scalar(value, shape.item or shape, key)

    def _map(self, value: dict[str, Any], shape: Shape, key: str, depth: int) -> dict[str, Any]:
        if value.keys() == {"secure"}:
            raise _UnusableError(
                "is a Pulumi secret, which only hfToken and pullCredentials may be.",
                "Results and manifests show every other setting: set it without --secret.",
            )
        if "value" in value and shape.kind not in ("map", "any"):
            raise _UnusableError("is wrapped in `value:`, a form for Pulumi.yaml only.", "Write the value itself.")
        if shape.kind not in ("section", "map", "any"):
            raise _UnusableError("is a map.", "Give a plain value, in quotes if it holds a colon or braces.")
        return self.section(value, shape, key, depth)

    def _scalar(self, value: Any, shape: Shape, key: str) -> Any:
        if isinstance(value, Unquoted):
            value = self._unquoted(str(value), shape)
        if isinstance(value, float) and value.is_integer():
            value = int(value)  # As Pulumi hands it on.
        if isinstance(value, bool) and shape.kind in ("integer", "number"):
            raise _UnusableError(f"is {shown(value)}, not a number.", "Write a number.")
        if shape.kind == "integer" and len(str(value)) > _DIGITS:
            raise _UnusableError(f"{shown(value)} is not allowed.", f"Write a whole number of up to {_DIGITS} digits.")
        if isinstance(value, str) and "\0" in value:
            raise _UnusableError("holds a NUL character.", "Remove it.")
        if shape.kind != "text":
            return value
        text = value if isinstance(value, str) else shown(value)
        if not shape.choices:
            return text.lower() if key in _LOWER_CASE else text
        for choice in shape.choices:
            if choice.lower() == text.lower():
                return choice
        raise _UnusableError(f"{shown(text)} is not a choice.", one_of(text, shape.choices))

    def _unquoted(self, text: str, shape: Shape) -> object:
        word = text.lower()
        if shape.kind == "text":
            if self.through_pulumi and word not in _WORDS:
                raise _UnusableError(f"Pulumi would not keep {shown(text)} as it is typed.", "Put it in quotes.")
            return text
        if word in ("true", "false"):
            return word == "true"
        if shape.kind == "any" and word in _WORDS:
            switch = shown(word in ("on", "yes"))
            raise _UnusableError(f"{text} may be a switch or text.", f'Write {switch}, or "{text}" in quotes.')
        if word in _WORDS or shape.kind == "other":
            return text
        if _DECIMAL.fullmatch(text) or (shape.kind == "number" and _SCIENTIFIC.fullmatch(text)):
            return float(text)
        raise _UnusableError(
            f"{shown(text)} is not a plain number, and YAML parsers differ on what it means.",
            f"Write up to 15 digits, with no leading 0 or exponent{', or use quotes' if shape.kind == 'any' else ''}.",
        )

    def _suggestion(self, name: str, shape: Shape, key: str) -> str:
        if len(self.problems) > _GUESSES:
            return "Remove it."
        everywhere = [*shape_of(Recipe).dotted_keys(), "aws:region"]
        if f"{key}.{name}".lstrip(".") in everywhere and "." in name:
            return f"Nest it: `{name.replace('.', ': {')}: ...{'}' * name.count('.')}`."
        letters = re.sub("[-_]", "", name).lower()
        if not closest(letters, shape.keys, cutoff=0.85):
            for dotted in everywhere:
                if re.split("[.:]", dotted)[-1].lower() == letters:
                    return f"Did you mean {dotted}?"
        guess = closest(letters, shape.keys)
        return f"Did you mean {f'{key}.{guess}'.lstrip('.')}?" if guess else f"Use one of: {', '.join(shape.keys)}."

    def _refuse(self, key: str, message: str, remedy: str) -> None:
        self.problems.append(Problem(key, f"in {self.source}, {message}" if self.source else message, remedy))


def _map_example(shape: Shape, value: object) -> str:
    if "kind" in shape.keys and value in shape.keys["kind"].choices:
        return f"Write {{kind: {value}}}."
    return f"Write `{{{next(iter(shape.keys), 'name')}: ...}}`, with a space after the colon."
