"""What one line of an AIPerf export says about a request, and what its summary says about the run."""

import json
import math
import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from enum import Enum, auto
from itertools import accumulate
from typing import Any

from dynorig_perf.streams import Arrivals, Stream, Untimed, guess_sizes

_CLIENT_COUNT_SLACK_PERCENT = 10
"""Text that the client tokenizes again comes out several percent off the length that the server made."""
TIMINGS = {
    "user_tokens_per_second": "output_token_throughput_per_user",
    "ttft_ms": "time_to_first_token",
    "tpot_ms": "inter_token_latency",
    "e2e_ms": "request_latency",
}
"""From a field of `RequestRecord`, which is a metric's name without its percentile, to AIPerf's name."""

STREAM_ERROR = "with an error in the stream"

GOOD_ENDINGS = {"stop", "length", "tool_calls", "function_call", "eos", "eos_token", "stop_sequence", "end_turn"}
_NO_TEXT = "InvalidInferenceResultError"
_LATE_END = 1.01
_CONTEXT_EXCEEDED = re.compile(
    r"""type\W+context_length\b|context_length_exceeded|accepts at most [\d,]+ combined input"""  # Dynamo, OpenAI
    r"|maximum context length|context length is only"  # vLLM, SGLang, older Dynamo
    r"|longer than the maximum model length|cannot be greater than max_model_len"  # vLLM
    r"|longer than the model.{1,6}s context length|input length \(\d+ tokens\) exceeds the maximum allowed"  # SGLang
    r"|exceed_context_size|exceeds the available context size",  # llama.cpp
    re.IGNORECASE,
)


class RequestOutcome(Enum):
    COMPLETE = auto()
    TOO_LONG = auto()
    FAILED = auto()
    CUT_SHORT = auto()


@dataclass(frozen=True)
class ExportSummary:
    """What the run was told to do, and how it ended. AIPerf's own rates count broken streams, so none is read."""

    release: str | None = None
    model: str | None = None
    concurrency: int | None = None
    request_rate: float | None = None
    on_timestamps: bool = False
    planned: int | None = None
    sessions: int | None = None
    cap_seconds: float | None = None
    forced_length: bool = False
    output_tokens: float | None = None
    """The length asked of every answer. It is read only for early releases, whose records do not hold it."""
    lengths_known: bool = False
    """Whether the export shows how long each answer was asked to be."""
    server_counts: bool = False
    counts_chunks: bool = False
    """AIPerf knew the size of each first chunk, from `--per-chunk-usage`."""
    cancelled: bool = False
    records: int = 0
    seconds: float = 0
    """From the start of the run to its end."""
    answered_seconds: float | None = None
    """From the first start to the last token of the requests that had no error."""
    answered_tokens: float | None = None


@dataclass(frozen=True, slots=True)
class RequestRecord:
    outcome: RequestOutcome
    error: str = ""
    """Why it is not complete, such as the HTTP status or the client's exception."""
    message: str = ""
    """What the server or the client said about a failure."""
    id: int | None = None
    """A hash of what identifies the request."""
    number: int | None = None
    """Its place in the order of sending, from 0."""
    row: int | None = None
    """Its row in the workload's file, from 0, if that has no conversations."""
    opens_session: bool = True
    issued_ns: float = 0
    """When AIPerf decided to send it."""
    start_ns: float = 0
    end_ns: float = 0
    input_tokens: float = 0
    output_tokens: float = 0
    asked_tokens: float | None = None
    server_counted: bool = False
    """Whether `input_tokens` is the server's count."""
    prompt_bytes: int | None = None
    fewest_prompt_tokens: float = 0
    """No tokenizer makes fewer of the prompt that was sent."""
    summarized_tokens: float = 0
    """The output length that AIPerf adds to its summary, which may be the client's own count."""
    summarized_ms: float | None = None
    """The latency that AIPerf adds to its summary. None if it saw an error."""
    cached_tokens: float | None = None
    user_tokens_per_second: float | None = None
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    e2e_ms: float | None = None
    arrivals: Arrivals = field(default_factory=Arrivals)
    untimed: Untimed | None = None
    """Why an answer of several tokens has no TPOT and no user rate."""
    aiperf_tpot_ms: float | None = None
    observed: bool = False
    """Whether the record has what dynorig's hook adds: how the stream ended, and what was sent."""
    models: tuple[str, ...] = ()
    """The names under which the server answered."""


def parse_summary(document: dict[str, Any]) -> ExportSummary:
    config = document["input_config"]
    endpoint = config.get("endpoint") or {}
    phases = config.get("phases") or []
    measured = [phase for phase in phases if not phase.get("exclude_from_results") and "warmup" not in _labels(phase)]
    # Earlier releases of AIPerf have `loadgen` and `input` in place of `phases`.
    load, source = measured[-1] if measured else config.get("loadgen") or {}, config.get("input") or {}
    extra = dict(endpoint.get("extra") or source.get("extra") or {})
    nvext = extra.get("nvext")
    ignore_eos = extra.get("ignore_eos", nvext.get("ignore_eos") if isinstance(nvext, dict) else None)
    cap, rate = load.get("duration", load.get("benchmark_duration")), load.get("rate", load.get("request_rate"))
    start, end = document.get("start_time"), document.get("end_time")
    models = endpoint.get("model_names") or [item["name"] for item in (config.get("models") or {}).get("items", [])]

    prompt = {} if source.get("file") or source.get("public_dataset") else source.get("prompt") or {}
    lengths = {} if prompt.get("sequence_distribution") else prompt.get("output_tokens") or {}
    output_tokens = None if lengths.get("stddev") else _whole(lengths.get("mean"))

    def total(key: str) -> float | None:
        value = (document.get(key) or {}).get("avg")
        return None if value is None else _number(value)

    return ExportSummary(
        release=str(document.get("aiperf_version") or "") or None,
        model=", ".join(models) or None,
        concurrency=_whole(load.get("concurrency")),
        request_rate=_number(rate) if rate else None,
        on_timestamps=load.get("type") == "fixed_schedule" or bool(source.get("fixed_schedule")),
        planned=sum(_whole(phase.get("requests")) or 0 for phase in measured) or _whole(load.get("request_count")),
        sessions=_whole(load.get("sessions")),
        cap_seconds=_number(cap) if cap else None,
        forced_length=str(ignore_eos).lower() == "true",
        server_counts=bool(endpoint.get("use_server_token_count")),
        output_tokens=output_tokens,
        lengths_known=bool(output_tokens) or "osl_mismatch_diff_pct" in document,
        counts_chunks=bool(endpoint.get("per_chunk_usage")),
        cancelled=bool(document.get("was_cancelled")),
        records=int((total("request_count") or 0) + (total("error_request_count") or 0)),
        seconds=(datetime.fromisoformat(end) - datetime.fromisoformat(start)).total_seconds() if start and end else 0,
        answered_seconds=total("benchmark_duration"),
        answered_tokens=total("total_osl"),
    )


def parse_request(
    record: dict[str, Any], asked: ExportSummary, usage_expected: bool, silent_tokens: int
) -> RequestRecord:
    metadata, metrics, error = record["metadata"], record.get("metrics") or {}, record.get("error")
    seen = metadata.get("dynorig") or {}
    usage = seen.get("usage") or {}  # Only for an answer without text, of which AIPerf records nothing.

    def metric(name: str, *, signed: bool = False) -> float | None:
        value = metrics[name]["value"] if name in metrics else usage.get(name)
        return None if name not in metrics and value is None else _number(value, signed=signed)

    length, counted_prompt = metric("output_sequence_length"), metric("usage_prompt_tokens")
    prompt, cached = counted_prompt or metric("input_sequence_length") or 0, metric("usage_prompt_cache_read_tokens")
    if cached and prompt and cached > prompt:
        raise ValueError(f"{cached:,.0f} cached tokens in a prompt of {prompt:,.0f}")
    mismatch = metric("osl_mismatch_diff_pct", signed=True)
    wanted = _whole(seen.get("asked_tokens")) or _asked_tokens(length, mismatch, asked)
    gaps = metrics["inter_chunk_latency"]["value"] if "inter_chunk_latency" in metrics else []
    timings = {ours: metric(theirs) for ours, theirs in TIMINGS.items()}
    ttft, thought = timings["ttft_ms"], metric("usage_reasoning_tokens") or 0
    arrivals = array("d", () if ttft is None else accumulate(gaps, initial=ttft))
    if arrivals and _number(arrivals[-1]) and min(gaps, default=0) < 0:
        raise ValueError("a chunk arrived before the one before it")

    counted = metric("usage_completion_tokens")
    if counted is not None and thought:  # Some servers count the reasoning apart.
        whole = counted + thought
        fills_limit = whole == wanted and seen.get("finish_reason") != "stop"
        if thought > counted or fills_limit or whole == (metric("usage_total_tokens") or 0) - prompt:
            counted = whole
    start, number = _number(metadata["request_start_ns"]), _whole(metadata.get("session_num"))
    identity = metadata.get("x_request_id") or (number is not None and (number, metadata.get("turn_index")))
    row = re.fullmatch(r"session_(\d{1,12})", str(metadata.get("conversation_id")))
    request = RequestRecord(
        outcome=RequestOutcome.COMPLETE,
        id=hash(identity) if identity else None,
        number=number,
        row=int(row[1]) if row else None,
        opens_session=not metadata.get("turn_index"),
        issued_ns=_number(metadata.get("credit_issued_ns") or start),
        start_ns=start,
        end_ns=_number(metadata["request_end_ns"]),
        input_tokens=prompt,
        output_tokens=counted or length or 0,
        asked_tokens=wanted,
        server_counted=bool(counted_prompt),
        prompt_bytes=_whole(seen.get("prompt_bytes")),
        fewest_prompt_tokens=_number(seen.get("fewest_prompt_tokens", 0)),
        summarized_tokens=length or 0,
        summarized_ms=None if error is not None else timings["e2e_ms"] or 0,
        cached_tokens=cached,
        user_tokens_per_second=timings["user_tokens_per_second"],
        ttft_ms=ttft,
        tpot_ms=timings["tpot_ms"],
        aiperf_tpot_ms=timings["tpot_ms"],
        e2e_ms=timings["e2e_ms"],
        arrivals=Arrivals(arrivals),
        observed=bool(seen),
        models=tuple(str(name) for name in seen.get("models", ())),
    )
    if failure := _failure(error, seen, streamed=bool(arrivals), counted=bool(counted)):
        return replace(request, outcome=failure[0], error=failure[1][:80], message=error_line(failure[2]))
    if metadata.get("was_cancelled") or not request.output_tokens or (usage_expected and counted is None):
        return replace(request, outcome=RequestOutcome.CUT_SHORT, error="ended without a token count")
    exact = counted is not None or asked.server_counts
    if reason := _cut_short(request, seen, forced=asked.forced_length, exact=exact):
        return replace(request, outcome=RequestOutcome.CUT_SHORT, error=reason[:80])
    if seen and wanted and exact and request.output_tokens - thought > 1.05 * wanted + 8:
        message = f"{request.output_tokens:,.0f} tokens for a limit of {wanted:,.0f}"
        return replace(request, outcome=RequestOutcome.FAILED, error="longer than asked", message=message)
    if asked.counts_chunks and request.tpot_ms:
        return request
    # Without the hook, reasoning is known to have been streamed if it came before the answer's first token.
    streamed = seen.get("reasoning", metric("time_to_first_output_token") != ttft)
    hidden = 0 if streamed else thought
    return _timed(request, arrivals, seen, hidden, 0 if hidden else silent_tokens)


def error_line(body: str) -> str:
    """The start of an error body's sentence, on one line."""
    return " ".join(server_message(body).split())[:200]


def server_message(body: str) -> str:
    """The sentence inside an error body, in any of the shapes that OpenAI-compatible servers use, or else the body."""
    try:
        found = json.loads(body)
    except (ValueError, RecursionError):
        return body
    while isinstance(found, dict):
        found = found.get("message") or found.get("detail") or found.get("error")
    return found if isinstance(found, str) else body


def _failure(
    error: Any, seen: dict[str, Any], *, streamed: bool, counted: bool
) -> tuple[RequestOutcome, str, str] | None:
    """The outcome, cause and message of a request that had an error."""
    if seen.get("error"):
        cause, message = STREAM_ERROR, str(seen["error"])
    elif error is not None and not (counted and error.get("type") == _NO_TEXT):
        code, message = error.get("code"), str(error.get("message", ""))
        cause = " ".join(str(part) for part in (code and f"HTTP {code}", error.get("type")) if part) or "error"
    else:
        return None
    return (
        RequestOutcome.TOO_LONG if _CONTEXT_EXCEEDED.search(message) and not streamed else RequestOutcome.FAILED,
        cause,
        message,
    )


def _cut_short(request: RequestRecord, seen: dict[str, Any], *, forced: bool, exact: bool) -> str | None:
    """Why an answer without an error is not whole. `exact` says that the server counted it."""
    wanted, ending = request.asked_tokens or 0, str(seen.get("finish_reason") or "").lower()
    missing = wanted - request.output_tokens
    if ending and ending not in GOOD_ENDINGS:
        return f"ended with the finish reason {ending!r}"
    if seen and not ending:
        return "ended without a finish reason"
    if forced and missing > (0 if exact else max(2, wanted * _CLIENT_COUNT_SLACK_PERCENT / 100)):
        return "ended before the forced length"
    return None


def _timed(
    request: RequestRecord, arrivals: Sequence[float], seen: dict[str, Any], hidden: float, silent_tokens: int
) -> RequestRecord:
    """Replaces AIPerf's TPOT, user rate and latency where the stream shows them to be wrong."""
    tokens = request.output_tokens
    finish_ms = _number(seen.get("finish_ms") or max(0, request.end_ns - request.start_ns) / 1e6)
    if not arrivals:
        return replace(request, e2e_ms=request.e2e_ms or finish_ms, untimed=Untimed.UNSEEN)
    if tokens <= 1 or (len(arrivals) == 1 and request.tpot_ms):  # The second is an export without the chunks' times.
        return request
    sizes = [max(1, _number(size)) for size in seen.get("sizes", ())]
    empty_ms = [_number(at) for at in seen.get("empty_ms", ())]
    if hidden and max(len(arrivals), sum(sizes) / 2) <= tokens - hidden:  # Otherwise it is part of the text.
        tokens, empty_ms = tokens - hidden, [at for at in empty_ms if at > arrivals[0]]
    if len(sizes) != len(arrivals):
        sizes = guess_sizes(arrivals, tokens)
    stream = Stream(tokens, arrivals, sizes, empty_ms, finish_ms, silent_tokens)
    if stream.last_token_ms > _LATE_END * (request.e2e_ms or 0):
        request = replace(request, e2e_ms=stream.last_token_ms)
    tpot = stream.tpot_ms()
    if isinstance(tpot, Untimed):
        return replace(request, tpot_ms=None, user_tokens_per_second=None, untimed=tpot)
    return replace(request, tpot_ms=tpot, user_tokens_per_second=1000 / tpot)


def _labels(phase: dict[str, Any]) -> tuple[object, object]:
    return phase.get("name"), phase.get("kind")


def _asked_tokens(length: float | None, mismatch_percent: float | None, asked: ExportSummary) -> float | None:
    """AIPerf's records hold the asked length only as their distance from it."""
    if mismatch_percent is None or not length:
        return asked.output_tokens
    return round(length / (1 + mismatch_percent / 100)) if mismatch_percent > -100 else math.inf


def _number(value: Any, *, signed: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError(f"{value!r} is not a number")
    if abs(value) > 1e20 or (value < 0 and not signed):
        raise ValueError(f"{value!r} is out of range")
    return value


def _whole(value: Any) -> int | None:
    return None if value is None else int(_number(value))
