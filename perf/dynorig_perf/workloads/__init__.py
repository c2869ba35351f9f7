"""Workloads. One reader serves the offline check and staging, so that they agree."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dynorig_perf.errors import InputError, Problem
from dynorig_perf.specs import BenchmarkSpec, WorkloadSpec
from dynorig_perf.workloads.rows import RowError, WorkloadRequest, read_rows
from dynorig_perf.workloads.sharegpt import ChatReader
from dynorig_perf.workloads.trace import TraceReader, delays_look_like_seconds, look_like_seconds, smaller_block_tokens

_MOST_CHANGES = 20
TEMPLATE_TOKENS = 8
"""The fewest tokens that a chat template adds to a prompt."""
LONG_TEMPLATE_TOKENS = 64
"""Some chat templates add a default system prompt."""


@dataclass
class Survey:
    """The requests of one point, after the cut to `requests`."""

    sha256: str = ""
    """The checksum of the file as it is on disk."""
    rows: int = 0
    """The number of requests. Each turn of a conversation is one."""
    conversations: int = 0
    too_long: int = 0
    """Requests whose prompt leaves no room in the context, which the server will reject."""
    overflowing: int = 0
    """Requests whose prompt fits in the context, but not with its answer. Engines reject them or cut them short."""
    lengths: "array[int]" = field(default_factory=lambda: array("q"))
    """The prompt, template and answer together, for each request that is not too long."""
    input_tokens: int = 0
    """The total of the requests that fit."""
    output_tokens: int = 0
    """The total of the requests that fit."""
    shared_tokens: int = 0
    """The part of `input_tokens` that a perfect prefix cache would skip."""
    skipped: int = 0
    """Conversations that were ignored because they have no usable prompt."""
    repeated: int = 0
    """Literal prompts that are the same as an earlier one."""
    scheduled_seconds: float | None = None
    """With `schedule`, the time from the first conversation's start to the last one's, after the speedup."""
    block_tokens: int | None = None
    """A trace's block size, as set or as its rows show it. None stands for the usual one."""
    changes: Counter[str] = field(default_factory=Counter)

    @property
    def warnings(self) -> list[str]:
        return [*([repeats_warning(self.repeated, self.rows)] if self.repeated else []), *self.differences]

    @property
    def differences(self) -> list[str]:
        """Everything in the file that is not sent as it stands."""
        counts = self.changes.most_common()
        found = [change.replace("{}", _rows(count), 1) for change, count in counts[:_MOST_CHANGES]]
        if len(counts) > _MOST_CHANGES:
            found.append(f"{len(counts) - _MOST_CHANGES:,} more keys are ignored.")
        if self.skipped:
            found.insert(0, f"Conversations with no usable user turn are ignored: {_rows(self.skipped)}.")
        return found


def repeats_warning(repeated: int, rows: int) -> str:
    return f"{repeated:,} of {rows:,} prompts repeat an earlier one, so the server can answer them from its cache."


def unreachable_load(spec: BenchmarkSpec, conversations: int) -> Problem | None:
    """A problem if the concurrency exceeds the conversations, each of which has one request in flight at a time."""
    top = spec.heaviest_load
    if spec.pace != "concurrency" or top <= conversations:
        return None
    return Problem(
        "benchmark.search.max" if spec.search else "benchmark.concurrency",
        f"is {top:,.0f}, but the workload can have only {conversations:,} requests in flight.",
        f"Use {conversations} or less, or a larger workload.",
    )


def survey(
    spec: WorkloadSpec,
    path: Path,
    context_length: int | None,
    *,
    name: str | None = None,
    keep: Callable[[dict[str, Any]], object] | None = None,
) -> Survey:
    """Reads all of a `trace` or `sharegpt` file. `keep` is given each request's clean row; `name` is for messages."""
    name, found = name or str(path), Survey()
    if spec.kind == "trace":
        found.block_tokens = spec.block_tokens or smaller_block_tokens(row for _, row in read_rows(path, name))
        spec = spec.model_copy(update={"block_tokens": found.block_tokens})
    prompts: set[int] = set()
    starts, delays = array("d"), array("d")
    for request in _requests(spec, path, name):
        if found.rows == spec.requests:
            continue
        if request is None:
            found.skipped += 1
            continue
        found.rows += 1
        found.conversations += request.opens_conversation
        found.changes.update(request.changes)
        if context_length and request.input_tokens + TEMPLATE_TOKENS >= context_length:
            found.too_long += 1
        else:
            length = request.input_tokens + TEMPLATE_TOKENS + request.output_tokens
            found.lengths.append(length)
            found.overflowing += length > (context_length or length)
            found.input_tokens += request.input_tokens
            found.shared_tokens += request.shared_tokens
            found.output_tokens += request.output_tokens
        if request.prompt_hash is not None:
            prompts.add(request.prompt_hash)
            found.repeated = found.rows - len(prompts)
        if request.opens_conversation and "timestamp" in request.row:
            starts.append(request.row["timestamp"])
        if request.row.get("delay"):
            delays.append(request.row["delay"] * ((spec.speedup or 1) if spec.schedule else 1))
        if keep:
            keep(request.row)
    found.scheduled_seconds = (max(starts) - min(starts)) / 1000 if starts else None
    _require_enough(spec, found, name)
    if starts and not spec.time_unit and look_like_seconds([start * (spec.speedup or 1) for start in starts]):
        rate = found.rows * 1000 / (max(starts) - min(starts)) / (spec.speedup or 1)
        raise InputError(
            f"{name}: `timestamp` may count seconds, which gives {rate / 1000:,.3g} req/s, or milliseconds, which "
            f"gives {rate:,.0f}. Set benchmark.workload.timeUnit to s or ms."
        )
    if delays and not spec.time_unit and delays_look_like_seconds(delays):
        raise InputError(
            f"{name}: `delay` may count seconds or milliseconds. Set benchmark.workload.timeUnit to s or ms."
        )
    found.sha256 = sha256_of(path)
    return found


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _requests(spec: WorkloadSpec, path: Path, name: str) -> Iterator[WorkloadRequest | None]:
    """Yields None for a row that gives no request."""
    read = TraceReader(spec) if spec.kind == "trace" else ChatReader(spec)
    for place, row in read_rows(path, name):
        try:
            requests: list[WorkloadRequest | None] = list(read(row))
        except RowError as error:
            raise InputError(f"{place}: {error}") from None
        yield from requests or [None]


def _require_enough(spec: WorkloadSpec, found: Survey, name: str) -> None:
    if not found.rows:
        chat = "`prompt`, `text`, chat completion request or conversation with a turn from `human` or `user`"
        row = "row of a trace" if spec.kind == "trace" else chat
        raise InputError(f"{name} holds no {row}. Check benchmark.workload.source and benchmark.workload.kind.")
    if spec.requests and found.rows < spec.requests:
        raise InputError(
            f"{name} holds {found.rows:,} usable rows, but benchmark.workload.requests is {spec.requests:,}, and a "
            f"prompt sent twice would be answered from the cache. Set it to {found.rows} or less."
        )
    if found.scheduled_seconds == 0:
        raise InputError(
            f"{name}: all {found.conversations:,} conversations have the same timestamp, so they have no rate. "
            "Use more rows, or set benchmark.concurrency in place of benchmark.workload.schedule."
        )


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"
