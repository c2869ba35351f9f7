"""Reads an AIPerf export: the summary for what was asked, and the records, one at a time, for what happened."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto
from pathlib import Path
from typing import Any

from dynorig_perf.errors import InputError
from dynorig_perf.text import open_text

RECORDS = "profile_export.jsonl"
MAX_DOCUMENT_CHARS = 32 * 2**20
"""For one record, or the summary. A record takes about 10 characters per output token."""
CLIENT_COUNT_SLACK_PERCENT = 10
"""Text that the client tokenizes again comes out several percent off the length that the server made."""

_CONTEXT_EXCEEDED = re.compile(
    r"""type\W+context_length\b|context_length_exceeded"""  # Dynamo, OpenAI
    r"|maximum context length|context length is only"  # vLLM, older Dynamo
    r"|longer than the maximum model length|cannot be greater than max_model_len"  # vLLM
    r"|exceed_context_size|exceeds the available context size",  # llama.cpp
    re.IGNORECASE,
)
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, ArithmeticError, RecursionError)
_COPY_AGAIN = "Copy the export again, or repeat the run."


class Outcome(Enum):
    COMPLETE = auto()
    TOO_LONG = auto()
    FAILED = auto()
    CUT_SHORT = auto()


@dataclass(frozen=True)
class Summary:
    """What the run was told to do, and how it ended. AIPerf's own rates count broken streams, so none is read."""

    concurrency: int | None = None
    planned: int | None = None
    sessions: int | None = None
    cap_seconds: float | None = None
    forced_length: bool = False
    server_counts: bool = False
    cancelled: bool = False
    records: int = 0
    seconds: float = 0


@dataclass(frozen=True, slots=True)
class Request:
    outcome: Outcome
    error: str
    start_ns: float
    end_ns: float
    opens_session: bool
    input_tokens: float
    output_tokens: float
    cached_tokens: float | None
    timings: dict[str, float]
    """By the metric's name less its percentile, such as `ttft_ms`."""


TIMINGS = {
    "user_tokens_per_second": "output_token_throughput_per_user",
    "ttft_ms": "time_to_first_token",
    "tpot_ms": "inter_token_latency",
    "e2e_ms": "request_latency",
}


def find_records(path: Path) -> Path:
    """The records file, given itself, its folder, or a folder above it that holds no other export."""
    if path.is_file():
        beside = path.with_name(path.stem.removesuffix("_aiperf") + ".jsonl")
        return beside if path.suffix == ".json" and beside.is_file() else path
    if not path.is_dir():
        raise InputError(f"{path} does not exist. Give AIPerf's artifact folder, which holds {RECORDS}.")
    if (path / RECORDS).is_file():
        return path / RECORDS
    found = sorted(path.rglob(RECORDS))
    if len(found) > 1:
        folders = "".join(f"\n  {file.parent}" for file in found[:20])
        raise InputError(f"{path} holds {len(found)} exports. Give one of them:{folders}")
    if not found:
        raise InputError(
            f"{path / RECORDS} is missing, and a verdict needs the per-request records. "
            "Run AIPerf with --export-level records or, if the file has another name, give its path."
        )
    return found[0]


def read_summary(records: Path) -> Summary | None:
    """None when there is no summary, as after a run in which nothing succeeded."""
    candidates = (records.with_name(records.stem + ending) for ending in ("_aiperf.json", ".json"))
    path = next((path for path in candidates if path != records and path.is_file()), None)
    if path is None:
        return None
    text = ""
    for _, line in _lines(path):
        text += line
        if len(text) > MAX_DOCUMENT_CHARS:
            raise InputError(f"{path} is over {MAX_DOCUMENT_CHARS >> 20} MiB, so it is not an AIPerf summary.")
    if not text:
        raise InputError(f"{path} is empty. {_COPY_AGAIN}")
    try:
        return _summary(json.loads(text))
    except _MALFORMED as error:
        raise InputError(f"{path} is truncated or is not an AIPerf summary ({_why(error)}). {_COPY_AGAIN}") from None


def read_requests(records: Path, summary: Summary | None) -> Iterator[Request]:
    """The measured requests. Once the last is read, their number is checked against the summary's."""
    asked = summary or Summary()
    # A stream that ends without the usage block is broken, provided that this server sends one at all.
    usage_expected = any('"usage_completion_tokens"' in line for _, line in _lines(records))
    count = 0
    for number, line in _lines(records):
        try:
            record = json.loads(line)
            if record["metadata"].get("benchmark_phase") == "warmup":
                continue
            request = _request(record, asked, usage_expected)
        except _MALFORMED as error:
            raise InputError(
                f"{records}, line {number}, is truncated or is not an AIPerf record ({_why(error)}). {_COPY_AGAIN}"
            ) from None
        count += 1
        yield request
    if count == 0:
        raise InputError(f"{records} is empty: it has no record of a measured request. {_COPY_AGAIN}")
    if summary is None or summary.cancelled:
        return
    if count < summary.records:
        raise InputError(
            f"{records} is truncated: it has {count:,} records and the summary counts {summary.records:,}. "
            + _COPY_AGAIN
        )
    # Requests that end after a time cap can be among the records and not in the summary.
    if count > summary.records > 0 and summary.cap_seconds is None:
        raise InputError(
            f"{records} has {count:,} records and the summary counts {summary.records:,}, "
            f"so they are not of one run. {_COPY_AGAIN}"
        )


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_DOCUMENT_CHARS + 1), ""), 1):
            if len(line) > MAX_DOCUMENT_CHARS:
                raise InputError(f"{path}, line {number}, is over {MAX_DOCUMENT_CHARS >> 20} MiB: not AIPerf's.")
            if not line.isspace():
                yield number, line


def _why(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return "broken JSON"
    if isinstance(error, KeyError):
        return f"no {error}"
    return str(error)[:100] if isinstance(error, ValueError) else "wrong structure"


def _number(value: Any, *, signed: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError(f"{value!r} is not a number")
    if abs(value) > 1e20 or (value < 0 and not signed):
        raise ValueError(f"{value!r} is out of range")
    return value


def _whole(value: Any) -> int | None:
    return None if value is None else int(_number(value))


def _summary(document: dict[str, Any]) -> Summary:
    config = document["input_config"]
    endpoint = config.get("endpoint") or {}
    phases = config.get("phases") or []
    measured = [phase for phase in phases if not phase.get("exclude_from_results") and phase.get("name") != "warmup"]
    # Earlier releases of AIPerf have `loadgen` and `input` in place of `phases`.
    load = measured[-1] if measured else config.get("loadgen") or {}
    extra = dict(endpoint.get("extra") or (config.get("input") or {}).get("extra") or {})
    nvext = extra.get("nvext")
    ignore_eos = extra.get("ignore_eos", nvext.get("ignore_eos") if isinstance(nvext, dict) else None)
    cap = load.get("duration", load.get("benchmark_duration"))
    start, end = document.get("start_time"), document.get("end_time")
    return Summary(
        concurrency=_whole(load.get("concurrency")),
        planned=sum(_whole(phase.get("requests")) or 0 for phase in measured) or _whole(load.get("request_count")),
        sessions=_whole(load.get("sessions")),
        cap_seconds=_number(cap) if cap else None,
        forced_length=str(ignore_eos).lower() == "true",
        server_counts=bool(endpoint.get("use_server_token_count")),
        cancelled=bool(document.get("was_cancelled")),
        records=sum(
            _whole((document.get(key) or {}).get("avg")) or 0 for key in ("request_count", "error_request_count")
        ),
        seconds=(datetime.fromisoformat(end) - datetime.fromisoformat(start)).total_seconds() if start and end else 0,
    )


def _request(record: dict[str, Any], asked: Summary, usage_expected: bool) -> Request:
    metadata, metrics, error = record["metadata"], record.get("metrics") or {}, record.get("error")

    def metric(name: str, *, signed: bool = False) -> float | None:
        return _number(metrics[name]["value"], signed=signed) if name in metrics else None

    length, usage = metric("output_sequence_length"), metric("usage_completion_tokens")
    reason = ""
    if error is not None:
        code, message = error.get("code"), str(error.get("message", ""))
        reason = " ".join(str(part) for part in (code and f"HTTP {code}", error.get("type")) if part) or "error"
        outcome = Outcome.TOO_LONG if _CONTEXT_EXCEEDED.search(message) else Outcome.FAILED
    elif not length or metadata.get("was_cancelled") or (usage_expected and usage is None):
        outcome = Outcome.CUT_SHORT
    else:
        short = asked.forced_length and _is_short(length, usage, metric("osl_mismatch_diff_pct", signed=True), asked)
        outcome = Outcome.CUT_SHORT if short else Outcome.COMPLETE
    return Request(
        outcome=outcome,
        error=reason[:80],
        start_ns=_number(metadata["request_start_ns"]),
        end_ns=_number(metadata["request_end_ns"]),
        opens_session=not metadata.get("turn_index"),
        input_tokens=metric("usage_prompt_tokens") or metric("input_sequence_length") or 0,
        output_tokens=usage or length or 0,
        cached_tokens=metric("usage_prompt_cache_read_tokens"),
        timings={ours: value for ours, theirs in TIMINGS.items() if (value := metric(theirs)) is not None},
    )


def _is_short(length: float, usage: float | None, mismatch_percent: float | None, asked: Summary) -> bool:
    """The records hold the asked length only as AIPerf's distance from it."""
    if mismatch_percent is None:
        return False
    wanted = round(length / (1 + mismatch_percent / 100)) if mismatch_percent > -100 else math.inf
    if usage is not None or asked.server_counts:
        return (length if usage is None else usage) < wanted
    return mismatch_percent < -CLIENT_COUNT_SLACK_PERCENT and wanted - length > 2
