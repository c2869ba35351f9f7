"""One measure beside its baseline."""

from dataclasses import asdict, dataclass
from statistics import median
from typing import Any

ROUNDS = 3


@dataclass(frozen=True)
class Pair:
    measure: str
    values: list[float]
    against: str
    baseline: list[float]
    goal: float
    """The highest ratio that meets it."""
    unit: str = "s"

    @property
    def ratio(self) -> float:
        return median(self.values) / median(self.baseline)

    @property
    def is_met(self) -> bool:
        return self.ratio <= self.goal

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"ratio": self.ratio, "met": self.is_met}

    def as_row(self) -> list[str]:
        goal = f"{self.goal:g}: {'met' if self.is_met else 'MISSED'}"
        ours, theirs = self._spread(self.values), self._spread(self.baseline)
        return [self.measure, ours, self.against, theirs, f"{self.ratio:.2f}", goal]

    def _spread(self, values: list[float]) -> str:
        return f"{median(values):.3g} {self.unit} ({min(values):.3g} to {max(values):.3g})"
