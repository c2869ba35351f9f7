"""Everything that a search can work out before a GPU starts: variants, screening, predictions and costs."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path

from dynorig.checks.findings import check
from dynorig.clusters import kind_of
from dynorig.clusters.protocol import Price
from dynorig.config.errors import config_error, shown
from dynorig.config.plan import Budget, Plan, format_deadline, parse_budget
from dynorig.lifecycle.rounds import fit_together, workers_key
from dynorig.tune import predict
from dynorig.tune.costs import Costs
from dynorig.tune.ranking import Candidate
from dynorig.tune.replay_inputs import unseen_in
from dynorig.tune.rounds import Packer
from dynorig.tune.screening import Screening, plan_screening, request_count, trace_rows
from dynorig.tune.slices import Slice, pool_gpus, slices_of
from dynorig.tune.trials import LoadSetting
from dynorig.tune.variants import Overrides, Space, Variant, as_sets, describe, with_same_work
from dynorig_perf.errors import InputError
from dynorig_perf.events import Printer
from dynorig_perf.secrets import redact

_FOR_RELEASE = 0.03
"""The share of the budget that is kept for turning the GPUs off."""
_NO_ROOM = (
    "Two deployments lack the CPUs, memory or ports to run at once, so each round holds one."
    " A lower serving.memoryGi or, on EKS, a larger cluster.systemInstanceType may save rounds."
)


@dataclass(frozen=True)
class PreparedSearch:
    space: Space
    screening: Screening
    hourly_usd: float | None
    budget_seconds: float | None
    costs: Costs = field(default_factory=Costs)
    candidates: Sequence[Candidate] = ()
    """The baseline comes first."""
    slices: Sequence[Slice] = ()
    """One for each candidate, or none if each is screened alone at full size."""
    screening_plans: Sequence[Plan] = ()
    """One for each candidate."""
    notes: Sequence[str] = ()

    @property
    def plan(self) -> Plan:
        return self.space.baseline.plan

    @property
    def deadline_seconds(self) -> float | None:
        """The limit of one attempt. A search on real GPUs always has one, unless it has a budget or turns it off."""
        plan = self.plan
        needs_default = plan.gpus and not kind_of(plan).simulated and not self.budget_seconds
        deadline = plan.deadline if needs_default else plan.enforced_deadline
        return deadline.total_seconds() if deadline else None

    @property
    def fingerprint(self) -> str:
        """Covers what a measurement depends on, so the budget, the deadline and the space may change on resuming."""
        # Without the defaults, a key that a later release adds changes nothing.
        sections = {"hardware", "serving", "benchmark", "manifest_objects"}
        settings = self.plan.model_dump(mode="json", include=sections, exclude_defaults=True)
        source = Path(self.plan.benchmark.workload.source or "")
        digest = hashlib.sha256(json.dumps([settings, self.plan.cluster.kind], sort_keys=True).encode())
        if source.is_absolute():
            with source.open("rb") as file:
                digest = hashlib.file_digest(file, lambda: digest)
        return digest.hexdigest()[:16]

    def plan_with(self, *overrides: Overrides) -> Plan:
        return self.space.settings.plan(*as_sets({key: value for each in overrides for key, value in each.items()}))

    def name_of(self, overrides: Overrides) -> str:
        variant = next((each for each in self.space.variants if each.overrides == overrides), None)
        return redact(variant.label if variant else describe(overrides))

    def fits(self, candidates: Sequence[Candidate]) -> bool:
        """Whether their slices can run side by side."""
        if not self.slices or sum(each.gpus for each in candidates) > pool_gpus(self.plan):
            return False
        return fit_together([self.screening_plans[self.candidates.index(each)] for each in candidates])

    def slice_of(self, overrides: Overrides) -> Slice | None:
        pairs = zip(self.candidates, self.slices, strict=False)
        return next((each for candidate, each in pairs if candidate.overrides == overrides), None)

    def screening_overrides(self, overrides: Overrides) -> Overrides:
        return self.screening.overrides | overrides | {"benchmark.repeats": 1, "benchmark.accuracy": None}

    def screening_plan(self, overrides: Overrides, *more: Overrides) -> Plan:
        """On the variant's slice, if it has one."""
        own = self.slice_of(overrides)
        plan = self.plan_with(self.screening_overrides(overrides), own.overrides if own else {}, *more)
        return own.resized(plan) if own else plan

    def is_baseline_load(self, load: LoadSetting) -> bool:
        benchmark = self.plan.benchmark
        if (value := load.get(benchmark.pace)) is None:
            return False
        return (
            benchmark.search.min <= value <= benchmark.search.max
            if benchmark.search
            else value in benchmark.listed_loads
        )

    def load_overrides(self, load: LoadSetting) -> Overrides:
        if not load or self.plan.benchmark.pace == "timestamps":
            return {}
        return {"benchmark.search": None, **{f"benchmark.{key}": value for key, value in load.items()}}


def prepare(
    space: Space,
    folder: Path,
    progress: Printer,
    *,
    budget: str | None = None,
    offline: bool = False,
    price: Price | None = None,
    side_by_side: bool = True,
) -> PreparedSearch:
    """Chooses the screening workload and writes it to `folder`, predicts each variant, and estimates the costs.

    Unless `offline` is set, a trace's URL is fetched. `price` is the cloud's own, and takes the place of the list
    price. Without `side_by_side`, every round holds one variant at full size.
    """
    plan = space.baseline.plan
    if not plan.benchmark.enabled:
        raise config_error("benchmark.enabled", "is false, so there is nothing to compare.", "Set it to true.")
    if not space.challengers:
        remedy = "Set tune.vary, or pass an option such as --vary 'serving.workers=[4,8]'."
        raise config_error("tune.vary", "names no variant other than the baseline.", remedy)
    space, kind = with_same_work(space), kind_of(plan)
    price = price or kind.price(plan)
    seconds = _budget_seconds(plan, budget, price.usd if price else None)
    prepared = PreparedSearch(space, Screening(), price.usd if price else None, seconds)

    rows = trace_rows(plan, folder, may_download=not offline and not kind.simulated)
    requests = request_count(plan, rows)
    one_load = prepared.load_overrides(_middle_load(plan))
    one_point = one_load | {"benchmark.repeats": 1}
    full, empty = (_seconds(prepared, one_point | cap) for cap in ({}, {"benchmark.workload.timeCapSeconds": 1}))
    replay = full - empty if full and empty else None
    screening = plan_screening(plan, folder, requests=requests, replay_seconds=replay, rows=rows)
    prepared = replace(prepared, screening=screening)

    costs = Costs(
        pool_start=60 * check(plan).estimate.pool_minutes,
        screening=_seconds(prepared, prepared.screening_overrides({})),
        on_kept_workers=_seconds(prepared, prepared.screening_overrides({}) | {"published.loadSeconds": 1}),
        confirmation=_seconds(prepared, one_load),
        full_replay=replay,
        full_requests=requests,
        full_time_cap=plan.benchmark.workload.time_cap_seconds,
        full_repeats=plan.benchmark.repeats,
        screening_is_capped=screening.is_capped,
        has_several_loads=bool(plan.benchmark.search) or len(plan.benchmark.listed_loads) > 1,
    )
    prepared = _with_candidates(replace(prepared, costs=costs), folder, progress, side_by_side=side_by_side)
    return replace(prepared, notes=_notes(prepared))


def costs_after(prepared: PreparedSearch, spent_seconds: float) -> Costs:
    """Adds the limit. The budget covers all attempts together, but each attempt's pool has a new deadline."""
    budget, deadline = prepared.budget_seconds, prepared.deadline_seconds
    if deadline and (end := spent_seconds + deadline) < (budget or math.inf):
        return replace(prepared.costs, limit=end * (1 - _FOR_RELEASE), limited_by="deadline")
    return replace(prepared.costs, limit=budget and budget * (1 - _FOR_RELEASE))


def require_enough(prepared: PreparedSearch, costs: Costs) -> None:
    """Rejects a search that could not confirm anything, before it spends money."""
    if costs.limit and costs.screening and costs.confirmation:
        baseline, *challengers = prepared.candidates
        least = costs.pool_start + Packer(baseline, prepared.fits, costs, []).least_seconds(challengers)
        if least > costs.limit:
            minutes = math.ceil(least / (1 - _FOR_RELEASE) / 60)
            usd = f" (${math.ceil(minutes / 60 * prepared.hourly_usd):,})" if prepared.hourly_usd else ""
            by_budget, by_deadline = (
                bool(limit and limit < minutes * 60) for limit in (prepared.budget_seconds, prepared.deadline_seconds)
            )
            flags = [f"--budget {minutes}m"] * by_budget + [f"--set deadline={minutes}m"] * by_deadline
            raise config_error(
                "tune.budget" if by_budget else "deadline",
                f"is too small: screening and confirming one variant takes about {minutes:,} min{usd}.",
                f"Pass {' '.join(flags)} or more, or shorten the workload.",
            )


def backstop(prepared: PreparedSearch, spent_seconds: float) -> Overrides:
    """Makes AWS end the pool when what earlier attempts left of the budget is spent, even if this process is killed."""
    plan = prepared.plan
    if not prepared.budget_seconds or not kind_of(plan).rents_nodes:
        return {}
    left = prepared.budget_seconds - spent_seconds
    if plan.deadline and plan.deadline.total_seconds() <= left:
        return {}
    return {"deadline": format_deadline(timedelta(seconds=min(max(60, left), 366 * 24 * 3600)))}


def _budget_seconds(plan: Plan, flag: str | None, hourly_usd: float | None) -> float | None:
    text = plan.tune.budget if flag is None else flag
    try:
        budget = Budget() if text is None else parse_budget(text)
    except ValueError as error:
        raise InputError(f"--budget: {shown(text)} is not a budget: {error}.") from None
    if not budget.usd:
        return budget.seconds
    if kind_of(plan).simulated:  # A rehearsal spends the budget as the real hardware would.
        hardware = plan.hardware
        hourly_usd = hardware.nodes * (hardware.hourly_usd or hardware.on_demand_usd or hardware.block_usd or 0)
    if not hourly_usd:
        remedy = "Set hardware.hourlyUsd, or give a time such as 90m."
        raise config_error("tune.budget", f"is {text}, but this hardware has no known price.", remedy)
    return 3600 * budget.usd / hourly_usd


def _middle_load(plan: Plan) -> LoadSetting:
    benchmark = plan.benchmark
    if search := benchmark.search:
        load = search.min + search.step * (search.size // 2)
    else:
        load = sorted(benchmark.listed_loads)[len(benchmark.listed_loads) // 2]
    return {benchmark.pace: round(load, 3)}


def _seconds(prepared: PreparedSearch, overrides: Overrides) -> float | None:
    """The offline estimate of one trial, without the start of the pool."""
    estimate = check(prepared.plan_with(overrides)).estimate
    return 60 * (estimate.gpu_minutes - estimate.pool_minutes) if estimate.gpu_minutes else None


def _with_candidates(
    prepared: PreparedSearch, folder: Path, progress: Printer, *, side_by_side: bool
) -> PreparedSearch:
    variants: list[Variant] = [prepared.space.baseline, *prepared.space.challengers]
    plans = [prepared.plan_with(prepared.screening_overrides(variant.overrides)) for variant in variants]
    unseen = unseen_in(prepared.space)
    candidates = [
        Candidate(variant.overrides, variant.changed, tuple(k for k in variant.changed if k in unseen), prediction)
        for variant, prediction in zip(variants, predict.predict(plans, progress), strict=True)
    ]
    if side_by_side and (slices := slices_of(plans, folder)):
        sliced = replace(prepared, candidates=candidates, slices=slices)
        small = [sliced.screening_plan(variant.overrides) for variant in variants]
        if any(fit_together([small[0], each]) for each in small):
            prepared, plans, candidates = sliced, small, _corrected(candidates, small, progress)
        else:  # A slice that runs alone would only leave GPUs idle.
            prepared = replace(prepared, notes=[_NO_ROOM])
    keys = list(map(workers_key, plans))
    placed = zip(candidates, plans, keys, strict=True)
    candidates = [replace(each, gpus=plan.gpus, workers=keys.index(key)) for each, plan, key in placed]
    return replace(prepared, candidates=candidates, screening_plans=plans)


def _corrected(candidates: list[Candidate], sliced: Sequence[Plan], progress: Printer) -> list[Candidate]:
    """Among fewer workers a request meets its cached prefix more often, which flatters some variants more."""
    if not candidates[0].predicted:
        return candidates
    factors = [
        each.predicted.output_tokens_per_second_per_gpu / on_slice.output_tokens_per_second_per_gpu
        if each.predicted and on_slice
        else None
        for each, on_slice in zip(candidates, predict.predict(sliced, progress), strict=True)
    ]
    return [
        replace(each, slice_correction=factor / factors[0]) if factor and factors[0] else each
        for each, factor in zip(candidates, factors, strict=True)
    ]


def _notes(prepared: PreparedSearch) -> list[str]:
    benchmark = prepared.plan.benchmark
    notes = [f"Screening uses {prepared.screening.description}.", *prepared.notes]
    if prepared.slices:
        notes.append("A slice gets its share of that and of the load. Its speed only ranks it, and is no result.")
    if not prepared.candidates[0].predicted:
        notes.append("There is no prediction for this stack, so every variant is measured.")
    elif unseen := unseen_in(prepared.space):
        notes.append(f"The prediction cannot see {', '.join(unseen)}, so each such setting is measured.")
    if not benchmark.slo:
        notes.append("No benchmark.slo is set, so throughput alone decides, whatever the latency.")
    if not benchmark.search and len(benchmark.listed_loads) == 1 and benchmark.pace != "timestamps":
        notes.append(f"Every variant runs at one {benchmark.pace}. With benchmark.search, each finds its own best.")
    return notes
