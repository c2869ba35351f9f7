"""Says when a point has too few requests to show whether a limit on a percentile holds."""

import re
from collections.abc import Sequence

from dynorig_perf.metrics import PERCENTILES
from dynorig_perf.result import METRICS, Point
from dynorig_perf.significance import percentile_interval, requests_needed
from dynorig_perf.specs import SloSpec

MARK = "small sample"
"""Stands beside "SLO met" or "SLO missed"."""


def small_samples(repeats: Sequence[Point], slo: SloSpec | None) -> list[str]:
    """A sentence for each such limit at one load. Of repeats, it describes the one that did worst."""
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


def _size(point: Point, timing: str) -> int:
    untimed = 0 if timing in ("ttft_ms", "e2e_ms") else point.untimed_answers or point.answers_in_one_piece
    return max(1, point.requests.complete - untimed)


def _interval(point: Point, timing: str, percent: int) -> str:
    known = {each: value for each in PERCENTILES if (value := getattr(point, f"{timing}_p{each}")) is not None}
    low, high = percentile_interval(percent, _size(point, timing), known)
    return f"is from {low or 0:,.1f} " + ("up, with no upper bound" if high is None else f"to {high:,.1f}")
