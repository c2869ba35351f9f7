"""Checks that an export's records agree with each other and with their summary, and finds requests that left none."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from dynorig_perf.errors import InputError
from dynorig_perf.export import COPY_AGAIN
from dynorig_perf.records import Request, Summary

_CLOCK_SLACK_SECONDS = 0.05
_IDLE_SECONDS = 5
_CLOCK_JUMPED = "The client's clock jumped, or the records were edited. Repeat the run."


def require_one_run(path: Path, requests: Sequence[Request], summary: Summary | None) -> None:
    """Raises InputError unless the records are those that the summary counts, each of them once."""
    ids = [request.id for request in requests if request.id is not None]
    if repeated := len(ids) - len(set(ids)):
        raise InputError(f"{path} has {repeated:,} duplicate records, so they are not of one run. {COPY_AGAIN}")
    if summary is None or summary.cancelled:
        return
    counts = f"{len(requests):,} records and the summary counts {summary.records:,}"
    if len(requests) < summary.records:
        raise InputError(f"{path} is truncated: it has {counts}. {COPY_AGAIN}")
    if len(requests) > summary.records and (summary.cap_seconds is None or not summary.records):
        raise InputError(f"{path} has {counts}, so they are not of one run. {COPY_AGAIN}")
    tokens = sum(request.summarized_tokens for request in _summarized(requests, summary))
    if summary.answered_tokens is not None and abs(tokens - summary.answered_tokens) > 0.5:
        raise InputError(
            f"{path} has {tokens:,.0f} output tokens and the summary counts {summary.answered_tokens:,.0f}, "
            f"so they are not of one run. {COPY_AGAIN}"
        )


def clock_problem(requests: Sequence[Request], summary: Summary) -> str | None:
    """Every rate is divided by the records' span, so their timestamps must be those of one steady clock."""
    slack = _CLOCK_SLACK_SECONDS + span_seconds(requests) / 1000
    if answered := _summarized(requests, summary):
        last_token = max(request.start_ns + (request.summarized_ms or 0) * 1e6 for request in answered)
        seconds = (last_token - min(request.start_ns for request in answered)) / 1e9
        if summary.answered_seconds is not None and abs(seconds - summary.answered_seconds) > slack:
            said = f"The records span {seconds:,.1f} s, but the summary says {summary.answered_seconds:,.1f} s."
            return f"{said} {_CLOCK_JUMPED}"
    if len(requests) == summary.records and 0 < summary.seconds < span_seconds(requests) - slack:
        return f"The records span {span_seconds(requests):,.1f} s of a {summary.seconds:,.1f} s run. {_CLOCK_JUMPED}"
    steps_back = [earlier.issued_ns - later.issued_ns for earlier, later in pairwise(_by_number(requests).values())]
    steps_back += [request.start_ns + (request.e2e_ms or 0) * 1e6 - request.end_ns for request in requests]
    if (back := max(steps_back) / 1e9) > slack:
        return f"The records' timestamps go back by {back:,.1f} s. {_CLOCK_JUMPED}"
    # Only in a closed loop without think time is some request always in flight.
    closed_loop = summary.concurrency and not summary.request_rate and not summary.on_timestamps
    idle = _longest_idle_seconds(requests) if closed_loop and all(each.opens_session for each in requests) else 0
    if idle > max(_IDLE_SECONDS, span_seconds(requests) / 50):
        return f"No request was in flight for {idle:,.0f} s. The client was suspended, or its clock jumped."
    return None


def count_hung(requests: Sequence[Request], patience_seconds: float) -> int:
    """The requests that left no record although they were sent this long before the last one ended.

    AIPerf numbers requests as it sends them, so a missing number was sent before the next recorded one.
    """
    too_early = max(request.end_ns for request in requests) - patience_seconds * 1e9
    early = [number for number, request in _by_number(requests).items() if request.issued_ns <= too_early]
    return early[-1] + 1 - len(early) if early else 0


def span_seconds(requests: Sequence[Request]) -> float:
    return max(0, max(request.end_ns for request in requests) - min(request.start_ns for request in requests)) / 1e9


def _summarized(requests: Sequence[Request], summary: Summary) -> list[Request]:
    """Those without an error that the summary covers. Requests that end after a time cap can be missing from it."""
    covered = sorted(requests, key=lambda request: request.end_ns)[: summary.records]
    return [request for request in covered if request.summarized_ms is not None]


def _by_number(requests: Sequence[Request]) -> dict[int, Request]:
    """In the order of sending. Empty if the numbers do not give it, as when each of several phases starts at 0."""
    numbered = {request.number: request for request in requests if request.number is not None}
    return dict(sorted(numbered.items())) if len(numbered) == len(requests) else {}


def _longest_idle_seconds(requests: Sequence[Request]) -> float:
    ordered = sorted(requests, key=lambda request: request.start_ns)
    busy_until, idle = ordered[0].end_ns, 0.0
    for request in ordered:
        idle, busy_until = max(idle, request.start_ns - busy_until), max(busy_until, request.end_ns)
    return idle / 1e9
