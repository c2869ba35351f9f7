"""Computes a point's metrics from its complete requests."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import median

from dynorig_perf.records import TIMINGS, Outcome, Request
from dynorig_perf.result import RequestCounts
from dynorig_perf.specs import GoodputSpec

PERCENTILES = (50, 95, 99)
_CHUNKING_MATTERS = 1.03
"""Below this ratio, as with the few tokens of a speculative step, TPOT stays comparable with AIPerf's own."""


class Answers:
    """The complete requests of a point."""

    def __init__(self, requests: Iterable[Request]) -> None:
        self._complete = [request for request in requests if request.outcome is Outcome.COMPLETE]
        self.output_tokens = sum(request.output_tokens for request in self._complete)
        self.slowest_seconds = max((request.e2e_ms or 0 for request in self._complete), default=0) / 1000
        self.in_one_piece = sum(request.tpot_ms == 0 for request in self._complete)
        self.tokens_per_chunk: float | None = None
        ratios = [(each.chunk_tpot_ms or each.tpot_ms) / each.tpot_ms for each in self._complete if each.tpot_ms]
        if ratios and median(ratios) > _CHUNKING_MATTERS:
            self.tokens_per_chunk = self.output_tokens / sum(request.chunks for request in self._complete)
            self._complete = [_with_a_full_first_chunk(request) for request in self._complete]

    def timing(self, name: str) -> list[float]:
        """The sorted values of one of `TIMINGS`."""
        values = (getattr(request, name) for request in self._complete)
        # An answer in one piece has a TPOT of 0 and no user rate. Left in, it would flatter the one and not the other.
        return sorted(value for value in values if value is not None and (value or name != "tpot_ms"))

    def metrics(self, seconds: float, gpus: int) -> dict[str, float]:
        found = {
            "output_tokens_per_second": self.output_tokens / seconds,
            "requests_per_second": len(self._complete) / seconds,
        }
        if gpus:
            found["output_tokens_per_second_per_gpu"] = found["output_tokens_per_second"] / gpus
        if input_tokens := sum(request.input_tokens for request in self._complete):
            found["prefill_tokens_per_second"] = input_tokens / seconds
            if cached := [each.cached_tokens for each in self._complete if each.cached_tokens is not None]:
                found["cache_hit_percent"] = 100 * sum(cached) / input_tokens
        for name in TIMINGS:
            if ordered := self.timing(name):
                found |= {f"{name}_p{percent}": percentile(ordered, percent) for percent in PERCENTILES}
        return found

    def goodput(self, spec: GoodputSpec, seconds: float, counts: RequestCounts) -> dict[str, float]:
        """Failed and cut requests count against the share. Those too long for the context could never be good."""
        good = sum(_is_good(request, spec) for request in self._complete)
        return {
            "goodput_requests_per_second": good / seconds,
            "good_percent": 100 * good / (counts.complete + counts.failed + counts.cut_short),
        }


def percentile(ordered: Sequence[float], percent: float) -> float:
    """Linear between the two nearest values, as in AIPerf."""
    position = (len(ordered) - 1) * percent / 100
    low, high = ordered[math.floor(position)], ordered[math.ceil(position)]
    return low + (high - low) * (position % 1)


def _with_a_full_first_chunk(request: Request) -> Request:
    tpot = request.chunk_tpot_ms
    return replace(request, tpot_ms=tpot, user_tokens_per_second=1000 / tpot) if tpot else request


def _is_good(request: Request, spec: GoodputSpec) -> bool:
    for name, limit in spec:
        value = getattr(request, name)
        one_token = name == "tpot_ms" and request.output_tokens == 1
        if limit is not None and not one_token and (value is None or value > limit):
            return False
    return True
