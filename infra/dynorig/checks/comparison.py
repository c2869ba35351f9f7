"""Several stacks in one table, with what their tokens cost at the published throughput."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from dynorig.checks.estimate import Estimate
from dynorig.checks.review import Review
from dynorig.clusters import kind_of
from dynorig.config.plan import Plan
from dynorig.config.resolve import GPU_KEYS
from dynorig_perf.comparable import planned_work
from dynorig_perf.costs import usd_per_million
from dynorig_perf.repeats import averaged
from dynorig_perf.report import words
from dynorig_perf.report.builder import Row, Table, build
from dynorig_perf.report.demand import Capacity
from dynorig_perf.report.words import MISSING
from dynorig_perf.result import MetricsAtLoad
from dynorig_perf.search import best_load
from dynorig_perf.significance import Sample
from dynorig_perf.text import printable
from dynorig_perf.verdict import known_limits, missed_limits

_WORKLOAD = "benchmark.workload."


@dataclass(frozen=True)
class PublishedCost:
    """A stack at its best published load."""

    row: MetricsAtLoad | None = None
    tokens_per_second_per_gpu: float | None = None
    hourly_usd: float | None = None
    usd_per_million: float | None = None
    pro_rata_share: float | None = None
    """The stack's share of the nodes that it pays for, where a Capacity Block holds more than it uses."""

    def as_json(self) -> dict[str, float | None]:
        share, cost = self.pro_rata_share, self.usd_per_million
        return {
            "concurrency": self.row.concurrency if self.row else None,
            "outputTokensPerSecondPerGpu": self.tokens_per_second_per_gpu,
            "hourlyUsd": self.hourly_usd,
            "usdPerMillionOutputTokens": cost,
            "proRataUsdPerMillionOutputTokens": cost * share if cost and share else None,
        }


def published_cost(plan: Plan | None) -> PublishedCost:
    if plan is None:
        return PublishedCost()
    rows = [MetricsAtLoad(**row.model_dump()) for row in plan.published.per_gpu(plan.recipe_gpus or 1).points]
    best = best_load(rows, known_limits(plan.benchmark.slo, rows))
    row = MetricsAtLoad(concurrency=best[0].concurrency, **averaged(best)) if best else None
    speed = row.output_tokens_per_second_per_gpu if row else None
    price, hardware = kind_of(plan).price(plan), plan.hardware
    if price is None:
        return PublishedCost(row, speed)
    unused = -hardware.nodes % hardware.block_nodes if price.prepaid and not hardware.hourly_usd else 0
    cost = usd_per_million(price.usd, speed * plan.gpus) if speed and plan.gpus else None
    return PublishedCost(row, speed, price.usd, cost, hardware.nodes / (hardware.nodes + unused) if unused else None)


def published_capacity(name: str, found: Review) -> Capacity:
    """The published request rate or, without one, the published tok/s over the workload's mean answer."""
    name, plan, totals, cost = printable(name), found.plan, found.findings.workload, published_cost(found.plan)
    if plan is None or not found.ok:
        return Capacity(name, None, "it fails the checks")
    if kind_of(plan).simulated:
        return Capacity(name, None, "the sandbox has no published rate")
    if cost.row is None:
        return Capacity(name, None, "its recipe has no published throughput")
    slo, changed = known_limits(plan.benchmark.slo, [cost.row]), _changes(plan)
    if other := _other_requests_or_gpus(plan, changed):
        return Capacity(name, None, f"its rate was published for another {other}. Run it, and use `report --demand`")
    if missed := missed_limits(cost.row, slo):
        return Capacity(name, None, f"the published result misses the SLO of {words.limits(missed)}")
    scale = (plan.gpus or 1) / (plan.recipe_gpus or 1)
    basis = f"published for concurrency {cost.row.concurrency}"
    if scale != 1:
        basis += f" on {plan.recipe_gpus} GPUs, and scaled to {plan.gpus}"
    if cost.row.requests_per_second and not any(key.startswith(_WORKLOAD) for key in changed):
        rate = cost.row.requests_per_second * scale
    elif cost.tokens_per_second_per_gpu and totals and totals.output_tokens:
        tokens = cost.tokens_per_second_per_gpu * (plan.gpus or 1)
        answer = totals.output_tokens / (totals.requests - totals.too_long)
        rate, basis = tokens / answer, f"{basis} as {tokens:,.0f} tok/s, with {answer:,.0f} tokens in a mean answer"
    else:
        return Capacity(name, None, "no request rate is published, and the answers' lengths are not known offline")
    if unknown := [words.label(key) for key, limit in plan.benchmark.slo or () if limit and not getattr(cost.row, key)]:
        basis += f". The limit on {', '.join(unknown)} is not checked, because that was not published"
    if changed:
        basis += f". That may not hold, because the stack changes {', '.join(changed)}"
    return Capacity(
        name,
        Sample.of([rate]),
        basis,
        planned_work(plan.benchmark.workload),
        plan.benchmark.slo,
        plan.deployment.model,
        plan.gpus,
        plan.hardware.nodes,
        cost.hourly_usd,
        plan.hardware.block_nodes if cost.pro_rata_share else 1,
    )


def compare(reviews: Mapping[str, Review]) -> Table:
    """The keys of `reviews` are the names that the user gave."""
    rows = []
    notes = [
        "Speeds are the published ones, and nothing was measured. Prices are for the GPU nodes alone, "
        "but a run also counts the download and EFS."
    ]
    for name, found in reviews.items():
        plan, cost = found.plan, published_cost(found.plan)
        gpus = f"{plan.gpus} {(plan.hardware.gpu_product or '').removeprefix('NVIDIA-')}".strip() if plan else MISSING
        figures = {
            words.label("output_tokens_per_second_per_gpu"): words.number(cost.tokens_per_second_per_gpu),
            words.label("user_tokens_per_second_p50"): _user_speed(plan, cost.row) if plan and cost.row else MISSING,
            "USD per hour": _dollars(cost.hourly_usd, cost.pro_rata_share),
            words.label("usd_per_million_output_tokens"): _dollars(cost.usd_per_million, cost.pro_rata_share),
            "USD per run": _run_dollars(found.findings.estimate),
        }
        labels, remarks = {"Stack": printable(name), "GPUs": gpus}, {"Checks": "pass" if found.ok else "FAIL"}
        rows.append(Row(labels, figures, remarks, "plain" if found.ok else "invalid"))
        notes += [printable(f"{name}: {note}") for note in _notes(plan, cost)] if plan else []
    return build("Before spending", rows, notes=notes)


def _user_speed(plan: Plan, row: MetricsAtLoad) -> str:
    if (speed := row.user_tokens_per_second_p50) is None:
        return MISSING
    floor = plan.benchmark.slo.user_tokens_per_second_p50 if plan.benchmark.slo else None
    return f"{speed:,.2f}" if floor is None else words.number(speed, floor)


def _run_dollars(estimate: Estimate) -> str:
    return f"{'over ' * estimate.is_partial}${estimate.total_usd:,.2f}" if estimate.total_usd else MISSING


def _dollars(usd: float | None, pro_rata_share: float | None) -> str:
    return words.dollars(usd) + (f"\n({words.dollars(usd * pro_rata_share)})" if usd and pro_rata_share else "")


def _notes(plan: Plan, cost: PublishedCost) -> Iterator[str]:
    if cost.pro_rata_share:
        nodes = plan.hardware.nodes
        yield (
            f"the price is the whole Capacity Block's, of {round(nodes / cost.pro_rata_share)} nodes."
            f" In brackets is the pro-rata price of the {nodes} that it uses."
            " A block is billed for its whole duration, so a run has no price of its own."
        )
    if cost.row is None:
        yield "its recipe has no published throughput."
        return
    if missed := missed_limits(cost.row, known_limits(plan.benchmark.slo, [cost.row])):
        yield f"the published result misses the SLO of {words.limits(missed)}."
    if changed := _changes(plan):
        yield f"it changes {', '.join(changed)}, so the published speed may not apply."


def _changes(plan: Plan) -> list[str]:
    """The keys that bear on the speed, and differ from the published set-up."""
    keys = sorted({*plan.overrides, *plan.published.changed})
    return [key for key in keys if key.startswith((*GPU_KEYS, "serving.", _WORKLOAD))]


def _other_requests_or_gpus(plan: Plan, changed: list[str]) -> str | None:
    """A rate says nothing about these. With shorter answers, say, the prompts set the pace."""
    harmless = {"requests", "timeCapSeconds", "sha256"}
    if plan.benchmark.workload.sha256 and "benchmark.workload.sha256" not in changed:
        harmless.add("source")  # It is a copy of the published file.
    if {key.removeprefix(_WORKLOAD) for key in changed if key.startswith(_WORKLOAD)} - harmless:
        return "workload"
    return "GPU" if {"hardware.instanceType", "hardware.gpuProduct"} & {*changed} else None
