"""The GPU time that a search may spend, and what its next round is expected to take."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from dynorig.tune.trials import Trial, screened_baseline

SLOWEST_SCREENING = 1.5
"""A variant's screening point is cut off at this multiple of the baseline's time."""
_MARGIN = 1.1


@dataclass(frozen=True)
class Costs:
    """A search's limit and the expected time of its rounds, in seconds.

    The fields are offline estimates, None where unknown. The methods use the baseline's trials once there are any.
    """

    limit: float | None = None
    limited_by: Literal["budget", "deadline"] = "budget"
    """Which of the two sets `limit`."""
    pool_start: float = 0
    """Paid once, before the first round."""
    screening: float | None = None
    """Of a round, however many slices it holds."""
    on_kept_workers: float | None = None
    """Of a screening round in which no worker loads."""
    confirmation: float | None = None
    """Of one variant."""
    full_replay: float | None = None
    full_requests: int | None = None
    full_time_cap: float | None = None
    full_repeats: int = 1
    screening_is_capped: bool = False
    has_several_loads: bool = False

    def of_screening(self, trials: Sequence[Trial], *, reuses_workers: bool = False) -> float:
        if not (measured := screened_baseline(trials)):
            return (self.on_kept_workers if reuses_workers else self.screening) or 0
        replay = (1 if self.screening_is_capped else SLOWEST_SCREENING) * measured.replay_seconds
        with_load = _MARGIN * (self._overhead(trials) or 0) + replay
        if not reuses_workers:
            return with_load
        if (overhead := self._overhead(trials, kept_workers=True)) is not None:
            return _MARGIN * overhead + replay
        return min(with_load, max(replay, self.on_kept_workers or with_load))

    def of_confirmation(self, trials: Sequence[Trial], *, reuses_workers: bool = False) -> float:
        saved = self.of_screening(trials) - self.of_screening(trials, reuses_workers=True) if reuses_workers else 0
        return max(0, self._of_new_confirmation(trials) - saved)

    def of_baseline_confirmation(self, trials: Sequence[Trial]) -> float:
        """With several loads, it may have to run at the leader's best as well as at its own."""
        second = self.of_confirmation(trials, reuses_workers=True) if self.has_several_loads else 0
        return self.of_confirmation(trials) + second

    def _of_new_confirmation(self, trials: Sequence[Trial]) -> float:
        if not (measured := screened_baseline(trials)):
            return self.confirmation or 0
        requests = self.full_requests or measured.planned_requests
        point = measured.point_seconds * max(1, requests / max(1, measured.point_requests))
        if self.screening_is_capped and self.full_replay:
            # A capped screening is mostly a cold start, at a fraction of the rate that the full workload reaches.
            point = min(point, self.full_replay)
        return _MARGIN * ((self._overhead(trials) or 0) + self.full_repeats * min(point, self.full_time_cap or point))

    def _overhead(self, trials: Sequence[Trial], *, kept_workers: bool = False) -> float | None:
        """The latest round's time outside its replay: the restart, the workers' loading, the probes and the warm-up."""
        found, pool = [], None
        for _, group in groupby(trials, key=lambda trial: trial.round or id(trial)):
            members = list(group)
            start, pool = self.pool_start * (members[0].pool != pool), members[0].pool
            replays = [each.measured.replay_seconds for each in members if each.measured]
            if replays and all(each.kept_workers for each in members) == kept_workers:
                seconds = sum(each.gpu_held_seconds for each in members) - start - max(replays)
                found.append((len(replays) == len(members), max(0, seconds)))
        # A variant that hangs makes its round last longer than the next one will.
        return max(reversed(found), key=lambda pair: pair[0])[1] if found else None
