"""Reading `engineConfig`, whose values are whatever the user wrote."""

import math
import re
from collections.abc import Mapping
from fractions import Fraction

from pydantic import JsonValue

from dynorig_components.specs.serving import ServingSpec, is_repository
from dynorig_perf.job.layout import VOLUME, pinned_path

Settings = dict[str, JsonValue]


def cleaned(settings: Mapping[str, JsonValue]) -> Settings:
    """Null removes a recipe's key. Pulumi turns 24 into 24.0 and stores 0.9 as text, and engines reject both."""
    return {key: _restored(value) for key, value in settings.items() if value is not None}


def _restored(value: JsonValue) -> JsonValue:
    if isinstance(value, dict):
        return cleaned(value)
    if isinstance(value, list):
        return [_restored(item) for item in value]
    if isinstance(value, str) and re.fullmatch(r"0\.\d{1,15}", value):
        return float(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def lookup(settings: Settings, dotted_key: str) -> JsonValue:
    value: JsonValue = settings
    for part in dotted_key.split("."):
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
    """Returns 0 for a value that is not a size. The engine's `problems` reports it."""
    return int(Fraction(max(0, number(value) or 0)) * unit)


def repositories(value: JsonValue) -> list[str]:
    """A list of the value if it names a Hugging Face repository, and otherwise an empty one."""
    return [value] if isinstance(value, str) and is_repository(value) else []


def model_location(serving: ServingSpec) -> str:
    """A revision flag would apply to the draft model too, so a pinned model is given as a folder."""
    if serving.model_path:
        return str(VOLUME / serving.model_path)
    return serving.model if serving.revision == "main" else str(pinned_path(serving.model, serving.revision))


def count(settings: Settings, dotted_key: str, default: int) -> int:
    """A positive whole number, or the default."""
    value = int(number(lookup(settings, dotted_key)) or 0)
    return value if value > 0 else default
