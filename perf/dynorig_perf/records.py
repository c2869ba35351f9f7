"""What one line of an AIPerf export says about a request, and what its summary says about the run."""

import json
import math
import re
from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto
from typing import Any

CLIENT_COUNT_SLACK_PERCENT = 10
"""Text that the client tokenizes again comes out several percent off the length that the server made."""
TIMINGS = {
    "user_tokens_per_second": "output_token_throughput_per_user",
    "ttft_ms": "time_to_first_token",
    "tpot_ms": "inter_token_latency",
    "e2e_ms": "request_latency",
}
"""From a field of `Request`, which is a metric's name without its percentile, to AIPerf's name."""

_CONTEXT_EXCEEDED = re.compile(
    r"""type\W+context_length\b|context_length_exceeded|accepts at most [\d,]+ combined input"""  # Dynamo, OpenAI
    r"|maximum context length|context length is only"  # vLLM, SGLang, older Dynamo
    r"|longer than the maximum model length|cannot be greater than max_model_len"  # vLLM
    r"|longer than the model.{1,6}s context length|input length \(\d+ tokens\) exceeds the maximum allowed"  # SGLang
    r"|exceed_context_size|exceeds the available context size",  # llama.cpp
    re.IGNORECASE,
)


class Outcome(Enum):
    COMPLETE = auto()
    TOO_LONG = auto()
    FAILED = auto()
    CUT_SHORT = auto()


@dataclass(frozen=True)
class Summary:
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
class Request:
    outcome: Outcome
    error: str = ""
    """The HTTP status or the client's exception."""
    message: str = ""
    """What the server or the client said about a failure."""
    id: int | None = None
    """A hash of what identifies the request."""
    number: int | None = None
    """Its place in the order of sending, from 0."""
    opens_session: bool = True
    issued_ns: float = 0
    """When AIPerf decided to send it."""
    start_ns: float = 0
    end_ns: float = 0
    input_tokens: float = 0
    output_tokens: float = 0
    summarized_tokens: float = 0
    """The output length that AIPerf adds to its summary, which may be the client's own count."""
    cached_tokens: float | None = None
    user_tokens_per_second: float | None = None
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    e2e_ms: float | None = None
    chunks: int = 0
    chunk_tpot_ms: float | None = None
    """The TPOT if the first chunk held as many tokens as the others. None unless that is possible."""


def parse_summary(document: dict[str, Any]) -> Summary:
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

    return Summary(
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


def parse_request(record: dict[str, Any], asked: Summary, usage_expected: bool) -> Request:
    metadata, metrics, error = record["metadata"], record.get("metrics") or {}, record.get("error")

    def metric(name: str, *, signed: bool = False) -> float | None:
        return _number(metrics[name]["value"], signed=signed) if name in metrics else None

    length, usage = metric("output_sequence_length"), metric("usage_completion_tokens")
    reason = message = ""
    if error is not None:
        code, message = error.get("code"), str(error.get("message", ""))
        reason = " ".join(str(part) for part in (code and f"HTTP {code}", error.get("type")) if part) or "error"
        outcome = Outcome.TOO_LONG if _CONTEXT_EXCEEDED.search(message) else Outcome.FAILED
    elif not length or metadata.get("was_cancelled") or (usage_expected and usage is None):
        outcome = Outcome.CUT_SHORT
    else:
        short = asked.forced_length and _is_short(length, usage, metric("osl_mismatch_diff_pct", signed=True), asked)
        outcome = Outcome.CUT_SHORT if short else Outcome.COMPLETE
    prompt = metric("usage_prompt_tokens") or metric("input_sequence_length") or 0
    cached = metric("usage_prompt_cache_read_tokens")
    if cached and prompt and cached > prompt:
        raise ValueError(f"{cached:,.0f} cached tokens in a prompt of {prompt:,.0f}")
    timings = {ours: metric(theirs) for ours, theirs in TIMINGS.items()}
    gaps = metrics["inter_chunk_latency"]["value"] if "inter_chunk_latency" in metrics else []
    start, number = _number(metadata["request_start_ns"]), _whole(metadata.get("session_num"))
    identity = metadata.get("x_request_id") or (number is not None and (number, metadata.get("turn_index")))
    return Request(
        outcome=outcome,
        error=reason[:80],
        message=" ".join(server_message(message).split())[:200] if outcome is Outcome.FAILED else "",
        id=hash(identity) if identity else None,
        number=number,
        opens_session=not metadata.get("turn_index"),
        issued_ns=_number(metadata.get("credit_issued_ns") or start),
        start_ns=start,
        end_ns=_number(metadata["request_end_ns"]),
        input_tokens=prompt,
        output_tokens=usage or length or 0,
        summarized_tokens=length or 0,
        cached_tokens=cached,
        chunks=len(gaps) + 1,
        chunk_tpot_ms=None if asked.counts_chunks else _chunk_tpot(gaps, usage or length or 0, timings["ttft_ms"] or 0),
        **timings,
    )


def _labels(phase: dict[str, Any]) -> tuple[object, object]:
    return phase.get("name"), phase.get("kind")


def _is_short(length: float, usage: float | None, mismatch_percent: float | None, asked: Summary) -> bool:
    """The records hold the asked length only as AIPerf's distance from it."""
    if mismatch_percent is None and asked.output_tokens:
        mismatch_percent = (length / asked.output_tokens - 1) * 100
    if mismatch_percent is None:
        return False
    wanted = round(length / (1 + mismatch_percent / 100)) if mismatch_percent > -100 else math.inf
    if usage is not None or asked.server_counts:
        return (length if usage is None else usage) < wanted
    return mismatch_percent < -CLIENT_COUNT_SLACK_PERCENT and wanted - length > 2


def _chunk_tpot(gaps: list[float], tokens: float, ttft_ms: float) -> float | None:
    """AIPerf assumes one token in the first chunk. A full first chunk took as long to generate as any other."""
    if not gaps or tokens < 1.5 * (len(gaps) + 1):
        return None
    full = gaps[:-1] or gaps  # The last chunk holds only what was left.
    usual = _number(sum(full) / len(full))
    # A first chunk that came much sooner than the others cannot have been full.
    return (_number(sum(gaps)) + usual) / tokens if 0 < usual <= 2 * ttft_ms else None


def server_message(body: str) -> str:
    """The sentence inside an error body, in any of the shapes that OpenAI-compatible servers use, or else the body."""
    try:
        found = json.loads(body)
    except (ValueError, RecursionError):
        return body
    while isinstance(found, dict):
        found = found.get("message") or found.get("detail") or found.get("error")
    return found if isinstance(found, str) else body


def _number(value: Any, *, signed: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError(f"{value!r} is not a number")
    if abs(value) > 1e20 or (value < 0 and not signed):
        raise ValueError(f"{value!r} is out of range")
    return value


def _whole(value: Any) -> int | None:
    return None if value is None else int(_number(value))
