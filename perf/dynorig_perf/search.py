"""Finds the concurrency with the most throughput that meets an SLO, in few measurements.

It assumes that the SLO is met up to some concurrency and missed beyond it, and that throughput has one peak or plateau.
"""

from collections.abc import Mapping

from dynorig_perf.specs import SearchSpec

Measured = Mapping[int, float | None]
"""From each concurrency tried to its throughput, or to None where it missed the SLO."""

_GOLDEN_CUT = 0.382


def best(measured: Measured) -> int | None:
    """The concurrency with the most throughput. A tie goes to the lowest, which has the better latency."""
    met = {concurrency: value for concurrency, value in sorted(measured.items()) if value is not None}
    return max(met, key=met.__getitem__, default=None)


def next_concurrency(search: SearchSpec, measured: Measured) -> int | None:
    """What to measure next; None when the search is over.

    A golden-section search over every second candidate comes within one step of the answer. The leader's neighbours
    are then tried too, as long as no more than half of all candidates have been.
    """
    candidates = range(search.min, search.max + 1, search.step)
    leader = best(measured)
    if leader is None:
        below = _between(candidates[1::2], 0, min(measured, default=search.max + 1))
        return _cut(below) if below else (None if search.min in measured else search.min)
    low = max((tried for tried in measured if tried < leader), default=0)
    high = min((tried for tried in measured if tried > leader), default=search.max + 1)
    grids = [candidates[1::2], candidates] if len(measured) < len(candidates) // 2 else [candidates[1::2]]
    for grid in grids:
        if untried := max(_between(grid, leader, high), _between(grid, low, leader)[::-1], key=len):
            return _cut(untried)
    return None


def likely_next(search: SearchSpec, measured: Measured, current: int) -> list[int]:
    """What follows `current` if it takes the lead, and if it misses the SLO."""
    following = (next_concurrency(search, {**measured, current: outcome}) for outcome in (float("inf"), None))
    return [concurrency for concurrency in dict.fromkeys(following) if concurrency is not None]


def _between(grid: range, low: int, high: int) -> range:
    return grid[len(range(grid.start, low + 1, grid.step)) : len(range(grid.start, high, grid.step))]


def _cut(untried: range) -> int:
    return untried[max(0, round((len(untried) + 1) * _GOLDEN_CUT) - 1)]
