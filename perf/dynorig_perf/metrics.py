"""Computes a point's metrics from its complete requests."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from dynorig_perf.records import TIMINGS, Outcome, Request
from dynorig_perf.result import Metrics, RequestCounts
from dynorig_perf.specs import GoodputSpec
from dynorig_perf.streams import Untimed

PERCENTILES = (50, 95, 99)
_CORRECTION_MATTERS = 0.02
"""A smaller one, as for the few tokens of a speculative step, is not made, so that the figure stays AIPerf's own."""
_SPEEDS = ("user_tokens_per_second", "tpot_ms")


class Answers:
    """The complete requests of a point."""

    def __init__(self, requests: Iterable[Request]) -> None:
        self._complete = [request for request in requests if request.outcome is Outcome.COMPLETE]
        self.output_tokens = sum(request.output_tokens for request in self._complete)
        self.slowest_seconds = max((request.e2e_ms or 0 for request in self._complete), default=0) / 1000
        self._untimed = Counter(request.untimed for request in self._complete if request.untimed)
        self.untimed, self.in_one_piece = self._untimed.total(), self._untimed[Untimed.ONE_PIECE]
        self.tokens_per_chunk: float | None = None
        self._timed = [request for request in self._complete if request.tpot_ms]
        guessed = [each for each in self._timed if not each.observed and len(each.arrivals_ms) > 1]
        size = sum(each.output_tokens for each in guessed) / (sum(len(each.arrivals_ms) for each in guessed) or 1)
        if size >= 1.5 and self.timing("tpot_ms") and self._percentile("tpot_ms", 50) != self._aiperfs("tpot_ms", 50):
            self.tokens_per_chunk = size

    def timing(self, name: str) -> list[float]:
        """The sorted values of one of `TIMINGS`. Empty if most answers should have one and do not."""
        values = sorted(value for request in self._complete if (value := getattr(request, name)) is not None)
        lacking = self.untimed if name in _SPEEDS else len(self._complete) - len(values)
        return values if len(values) >= lacking else []

    def null_metrics(self, goodput: GoodputSpec | None) -> dict[str, str]:
        """By key in `result.json`, why the records cannot support a metric."""
        causes = " and ".join(f"{count:,} {cause.value}" for cause, count in self._untimed.most_common())
        no_speed = f"Of {len(self._complete):,} answers, {causes}." if causes else "No answer had a second token."
        reasons = {
            name: no_speed if name in _SPEEDS else "Most answers had no text."
            for name in TIMINGS
            if not self.timing(name)
        }
        found = {f"{name}_p{percent}": reason for name, reason in reasons.items() for percent in PERCENTILES}
        if goodput and self._good(goodput) is None:
            reason = reasons.get("tpot_ms") or reasons["ttft_ms"]
            found |= dict.fromkeys(("goodput_requests_per_second", "good_percent"), reason)
        return {Metrics.model_fields[name].alias or name: reason for name, reason in found.items()}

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
            if self.timing(name):
                found |= {f"{name}_p{percent}": self._percentile(name, percent) for percent in PERCENTILES}
        return found

    def goodput(self, spec: GoodputSpec, seconds: float, counts: RequestCounts) -> dict[str, float]:
        """Failed and cut requests count against the share. Those too long for the context could never be good."""
        if (good := self._good(spec)) is None:
            return {}
        return {
            "goodput_requests_per_second": good / seconds,
            "good_percent": 100 * good / (counts.complete + counts.failed + counts.cut_short),
        }

    def _percentile(self, name: str, percent: float) -> float:
        ours = percentile(self.timing(name), percent)
        theirs = self._aiperfs(name, percent) if name in _SPEEDS else ours
        return theirs if abs(theirs - ours) <= _CORRECTION_MATTERS * ours else ours

    def _aiperfs(self, speed: str, percent: float) -> float:
        tpots = (request.aiperf_tpot_ms or request.tpot_ms or 1 for request in self._timed)
        return percentile(sorted(tpot if speed == "tpot_ms" else 1000 / tpot for tpot in tpots), percent)

    def _good(self, spec: GoodputSpec) -> float | None:
        """The number of good requests. One that lacks a timing meets that limit as often as the others do."""
        limits = {name: limit for name, limit in spec if limit is not None}
        shares = {}
        for name, limit in limits.items():
            values = self.timing(name)
            if not values and (name != "tpot_ms" or self.untimed):
                return None
            shares[name] = sum(value <= limit for value in values) / (len(values) or 1)

        def chance(request: Request, name: str) -> float:
            if (value := getattr(request, name)) is not None:
                return float(value <= limits[name])
            return 1 if name == "tpot_ms" and request.output_tokens == 1 else shares[name]

        return sum(math.prod(chance(request, name) for name in limits) for request in self._complete)


def count_outcomes(requests: Sequence[Request], planned: int | None = None, hung: int = 0) -> RequestCounts:
    outcomes = Counter(request.outcome for request in requests)
    return RequestCounts(
        planned=max(planned or 0, len(requests) + hung),
        complete=outcomes[Outcome.COMPLETE],
        too_long=outcomes[Outcome.TOO_LONG],
        failed=outcomes[Outcome.FAILED] + hung,
        cut_short=outcomes[Outcome.CUT_SHORT],
    )


def percentile(ordered: Sequence[float], percent: float) -> float:
    """Linear between the two nearest values, as in AIPerf."""
    position = (len(ordered) - 1) * percent / 100
    low, high = ordered[math.floor(position)], ordered[math.ceil(position)]
    return low + (high - low) * (position % 1)
