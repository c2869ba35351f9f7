"""Chooses the short part of a workload on which variants are screened, and a slice's share of that."""

import hashlib
import json
import math
import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx

from dynorig.checks.findings import check
from dynorig.clusters import kind_of
from dynorig.config.plan import Plan
from dynorig.config.recipes import is_url
from dynorig.config.sandbox_workloads import ROWS
from dynorig.tune.variants import Overrides
from dynorig_perf.atomic import write_atomically
from dynorig_perf.errors import InputError
from dynorig_perf.workloads import survey
from dynorig_perf.workloads.rows import FILE_LIMIT_BYTES

_SHARE = 1 / 8
_REQUESTS_PER_SLOT = 8
_LEAST_REQUESTS = 32
_LEAST_SECONDS = 60
_KEPT_REUSE = 0.9
# With a time cap, a variant that is up to 1 / 0.6 times as fast as the baseline does not run out of requests.
_CAPPED_SHARE = 0.6
_TOLERANCE = 0.05
"""How far a sample's requests and tokens may be from their share of the whole."""
_PERIODS = 4
_SWAPS = 20_000

Row = dict[str, Any]
"""One request of a trace."""
_Amounts = list[float]


@dataclass(frozen=True)
class Screening:
    overrides: Overrides = field(default_factory=dict)
    description: str = "the full workload, which is already short"

    @property
    def is_capped(self) -> bool:
        return "benchmark.workload.timeCapSeconds" in self.overrides


def plan_screening(
    plan: Plan, folder: Path, *, requests: int | None, replay_seconds: float | None, rows: list[Row] | None
) -> Screening:
    """Shortens the workload, and writes any sample of `rows` to `folder`.

    `requests`, `replay_seconds` and `rows` are those of the full workload, or None where they are not known.
    """
    benchmark, parts = plan.benchmark, []
    overrides: Overrides = {}
    loads = [benchmark.search.max] if benchmark.search else benchmark.listed_loads
    slots = max(loads) if benchmark.pace == "concurrency" else 1
    size = requests and math.ceil(max(requests * _SHARE, slots * _REQUESTS_PER_SLOT, _LEAST_REQUESTS))
    if size and rows:  # A conversation fills only one slot, however many turns it has.
        sessions = {row.get("session_id", at): at for at, row in reversed(list(enumerate(rows)))}
        size = max(size, sorted(sessions.values())[: math.ceil(slots)][-1] + 1)
    own_cap = benchmark.workload.time_cap_seconds
    if requests and size and size < requests:
        overrides["benchmark.workload.requests"] = size
        parts.append(f"the first {size:,} of {requests:,} requests")
        if rows:
            sample, whole = (rows[:size] if benchmark.pace == "timestamps" else sample_of(rows, size)), reuse(rows)
            if sample != rows[:size]:
                write_atomically(folder / "screening.jsonl", "".join(f"{json.dumps(row)}\n" for row in sample))
                overrides["benchmark.workload.source"] = str(folder.absolute() / "screening.jsonl")
                parts = [f"{size:,} of {requests:,} requests, in whole conversations"]
            parts.append(f"in which {reuse(sample):.0%} of the blocks repeat ({whole:.0%} in the full workload)")
    # A short run that ends by itself mostly measures its last few long answers. A time cap leaves them out.
    share = size / requests if requests and size else _SHARE
    seconds = own_cap or replay_seconds
    if seconds and share < 1 and (cap := max(_LEAST_SECONDS, round(seconds * share * _CAPPED_SHARE))) < seconds:
        overrides["benchmark.workload.timeCapSeconds"] = cap
    elif not requests and not seconds:
        overrides["benchmark.workload.timeCapSeconds"] = cap = 4 * _LEAST_SECONDS
    else:
        return Screening(overrides, ", ".join(parts)) if parts else Screening()
    return Screening(
        overrides, ", ".join([*(parts or ["the start of the workload"]), f"for at most {cap:,} s a point"])
    )


def sample_of(rows: list[Row], size: int) -> list[Row]:
    """The first rows if they keep most of the trace's cache reuse, and otherwise whole conversations, in order."""
    if any("session_id" in row for row in rows) or reuse(rows[:size]) >= _KEPT_REUSE * reuse(rows):
        return rows[:size]
    # With blocks numbered by first use, sorting puts rows that share a prefix together, and early ones first.
    numbers: dict[int, int] = {}
    paths = [[numbers.setdefault(block, len(numbers)) for block in row.get("hash_ids", ())] for row in rows]
    chosen = sorted(sorted(range(len(rows)), key=paths.__getitem__)[:size])
    return min(rows[:size], [rows[index] for index in chosen], key=lambda sample: abs(reuse(sample) - reuse(rows)))


def thinned(rows: Sequence[Row], share: float) -> list[Row] | None:
    """Whole conversations from all through the trace, in order. None if no sample is close enough to the whole."""
    # Rows that share a prefix stay together if that leaves enough choice. A system prompt is shared by too many.
    for parts in (2, 8, 32):
        conversations, amounts = _conversations(rows, most_rows=max(1, len(rows) * share / parts))
        chosen, errors = _balanced(amounts, share)
        sample = [rows[at] for at in sorted(at for index in chosen for at in conversations[index])]
        if max(map(abs, errors[:4])) <= _TOLERANCE and reuse(sample) >= _KEPT_REUSE * reuse(list(rows)):
            return sample
    return None


def reuse(rows: list[Row]) -> float:
    """The share of prompt blocks that an unlimited cache would already hold."""
    blocks = [block for row in rows for block in row.get("hash_ids", ())]
    return 1 - len(set(blocks)) / len(blocks) if blocks else 0


def trace_rows(plan: Plan, folder: Path, *, may_download: bool) -> list[Row] | None:
    """The rows of a trace. None for another kind of workload, or for a URL that is not fetched."""
    workload = plan.benchmark.workload
    if workload.kind != "trace" or not workload.source:
        return None
    path = Path(workload.source)
    if is_url(workload.source):
        path = folder / f"trace-{hashlib.sha256(workload.source.encode()).hexdigest()[:8]}.source"
        if not path.exists() and not (may_download and _downloaded(workload.source, path)):
            return None
    rows: list[Row] = []
    try:
        found = survey(workload, path, None, keep=rows.append)
    except InputError:
        return None  # Staging reports it, before any GPU starts.
    return rows if (workload.sha256 or found.sha256).lower() == found.sha256 else None


def request_count(plan: Plan, rows: Sequence[Row] | None) -> int | None:
    """The requests of one point, if that is known offline. `rows` are the plan's `trace_rows`."""
    if known := len(rows or ()) or plan.benchmark.workload.requests:
        return known
    totals = check(plan).workload
    return totals.requests if totals else ROWS if kind_of(plan).simulated else None


def _downloaded(url: str, path: Path) -> bool:
    """A failure is no error, because the URL may be one that only the cluster can reach."""
    draft = path.with_suffix(".part")
    try:
        with httpx.stream("GET", url, follow_redirects=True, timeout=15) as response, draft.open("wb") as file:
            for chunk in response.raise_for_status().iter_bytes():
                file.write(chunk)
                if file.tell() > FILE_LIMIT_BYTES:
                    return False
        draft.replace(path)
    except httpx.HTTPError:
        return False
    finally:
        draft.unlink(missing_ok=True)
    return True


def _conversations(rows: Sequence[Row], most_rows: float) -> tuple[list[list[int]], list[_Amounts]]:
    """The rows of each conversation, and its work: requests, and input, uncached and output tokens.

    Those four come first for the whole trace, and then for each period, because a time cap sends only the first ones.
    """
    uses = Counter(block for row in rows for block in row.get("hash_ids", ()))
    members: dict[Hashable, list[int]] = defaultdict(list)
    amounts: dict[Hashable, _Amounts] = defaultdict(lambda: [0.0] * 4 * (1 + _PERIODS))
    history: Counter[Hashable] = Counter()
    seen = {block for block, count in uses.items() if count > most_rows}
    for at, row in enumerate(rows):
        blocks, length, output = row.get("hash_ids", ()), row["input_length"], row["output_length"]
        own = next((block for block in blocks if uses[block] <= most_rows), ("row", at))
        key = row.get("session_id", own)
        uncached = length * len(set(blocks) - seen) / len(blocks) if blocks else length
        seen.update(blocks)
        members[key].append(at)
        for kind, amount in enumerate((1, history[key] + length, uncached, output)):
            amounts[key][kind] += amount
            amounts[key][4 * (1 + at * _PERIODS // len(rows)) + kind] += amount
        history[key] += length + output if "session_id" in row else 0
    return list(members.values()), list(amounts.values())


def _balanced(amounts: Sequence[_Amounts], share: float) -> tuple[list[int], _Amounts]:
    """Chooses conversations whose amounts add up to `share` of the totals. Also returns each sum's relative error."""
    totals = [sum(column) for column in zip(*amounts, strict=True)]
    weights = [1 if kind < 4 else 1 / _PERIODS for kind in range(len(totals))]
    units = [weight / (total * share) if total else 0 for weight, total in zip(weights, totals, strict=True)]
    parts = [[amount * unit for amount, unit in zip(each, units, strict=True)] for each in amounts]
    chosen = [int((index + 1) * share) > int(index * share) for index in range(len(parts))]
    errors = [
        sum(part for part, is_in in zip(column, chosen, strict=True) if is_in) - share * sum(column)
        for column in zip(*parts, strict=True)
    ]
    # Swaps alone keep the number of conversations at its share, and so their mean length.
    inside, outside = ([index for index, is_in in enumerate(chosen) if is_in == side] for side in (True, False))
    draw = random.Random(0)  # A resumed search must get the same sample.
    for _ in range(min(_SWAPS, 8 * len(inside) * len(outside))):
        one, other = draw.randrange(len(inside)), draw.randrange(len(outside))
        swapped = [
            error - old + new for error, old, new in zip(errors, parts[inside[one]], parts[outside[other]], strict=True)
        ]
        if math.hypot(*swapped) < math.hypot(*errors):
            errors, inside[one], outside[other] = swapped, outside[other], inside[one]
    return inside, errors
