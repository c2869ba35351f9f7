"""The results of one report, each under a name of its own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from dynorig_perf.repeats import by_load
from dynorig_perf.report.words import plain, setting
from dynorig_perf.result import METRICS, Load, Point, PublishedPoint, Result
from dynorig_perf.search import best_load
from dynorig_perf.specs import SloSpec
from dynorig_perf.verdict import meets

HEADLINE_METRICS = ("output_tokens_per_second_per_gpu", "user_tokens_per_second_p50", "ttft_ms_p50")
_SIZE_KEYS = ("serving.workers", "serving.gpusPerWorker", "serving.prefill", "serving.manifest")


@dataclass(frozen=True)
class Run:
    name: str
    result: Result
    folder: Path | None = None
    """The folder of `result.json`, if it came from disk."""
    report_slo: SloSpec | None = None
    """An SLO by which to judge the points again, in place of the run's own."""

    @cached_property
    def label(self) -> str:
        return f"{self.name} (simulated)" if self.result.simulated else self.name

    @cached_property
    def valid(self) -> bool:
        return self.result.valid and all(point.valid for point in self.result.points)

    @cached_property
    def points(self) -> list[Point]:
        """In order of load. One that is not valid has no metrics, whatever its file says."""
        return sorted(map(self._as_shown, self.result.points), key=lambda point: (point.load.order, point.repeat))

    @cached_property
    def measured(self) -> dict[Load, list[Point]]:
        return by_load(point for point in self.points if point.valid)

    @cached_property
    def best(self) -> list[Point]:
        """The repeats of the best load. Empty if the run is not valid, or is overloaded at every load."""
        return best_load(self.points, self.slo) if self.valid else []

    @property
    def qualifies(self) -> bool:
        """Whether the run is valid and has a load at which it meets its SLO."""
        return bool(self.best) and all(point.qualifies for point in self.best)

    @cached_property
    def slo(self) -> SloSpec | None:
        if self.report_slo:
            return self.report_slo
        try:
            return SloSpec.model_validate(self._benchmark("slo"))
        except ValidationError:  # There is none, or it has a later release's keys. The stored verdicts still stand.
            return None

    @cached_property
    def limits(self) -> dict[str, float]:
        """The SLO's limits, by metric."""
        return {name: limit for name, limit in self.slo or () if limit is not None}

    @property
    def has_slo(self) -> bool:
        return any(point.slo_met is not None for point in self.points)

    @property
    def workload(self) -> str:
        """Equal for runs that sent the same kind of requests."""
        settings = self._benchmark("workload")
        lengths = [settings.get(key) for key in ("inputTokens", "outputTokens")] if isinstance(settings, dict) else []
        return setting([self.result.provenance.workload_sha256, *filter(None, lengths)])

    @property
    def model(self) -> str | None:
        return self.setup.get("serving.model") or next(map(plain, self.result.provenance.models), None)

    @cached_property
    def published(self) -> dict[Load, list[PublishedPoint]]:
        """The rows to compare with, by load. A simulated run has none."""
        provenance = self.result.provenance
        # The rows are of the recipe's GPUs, whose number is known unless it was overridden.
        resized = any(key.startswith(_SIZE_KEYS) for key in provenance.overrides)
        rows = (
            [] if self.result.simulated else self.result.published.per_gpu(None if resized else provenance.gpus).points
        )
        groups: dict[Load, list[PublishedPoint]] = {}
        for row in sorted(rows, key=lambda row: row.concurrency):
            groups.setdefault(Load(row.concurrency), []).append(row)
        return groups

    @cached_property
    def setup(self) -> dict[str, str]:
        """What was run, by dotted key: settings, images, commits and versions."""
        provenance = self.result.provenance
        stored = provenance.model_dump(
            exclude={"config", "overrides", "sandbox_overrides", "manifest_changes", "warnings", "cost_usd"}
        )
        return dict(_flatten(stored | provenance.overrides | provenance.config))

    def _benchmark(self, key: str) -> Any:
        section = self.result.provenance.config.get("benchmark")
        return section.get(key) if isinstance(section, dict) else None

    def _as_shown(self, point: Point) -> Point:
        if not point.valid:
            return point.model_copy(update=dict.fromkeys(METRICS))
        return point.model_copy(update={"slo_met": meets(point, self.report_slo)}) if self.report_slo else point


def name_runs(results: Sequence[Result], folders: Sequence[Path] = (), slo: SloSpec | None = None) -> list[Run]:
    """Names each run after its stack. Runs of one stack add an override that tells them apart, or else a number.

    `slo` replaces every run's own. Without it, runs that have none take the one that all the others share.
    """
    runs = [Run(plain(result.stack), result, folders[i] if folders else None, slo) for i, result in enumerate(results)]
    if len(shared := {run.slo for run in runs if run.slo}) == 1:
        runs = [run if run.has_slo else replace(run, report_slo=next(iter(shared))) for run in runs]
    stacks: dict[str, list[int]] = {}
    for index, run in enumerate(runs):
        stacks.setdefault(run.name, []).append(index)
    for stack, places in stacks.items():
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


def rate(runs: Sequence[Run]) -> str:
    """The metric that stands for throughput: per GPU, unless a run had none."""
    points = [point for run in runs for point in run.points]
    without_gpu = any(point.output_tokens_per_second and not point.output_tokens_per_second_per_gpu for point in points)
    return "output_tokens_per_second" if without_gpu else "output_tokens_per_second_per_gpu"


def headline_metrics(runs: Sequence[Run]) -> tuple[str, ...]:
    return rate(runs), *HEADLINE_METRICS[1:]


def why_not_comparable(run: Run, other: Run) -> str | None:
    """What keeps two runs from being ranked, plotted or compared together. None if nothing does."""
    # A run that measured nothing may never have learned that its workers were mocks.
    ours, theirs = ("simulated" if each.result.simulated else each.measured and "real" for each in (run, other))
    if ours and theirs and ours != theirs:
        return f"{run.name} is {ours} and {other.name} is {theirs}"
    return None


def comparable(runs: Sequence[Run]) -> Callable[[Run], bool]:
    """Whether a run is ranked and plotted. It must be comparable with the first measured run, real if there is one."""
    reference = min(runs, key=lambda run: (not run.measured, run.result.simulated), default=None)
    return lambda run: not (reference and why_not_comparable(run, reference))


def simulated_mark(runs: Sequence[Run]) -> str:
    """What a table or plot of these runs must say."""
    simulated = [run.result.simulated for run in runs]
    if not any(simulated):
        return ""
    return "simulated" if all(simulated) else "partly simulated"
