"""How long the GPUs are held, and what they and the checkpoints cost, with the arithmetic."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta

from dynorig.checks.roofline import roofline_of
from dynorig.checks.rules.workload import Totals
from dynorig.clusters import kind_of
from dynorig.clusters.protocol import WeightsCost
from dynorig.config.plan import Plan, format_deadline
from dynorig.config.resolve import GPU_KEYS
from dynorig_perf.errors import Advice, Problem
from dynorig_perf.workloads.questions import GSM8K_ROWS

# Assumed, not measured.
_NODE_START_MINUTES = 10
_LOAD_MINUTES = 15
_POINT_START_MINUTES = 2
_ANSWER_TOKENS = 300
_ACCURACY_USER_TOKENS_PER_SECOND = 20
_WARMUP_TOKENS_PER_SECOND = 50
_INCLUDED_WARMUP_MINUTES = 1
_PREFILL_BATCH_TOKENS = 8192
_PREFILL_TOKENS_PER_SECOND_PER_GPU = 10_000

_LONGEST_LOAD_SECONDS = 86_400

_CHANGES_THE_RATE = (
    "serving.model",
    "serving.engine",
    "serving.gpusPerWorker",
    "serving.nodesPerWorker",
    "benchmark.workload",
)


@dataclass(frozen=True)
class Estimate:
    gpu_minutes: float | None = None
    """Wall-clock minutes for which the GPUs are held. None when unknown."""
    usd: float | None = None
    """For the GPU nodes. None when the time or the price is unknown."""
    arithmetic: list[str] = field(default_factory=list)
    """One line for each step."""
    pool_minutes: float = 0
    """The part of `gpu_minutes` that further runs on the same nodes do not pay again."""
    weights: WeightsCost | None = None

    @property
    def total_usd(self) -> float | None:
        """With the checkpoints, stored for as long as the run takes. It is too low if `is_partial`."""
        if self.usd is None or self.weights is None:
            return self.usd
        days = (self.weights.download_minutes + (self.gpu_minutes or 0)) / (24 * 60)
        return round(self.usd + self.weights.usd + days * self.weights.usd_per_day, 2)

    @property
    def is_partial(self) -> bool:
        """A checkpoint's size is not known, so the figures leave it out."""
        return bool(self.weights and self.weights.unknown_sizes)


@dataclass(frozen=True)
class _Stage:
    minutes: float
    text: str
    is_replay: bool = False
    times: int = 1
    is_of_pool: bool = False


def estimate(plan: Plan, totals: Totals | None, questions: int | None = None) -> tuple[Estimate, list[Problem]]:
    """Returns the estimate, and a problem for each time limit that the run would exceed."""
    kind = kind_of(plan)
    if kind.simulated:
        return Estimate(0, 0, ["The sandbox holds no GPU, and nothing is billed."]), []
    weights = kind.weights_cost(plan)
    if plan.parked:
        return Estimate(0, 0, ["The stack is parked, so it holds no GPU."], weights=weights), []
    if not plan.gpus and not kind.rents_nodes:
        return Estimate(0, 0, ["The model is served on CPUs, so no GPU is held."]), []

    steps = list(_start(plan, weights))
    replays = _replays(plan, totals) if plan.benchmark.enabled else []
    steps += [*_between_points(plan), *replays] if replays else []
    steps += _accuracy(plan, questions)
    least = sum(step.minutes * step.times for step in steps)
    problems = [*_bad_load_seconds(plan), *_point_timeout(plan, replays), *_deadline(plan, least, steps)]
    problems += _weights_timeouts(plan, weights) if weights else []
    lines = [f"{step.minutes * step.times:.1f} min: {step.text}" for step in steps]
    deadline = plan.enforced_deadline.total_seconds() / 60 if plan.enforced_deadline else None
    if replays:
        minutes: float | None = round(least, 1)
        lines += _caveats(plan)
    elif plan.benchmark.enabled:
        minutes = None
        gap = "the recipe has no published rate" if totals else "the workload's tokens are not known offline"
        lines.append(f"The replay's length is unknown: {gap}.")
    else:
        minutes = deadline
        lines.append(
            f"With no benchmark, the GPUs stay on until {'the deadline or ' if deadline else ''}`dynorig down`."
        )

    price = kind.price(plan)
    usd = round(minutes / 60 * price.usd, 2) if price and minutes and not price.prepaid else None
    if usd is not None:
        lines.append(f"{minutes:.1f} min x {price} = ${usd:,.2f}, for the GPU nodes alone.")
    if price and price.prepaid:
        lines.append(
            f"Reserved capacity has no price per run, and no deadline caps its cost. It is billed for its whole "
            f"duration at {price}, which is ${24 * price.usd:,.0f} a day."
        )
    elif price and deadline:
        lines.append(f"The deadline of {format_deadline(plan.deadline)} caps it at ${deadline / 60 * price.usd:,.2f}.")
    if not price:
        lines.append("Set hardware.hourlyUsd to see dollars.")
    return Estimate(minutes, usd, lines, sum(step.minutes for step in steps if step.is_of_pool), weights), problems


def _load_minutes(plan: Plan) -> tuple[float, str]:
    seconds = plan.published.load_seconds
    is_usable = seconds and 0 < seconds <= _LONGEST_LOAD_SECONDS
    return (seconds / 60, "as published") if seconds and is_usable else (_LOAD_MINUTES, "assumed")


def _bad_load_seconds(plan: Plan) -> Iterator[Problem]:
    seconds = plan.published.load_seconds
    if seconds is not None and not 0 <= seconds <= _LONGEST_LOAD_SECONDS:
        yield Problem("published.loadSeconds", f"is {seconds:g}.", f"Use 0 to {_LONGEST_LOAD_SECONDS}, or remove it.")


def _long_warmup(plan: Plan, points: int) -> Iterator[_Stage]:
    """The warm-up sends one request at a time. A short one is part of each point's start."""
    warmup = plan.benchmark.warmup
    rates = [point.user_tokens_per_second_p50 or 0 for point in plan.published.points]
    rate = max([0, *rates]) or _WARMUP_TOKENS_PER_SECOND
    minutes = min(warmup.requests * warmup.output_tokens, 10**15) / rate / 60
    if minutes > _INCLUDED_WARMUP_MINUTES:
        text = f"the rest of {points} x {warmup.requests:,} warm-up requests, one at a time at {rate:,.0f} tok/s"
        yield _Stage(minutes - _INCLUDED_WARMUP_MINUTES, text, times=points)


def _start(plan: Plan, weights: WeightsCost | None) -> Iterator[_Stage]:
    if kind_of(plan).rents_nodes:
        yield _Stage(_NODE_START_MINUTES, "the nodes start and pull the image (assumed)", is_of_pool=True)
    if weights and weights.read_minutes:
        verb = "copies" if weights.nodes_keep_a_copy else "reads"
        text = f"each node {verb} {weights.known_bytes / 1e9:,.1f} GB of weights (at the volume's top speed)"
        yield _Stage(weights.read_minutes, text, is_of_pool=weights.nodes_keep_a_copy)
    minutes, basis = _load_minutes(plan)
    yield _Stage(minutes, f"the workers load ({basis})")


def _points_by_load(plan: Plan) -> dict[float, int]:
    """How often each load is measured. For a search, assume that the SLO holds up to the middle of its range."""
    benchmark = plan.benchmark
    if not (search := benchmark.search):
        return dict.fromkeys(benchmark.listed_loads, benchmark.repeats)
    from dynorig_perf.search import next_load  # It is slow to import, and few plans need it.

    tried: dict[float, float | None] = {}
    while load := next_load(benchmark, tried):
        tried[load] = load if load * 2 <= search.min + search.max else None
    return dict.fromkeys(tried, benchmark.repeats)


def _between_points(plan: Plan) -> Iterator[_Stage]:
    points = sum(_points_by_load(plan).values())
    text = f"{points} x {_POINT_START_MINUTES} min for AIPerf's start and the warm-up (assumed)"
    yield _Stage(_POINT_START_MINUTES, text, times=points)
    yield from _long_warmup(plan, points)


def _replays(plan: Plan, totals: Totals | None) -> list[_Stage]:
    cap = plan.benchmark.workload.time_cap_seconds
    steps = []
    for load, times in _points_by_load(plan).items():
        name, spans = _spans(plan, totals, load)
        if spans:
            seconds, text = max(spans)
            if cap and cap < seconds:
                seconds, text = cap, f"{text}, capped at {cap:,} s,"
        elif cap:
            seconds, text = cap, f"the time cap of {cap:,} s"
        else:
            return []
        count = f"{times} x " if times > 1 else ""
        steps.append(_Stage(seconds / 60, f"{count}{text} {name}", True, times))
    return steps


def _spans(plan: Plan, totals: Totals | None, load: float) -> tuple[str, list[tuple[float, str]]]:
    """The point's name, and the known lower bounds of its length in seconds, each with its arithmetic."""
    pace, spans = plan.benchmark.pace, []
    if totals and (rate := _rate(plan, load if pace == "concurrency" else math.inf)):
        spans.append((totals.output_tokens / rate, f"{totals.output_tokens:,} output tokens / {rate:,.0f} tok/s"))
    if totals and totals.prefill_tokens and (spans or pace != "concurrency"):  # Alone, it would be far too low.
        rate = _prefill_rate(plan, totals, load if pace == "concurrency" else math.inf)
        spans.append(
            (totals.prefill_tokens / rate, f"{totals.prefill_tokens:,} input tokens / {rate:,.0f} tok/s (predicted)")
        )
    if pace == "concurrency":
        return f"at concurrency {load:.0f}", spans
    if pace == "requestRate":
        requests = totals.requests if totals else plan.benchmark.workload.requests
        return f"at {load:g} req/s", [*spans, (requests / load, f"{requests:,} requests")] if requests else []
    span = totals.scheduled_seconds if totals else None
    return "on the trace's timestamps", [*spans, (span, f"{span:,.0f} s of arrivals")] if span else []


def _prefill_rate(plan: Plan, totals: Totals, concurrency: float) -> float:
    """Input tok/s, from the GPU's peak rates if they and the model's shape are known."""
    group = min(plan.deployment.groups, key=lambda each: each.role != "prefill")
    workers, length = min(concurrency, group.replicas), totals.typical_tokens or 1
    if roofline := roofline_of(plan, group):
        batch = max(length, _PREFILL_BATCH_TOKENS)
        return workers * batch * 1000 / roofline.prefill_ms(batch, length / 2)
    return workers * max(1, group.gpus) * _PREFILL_TOKENS_PER_SECOND_PER_GPU


def _accuracy(plan: Plan, questions: int | None) -> Iterator[_Stage]:
    if not (spec := plan.benchmark.accuracy) or not plan.benchmark.enabled:
        return
    questions = questions or GSM8K_ROWS
    concurrency, tokens = min(spec.concurrency, questions), min(spec.output_tokens or _ANSWER_TOKENS, _ANSWER_TOKENS)
    rate = _rate(plan, concurrency) or concurrency * _ACCURACY_USER_TOKENS_PER_SECOND
    text = f"{questions:,} accuracy questions x {tokens} tokens (assumed) / {rate:,.0f} tok/s"
    yield _Stage(questions * tokens / rate / 60, text, is_replay=True)


def _rate(plan: Plan, concurrency: float) -> float | None:
    """Output tok/s: straight lines from zero through the published points, level after the last, scaled by GPUs."""
    published_gpus = plan.recipe_gpus or plan.gpus or 1
    scale = (plan.gpus or 1) / published_gpus
    rates: dict[int, list[float]] = {}
    for point in plan.published.points:
        rate = point.output_tokens_per_second or (point.output_tokens_per_second_per_gpu or 0) * published_gpus
        if rate > 0 and point.concurrency > 0:
            rates.setdefault(point.concurrency, []).append(rate)
    if not rates:
        return None
    curve = [(0, 0.0), *((load, sum(found) / len(found)) for load, found in sorted(rates.items()))]
    load = concurrency / scale
    for (left, low), (right, high) in itertools.pairwise(curve):
        if load <= right:
            return scale * (low + (high - low) * (load - left) / (right - left))
    return scale * curve[-1][1]


def _caveats(plan: Plan) -> Iterator[str]:
    if plan.benchmark.search:
        yield "These are a search's likely points: it may try others, and a few more."
    if plan.benchmark.workload.time_cap_seconds:
        yield "A point that reaches its time cap also waits for the answers that are under way."
    if not plan.published.points:
        return
    published = {point.concurrency for point in plan.published.points}
    if plan.benchmark.pace != "concurrency":
        yield "An open loop lasts as long as its arrivals, or longer if they exceed the highest published tok/s."
    elif plan.gpus != plan.recipe_gpus or not published.issuperset(_points_by_load(plan)):
        yield "Rates are scaled from the published ones, in proportion to concurrency and GPUs."
    if any(key.startswith((*_CHANGES_THE_RATE, *GPU_KEYS)) for key in (*plan.overrides, *plan.published.changed)):
        yield "The rate was published for other settings, so this is a rough guide."


def _point_timeout(plan: Plan, replays: list[_Stage]) -> Iterator[Problem]:
    limit = plan.benchmark.timeout_minutes
    slowest = max(replays, key=lambda step: step.minutes, default=None)
    if slowest and (minutes := slowest.minutes + _POINT_START_MINUTES) > limit:
        yield Problem(
            "benchmark.timeoutMinutes",
            f"is {limit}, but one point takes about {minutes:,.0f} min ({slowest.text}, "
            f"+ {_POINT_START_MINUTES} min to start).",
            f"Use {_with_margin(minutes)} or more, or shorten the workload with its `requests` or `timeCapSeconds`.",
        )


def _weights_timeouts(plan: Plan, weights: WeightsCost) -> Iterator[Problem]:
    size = f"{weights.known_bytes / 1e9:,.0f} GB"
    if (limit := plan.download.timeout_minutes) and limit < weights.download_minutes:
        message = f"is {limit}, but {size} take about {weights.download_minutes:,.0f} min to download."
        yield Advice("download.timeoutMinutes", message, "Remove it, and the timeout follows the size.")
    limit, read = plan.deployment.start_timeout_minutes, weights.read_minutes
    load, basis = _load_minutes(plan)
    if read + load > limit:
        # The load's length is only a guess, whereas the volume cannot be read any faster.
        yield (Problem if read >= limit else Advice)(
            "serving.startTimeoutMinutes",
            f"is {limit}, but each node needs {read:,.1f} min or more to read {size}, "
            f"and the workers {load:,.0f} min to load ({basis}).",
            f"Use {_with_margin(read + load)} or more.",
        )


def _deadline(plan: Plan, minutes: float, steps: list[_Stage]) -> Iterator[Problem]:
    if not plan.enforced_deadline:
        return
    limit = plan.enforced_deadline.total_seconds() / 60
    if minutes * 1.1 <= limit:
        return
    replays = [step for step in steps if step.is_replay]
    overhead = sum(step.minutes * step.times for step in steps if not step.is_replay)
    terms = [f"{overhead:,.0f} min to start", *(f"{s.minutes * s.times:,.0f} min for {s.text}" for s in replays)]
    wanted = format_deadline(timedelta(minutes=min(_with_margin(minutes), 366 * 24 * 60)))
    yield (Advice if minutes <= limit else Problem)(
        "deadline",
        f"is {format_deadline(plan.deadline)}, {'but' if minutes > limit else 'with little to spare:'} "
        f"the run takes about {minutes:,.0f} min ({' + '.join(terms)}).",
        f"Use {wanted} or more, or measure less.",
    )


def _with_margin(minutes: float) -> int:
    return math.ceil(minutes * 1.2 / 15) * 15
