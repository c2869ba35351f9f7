"""The settings of `dynorig tune` and `dynorig predict`."""

import re
from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator, JsonValue

from dynorig.config.duration import parse_deadline
from dynorig_perf.model import Spec

_AMOUNT = r"([0-9]{1,7}(?:\.[0-9]{1,2})?)"


@dataclass(frozen=True)
class Budget:
    """Exactly one of the two is set."""

    usd: float | None = None
    seconds: float | None = None


def parse_budget(text: str) -> Budget:
    found = re.fullmatch(rf"{_AMOUNT} ?usd|\${_AMOUNT}", text.strip().lower())
    if found and (usd := float(found[1] or found[2])):
        return Budget(usd=usd)
    try:
        if length := parse_deadline(text):
            return Budget(seconds=length.total_seconds())
    except ValueError:
        pass
    raise ValueError("write dollars such as 300usd, or a GPU time of at least a minute such as 90m or 2h")


def _checked_budget(text: str) -> str:
    parse_budget(text)
    return text


class TuneSpec(Spec):
    """The variants that `tune` and `predict` compare. No other command reads this."""

    vary: dict[str, JsonValue] = {}
    """From a dotted `serving` or `benchmark` key to its values, or from any other name to a list of settings that
    change together. It replaces an inherited `vary` as a whole."""
    budget: Annotated[str, AfterValidator(_checked_budget)] | None = None
    """The most that a search may spend on GPUs, such as `300usd` or `90m`."""
