"""Shrinks variants so that several run side by side on one pool, each GPU under the load that it has at full size."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from dynorig.config.plan import Plan
from dynorig.config.recipes import is_url
from dynorig.tune.screening import Row, request_count, thinned, trace_rows
from dynorig.tune.trials import LoadSetting
from dynorig.tune.variants import Overrides
from dynorig_components.deployment.rollout import replica_keys, with_replicas
from dynorig_perf.atomic import write_atomically
from dynorig_perf.comparable import Work, planned_work
from dynorig_perf.specs import BenchmarkSpec, SearchSpec
from dynorig_perf.workloads import unreachable_load

_LOAD_TOLERANCE = 0.01
"""Rounding a concurrency changes tok/s/GPU by up to as much."""
_LEAST_RATE = 0.001
_LEAST_CANDIDATES = 16
"""A search range may lose the candidates that do not divide, if this many remain."""
_LEAST_UNCHOSEN_REQUESTS = 16
"""Where a slice just takes the start of a file."""
_BLIND_ROUTERS = {"round-robin", "random"}
_WORKLOAD = "benchmark.workload"


@dataclass(frozen=True)
class Slice:
    """A share of one variant. Its plan is `slice.resized(prepared.plan_with(screening_overrides, slice.overrides))`.

    Both steps are needed, because no config key holds a manifest's replicas.
    """

    gpus: int
    """Slices can run together if theirs add up to no more than `pool_gpus`."""
    share: float
    """Of the variant's workers, load and requests."""
    overrides: Overrides
    replicas: Mapping[str, int]
    """By worker group."""
    full: BenchmarkSpec
    """The screening at full size."""
    full_requests: int | None = None

    def resized(self, plan: Plan) -> Plan:
        """Gives a plan that has `overrides` the slice's workers."""
        return plan.model_copy(update={"manifest_objects": with_replicas(plan.manifest_objects, self.replicas)})

    def full_load(self, load: LoadSetting) -> LoadSetting:
        """The full deployment's load that a load of this slice stands for."""
        return {key: _nearest_load(self.full, value / self.share) for key, value in load.items()}

    def full_work(self, work: Work) -> Work:
        """What a trial of this slice did, in a form that `why_not_comparable` can compare with any other share.

        The file and the number of requests become those of the full size. What the requests met stays as measured.
        """
        planned = planned_work(self.full.workload)
        requests = self.full_requests or work.requests
        return work.model_copy(update={"settings": planned.settings, "file": planned.file, "requests": requests})


def pool_gpus(plan: Plan) -> int:
    return plan.hardware.nodes * plan.hardware.gpus_per_node


def slices_of(plans: Sequence[Plan], folder: Path) -> list[Slice] | None:
    """The smallest slice of each screening plan. The baseline comes first, and `folder` receives thinned traces.

    A variant that cannot run beside the baseline keeps its full size. None if no variant can.
    """
    if not all(group.gpus for plan in plans for group in plan.deployment.groups):
        return None
    least_workers, workloads = 2 if _routing_matters(plans) else 1, _Workloads(plans[0], folder)
    baseline = next(_slices(plans[0], least_workers, workloads))
    if baseline.share == 1:
        return None
    free, others = pool_gpus(plans[0]) - baseline.gpus, []
    for plan in plans[1:]:
        others.append(
            next(each for each in _slices(plan, least_workers, workloads) if each.gpus <= free or each.share == 1)
        )
    return [baseline, *others] if any(each.gpus <= free for each in others) else None


def _routing_matters(plans: Sequence[Plan]) -> bool:
    """One worker would hide what the router does, and would have every prefix in its own cache."""
    routers = {plan.deployment.router for plan in plans if plan.deployment.dynamo}
    reuses = any(plan.deployment.prefix_caching and plan.benchmark.workload.kind != "fixed" for plan in plans)
    return reuses or len(routers) > 1 or not routers <= _BLIND_ROUTERS


def _slices(plan: Plan, least_workers: int, workloads: "_Workloads") -> Iterator[Slice]:
    """From the smallest to the full size."""
    groups, requests = plan.deployment.groups, workloads.requests(plan)
    full = {group.name: group.replicas for group in groups}
    whole = math.gcd(*full.values())
    for share in (Fraction(part, whole) for part in range(1, whole)):
        replicas = {name: int(count * share) for name, count in full.items()}
        if min(replicas.values()) < least_workers or (load := _load(plan.benchmark, share)) is None:
            continue
        if (workload := workloads.share(plan, share)) is not None:
            overrides = replica_keys(plan.deployment, replicas) | load | workload
            yield Slice(int(plan.gpus * share), float(share), overrides, replicas, plan.benchmark, requests)
    yield Slice(plan.gpus, 1, {}, full, plan.benchmark, requests)


def _load(benchmark: BenchmarkSpec, share: Fraction) -> Overrides | None:
    """None if the load does not divide."""
    if benchmark.pace == "timestamps":
        return {}
    if benchmark.search:
        scaled = _range(benchmark.search, share, is_whole=benchmark.pace == "concurrency")
        return scaled and {f"benchmark.search.{key}": value for key, value in scaled.items()}
    exact = [float(load * share) for load in benchmark.listed_loads]
    loads = [round(load, None if benchmark.pace == "concurrency" else 6) for load in exact]
    divides = all(abs(load / wanted - 1) <= _LOAD_TOLERANCE for load, wanted in zip(loads, exact, strict=True))
    return {f"benchmark.{benchmark.pace}": loads} if divides and min(loads) >= _LEAST_RATE else None


def _range(search: SearchSpec, share: Fraction, *, is_whole: bool) -> dict[str, float] | None:
    first, last, step = search.min, search.min + search.step * (search.size - 1), search.step
    if not is_whole:
        scaled = {"min": float(first * share), "max": float(last * share), "step": float(step * share)}
        return scaled if min(scaled.values()) >= _LEAST_RATE else None
    loads, period = (
        range(int(first), int(last) + 1, int(step)),
        share.denominator // math.gcd(share.denominator, int(step)),
    )
    start = next((at for at, load in enumerate(loads[:period]) if load % share.denominator == 0), len(loads))
    kept = loads[start::period]
    if len(kept) < min(len(loads), _LEAST_CANDIDATES):
        return None
    return {"min": int(kept[0] * share), "max": int(kept[-1] * share), "step": int(kept.step * share)}


def _nearest_load(benchmark: BenchmarkSpec, load: float) -> float:
    if search := benchmark.search:
        nearest = round(search.min + search.step * round((load - search.min) / search.step), 6)
    else:
        nearest = min(benchmark.listed_loads, key=lambda listed: abs(listed - load))
    return int(nearest) if benchmark.pace == "concurrency" else nearest


class _Workloads:
    """Reads each workload, and thins it to each share, once for all the variants that have it."""

    def __init__(self, baseline: Plan, folder: Path) -> None:
        self._source, self._folder = baseline.benchmark.workload.source, folder
        self._rows: dict[str, list[Row] | None] = {}
        self._samples: dict[tuple[str, Fraction], tuple[Overrides, int] | None] = {}

    def requests(self, plan: Plan) -> int | None:
        return request_count(plan, self._rows_of(plan))

    def share(self, plan: Plan, share: Fraction) -> Overrides | None:
        """None if that share of the requests would not be the same work."""
        benchmark, workload = plan.benchmark, plan.benchmark.workload
        if rows := self._rows_of(plan):
            if (key := (workload.model_dump_json(), share)) not in self._samples:
                self._samples[key] = self._write(thinned(rows, float(share)), workload.speedup or 1)
            overrides, conversations = self._samples[key] or (None, 0)
            return None if unreachable_load(benchmark, int(conversations / share)) else overrides
        if benchmark.pace == "timestamps":
            return None
        if not (requests := self.requests(plan)):
            return {} if workload.time_cap_seconds else None
        count = math.ceil(requests * share)
        return (
            {f"{_WORKLOAD}.requests": count} if workload.kind == "fixed" or count >= _LEAST_UNCHOSEN_REQUESTS else None
        )

    def _rows_of(self, plan: Plan) -> list[Row] | None:
        workload = plan.benchmark.workload
        if is_url(workload.source or "") and workload.source != self._source:
            return None  # Only the baseline's was fetched.
        if (key := workload.model_dump_json()) not in self._rows:
            self._rows[key] = trace_rows(plan, self._folder, may_download=False)
        return self._rows[key]

    def _write(self, sample: list[Row] | None, speedup: float) -> tuple[Overrides, int] | None:
        """Returns the keys that replay the sample, and its number of conversations."""
        if not sample:
            return None
        # The rows were read into milliseconds after the speedup, which is applied again when they are staged.
        timed = (row | {key: row[key] * speedup for key in ("timestamp", "delay") if key in row} for row in sample)
        text = "".join(f"{json.dumps(row)}\n" for row in timed)
        path = self._folder.absolute() / f"screening-{hashlib.sha256(text.encode()).hexdigest()[:8]}.jsonl"
        write_atomically(path, text)
        keys = {"source": str(path), "sha256": None, "requests": len(sample), "timeUnit": "ms"}
        conversations = len({row.get("session_id", at) for at, row in enumerate(sample)})
        return {f"{_WORKLOAD}.{key}": value for key, value in keys.items()}, conversations
