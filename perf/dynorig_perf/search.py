"""Chooses the best of the loads that were tried, and the load that a search tries next. Flags small samples.

A search assumes that the SLO is met up to some load and missed beyond it, and that throughput has one peak or plateau.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence

from dynorig_perf.metrics import PERCENTILES
from dynorig_perf.repeats import AtLoad, by_load, mean, throughput
from dynorig_perf.result import METRICS, Point
from dynorig_perf.significance import percentile_interval, requests_needed
from dynorig_perf.specs import BenchmarkSpec, SearchSpec, SloSpec
from dynorig_perf.verdict import missed_limits

MARK = "small sample"
"""Stands beside "SLO met" or "SLO missed"."""

Scores = Mapping[float, float | None]
"""From each concurrency tried to its throughput, or to None where it missed the SLO."""

_GOLDEN_CUT = 0.382


def best_load(points: Iterable[AtLoad], slo: SloSpec | None) -> list[AtLoad]:
    """The repeats of the load with the most throughput at which every repeat meets the SLO.

    If no load meets it, those of the load that comes closest. A tie goes to the lighter load, which has the better
    latency. A load that is overloaded or has no throughput in any repeat is never chosen, so the list can be empty.
    With no `slo`, the points' own verdicts count.
    """

    def shortfall(repeats: list[AtLoad]) -> tuple[bool, float]:
        missed = [(each, *limit) for each in repeats for limit in missed_limits(each, slo or SloSpec()).items()]
        if missed or not (slo or all(each.qualifies for each in repeats)):
            distance = sum(abs((mean([each], name) or 0) / limit - 1) for each, name, limit in missed) / len(repeats)
            return True, round(distance, 6)  # Equal predictions differ in their last bits.
        return False, -(throughput(repeats) or 0)

    loads = by_load(points).values()
    sustained = [repeats for repeats in loads if all(throughput([each]) and not each.overloaded for each in repeats)]
    return min(sustained, key=shortfall, default=[])


def best(measured: Scores) -> float | None:
    """The concurrency with the most throughput. A tie goes to the lowest, which has the better latency."""
    met = {concurrency: value for concurrency, value in sorted(measured.items()) if value is not None}
    return max(met, key=met.__getitem__, default=None)


def next_concurrency(search: SearchSpec, measured: Scores) -> int | None:
    """What to measure next; None when the search is over.

    A golden-section search over every second candidate comes within one step of the answer. The leader's neighbours
    are then tried too, as long as no more than half of all candidates have been.
    """
    first, step = math.ceil(search.min), math.ceil(search.step)
    candidates = range(first, int(search.max) + 1, step)
    leader = best(measured)
    if leader is None:
        below = _between(candidates[1::2], 0, min(measured, default=search.max + 1))
        return _cut(below) if below else (None if first in measured else first)
    low = max((tried for tried in measured if tried < leader), default=0)
    high = min((tried for tried in measured if tried > leader), default=search.max + 1)
    grids = [candidates[1::2], candidates] if len(measured) < len(candidates) // 2 else [candidates[1::2]]
    for grid in grids:
        if untried := max(_between(grid, leader, high), _between(grid, low, leader)[::-1], key=len):
            return _cut(untried)
    return None


def next_rate(search: SearchSpec, measured: Scores) -> float | None:
    """The next rate of a binary search for the highest that meets the SLO; None when the search is over."""
    tried = {round((rate - search.min) / search.step): value for rate, value in measured.items()}
    met = max((index for index, value in tried.items() if value is not None), default=-1)
    missed = min((index for index, value in tried.items() if value is None), default=search.size)
    return round(search.min + (met + missed) // 2 * search.step, 6) if missed - met > 1 else None


def next_load(spec: BenchmarkSpec, measured: Scores) -> float | None:
    """The concurrency or rate to measure next. In a rate search, a rate's value in `measured` is the rate itself."""
    assert spec.search
    return (next_rate if spec.pace == "requestRate" else next_concurrency)(spec.search, measured)


def likely_next(spec: BenchmarkSpec, measured: Scores, current: float) -> list[float]:
    """What follows `current` if it takes the lead, and if it misses the SLO."""
    following = (next_load(spec, {**measured, current: outcome}) for outcome in (float("inf"), None))
    return [load for load in dict.fromkeys(following) if load is not None]


def small_samples(repeats: Sequence[Point], slo: SloSpec | None) -> list[str]:
    """A sentence for each SLO limit that one load has too few requests to judge.

    Of repeats, it describes the one that did worst.
    """
    found = []
    for name, limit in slo or ():
        parts = re.fullmatch(r"(.+)_p(\d+)", name)
        judged = [each for each in repeats if each.valid and not each.overloaded and getattr(each, name) is not None]
        if limit is None or not parts:
            continue
        timing, percent = parts[1], int(parts[2])
        if few := [point for point in judged if _size(point, timing) < requests_needed(percent)]:
            worst = (max if METRICS[name].better == "lower" else min)(few, key=lambda point: getattr(point, name))
            found.append(
                f"At {worst.load}, the sample is too small to judge {METRICS[name].label} against {limit:,.10g}: "
                f"{_size(worst, timing):,} requests, where {requests_needed(percent)} are needed. "
                f"Its 95% interval {_interval(worst, timing, percent)}."
            )
    return found


def _between(grid: range, low: float, high: float) -> range:
    return grid[len(range(grid.start, int(low) + 1, grid.step)) : len(range(grid.start, int(high), grid.step))]


def _cut(untried: range) -> int:
    return untried[max(0, round((len(untried) + 1) * _GOLDEN_CUT) - 1)]


def _size(point: Point, timing: str) -> int:
    untimed = 0 if timing in ("ttft_ms", "e2e_ms") else point.untimed_answers or point.answers_in_one_piece
    return max(1, point.requests.complete - untimed)


def _interval(point: Point, timing: str, percent: int) -> str:
    known = {each: value for each in PERCENTILES if (value := getattr(point, f"{timing}_p{each}")) is not None}
    low, high = percentile_interval(percent, _size(point, timing), known)
    return f"is from {low or 0:,.1f} " + ("up, with no upper bound" if high is None else f"to {high:,.1f}")
