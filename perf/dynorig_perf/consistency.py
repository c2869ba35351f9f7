"""Checks that an export's records agree with each other, with their summary and with the prompts that were planned."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

from dynorig_perf.errors import InputError
from dynorig_perf.export import COPY_AGAIN
from dynorig_perf.records import ExportSummary, RequestOutcome, RequestRecord
from dynorig_perf.workloads import LONG_TEMPLATE_TOKENS

_CLOCK_SLACK_SECONDS = 0.05
_IDLE_SECONDS = 5
_CLOCK_JUMPED = "The client's clock jumped, or the records were edited. Repeat the run."
_SHORTEST_WINDOW = 256
_FEWEST_FOR_A_PATTERN = 3


def require_one_run(path: Path, requests: Sequence[RequestRecord], summary: ExportSummary | None) -> None:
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


def clock_problem(requests: Sequence[RequestRecord], summary: ExportSummary) -> str | None:
    """Why the timestamps are not those of one steady clock, if they are not. Every rate depends on them."""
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


def count_hung(requests: Sequence[RequestRecord], patience_seconds: float) -> int:
    """The requests that left no record although they were sent this long before the last one ended.

    AIPerf numbers requests as it sends them, so a missing number was sent before the next recorded one.
    """
    too_early = max(request.end_ns for request in requests) - patience_seconds * 1e9
    early = [number for number, request in _by_number(requests).items() if request.issued_ns <= too_early]
    return early[-1] + 1 - len(early) if early else 0


def span_seconds(requests: Sequence[RequestRecord]) -> float:
    return max(0, max(request.end_ns for request in requests) - min(request.start_ns for request in requests)) / 1e9


@dataclass(frozen=True)
class PromptPlan:
    """What a run knows about its prompts, and an export does not."""

    context_length: int | None = None
    tokens: int | None = None
    """The length of every prompt, if they are generated at one length."""
    tokens_by_row: Mapping[int, int] = field(default_factory=dict)
    """The lengths of a trace's prompts."""

    def length(self, request: RequestRecord) -> int | None:
        return self.tokens or (None if request.row is None else self.tokens_by_row.get(request.row))


def check_prompts(requests: Sequence[RequestRecord], plan: PromptPlan) -> list[RequestRecord]:
    """Fails each request whose prompt the server truncated, or rejected as too long although it fits.

    A row clearly fits if the context holds it with its answer and a template. A chat's length is only estimated from
    its size, so it must fit in half. A prompt was truncated if the server counted 5% fewer tokens than it has words or,
    where the plan can be trusted, than were planned.
    """
    counted = [request for request in requests if request.outcome is RequestOutcome.COMPLETE and request.server_counted]
    lengths = [(length, request.input_tokens) for request in counted if (length := plan.length(request))]
    same_tokenizer, window = _tokenizers_agree(lengths), _window(lengths)
    # Whatever the server says of its context, it has room for the longest request that it answered.
    context = plan.context_length or max((each.input_tokens + each.output_tokens for each in counted), default=0)
    sized = [request for request in counted if request.prompt_bytes]
    tokens_per_byte = sum(each.input_tokens for each in sized) / (sum(each.prompt_bytes or 0 for each in sized) or 1)

    def checked(request: RequestRecord) -> RequestRecord:
        planned, estimate = plan.length(request), tokens_per_byte * (request.prompt_bytes or 0)
        if request.outcome is RequestOutcome.TOO_LONG:
            # The plan is in the client's tokens. Unless the server's are the same, it is one more estimate.
            most = max(planned, 0 if same_tokenizer else 1.1 * estimate) if planned else 0
            asked = request.asked_tokens or 0
            needed = most + asked + LONG_TEMPLATE_TOKENS if planned else 2 * (estimate + asked)
            if (planned or estimate) and needed <= context:
                error = f"rejected as too long although it fits a context of {context:,.0f} tokens"
                return replace(request, outcome=RequestOutcome.FAILED, error=error)
        elif request.outcome is RequestOutcome.COMPLETE and request.server_counted:
            sent = request.fewest_prompt_tokens
            if planned and (same_tokenizer or request.input_tokens == window):
                sent = max(sent, planned)
            if request.input_tokens < 0.95 * sent - 8:
                message = f"the server counted {request.input_tokens:,.0f} tokens of at least {sent:,.0f}"
                return replace(request, outcome=RequestOutcome.FAILED, error="with a truncated prompt", message=message)
        return request

    return [checked(request) for request in requests]


def _summarized(requests: Sequence[RequestRecord], summary: ExportSummary) -> list[RequestRecord]:
    """Those without an error that the summary covers. Requests that end after a time cap can be missing from it."""
    covered = sorted(requests, key=lambda request: request.end_ns)[: summary.records]
    return [request for request in covered if request.summarized_ms is not None]


def _by_number(requests: Sequence[RequestRecord]) -> dict[int, RequestRecord]:
    """In the order of sending. Empty if the numbers do not give it, as when each of several phases starts at 0."""
    numbered = {request.number: request for request in requests if request.number is not None}
    return dict(sorted(numbered.items())) if len(numbered) == len(requests) else {}


def _longest_idle_seconds(requests: Sequence[RequestRecord]) -> float:
    ordered = sorted(requests, key=lambda request: request.start_ns)
    busy_until, idle = ordered[0].end_ns, 0.0
    for request in ordered:
        idle, busy_until = max(idle, request.start_ns - busy_until), max(busy_until, request.end_ns)
    return idle / 1e9


def _tokenizers_agree(lengths: Sequence[tuple[int, float]]) -> bool:
    """With the client's tokenizer, the server counts the planned length and a template of one size."""
    added = Counter(counted - planned for planned, counted in lengths if planned >= _SHORTEST_WINDOW)
    alike = max((added[size] + added[size + 1] for size in list(added) if size >= 0), default=0)
    return alike >= max(_FEWEST_FOR_A_PATTERN, added.total() / 2)


def _window(lengths: Sequence[tuple[int, float]]) -> float | None:
    """The one count that all prompts from some length on were given. Another tokenizer would vary."""
    window = max((counted for _, counted in lengths), default=0)
    shortest = min((planned for planned, counted in lengths if counted == window), default=0)
    longer = [counted for planned, counted in lengths if planned >= shortest]
    is_flat = len(longer) >= _FEWEST_FOR_A_PATTERN and min(longer) == window
    return window if is_flat and window >= _SHORTEST_WINDOW else None
