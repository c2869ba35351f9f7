"""What a search records: its trials and its conclusion, as `tune.json`."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from pydantic import ValidationError

from dynorig_perf.comparable import Work, work_of
from dynorig_perf.errors import InputError
from dynorig_perf.model import Record
from dynorig_perf.quality import Accuracy
from dynorig_perf.repeats import averaged, throughput
from dynorig_perf.report.runs import Run
from dynorig_perf.result import Diagnosis, Metrics, MetricsAtLoad, Point, Result
from dynorig_perf.search import MARK, best_load, small_samples

FILE_NAME = "tune.json"

Stage = Literal["screening", "confirmation"]
Status = Literal["measured", "failed", "interrupted", "skipped", "rejected"]
"""A `skipped` variant was not worth a trial or did not fit the budget. A `rejected` one may not run."""

LoadSetting = dict[str, int | float]
"""One point's `concurrency` or `requestRate`. It is empty for a trace that is replayed on its timestamps."""


class Prediction(MetricsAtLoad):
    """Metrics from a model, not from a server. They are for ranking variants."""

    output_tokens_per_second_per_gpu: float
    generated_trace: bool = False
    """A generated trace of the published shape replaced the workload's file."""
    calibrated_tokens_per_second_per_gpu: float | None = None
    """In a search, scaled so that the baseline's prediction equals its measurement."""


class Measurement(Metrics, Record):
    """A trial's best load or, if it is overloaded at every load, its lightest. Repeats are averaged.

    A slice's loads, request counts and `work` are those of the full size that it stands for. Its metrics are its own.
    """

    output_tokens_per_second: float
    overloaded: bool = False
    slo_met: bool = True
    """True where no SLO is set."""
    simulated: bool = False
    failed_probes: list[str] = []
    passed_probes: list[str] = []
    accuracy: Accuracy | None = None
    diagnosis: Diagnosis | None = None
    """The one that most repeats have."""
    load: LoadSetting = {}
    fallback_load: LoadSetting | None = None
    """The best lower load that also met the SLO."""
    noise_percent: float | None = None
    """Only in an earlier release's trial, which took the noise from its repeats."""
    point_seconds: float = 0
    point_requests: float = 0
    planned_requests: int = 0
    replay_seconds: float = 0
    """Of all the trial's points together."""
    work: Work | None = None
    """Null only in an earlier release's trial."""
    small_samples: list[str] = []
    """Each limit of the SLO that the load has too few requests for."""

    @property
    def score(self) -> float:
        """The goal: tok/s/GPU, or tok/s where the model runs on CPUs."""
        return throughput([self]) or 0

    def with_score(self, score: float) -> "Measurement":
        per_gpu = self.output_tokens_per_second_per_gpu
        return self.model_copy(update={f"output_tokens_per_second{'_per_gpu' if per_gpu else ''}": score})

    @property
    def shortfall(self) -> str:
        """Why it cannot win. Empty if it can."""
        missed = f"SLO missed, {MARK}" if self.small_samples else "SLO missed"
        return "overloaded" if self.overloaded else "" if self.slo_met else missed


class Trial(Record):
    overrides: dict[str, Any]
    """Empty for the baseline."""
    stage: Stage | None = None
    """None for a variant that never ran."""
    status: Status
    reason: str = ""
    pod_removed: bool = False
    """It was interrupted by someone or something that removed one of its pods."""
    pool: int = 0
    """Counts the attempts. Each gets its GPUs anew, so scores are compared only within one."""
    round: int = 0
    """Trials with the same number ran side by side. It is 0 in an earlier release's trial, which ran alone."""
    share: float = 1
    """Of the variant's workers and load. Below 1, the trial ran on a slice."""
    kept_workers: bool = False
    """It ran on the workers of the round before, so it is no separate deployment."""
    load: LoadSetting = {}
    """The load that a confirmation was asked to measure."""
    predicted: Prediction | None = None
    """For the screening workload."""
    measured: Measurement | None = None
    gpu_held_seconds: float = 0
    """Its share of the round's time on the pool."""
    folder: str | None = None
    """Of its `result.json`, relative to `tune.json`."""


class Best(Record):
    overrides: dict[str, Any] = {}
    """Empty if the baseline is still the best."""
    gain_percent: float = 0
    """Over the baseline, on the full workload."""
    load: LoadSetting = {}
    """Empty if the baseline stays although it is overloaded at every load."""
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
    """The least gain that a confirmation can claim. Null with too few deployments of the baseline."""
    simulated: bool = False
    gpu_held_seconds: float = 0
    cost_usd: float | None = None
    notes: list[str] = []
    trials: list[Trial] = []


def read_tuning(folder: Path) -> Tuning | None:
    """Reads the folder's `tune.json`. None if there is none."""
    path = folder / FILE_NAME
    try:
        tuning = Tuning.model_validate_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValidationError as invalid:
        errors = invalid.errors()
        version = next((error["input"] for error in errors if error["loc"] == ("format",)), None)
        if isinstance(version, int | float) and version > 1:
            raise InputError(
                f"{path} is in format {version}, and this dynorig reads format 1. Upgrade dynorig."
            ) from None
        fault = ": ".join(filter(None, [".".join(map(str, errors[0]["loc"])), errors[0]["msg"]]))
    else:
        zeros = (number for number, trial in enumerate(tuning.trials, 1) if not _has_positive_rates(trial))
        if not (number := next(zeros, None)):
            return tuning
        fault = f"trial {number} has a rate or a load of 0 or less"
    raise InputError(f"{path} is damaged ({fault}). Restore it, or pass another --out.")


def measured_of(result: Result) -> Measurement | None:
    """The result at its best load. None unless it is valid."""
    run = Run(result.stack, result)
    if not run.valid or not run.points or not all(point.output_tokens_per_second for point in run.points):
        return None
    points = run.best or run.measured[run.points[0].load]
    lower = best_load((point for point in run.points if point.load.order < points[0].load.order), run.slo)
    diagnoses = [point.diagnosis for point in points if point.diagnosis]
    causes = [each.cause for each in diagnoses]
    return Measurement(
        **averaged(points),
        overloaded=not run.best,
        slo_met=all(point.slo_met is not False for point in points),
        simulated=result.simulated,
        failed_probes=[probe.name for probe in result.probes if probe.status == "failed"],
        passed_probes=[probe.name for probe in result.probes if probe.status == "passed"],
        accuracy=result.accuracy,
        diagnosis=max(diagnoses, key=lambda each: causes.count(each.cause), default=None),
        load=_load_of(points[0]),
        fallback_load=_load_of(lower[0]) if lower and all(point.qualifies for point in lower) else None,
        point_seconds=fmean(point.duration_seconds or 0 for point in points),
        point_requests=fmean(point.requests.complete + point.requests.too_long for point in points),
        planned_requests=points[0].requests.planned,
        replay_seconds=sum(point.duration_seconds or 0 for point in result.points),
        work=work_of(result, points),
        small_samples=small_samples(points, run.slo),
    )


def baseline_deployments(trials: Sequence[Trial]) -> dict[int, list[Measurement]]:
    """The baseline's screenings on workers of their own, by pool."""
    found: dict[int, list[Measurement]] = {}
    for trial in trials:
        if trial.stage == "screening" and trial.measured and not trial.overrides and not trial.kept_workers:
            found.setdefault(trial.pool, []).append(trial.measured)
    return found


def screened_baseline(trials: Sequence[Trial], pool: int | None = None) -> Measurement | None:
    """The baseline's best deployment on that pool or, without one, on its latest, with the mean score of its like."""
    by_pool = baseline_deployments(trials)
    if not (deployments := by_pool.get(max(by_pool, default=0) if pool is None else pool)):
        return None
    alike = [each for each in deployments if not each.shortfall] or deployments
    return max(alike, key=lambda each: each.score).with_score(fmean(each.score for each in alike))


def spent_seconds(trials: Sequence[Trial]) -> float:
    return sum(trial.gpu_held_seconds for trial in trials)


def next_pool(trials: Sequence[Trial]) -> int:
    """The number of the pool of an attempt that follows these trials."""
    return 1 + max((trial.pool for trial in trials), default=0)


def _has_positive_rates(trial: Trial) -> bool:
    if not (measured := trial.measured):
        return True
    return min(measured.score, measured.output_tokens_per_second, *measured.load.values()) > 0


def _load_of(point: Point) -> LoadSetting:
    if point.request_rate:
        return {"requestRate": point.request_rate}
    return {"concurrency": point.concurrency} if point.concurrency else {}
