"""Prepares one layer of settings (a recipe, a stack file or `--set`) for merging.

Pydantic validates the merged settings. This module does what must come first: it gives each ambiguous scalar the type
that its key expects, and it rejects secrets, unknown keys, and maps or lists in the wrong place.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import JsonValue

from dynorig.config import secrets
from dynorig.config.errors import one_of, shown
from dynorig.config.plan import Recipe
from dynorig.config.yaml_text import LIMIT_DEPTH, TOO_DEEP, Unquoted
from dynorig_components.suggestions import closest_key
from dynorig_perf.errors import Problem

Keys = dict[str, list[Any]]
"""For each key of a section, the types that it accepts."""

_LOWER_CASE = ("serving.engine", "hardware.instanceType", "benchmark.workload.sha256")
_BOOLEAN_WORDS = ("on", "off", "yes", "no")
_DECIMAL = r"[-+]?(?:(?:0|[1-9][0-9]{0,14})(?:\.[0-9]*)?|\.[0-9]+)"
_SUGGESTIONS = 20


def section_keys(*types: Any) -> Keys:
    """Returns the keys of all the pydantic models among `types`."""
    keys: Keys = {}
    for model in types:
        for info in getattr(model, "model_fields", {}).values():
            keys[info.alias] = list(dict.fromkeys([*keys.get(info.alias, []), *_alternatives(info.annotation)]))
    return keys


def _alternatives(annotation: Any) -> list[Any]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Annotated, Union, UnionType):
        members = arguments[:1] if origin is Annotated else arguments
        return [option for member in members if member is not NoneType for option in _alternatives(member)]
    return [annotation]


def _members(types: list[Any], container: type) -> list[Any]:
    """Returns the types of a list's items or a map's values; none if `types` has no such container."""
    members = [get_args(option)[-1] for option in types if get_origin(option) is container]
    return [JsonValue] if JsonValue in types else [option for member in members for option in _alternatives(member)]


def _dotted(keys: Keys) -> Iterator[str]:
    for key, types in keys.items():
        yield from [key, *(f"{key}.{inner}" for inner in _dotted(section_keys(*types)))]


class _BadValueError(Exception):
    """Its arguments are a problem's message and remedy."""


@dataclass
class LayerReader:
    """Collects problems, and leaves out the settings that have them."""

    through_pulumi: bool = False
    """Pulumi reads the same text, so an unquoted `1.10` cannot stay text."""
    source: str = ""
    """The file to name in messages."""
    problems: list[Problem] = field(default_factory=list)

    def read(self, tree: dict[str, Any], keys: Keys, parent: str = "", depth: int = 0) -> dict[str, Any]:
        layer = {}
        for name, value in tree.items():
            key = f"{parent}.{name}" if parent else str(name)
            try:
                if secret := secrets.in_setting(key, name, value):
                    raise _BadValueError(secret.message, secret.remedy)
                if name not in keys:
                    raise _BadValueError("is not a setting.", self._suggestion(key, name, keys))
                if self.through_pulumi and isinstance(name, Unquoted) and name.lower() not in _BOOLEAN_WORDS:
                    raise _BadValueError("is a key that Pulumi would rewrite.", "Put it in quotes.")
                layer[str(name)] = self._value(value, keys[name], key, depth + 1)
            except _BadValueError as error:
                where = f"in {self.source}, " if self.source else ""
                self.problems.append(Problem(key, where + error.args[0], error.args[1]))
        return layer

    def _value(self, value: Any, types: list[Any], key: str, depth: int) -> Any:
        keys, values, items = section_keys(*types), _members(types, dict), _members(types, list)
        if depth > LIMIT_DEPTH:
            raise _BadValueError(*TOO_DEEP)
        if isinstance(value, Unquoted) and not value:
            raise _BadValueError("has no value.", "Give it one, delete the line, or write null to remove the setting.")
        if isinstance(value, dict) and value.keys() == {"secure"}:
            remedy = "Results and manifests show every other setting: set it without --secret."
            raise _BadValueError("is a Pulumi secret, which only hfToken and pullCredentials may be.", remedy)
        if isinstance(value, dict) and "value" in value and not values:
            raise _BadValueError("is wrapped in `value:`, a form for Pulumi.yaml only.", "Write the value itself.")
        if isinstance(value, dict) and (keys or values):
            return self.read(value, keys or dict.fromkeys(value, values), key, depth)
        if isinstance(value, list) and items:
            return [self._value(item, items, key, depth + 1) for item in value]
        if value is not None and (keys or (values and JsonValue not in types and str not in types)):
            example = f"kind: {value}" if "kind" in keys and isinstance(value, str) else "key: value"
            raise _BadValueError(f"is {shown(value)}, not a map.", f"Write a map such as {{{example}}}.")
        if isinstance(value, dict | list):
            raise _BadValueError(f"is {shown(value)}.", "Give one value, in quotes if it has a colon or brackets.")
        return None if value is None else self._scalar(value, [str] if str in types else items or types, key)

    def _scalar(self, value: Any, types: list[Any], key: str) -> Any:
        choices = {choice.lower(): choice for t in types if get_origin(t) is Literal for choice in get_args(t)}
        is_text = bool(choices) or types == [str]
        if secret := secrets.in_setting(key, "", value):
            raise _BadValueError(secret.message, secret.remedy)
        if isinstance(value, Unquoted):
            value = self._as_text(value) if is_text else _as_typed(str(value), types)
        if isinstance(value, float) and value.is_integer():
            value = int(value)  # Pulumi does the same.
        # Pydantic accepts these: it reads true as 1, and has no limit on digits.
        if (types in ([int], [float]) and isinstance(value, bool)) or (types == [int] and len(str(value)) > 15):
            raise _BadValueError(f"{shown(value)} is not allowed.", "Write a number of up to 15 digits.")
        if "\0" in str(value):
            raise _BadValueError("holds a NUL character.", "Remove it.")
        if not is_text:
            return value
        text = value if isinstance(value, str) else shown(value)
        if choices and text.lower() not in choices:
            raise _BadValueError(f"{shown(text)} is not a choice.", one_of(text, choices.values()))
        return choices.get(text.lower(), text.lower() if key in _LOWER_CASE else text)

    def _as_text(self, text: Unquoted) -> str:
        if self.through_pulumi and text.lower() not in _BOOLEAN_WORDS:
            raise _BadValueError(f"Pulumi would not keep {shown(text)} as it is typed.", "Put it in quotes.")
        return str(text)

    def _suggestion(self, key: str, name: str, keys: Keys) -> str:
        if len(self.problems) > _SUGGESTIONS:
            return "Remove it."
        known = [*_dotted(section_keys(Recipe)), *(key.removesuffix(name) + sibling for sibling in keys)]
        if "." in name and key in known:
            return f"Nest it: `{name.replace('.', ': {')}: ...{'}' * name.count('.')}`."
        guess = "aws:region" if name == "region" else closest_key(re.sub("[-_]", "", key), known)
        return f"Did you mean {guess}?" if guess else f"Use one of: {', '.join(keys)}."


def _as_typed(text: str, types: list[Any]) -> object:
    word = text.lower()
    if word in ("true", "false"):
        return word == "true"
    if JsonValue in types and word in _BOOLEAN_WORDS:
        boolean = shown(word in ("on", "yes"))
        raise _BadValueError(f"{text} may be a boolean or text.", f'Write {boolean}, or "{text}" in quotes.')
    if word in _BOOLEAN_WORDS or not any(option in types for option in (int, float, bool, JsonValue)):
        return text
    if re.fullmatch(_DECIMAL + ("(e[-+]?[0-9]{1,2})?" if types == [float] else ""), word):
        return float(text)
    raise _BadValueError(
        f"{shown(text)} is not a plain number, and YAML parsers differ on what it means.",
        f"Write up to 15 digits, with no leading 0 or exponent{', or use quotes' if JsonValue in types else ''}.",
    )
