"""Judges an open-loop point: did the client keep to its schedule, and did the server keep up with it?"""

import math
from bisect import bisect
from collections.abc import Sequence
from statistics import median

from dynorig_perf.records import ExportSummary, RequestOutcome, RequestRecord
from dynorig_perf.significance import FEW_ARRIVALS

_LATE_SECONDS = 1
_LATE_PERCENT = 5
_SCHEDULE_SLACK = 1.02
_CHANCE_DEVIATIONS = 4.3
"""Poisson arrivals take longer than this many standard deviations about once in 100,000 points."""
_FEWEST_FOR_A_TREND = 12
_FEWEST_FOR_A_SPEED = 5
_BACKLOG_SHARE = 0.05
_BEHIND = "The client fell behind its schedule"
_MORE_CPU = "Give it more CPUs or `benchmark.processes`, or lower the rate."


def achieved_rate(requests: Sequence[RequestRecord]) -> float | None:
    """The requests sent per second, from the first to the last."""
    seconds = _sending_seconds(requests)
    return (len(requests) - 1) / seconds if seconds else None


def late_sending(requests: Sequence[RequestRecord]) -> str | None:
    """How many requests left long after AIPerf had decided to send them, if more than a few did."""
    late = sum(request.start_ns - request.issued_ns > _LATE_SECONDS * 1e9 for request in requests)
    if late * 100 > _LATE_PERCENT * len(requests):
        return f"{late:,} of {len(requests):,} requests left over {_LATE_SECONDS} s late"
    return None


def schedule_problem(
    requests: Sequence[RequestRecord], asked: ExportSummary, scheduled_seconds: float | None
) -> str | None:
    """How the client fell behind, if it did. `scheduled_seconds` spans a trace's first turns."""
    if late := late_sending(requests):
        return f"{_BEHIND}: {late}. {_MORE_CPU}"
    openers = [request for request in requests if request.opens_session]
    if len(openers) < 2:
        return None
    seconds = _sending_seconds(openers)
    if scheduled_seconds is not None and seconds > scheduled_seconds * _SCHEDULE_SLACK + _LATE_SECONDS:
        return f"{_BEHIND}: it took {seconds:,.1f} s to send what was due in {scheduled_seconds:,.1f} s. {_MORE_CPU}"
    # When it is late, AIPerf moves the rest of the schedule back, so only the overall rate shows it.
    numbers = [request.number for request in requests if request.number is not None]
    intervals = max(len(requests) - 1, max(numbers, default=0) - min(numbers, default=0))
    if (
        asked.request_rate
        and len(openers) == len(requests)
        and seconds > _slowest_by_chance(intervals, asked.request_rate)
    ):
        remedy = (
            f"Its concurrency limit of {asked.concurrency} may have held it back." if asked.concurrency else _MORE_CPU
        )
        return f"{_BEHIND}: it sent {intervals / seconds:,.3g} req/s of the {asked.request_rate:,g} offered. {remedy}"
    return None


def is_overloaded(requests: Sequence[RequestRecord]) -> bool:
    """Whether the server fell further and further behind, by queueing requests or by slowing all of them down."""
    complete = sorted(
        (each for each in requests if each.outcome is RequestOutcome.COMPLETE), key=lambda each: each.start_ns
    )
    return len(complete) >= _FEWEST_FOR_A_TREND and (_waits_grow(complete) or _backlog_grows(complete))


def _backlog_grows(complete: Sequence[RequestRecord]) -> bool:
    """Whether the requests in flight grew through the whole point.

    They also grow while a healthy server fills up, so those that would be in flight at its first speed are left out.
    """
    timed = [(each, each.ttft_ms or 0, max(1, each.output_tokens - 1)) for each in complete]
    early = timed[: max(_FEWEST_FOR_A_SPEED, len(timed) // 50)]
    wait_ms = median(wait for _, wait, _ in early)
    token_ms = median(((each.e2e_ms or 0) - wait) / tokens for each, wait, tokens in early)
    ends = sorted(each.start_ns + (each.e2e_ms or 0) * 1e6 for each in complete)
    if len(complete) >= FEW_ARRIVALS and bisect(ends, complete[-1].start_ns) * 2 < len(complete):
        return True  # Most were still in flight at the last arrival. No first speed is left to compare with.
    unhindered_ends = sorted(each.start_ns + (wait_ms + token_ms * tokens) * 1e6 for each, _, tokens in timed)
    backlog = [bisect(unhindered_ends, each.start_ns) - bisect(ends, each.start_ns) for each in complete]
    first, middle, last = _thirds(backlog)
    # Near its capacity, a server's backlog wanders by about the square root of the arrivals.
    return first < middle < last and last - first > max(len(complete) * _BACKLOG_SHARE, math.sqrt(len(complete)))


def _thirds(values: Sequence[float]) -> tuple[float, float, float]:
    third = len(values) // 3
    return median(values[:third]), median(values[third:-third]), median(values[-third:])


def _waits_grow(complete: Sequence[RequestRecord]) -> bool:
    """Whether the wait for a first token grew through the whole point, by more than a burst of arrivals explains."""
    waits = [(each.ttft_ms if each.ttft_ms is not None else each.e2e_ms or 0) / 1000 for each in complete]
    first, middle, last = _thirds(waits)
    # A passing burst delays a request by about the time that another takes to finish.
    decoding = median((each.e2e_ms or 0) / 1000 - wait for each, wait in zip(complete, waits, strict=True))
    return first < middle < last and last - first > max(first / 2, decoding, _sending_seconds(complete) / 100)


def _sending_seconds(requests: Sequence[RequestRecord]) -> float:
    starts = [request.start_ns for request in requests]
    return (max(starts) - min(starts)) / 1e9


def _slowest_by_chance(intervals: int, rate: float) -> float:
    """The sum of exponential intervals is gamma distributed. This is its quantile by the Wilson-Hilferty formula."""
    factor = (1 - 1 / (9 * intervals) + _CHANCE_DEVIATIONS / (3 * math.sqrt(intervals))) ** 3
    return intervals / rate * factor * _SCHEDULE_SLACK
