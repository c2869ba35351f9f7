"""The results of one report, each under a name of its own."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from dynorig_perf.report.words import plain, setting
from dynorig_perf.result import Metrics, Point, PublishedPoint, Result


@dataclass(frozen=True)
class Run:
    name: str
    result: Result
    folder: Path | None = None
    """The folder of `result.json`, if it came from disk."""

    @property
    def label(self) -> str:
        return f"{self.name} (simulated)" if self.result.simulated else self.name

    @property
    def valid(self) -> bool:
        return self.result.valid and all(point.valid for point in self.result.points)

    @property
    def points(self) -> list[Point]:
        """In order of concurrency. One that is not valid has no metrics, whatever its file says."""
        blank = dict.fromkeys(Metrics.model_fields)
        points = (point if point.valid else point.model_copy(update=blank) for point in self.result.points)
        return sorted(points, key=lambda point: (point.concurrency or 0, point.repeat))

    @property
    def measured(self) -> dict[int | None, list[Point]]:
        """The valid points, by concurrency."""
        groups: dict[int | None, list[Point]] = {}
        for point in self.points:
            if point.valid:
                groups.setdefault(point.concurrency, []).append(point)
        return groups

    @property
    def published(self) -> dict[int, list[PublishedPoint]]:
        """The rows to compare with, by concurrency. A simulated run has none."""
        groups: dict[int, list[PublishedPoint]] = {}
        if not self.result.simulated:
            for row in sorted(self.result.published.points, key=lambda row: row.concurrency):
                groups.setdefault(row.concurrency, []).append(self._per_gpu(row))
        return groups

    @property
    def setup(self) -> dict[str, str]:
        """What was run, by dotted key: settings, images, commits and versions."""
        provenance = self.result.provenance
        stored = provenance.model_dump(exclude={"config", "overrides", "sandbox_overrides", "cost_usd"})
        return dict(_flatten(stored | provenance.overrides | provenance.config))

    def _per_gpu(self, row: PublishedPoint) -> PublishedPoint:
        """A row that gives only the total is of the recipe's GPUs, whose number is known unless it was overridden."""
        provenance = self.result.provenance
        resized = {"serving.workers", "serving.gpusPerWorker"} & provenance.overrides.keys()
        if row.output_tokens_per_second_per_gpu or not row.output_tokens_per_second or not provenance.gpus or resized:
            return row
        per_gpu = row.output_tokens_per_second / provenance.gpus
        return row.model_copy(update={"output_tokens_per_second_per_gpu": per_gpu})


def name_runs(results: Sequence[Result], folders: Sequence[Path] = ()) -> list[Run]:
    """Names each run after its stack. Runs of one stack add an override that tells them apart, or else a number."""
    runs = [Run(plain(result.stack), result, folders[i] if folders else None) for i, result in enumerate(results)]
    for stack in {run.name for run in runs}:
        places = [index for index, run in enumerate(runs) if run.name == stack]
        if len(places) > 1:
            for index, suffix in zip(places, _suffixes([runs[index] for index in places]), strict=True):
                runs[index] = replace(runs[index], name=f"{stack} {suffix}")
    return runs


def _suffixes(runs: Sequence[Run]) -> list[str]:
    setups = [run.setup for run in runs]
    overrides = {key: value for run in runs for key, value in run.result.provenance.overrides.items()}
    # A word such as `round-robin` says more than a switch or a number.
    for key in sorted(overrides, key=lambda key: (not isinstance(overrides[key], str), key)):
        suffixes = [f"{key.rpartition('.')[2]}={setup[key]}" for setup in setups if key in setup]
        if len(set(suffixes)) == len(runs) and max(map(len, suffixes)) <= 28:
            return suffixes
    return [f"#{number}" for number in range(1, len(runs) + 1)]


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        elif value is not None and value != "":
            yield plain(f"{prefix}{key}"), plain(setting(value))


def mean(rows: Sequence[Metrics], metric: str) -> float | None:
    values = [value for row in rows if (value := getattr(row, metric)) is not None]
    return fmean(values) if values else None


def rate(runs: Sequence[Run]) -> str:
    """The metric that stands for throughput: per GPU, unless a run had none."""
    points = [point for run in runs for point in run.points]
    without_gpu = any(point.output_tokens_per_second and not point.output_tokens_per_second_per_gpu for point in points)
    return "output_tokens_per_second" if without_gpu else "output_tokens_per_second_per_gpu"


def headline_metrics(runs: Sequence[Run]) -> tuple[str, ...]:
    return rate(runs), "user_tokens_per_second_p50", "ttft_ms_p50"


def simulated_mark(runs: Sequence[Run]) -> str:
    """What a table or plot of these runs must say."""
    simulated = [run.result.simulated for run in runs]
    if not any(simulated):
        return ""
    return "simulated" if all(simulated) else "partly simulated"
