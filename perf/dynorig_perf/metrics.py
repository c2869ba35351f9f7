"""Computes a point's metrics from its complete requests, over all of it or over a part."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dynorig_perf.records import TIMINGS, RequestOutcome, RequestRecord
from dynorig_perf.repeats import stored_name
from dynorig_perf.result import LoadedMetrics, RequestCounts
from dynorig_perf.specs import GoodputSpec
from dynorig_perf.streams import Untimed

RATES = (
    "output_tokens_per_second",
    "output_tokens_per_second_per_gpu",
    "prefill_tokens_per_second",
    "requests_per_second",
    "goodput_requests_per_second",
)

PERCENTILES = (50, 95, 99)
_CORRECTION_MATTERS = 0.02
"""A smaller one, as for the few tokens of a speculative step, is not made, so that the figure stays AIPerf's own."""
_SPEEDS = ("user_tokens_per_second", "tpot_ms")
_RAMP_SHARE = 0.2
_FEWEST_LOADED = 10
_STEADY_LATENCIES = 5
_STEADY_DRIFT = 0.1


class CompletedRequests:
    """The complete requests of a point."""

    def __init__(self, requests: Iterable[RequestRecord]) -> None:
        self._complete = [request for request in requests if request.outcome is RequestOutcome.COMPLETE]
        self.output_tokens = sum(request.output_tokens for request in self._complete)
        self.slowest_seconds = max((request.e2e_ms or 0 for request in self._complete), default=0) / 1000
        self._untimed = Counter(request.untimed for request in self._complete if request.untimed)
        self.untimed, self.in_one_piece = self._untimed.total(), self._untimed[Untimed.ONE_PIECE]
        self.tokens_per_chunk: float | None = None
        self._timed = [request for request in self._complete if request.tpot_ms]
        guessed = [each for each in self._timed if not each.observed and each.arrivals.chunks > 1]
        size = sum(each.output_tokens for each in guessed) / (sum(each.arrivals.chunks for each in guessed) or 1)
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
        return {stored_name(name): reason for name, reason in found.items()}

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

        def chance(request: RequestRecord, name: str) -> float:
            if (value := getattr(request, name)) is not None:
                return float(value <= limits[name])
            return 1 if name == "tpot_ms" and request.output_tokens == 1 else shares[name]

        return sum(math.prod(chance(request, name) for name in limits) for request in self._complete)


def count_outcomes(requests: Sequence[RequestRecord], planned: int | None = None, hung: int = 0) -> RequestCounts:
    outcomes = Counter(request.outcome for request in requests)
    return RequestCounts(
        planned=max(planned or 0, len(requests) + hung),
        complete=outcomes[RequestOutcome.COMPLETE],
        too_long=outcomes[RequestOutcome.TOO_LONG],
        failed=outcomes[RequestOutcome.FAILED] + hung,
        cut_short=outcomes[RequestOutcome.CUT_SHORT],
    )


def percentile(ordered: Sequence[float], percent: float) -> float:
    """Linear between the two nearest values, as in AIPerf."""
    position = (len(ordered) - 1) * percent / 100
    low, high = ordered[math.floor(position)], ordered[math.ceil(position)]
    return low + (high - low) * (position % 1)


class Window(NamedTuple):
    start_ns: float
    end_ns: float

    @property
    def seconds(self) -> float:
        return (self.end_ns - self.start_ns) / 1e9


def rates_within(
    window: Window, requests: Sequence[RequestRecord], gpus: int, good_percent: float | None
) -> dict[str, float]:
    """Counts what was streamed in the window. An answer that spans its edge counts by the share that was inside."""
    complete = [request for request in requests if request.outcome is RequestOutcome.COMPLETE]
    shares = [(each, _streamed(each, window.end_ns) - _streamed(each, window.start_ns)) for each in complete]
    read = [each for each in complete if window.start_ns < each.start_ns + (each.ttft_ms or 0) * 1e6 <= window.end_ns]
    totals = {
        "output_tokens_per_second": sum(each.output_tokens * share for each, share in shares),
        "requests_per_second": sum(share for _, share in shares),
    }
    if gpus:
        totals["output_tokens_per_second_per_gpu"] = totals["output_tokens_per_second"] / gpus
    if any(each.input_tokens for each in complete):
        totals["prefill_tokens_per_second"] = sum(each.input_tokens for each in read)
    if good_percent is not None and complete:
        judged = sum(request.outcome is not RequestOutcome.TOO_LONG for request in requests)
        totals["goodput_requests_per_second"] = (
            totals["requests_per_second"] * good_percent / 100 * judged / len(complete)
        )
    return {name: total / window.seconds for name, total in totals.items()}


def cut_off_share(window: Window, requests: Sequence[RequestRecord]) -> float:
    """The share of the window's request time that went to requests which AIPerf cancelled, and did not record.

    It numbers requests as it sends them, so a missing number was sent before the next recorded one.
    """
    starts = {request.number: request.start_ns for request in requests if request.number is not None}
    lost, expected = 0.0, 0
    for number, start_ns in sorted(starts.items()) if len(starts) == len(requests) else ():
        lost, expected = lost + (number - expected) * max(0, window.end_ns - start_ns), number + 1
    kept = sum(max(0, min(request.end_ns, window.end_ns) - request.start_ns) for request in requests)
    return lost / (lost + kept) if lost else 0


def loaded_window(requests: Sequence[RequestRecord]) -> Window:
    """From a fifth of the sending time to the start of the last conversation."""
    first = min(request.start_ns for request in requests)
    last = max((request.start_ns for request in requests if request.opens_session), default=first)
    return Window(first + _RAMP_SHARE * (last - first), last)


def loaded_metrics(
    requests: Sequence[RequestRecord], gpus: int, goodput: GoodputSpec | None, *, overloaded: bool
) -> LoadedMetrics | None:
    """The metrics of the loaded window. None if that holds too little."""
    window = loaded_window(requests)
    sent = [request for request in requests if window.start_ns <= request.start_ns <= window.end_ns]
    latencies = sorted((each.e2e_ms or 0) / 1000 for each in sent if each.outcome is RequestOutcome.COMPLETE)
    if len(latencies) < _FEWEST_LOADED or window.seconds <= percentile(latencies, 50):
        return None
    answers = CompletedRequests(sent)
    metrics = answers.metrics(window.seconds, gpus)
    if goodput:
        metrics |= answers.goodput(goodput, window.seconds, count_outcomes(sent))
    metrics |= rates_within(window, requests, gpus, metrics.get("good_percent"))
    middle = (window.start_ns + window.end_ns) / 2
    early, late = (
        rates_within(half, requests, gpus, None)["output_tokens_per_second"]
        for half in (Window(window.start_ns, middle), Window(middle, window.end_ns))
    )
    is_level = abs(late - early) <= _STEADY_DRIFT * (early + late) / 2
    is_long = window.seconds >= _STEADY_LATENCIES * percentile(latencies, 99)
    steady = is_level and is_long and not overloaded
    return LoadedMetrics.model_validate(metrics | {"steady": steady, "duration_seconds": window.seconds})


def _streamed(request: RequestRecord, at_ns: float) -> float:
    """The share of an answer's tokens that had been generated by then."""
    at_ms, arrivals = (at_ns - request.start_ns) / 1e6, request.arrivals
    if arrivals.chunks > 1 and not request.untimed and arrivals.last_ms >= 0.98 * (request.e2e_ms or 0):
        return arrivals.share_by(at_ms)
    # Tokens that were held back or not streamed are spread evenly.
    first_ms, last_ms = 0 if request.untimed else request.ttft_ms or 0, request.e2e_ms or 0
    return 1 if at_ms >= last_ms else max(0, at_ms - first_ms) / max(last_ms - first_ms, 1e-9)
