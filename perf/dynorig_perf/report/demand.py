"""The GPUs and the dollars a month that serve a request rate. `report` and `check` both ask here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dynorig_perf.comparable import Work, why_not_comparable
from dynorig_perf.errors import InputError
from dynorig_perf.repeats import known, sample
from dynorig_perf.report import words
from dynorig_perf.report.builder import Row, Table, build
from dynorig_perf.report.runs import Run
from dynorig_perf.report.words import MISSING
from dynorig_perf.significance import Sample, difference
from dynorig_perf.specs import SloSpec
from dynorig_perf.text import printable

_HOURS_PER_MONTH = 730
_MAX_DEMAND = 1e9
_ASSUMPTIONS = (
    "This assumes linear scaling, no headroom and requests like the benchmark's. "
    "Each deployment has GPU nodes of its own, and only those are priced."
)


@dataclass(frozen=True)
class Capacity:
    """What one deployment serves within its SLO, and what it takes."""

    name: str
    rate: Sample | None
    """Requests per second."""
    basis: str
    """Where the rate comes from or, if there is none, why."""
    work: Work = field(default_factory=Work)
    slo: SloSpec | None = None
    model: str | None = None
    gpus: int | None = None
    nodes: int | None = None
    hourly_usd: float | None = None
    block_nodes: int = 1
    """Nodes are paid for in blocks of this many, and `hourly_usd` is for whole blocks."""


class Fleet(NamedTuple):
    deployments: int
    nodes: int | None
    gpus: int | None
    hourly_usd: float | None

    @property
    def usd_per_month(self) -> float | None:
        return self.hourly_usd and round(self.hourly_usd * _HOURS_PER_MONTH, 2)


def require_usable(demand: float | None) -> None:
    if demand is not None and not 0 < demand <= _MAX_DEMAND:
        raise InputError(f"--demand is {demand:g}. Give requests a second, above 0 and up to {_MAX_DEMAND:,.0f}.")


def size(one: Capacity, demand: float) -> Fleet | None:
    """The fewest whole deployments that serve `demand` requests a second. None without a rate."""
    if one.rate is None or one.rate.mean <= 0:
        return None
    count = max(1, math.ceil(round(demand / one.rate.mean, 9)))
    blocks, blocks_of_one = (math.ceil(each * (one.nodes or 1) / one.block_nodes) for each in (count, 1))
    hourly = one.hourly_usd and one.hourly_usd * blocks / blocks_of_one
    return Fleet(count, one.nodes and count * one.nodes, one.gpus and count * one.gpus, hourly)


def measured_capacity(run: Run) -> Capacity:
    provenance, work = run.result.provenance, run.work or Work(simulated=run.result.simulated)
    if not run.qualifies or not known(run.best, ["requests_per_second"]):
        missed = "no load meets the SLO" if run.has_slo else "it keeps up with no load"
        reason = "it has no request rate" if run.qualifies else missed if run.valid else "it is not valid"
        return Capacity(run.label, None, reason, work)
    load = run.best[0].load
    basis = f"{'simulated' if run.result.simulated else 'measured'} at {load}"
    if load == run.points[-1].load:
        basis += ", the heaviest load that was tried"
    nodes, block = (run.setup.get(f"hardware.{key}", "") for key in ("nodes", "blockNodes"))
    return Capacity(
        run.label,
        sample(run.best, "requests_per_second"),
        basis,
        work,
        run.slo,
        run.model,
        provenance.gpus,
        int(nodes) if nodes.isdecimal() else None,
        provenance.hourly_cost_usd,
        max(1, int(block)) if block.isdecimal() and "whole block" in (provenance.price_basis or "") else 1,
    )


def demand_table(capacities: Sequence[Capacity], demand: float, mark: str = "") -> Table:
    """Its notes give the verdict, the arithmetic and the assumptions."""
    cheapest, verdict = _cheapest(capacities, demand)
    rows = []
    for one in capacities:
        fleet = size(one, demand)
        counts = {"Deployments": fleet.deployments, "Nodes": fleet.nodes, "GPUs": fleet.gpus} if fleet else {}
        figures = {"req/s each": words.number(one.rate.mean if one.rate else None)}
        figures |= {heading: f"{count:,}" if count else "" for heading, count in counts.items()}
        figures["USD per month"] = _dollars(fleet.usd_per_month if fleet else None)
        rows.append(Row({"Name": one.name}, figures, {}, "winner" if one is cheapest else "plain"))
    notes = [*verdict, *(_arithmetic(one, demand) for one in capacities), _ASSUMPTIONS]
    return build(f"To serve {demand:,g} req/s", rows, mark, map(printable, notes))


def _arithmetic(one: Capacity, demand: float) -> str:
    fleet = size(one, demand)
    if not fleet or not one.rate:
        return f"{one.name} cannot be sized, because {one.basis}."
    rate = f"{one.rate.mean:,.4g}" if one.rate.mean < 1000 else f"{one.rate.mean:,.0f}"
    text = f"{one.name}: one deployment serves {rate} req/s {'within the' if one.slo else 'with no'} SLO, {one.basis}."
    needed = words.number(demand / one.rate.mean, fleet.deployments - 1)
    text += f" {demand:,g} / {rate} = {needed}, rounded up to {fleet.deployments:,}."
    if fleet.hourly_usd is None:
        return f"{text} Its result records no price."
    hourly = f"{fleet.deployments:,} x {words.dollars(one.hourly_usd)}"
    if one.block_nodes > 1:
        hourly = f"In whole blocks of {one.block_nodes} nodes, {words.dollars(fleet.hourly_usd)}"
    return f"{text} {hourly} an hour x {_HOURS_PER_MONTH} hours = {_dollars(fleet.usd_per_month)}."


def _cheapest(capacities: Sequence[Capacity], demand: float) -> tuple[Capacity | None, list[str]]:
    """The cheapest, if one can be named, and what to say about it."""
    sized = [one for one in capacities if size(one, demand)]
    real = [one for one in sized if not one.work.simulated] or sized
    priced = sorted((one for one in real if one.hourly_usd is not None), key=lambda one: _cost(one, demand))
    if len(priced) < 2:
        return None, ["None is named cheapest, because fewer than two can be compared by price."] * (len(sized) > 1)
    first, *others = priced
    for other in others:
        if reason := why_not_comparable(other.work, first.work):
            return None, [f"None is named cheapest, because {other.name} did other work than {first.name}: {reason}."]
        if other.slo != first.slo:
            return None, [f"None is named cheapest, because {first.name} and {other.name} have different SLOs."]
    cost = _cost(first, demand)
    for other in others:
        if _cost(other, demand) == cost:
            return None, [f"{first.name} and {other.name} cost the same."]
        if _cost(other, demand / (1 + (noise := _noise(first, other)))) <= cost:
            return None, [
                f"No clear cheapest: {first.name} costs less than {other.name}, but would not if their rates were "
                f"off by the {noise:.0%} that chance explains."
            ]
    among = f" of the {len(priced)} that can be compared" if len(priced) < len(capacities) else ""
    against = f"{_dollars(_cost(others[0], demand))} for {others[0].name}"
    verdict = [f"{first.name} is the cheapest{among}: {_dollars(cost)} a month, against {against}."]
    models = dict.fromkeys(one.model for one in priced if one.model)
    return first, verdict + [f"They serve different models: {', '.join(models)}."] * (len(models) > 1)


def _cost(one: Capacity, demand: float) -> float:
    fleet = size(one, demand)
    return fleet.usd_per_month or 0 if fleet else math.inf


def _noise(one: Capacity, other: Capacity) -> float:
    """The share by which chance can move one rate against the other."""
    ours, theirs = (Sample(1, rate.stdev / rate.mean, rate.size) for rate in (one.rate, other.rate) if rate)
    return difference(ours, theirs).margin


def _dollars(usd: float | None) -> str:
    return MISSING if usd is None else f"${usd:,.0f}"
