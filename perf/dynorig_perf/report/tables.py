"""The report's tables, as plain text cells that each format escapes in its own way."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

from dynorig_perf.repeats import mean, stored_name, summarize
from dynorig_perf.report import words
from dynorig_perf.report.runs import Run, headline_metrics, simulated_mark
from dynorig_perf.report.words import MISSING
from dynorig_perf.result import METRICS, Load, Metrics, Point, PublishedPoint


@dataclass(frozen=True)
class Row:
    cells: list[str]
    """A cell may hold several lines."""
    kind: Literal["plain", "winner", "invalid", "mean", "published", "difference"] = "plain"
    run: int | None = None
    """In a run's first row, its place in the report."""


@dataclass(frozen=True)
class Table:
    title: str
    mark: str
    """Says so when metrics in it are simulated."""
    columns: list[str]
    rows: list[Row]
    numeric: range = range(0)
    """The columns that are set flush right."""
    notes: list[str] = field(default_factory=list)

    @property
    def heading(self) -> str:
        return f"{self.title} ({self.mark})" if self.mark else self.title


def load_column(runs: Sequence[Run]) -> str:
    return "Load" if any(point.request_rate for run in runs for point in run.points) else "Conc."


def headline(runs: Sequence[Run], more: Sequence[str] = ()) -> Table:
    """Every point, then the mean of its repeats and the published row. The first column names the run."""
    points = [point for run in runs for point in run.points]
    goodput = ["goodput_requests_per_second", "good_percent"] if mean(points, "good_percent") is not None else []
    metrics, rows = [*headline_metrics(runs), *goodput, *more], []
    for index, run in enumerate(runs):
        own = list(_headline_rows(run, metrics))
        for position, row in enumerate(own):
            first = position == 0
            rows.append(Row([run.label if first else "", *row.cells], row.kind, index if first else None))
    columns = ["Run", load_column(runs), *(words.label(metric) for metric in metrics), "Requests", "Verdict"]
    return Table("Results", simulated_mark(runs), columns, rows, range(1, 2 + len(metrics)))


def _headline_rows(run: Run, metrics: Sequence[str]) -> Iterator[Row]:
    points, measured, published = run.points, run.measured, run.published
    summaries = {Load(summary.concurrency or None, summary.request_rate): summary for summary in summarize(points)}
    if not points:
        yield Row([MISSING, *(MISSING for _ in metrics), "none", "NOT VALID" if not run.valid else ""], "invalid")
    for load, repeats in groupby(points, lambda point: point.load):
        for point in repeats:
            values = [run.cell([point], metric) for metric in metrics]
            cells = [words.load(load), *values, words.requests(point), words.verdict(point)]
            yield Row(cells, "plain" if point.valid else "invalid")
        if load in summaries:
            summary = summaries[load]
            spreads = [summary.figures.get(stored_name(metric)) for metric in metrics]
            values = [f"{words.number(s.mean)}\n± {words.number(s.stdev)}" if s else MISSING for s in spreads]
            yield Row([words.load(load), *values, f"mean of {summary.repeats}\n± std. dev.", ""], "mean")
        if load in published:
            yield _published_row(run, published[load], metrics)
            if load in measured:
                changes = [_change(measured[load], published[load], metric) for metric in metrics]
                yield Row(["", *changes, "", "difference"], "difference")
    if points and not any(point.load in published for point in points):
        yield from (_published_row(run, group, metrics) for group in published.values())


def _change(ours: Sequence[Metrics], theirs: Sequence[Metrics], metric: str) -> str:
    new, old = mean(ours, metric), mean(theirs, metric)
    if metric.endswith("_percent") and new is not None and old is not None:
        return f"{new - old:+.1f} points"
    return words.change(new, old)


def _published_row(run: Run, group: Sequence[PublishedPoint], metrics: Sequence[str]) -> Row:
    first, counts = group[0], ""
    if len(group) > 1:
        counts = f"mean of {len(group)}"
    elif first.complete is not None and first.planned is not None:
        counts = words.progress(first.complete, first.planned, capped=False)
    values = [run.cell(group, metric) for metric in metrics]
    return Row([str(first.concurrency), *values, counts, "published"], "published")


def all_metrics(runs: Sequence[Run]) -> Table | None:
    """Every metric of each load, as the mean of its valid repeats."""
    groups = [(index, run, group) for index, run in enumerate(runs) for group in run.measured.values()]
    metrics = [metric for metric in METRICS if any(mean(group, metric) is not None for _, _, group in groups)]
    rows, previous = [], None
    for index, run, group in groups:
        values = [run.cell(group, metric) for metric in metrics]
        first, previous = index != previous, index
        cells = [run.label if first else "", words.load(group[0].load), *values]
        rows.append(Row(cells, run=index if first else None))
    columns = ["Run", load_column(runs), *(words.label(metric) for metric in metrics)]
    repeated = any(len(group) > 1 for _, _, group in groups)
    notes = ["Each row is the mean of its valid repeats."] if repeated else []
    return Table("All metrics", simulated_mark(runs), columns, rows, range(1, len(columns)), notes) if rows else None


def point_metrics(run: Run, point: Point) -> Table:
    """One point's metrics, a line each."""
    known = [metric for metric in METRICS if getattr(point, metric) is not None]
    rows = [Row([words.label(metric), run.cell([point], metric)]) for metric in known]
    return Table("Metrics", simulated_mark([run]), ["Metric", "Value"], rows, range(1, 2))


def other_published(run: Run, shown: Sequence[str] = ()) -> Table | None:
    """The published metrics, less the headline and others already shown, beside ours. None for a simulated run."""
    rows, measured, shown = [], run.measured, [*headline_metrics([run]), *shown]
    for load, group in run.published.items():
        for metric in METRICS:
            theirs = mean(group, metric)
            repeated = metric == "output_tokens_per_second" and run.result.provenance.gpus == 1
            if theirs is not None and load in measured and metric not in shown and not repeated:
                ours = mean(measured[load], metric)
                cells = [
                    words.label(metric),
                    words.load(load),
                    words.number(ours),
                    words.number(theirs),
                    words.change(ours, theirs),
                ]
                rows.append(Row(cells))
    loaded, expected = run.result.timeline.worker_start_seconds, run.result.published.load_seconds
    if run.published and loaded and expected:
        rows.append(
            Row(["Worker start s", "", words.number(loaded), words.number(expected), words.change(loaded, expected)])
        )
    columns = ["Metric", "Conc.", "Measured", "Published", "Difference"]
    return Table(f"{run.name}: other published metrics", "", columns, rows, range(1, 5)) if rows else None


def published_notes(run: Run) -> list[str]:
    """What must be said beside every comparison with published metrics."""
    published = run.result.published
    if not run.published:
        return []
    notes = [
        published.note,
        "This run overrides the recipe, so it is not the published set-up." if run.result.provenance.overrides else "",
        published.source and f"Source: {published.source}",
    ]
    return [words.plain(note).strip() for note in notes if note]


def against_first(runs: Sequence[Run], more: Sequence[str] = ()) -> Table | None:
    """How later runs differ from the first, at each shared load or else at their best. Real never meets simulated."""
    metrics = [*headline_metrics(runs), *more]
    first, rows = runs[0], []
    for index, run in enumerate(runs[1:], 1):
        pairs = [
            (words.load(load), group, first.measured[load])
            for load, group in run.measured.items()
            if load in first.measured
        ]
        if not pairs and run.best and first.best:
            pairs = [("best", run.best, first.best)]
        for position, (place, ours, theirs) in enumerate(
            pairs if run.result.simulated == first.result.simulated else []
        ):
            cells = [run.label if position == 0 else "", place, *(_change(ours, theirs, metric) for metric in metrics)]
            rows.append(Row(cells, run=index if position == 0 else None))
    columns = ["Run", load_column(runs), *(words.label(metric) for metric in metrics)]
    title = f"Change from {first.name}"
    return Table(title, simulated_mark([first]), columns, rows, range(1, len(columns))) if rows else None


def differences(runs: Sequence[Run]) -> Table | None:
    """The settings, images, commits and versions that are not the same in all runs."""
    facts = [run.setup for run in runs]
    keys = sorted({key for fact in facts for key in fact})
    rows = [
        Row([key, *(fact.get(key, MISSING) for fact in facts)])
        for key in keys
        if len({fact.get(key) for fact in facts}) > 1
    ]
    columns = ["Setting", *(run.label for run in runs)]
    return Table("What differs between the runs", simulated_mark(runs), columns, rows) if rows else None
