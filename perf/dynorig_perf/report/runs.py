"""The results of one report, each under a name of its own."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from dynorig_perf.comparable import Work, why_not_comparable, work_of
from dynorig_perf.errors import InputError
from dynorig_perf.export import RECORDS, read_requests, read_summary
from dynorig_perf.records import RequestRecord
from dynorig_perf.repeats import by_load
from dynorig_perf.report.words import setting, verdict
from dynorig_perf.result import METRICS, Diagnosis, Load, Point, PublishedPoint, Result
from dynorig_perf.search import MARK, best_load, small_samples
from dynorig_perf.specs import SloSpec
from dynorig_perf.text import printable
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
    beside_real: bool = False
    """Whether the report has a real run."""

    @cached_property
    def label(self) -> str:
        """The name, marked if the run is simulated among real ones. Otherwise each table and plot has the mark."""
        return f"{self.name} (simulated)" if self.result.simulated and self.beside_real else self.name

    @cached_property
    def valid(self) -> bool:
        return self.result.valid and all(point.valid for point in self.result.points)

    @cached_property
    def started_at(self) -> datetime | None:
        """In UTC, from the run's id or else from its first point or phase."""
        with suppress(ValueError):
            return datetime.strptime(self.result.run_id[:15], "%Y%m%d-%H%M%S").replace(tzinfo=UTC)
        times = [each.started_at for each in self.result.points] + [
            each.started_at for each in self.result.timeline.phases
        ]
        return min((time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC) for time in times if time), default=None)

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

    @cached_property
    def goodput(self) -> dict[str, Any]:
        """The limits that made a request good, by their stored keys."""
        stored = self._benchmark("goodput")
        return {key: limit for key, limit in stored.items() if limit is not None} if isinstance(stored, dict) else {}

    @property
    def has_slo(self) -> bool:
        return any(point.slo_met is not None for point in self.points)

    def verdict(self, *repeats: Point) -> str:
        """The worst of the repeats' verdicts, marked if it rests on too few requests."""
        return verdict(*repeats) + (f"\n{MARK}" if small_samples(repeats, self.slo) else "")

    @cached_property
    def small_samples(self) -> list[str]:
        """Each limit of the SLO that a load has too few requests for."""
        return [text for repeats in self.measured.values() for text in small_samples(repeats, self.slo)]

    @cached_property
    def work(self) -> Work | None:
        """At the best load, or else the lightest. None if nothing was measured."""
        points = self.best or next(iter(self.measured.values()), [])
        return work_of(self.result, points) if points else None

    @property
    def model(self) -> str | None:
        return self.setup.get("serving.model") or next(map(printable, self.result.provenance.models), None)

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
        setup = dict(_flatten(stored | provenance.overrides | provenance.config))
        setup.pop("benchmark.rerun", None)  # It only tells one run from another.
        return setup

    def folder_of(self, point: Point) -> Path | None:
        """None unless the point's records are there, inside the result's own folder."""
        if self.folder is None or point.folder is None:
            return None
        try:
            records = (self.folder / point.folder / RECORDS).resolve()
            return records.parent if records.is_relative_to(self.folder.resolve()) and records.is_file() else None
        except (OSError, ValueError):
            return None

    def requests_of(self, point: Point) -> list[RequestRecord]:
        """Empty if the point's records are missing or damaged."""
        folder = self.folder_of(point)
        try:
            return list(read_requests(folder / RECORDS, read_summary(folder / RECORDS))) if folder else []
        except (InputError, OSError, ValueError):
            return []

    @cached_property
    def diagnoses(self) -> list[tuple[Load, Diagnosis]]:
        """One for each load, unless its repeats name different causes."""
        found: dict[tuple[Load, str], Diagnosis] = {}
        for point in self.points:
            if point.diagnosis:
                found.setdefault((point.load, point.diagnosis.cause), point.diagnosis)
        return [(load, diagnosis) for (load, _), diagnosis in found.items()]

    def _benchmark(self, key: str) -> Any:
        section = self.result.provenance.config.get("benchmark")
        return section.get(key) if isinstance(section, dict) else None

    def _as_shown(self, point: Point) -> Point:
        if not point.valid:
            return point.model_copy(update=dict.fromkeys([*METRICS, "gpu_watts", "joules_per_output_token"]))
        return point.model_copy(update={"slo_met": meets(point, self.report_slo)}) if self.report_slo else point


def name_runs(results: Sequence[Result], folders: Sequence[Path] = (), slo: SloSpec | None = None) -> list[Run]:
    """Names each run after its stack. Runs of one stack add an override that tells them apart, or else a number.

    `slo` replaces every run's own. Without it, runs that have none take the one that all the others share.
    """
    has_real = not all(result.simulated for result in results)
    runs = [
        Run(printable(result.stack), result, folders[i] if folders else None, slo, has_real)
        for i, result in enumerate(results)
    ]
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


def by_date(runs: Sequence[Run]) -> list[Run]:
    """Oldest first, after any that have no date."""
    return sorted(runs, key=lambda run: run.started_at or datetime.min.replace(tzinfo=UTC))


def throughput_metric(runs: Sequence[Run]) -> str:
    """The metric that stands for throughput: per GPU, unless a run had none."""
    points = [point for run in runs for point in run.points]
    without_gpu = any(point.output_tokens_per_second and not point.output_tokens_per_second_per_gpu for point in points)
    return "output_tokens_per_second" if without_gpu else "output_tokens_per_second_per_gpu"


def headline_metrics(runs: Sequence[Run]) -> tuple[str, ...]:
    return throughput_metric(runs), *HEADLINE_METRICS[1:]


def other_work(run: Run, other: Run) -> str | None:
    """Why two runs cannot be compared at their best loads. None if they can, or if one measured nothing."""
    reason = why_not_comparable(run.work, other.work) if run.work and other.work else None
    return reason and printable(reason)


def other_goodput(run: Run, other: Run) -> bool:
    """Whether the two counted good requests by different limits, so that their `goodPercent` cannot be compared."""
    return bool(run.goodput and other.goodput) and run.goodput != other.goodput


def set_apart(runs: Sequence[Run]) -> dict[int, str]:
    """By place, why a run is neither ranked nor plotted: it is not in the largest group that did the same work.

    A group of real runs comes before any of simulated ones, and valid runs count before the others.
    """
    groups: list[list[Run]] = []
    # A group's first run stands for it. An export cannot, because it would match runs that differ from each other.
    for run in sorted(runs, key=lambda run: (not run.valid, not (run.work and run.work.settings))):
        if not run.work:
            continue
        if group := next((group for group in groups if not other_work(run, group[0])), None):
            group.append(run)
        else:
            groups.append([run])
    if not groups:
        return {}
    main = max(groups, key=lambda group: (not group[0].result.simulated, sum(run.valid for run in group)))
    reasons = {place: other_work(run, main[0]) for place, run in enumerate(runs)}
    return {
        place: f"{runs[place].name} did other work than {main[0].name}: {reason}."
        for place, reason in reasons.items()
        if reason
    }


def simulated_mark(runs: Sequence[Run]) -> str:
    """What a table or plot of these runs must say."""
    simulated = [run.result.simulated for run in runs]
    if not any(simulated):
        return ""
    return "simulated" if all(simulated) else "partly simulated"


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
            yield printable(f"{prefix}{key}"), printable(setting(value))
