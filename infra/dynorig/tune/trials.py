"""What a search records: its trials and its conclusion, as `tune.json`."""

import math
from collections import defaultdict
from statistics import fmean, stdev
from typing import Any, Literal

from dynorig_perf.model import Record
from dynorig_perf.result import Point, Result

FILE_NAME = "tune.json"

Stage = Literal["screening", "confirmation"]
Status = Literal["measured", "failed", "interrupted", "skipped", "rejected"]
"""A `skipped` variant was not worth a trial or did not fit the budget. A `rejected` one does not pass `check`."""

LoadSetting = dict[str, int | float]
"""One point's `concurrency` or `requestRate`. It is empty for a trace that is replayed on its timestamps."""

_AVERAGED = (
    "output_tokens_per_second",
    "output_tokens_per_second_per_gpu",
    "user_tokens_per_second_p50",
    "ttft_ms_p50",
    "cache_hit_percent",
)


class Predicted(Record):
    """The model's output for the screening workload."""

    output_tokens_per_second_per_gpu: float
    user_tokens_per_second_p50: float | None = None
    ttft_ms_p50: float | None = None
    calibrated_tokens_per_second_per_gpu: float | None = None
    """Scaled so that the baseline's prediction equals its measurement."""


class Measured(Record):
    """A trial's best load within the SLO or, if none meets it, its lowest load. Repeats are averaged."""

    output_tokens_per_second: float
    output_tokens_per_second_per_gpu: float | None = None
    user_tokens_per_second_p50: float | None = None
    ttft_ms_p50: float | None = None
    cache_hit_percent: float | None = None
    slo_met: bool = True
    """True where no SLO is set."""
    simulated: bool = False
    failed_probes: list[str] = []
    load: LoadSetting = {}
    fallback_load: LoadSetting | None = None
    """The best lower load that also met the SLO."""
    noise_percent: float | None = None
    """How far two runs of it may differ by chance: two standard deviations of their difference. It needs repeats."""
    point_seconds: float = 0
    point_requests: float = 0
    planned_requests: int = 0
    replay_seconds: float = 0
    """Of all the trial's points together."""

    @property
    def score(self) -> float:
        """The goal: tok/s/GPU, or tok/s where the model runs on CPUs."""
        return self.output_tokens_per_second_per_gpu or self.output_tokens_per_second


class Trial(Record):
    overrides: dict[str, Any]
    """Empty for the baseline."""
    stage: Stage | None = None
    """None for a variant that never ran."""
    status: Status
    reason: str = ""
    load: LoadSetting = {}
    """The load that a confirmation was asked to measure."""
    predicted: Predicted | None = None
    measured: Measured | None = None
    gpu_held_seconds: float = 0
    folder: str | None = None
    """Of its `result.json`, relative to `tune.json`."""


class Best(Record):
    overrides: dict[str, Any] = {}
    """Empty if the baseline is still the best."""
    gain_percent: float = 0
    """Over the baseline, on the full workload."""
    load: LoadSetting = {}
    slo_met: bool = True


class Tuning(Record):
    """The content of `tune.json`."""

    format: Literal[1] = 1
    stack: str
    fingerprint: str
    """Of the baseline's settings. Only trials with the same one are resumed."""
    finished: bool = False
    conclusion: str = "The search has not finished."
    best: Best = Best()
    noise_percent: float | None = None
    simulated: bool = False
    gpu_held_seconds: float = 0
    cost_usd: float | None = None
    notes: list[str] = []
    trials: list[Trial] = []


def measured_of(result: Result) -> Measured | None:
    """None unless the result is valid."""
    by_load: dict[tuple[tuple[str, float], ...], list[Point]] = defaultdict(list)
    for point in result.points:
        by_load[tuple(_load_of(point).items())].append(point)
    if not result.valid or not by_load or not all(p.valid and p.output_tokens_per_second for p in result.points):
        return None
    loads = [_averaged(points, result) for _, points in sorted(by_load.items())]
    best = max((each for each in loads if each.slo_met), key=lambda each: each.score, default=loads[0])
    lower = max((each for each in loads[: loads.index(best)] if each.slo_met), key=lambda e: e.score, default=None)
    return best.model_copy(update={"fallback_load": lower.load if lower else None})


def _load_of(point: Point) -> LoadSetting:
    if point.request_rate:
        return {"requestRate": point.request_rate}
    return {"concurrency": point.concurrency} if point.concurrency else {}


def _averaged(points: list[Point], result: Result) -> Measured:
    metrics: dict[str, Any] = {}
    for name in _AVERAGED:
        if None not in (values := [getattr(point, name) for point in points]):
            metrics[name] = fmean(values)
    rates = [point.output_tokens_per_second or 0 for point in points]
    return Measured(
        **metrics,
        slo_met=all(point.slo_met is not False for point in points),
        simulated=result.simulated,
        failed_probes=[probe.name for probe in result.probes if probe.status == "failed"],
        load=_load_of(points[0]),
        noise_percent=100 * 2 * math.sqrt(2) * stdev(rates) / fmean(rates) if len(rates) > 1 else None,
        point_seconds=fmean(point.duration_seconds or 0 for point in points),
        point_requests=fmean(point.requests.complete + point.requests.too_long for point in points),
        planned_requests=points[0].requests.planned,
        replay_seconds=sum(point.duration_seconds or 0 for point in result.points),
    )
