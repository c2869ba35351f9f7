"""Reads an engine's settings, whose values are whatever the user wrote."""

import math
import re
from collections.abc import Mapping
from fractions import Fraction

from pydantic import JsonValue

from dynorig_components.specs.serving import ServingSpec
from dynorig_perf.job.runtime import VOLUME, pinned_path

Settings = dict[str, JsonValue]

UNKNOWN = "\0"
"""Replaces a part of an argument that only a run could tell. No real argument can contain it."""


def cleaned(settings: Mapping[str, JsonValue]) -> Settings:
    """Drops nulls and restores numbers. Pulumi turns 24 into 24.0 and stores 0.9 as text, and engines reject both."""
    return {key: _restored(value) for key, value in settings.items() if value is not None}


def lookup(settings: Settings, dotted_key: str) -> JsonValue:
    """Returns None for a key that is not set, and UNKNOWN for one inside a map that cannot be read."""
    value: JsonValue = settings
    for part in dotted_key.split("."):
        if isinstance(value, str) and UNKNOWN in value:
            return UNKNOWN
        value = value.get(part) if isinstance(value, dict) else None
    return value


def merged(base: Mapping[str, JsonValue], layer: Mapping[str, JsonValue]) -> Settings:
    """Merges maps, and nests the dotted keys of `layer`, as a command line spells them."""
    result = dict(base)
    for key, value in layer.items():
        name, dot, rest = key.partition(".")
        inner = {rest: value} if dot else value
        old = result.get(name)
        result[name] = merged(old if isinstance(old, dict) else {}, inner) if isinstance(inner, dict) else inner
    return result


def number(value: JsonValue) -> float | None:
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        parsed = float(value)
    except (ValueError, OverflowError):
        return None
    return parsed if math.isfinite(parsed) else None


def size_in_bytes(value: JsonValue, unit: int = 1) -> int:
    """Returns 0 for a value that is not a size. The option's own check reports it."""
    return int(Fraction(max(0, number(value) or 0)) * unit)


def model_location(serving: ServingSpec) -> str:
    """The repository or folder to load. A pinned model is a folder, as a revision flag would pin the draft too."""
    if serving.model_path:
        return str(VOLUME / serving.model_path)
    return serving.model if serving.revision == "main" else str(pinned_path(serving.model, serving.revision))


def offloads_weights(settings: Settings) -> bool:
    """For vLLM and SGLang, which name these options alike. A size of 0 or less turns one off."""
    return any((number(settings.get(name)) or 0) > 0 for name in ("cpu-offload-gb", "offload-group-size"))


def is_on(value: JsonValue) -> bool:
    return str(value).lower() in ("true", "1", "yes", "on")


def is_off(value: JsonValue) -> bool:
    return str(value).lower() in ("false", "0", "no", "off")


def is_unknown(value: JsonValue) -> bool:
    """Whether a value, or an item of a list, has a part that is known only at run time or was left unexpanded."""
    texts = (each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str))
    return any(mark in text for text in texts for mark in (UNKNOWN, "$(", "${"))


def _restored(value: JsonValue) -> JsonValue:
    if isinstance(value, dict):
        return cleaned(value)
    if isinstance(value, list):
        return [_restored(item) for item in value]
    if isinstance(value, str) and re.fullmatch(r"0\.\d{1,15}", value):
        return float(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value
