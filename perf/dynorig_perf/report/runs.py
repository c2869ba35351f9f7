"""The results of one report, each under a name of its own."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from dynorig_perf.report.words import plain
from dynorig_perf.result import Figures, Point, PublishedPoint, Result


@dataclass(frozen=True)
class Run:
    name: str
    result: Result
    folder: Path | None = None
    """Where `result.json` lies, if it came from disk."""

    @property
    def label(self) -> str:
        return f"{self.name} (simulated)" if self.result.simulated else self.name

    @property
    def valid(self) -> bool:
        return self.result.valid and all(point.valid for point in self.result.points)

    @property
    def points(self) -> list[Point]:
        """In order of concurrency. One that is not valid has no figures, whatever its file says."""
        blank = dict.fromkeys(Figures.model_fields)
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

    def _per_gpu(self, row: PublishedPoint) -> PublishedPoint:
        """A row that gives only the total is of the recipe's GPUs, whose number is known unless it was overridden."""
        provenance = self.result.provenance
        resized = {"serving.workers", "serving.gpusPerWorker"} & provenance.overrides.keys()
        if row.output_tokens_per_second_per_gpu or not row.output_tokens_per_second or not provenance.gpus or resized:
            return row
        per_gpu = row.output_tokens_per_second / provenance.gpus
        return row.model_copy(update={"output_tokens_per_second_per_gpu": per_gpu})


def name_runs(results: Sequence[Result], folders: Sequence[Path] = ()) -> list[Run]:
    """A run goes by its stack; runs of one stack are numbered in the order given."""
    stacks = [plain(result.stack) for result in results]
    totals, seen = Counter(stacks), Counter[str]()
    runs = []
    for index, (stack, result) in enumerate(zip(stacks, results, strict=True)):
        seen[stack] += 1
        name = f"{stack} #{seen[stack]}" if totals[stack] > 1 else stack
        runs.append(Run(name, result, folders[index] if folders else None))
    return runs


def mean(rows: Sequence[Figures], figure: str) -> float | None:
    values = [value for row in rows if (value := getattr(row, figure)) is not None]
    return fmean(values) if values else None


def simulated_mark(runs: Sequence[Run]) -> str:
    """What a table or plot of these runs must say."""
    simulated = [run.result.simulated for run in runs]
    if not any(simulated):
        return ""
    return "simulated" if all(simulated) else "partly simulated"
