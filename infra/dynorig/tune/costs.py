"""The GPU time that a search may spend, and what its next trial is expected to take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from dynorig.tune.trials import Trial, screened_baseline

BASELINE_REPEATS = 3
"""The baseline's screening is repeated to measure the noise."""
SLOWEST_SCREENING = 1.5
"""A variant's screening point is cut off at this multiple of the baseline's time."""
_MARGIN = 1.1


@dataclass(frozen=True)
class Costs:
    """All in seconds. The three trial times are offline estimates, None where unknown, until the baseline has run."""

    limit: float | None = None
    limited_by: Literal["budget", "deadline"] = "budget"
    """Which of the two sets `limit`."""
    pool_start: float = 0
    """Paid once, before the first trial."""
    baseline: float | None = None
    screening: float | None = None
    confirmation: float | None = None
    """Of one variant."""
    full_requests: int | None = None
    full_time_cap: float | None = None
    full_repeats: int = 1
    screening_is_capped: bool = False

    def of_baseline(self, trials: Sequence[Trial]) -> float:
        if not (measured := screened_baseline(trials)):
            return self.baseline or 0
        return _MARGIN * _overhead(trials) + measured.replay_seconds

    def of_screening(self, trials: Sequence[Trial]) -> float:
        if not (measured := screened_baseline(trials)):
            return self.screening or 0
        slowest = 1 if self.screening_is_capped else SLOWEST_SCREENING
        return _MARGIN * _overhead(trials) + slowest * measured.replay_seconds / BASELINE_REPEATS

    def of_confirmation(self, trials: Sequence[Trial]) -> float:
        if not (measured := screened_baseline(trials)):
            return self.confirmation or 0
        requests = self.full_requests or measured.planned_requests
        point = measured.point_seconds * max(1, requests / max(1, measured.point_requests))
        return _MARGIN * (_overhead(trials) + self.full_repeats * min(point, self.full_time_cap or point))


def _overhead(trials: Sequence[Trial]) -> float:
    """The latest trial's time outside its replay: the restart, the workers' loading, the probes and the warm-up."""
    return [max(0, each.gpu_held_seconds - each.measured.replay_seconds) for each in trials if each.measured][-1]
