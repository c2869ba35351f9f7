"""Whether two measurements did the same work. `report`, `--baseline`, `analyze` and `tune` all ask here.

The model, the engine, the hardware and the load are what a comparison is about, so they may differ.
"""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

from dynorig_perf.model import Record
from dynorig_perf.repeats import mean
from dynorig_perf.result import Point, Result
from dynorig_perf.significance import Sample, difference
from dynorig_perf.specs import WorkloadSpec

_JUDGED_BY_EFFECT = ("source", "sha256", "blockTokens", "requests", "timeCapSeconds")
"""The file decides its block size. Every other key must be equal, also one that only a later release knows."""
_MEANING_OF_NULL = {
    "sharedPrefixTokens": 0,
    "speedup": 1,
    "timeUnit": "ms",
    "turns": "first",
}
_LENGTH_RATIO = 1.1
_CAPPED_LENGTH_MARGIN = 0.5
_UNANSWERED_SHARE = 0.01


class Work(Record):
    """What the repeats of one load were asked to do, and what they completed."""

    simulated: bool = False
    settings: dict[str, Any] = {}
    """The workload's keys that are not at their default. Empty for an export, which does not record them."""
    file: str | None = None
    """The workload's checksum or, without one, its source."""
    requests: int | None = None
    """Planned for one point. Null where only the time cap was to end it."""
    time_cap_seconds: float | None = None
    capped: bool = False
    ended: int = 0
    """The requests of one point that ended, well or not."""
    unanswered: int = 0
    """Those of `ended` that were too long, failed or were cut short."""
    input_tokens: float | None = None
    output_tokens: float | None = None
    """Means of the complete requests. The output's is null where answers were free to end."""


def work_of(result: Result, points: Sequence[Point]) -> Work:
    """The work that `points` did. They are the valid repeats of one load of `result`."""
    benchmark = result.provenance.config.get("benchmark")
    stored = benchmark.get("workload") if isinstance(benchmark, dict) else None
    workload: dict[str, Any] = stored if isinstance(stored, dict) else {}
    counts, capped = [point.requests for point in points], any(point.capped for point in points)
    unanswered = round(sum(each.too_long + each.failed + each.cut_short for each in counts) / len(points))
    complete = sum(each.complete for each in counts)
    prefill, rate = mean(points, "prefill_tokens_per_second"), mean(points, "requests_per_second")
    output = sum(point.output_tokens or 0 for point in points)
    ends_freely = workload.get("kind") == "sharegpt" or workload.get("forceLength") is False
    file = result.provenance.workload_sha256 or workload.get("sha256") or workload.get("source")
    requests, cap = workload.get("requests"), workload.get("timeCapSeconds")
    planned = None if capped and not workload else counts[0].planned
    return Work(
        simulated=result.simulated,
        settings=_settings(workload),
        file=str(file) if file else None,
        requests=requests if isinstance(requests, int) else planned,
        time_cap_seconds=cap if isinstance(cap, int | float) else None,
        capped=capped,
        ended=round(complete / len(points)) + unanswered,
        unanswered=unanswered,
        input_tokens=prefill / rate if prefill and rate else None,
        output_tokens=output / complete if output and complete and not ends_freely else None,
    )


def planned_work(workload: WorkloadSpec) -> Work:
    """What is known before a run."""
    settings = _settings(workload.model_dump(mode="json"))
    return Work(settings=settings, file=workload.sha256 or workload.source, requests=workload.requests)


def why_not_comparable(ours: Work, theirs: Work) -> str | None:
    """The first difference that forbids ranking or averaging the two, as "ours against theirs". None if they may be."""
    return next(_differences(ours, theirs), None)


def _settings(workload: dict[str, Any]) -> dict[str, Any]:
    defaults = {field.alias: field.default for field in WorkloadSpec.model_fields.values()}
    return {
        key: value
        for key, value in workload.items()
        if key not in _JUDGED_BY_EFFECT and value not in (None, defaults.get(key), _MEANING_OF_NULL.get(key))
    }


def _differences(ours: Work, theirs: Work) -> Iterator[str]:
    if ours.simulated != theirs.simulated:
        yield " against ".join("simulated" if each.simulated else "real" for each in (ours, theirs))
    recorded = bool(ours.settings and theirs.settings)
    for key in sorted(ours.settings.keys() | theirs.settings.keys()) if recorded else ():
        if ours.settings.get(key) != theirs.settings.get(key):
            values = (json.dumps(each.settings[key]) if key in each.settings else "unset" for each in (ours, theirs))
            yield f"workload.{key} is {' against '.join(values)}"
    if ours.file != theirs.file and (recorded or (ours.file and theirs.file)):
        yield "the workload files differ"
    if ours.requests and theirs.requests and ours.requests != theirs.requests:
        yield f"{ours.requests:,} requests against {theirs.requests:,}"
    capped = ours.capped or theirs.capped
    if capped and recorded and ours.time_cap_seconds != theirs.time_cap_seconds:
        caps = (f"{each.time_cap_seconds:,g} s" if each.time_cap_seconds else "none" for each in (ours, theirs))
        yield f"the time cap is {' against '.join(caps)}"
    if not ours.ended or not theirs.ended:
        return
    if _answered_other_requests(ours, theirs):
        shares = (f"{each.unanswered:,} of {each.ended:,}" for each in (ours, theirs))
        yield f"the requests that were too long or failed are {' against '.join(shares)}"
    # Of equal prompts, each model's tokenizer and template give another count.
    lengths = {} if recorded else {"input": (ours.input_tokens, theirs.input_tokens)}
    for side, (one, other) in (lengths | {"output": (ours.output_tokens, theirs.output_tokens)}).items():
        if one and other and max(one, other) / min(one, other) > _LENGTH_RATIO + _sampling_margin(ours, theirs):
            yield f"the mean {side} is {one:,.0f} tokens against {other:,.0f}"


def _answered_other_requests(ours: Work, theirs: Work) -> bool:
    one, other = (Sample.of_share(each.unanswered, each.ended) for each in (ours, theirs))
    if round(abs(one.mean - other.mean), 9) <= _UNANSWERED_SHARE:
        return False
    # Runs that got unequally far through one file met other rows.
    return ours.ended == theirs.ended or difference(one, other).excludes_zero


def _sampling_margin(ours: Work, theirs: Work) -> float:
    """How far the mean lengths of two parts of one file may differ, as a share."""
    if ours.settings.get("kind") == "fixed":
        return 0
    # Two standard errors, for lengths whose standard deviation equals their mean.
    margin = 2 * math.sqrt(abs(1 / ours.ended - 1 / theirs.ended))
    # A cap may have cut off the longest answers, and more of them on the slower server.
    return margin + (_CAPPED_LENGTH_MARGIN if ours.capped or theirs.capped else 0)
