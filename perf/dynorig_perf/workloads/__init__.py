"""Workloads. One reader serves the offline check and the staging Job, so that they agree."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from dynorig_perf.errors import InputError
from dynorig_perf.specs import WorkloadSpec
from dynorig_perf.workloads.request import Request, RowError
from dynorig_perf.workloads.rows import read_rows
from dynorig_perf.workloads.sharegpt import DEFAULT_OUTPUT_TOKENS, first_prompt
from dynorig_perf.workloads.trace import TraceReader


@dataclass(frozen=True)
class Survey:
    """The requests of one point, after the cut to `requests`."""

    rows: int
    too_long: int
    """Rows whose prompt leaves no room in the context, which the server will reject."""
    input_tokens: int
    """The total of the rows that fit."""
    output_tokens: int
    """The total of the rows that fit."""
    sha256: str
    """The checksum of the file as it is on disk."""
    skipped: int = 0
    """Conversations that were ignored because they have no usable prompt."""

    @property
    def mostly_refused(self) -> bool:
        return self.too_long * 2 > self.rows


def survey(
    spec: WorkloadSpec,
    path: Path,
    context_length: int,
    *,
    name: str | None = None,
    keep: Callable[[dict[str, Any]], object] | None = None,
) -> Survey:
    """Reads all of a `trace` or `sharegpt` file. `keep` is given each request's clean row; `name` is for messages."""
    name = name or str(path)
    rows = skipped = too_long = input_tokens = output_tokens = 0
    for request in _requests(spec, path, name):
        if rows == spec.requests:
            continue
        if request is None:
            skipped += 1
            continue
        rows += 1
        if request.input_tokens >= context_length:
            too_long += 1
        else:
            input_tokens += request.input_tokens
            output_tokens += request.output_tokens
        if keep:
            keep(request.row)
    if not rows:
        row = "row of a trace" if spec.kind == "trace" else "conversation with a turn from `human`"
        raise InputError(f"{name} holds no {row}. Check benchmark.workload.source and benchmark.workload.kind.")
    if spec.requests and rows < spec.requests:
        raise InputError(
            f"{name} holds {rows:,} usable rows, but benchmark.workload.requests is {spec.requests:,}, and a prompt "
            f"sent twice would be answered from the cache. Set it to {rows} or less."
        )
    return Survey(rows, too_long, input_tokens, output_tokens, sha256_of(path), skipped)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _requests(spec: WorkloadSpec, path: Path, name: str) -> Iterator[Request | None]:
    read: Callable[[dict[str, Any]], Request | None] = (
        TraceReader()
        if spec.kind == "trace"
        else partial(first_prompt, output_tokens=spec.output_tokens or DEFAULT_OUTPUT_TOKENS)
    )
    for place, row in read_rows(path, name):
        try:
            request = read(row)
        except RowError as error:
            raise InputError(f"{place}: {error}") from None
        yield request
