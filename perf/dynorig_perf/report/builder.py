"""Builds every table, as plain text cells that each format escapes in its own way.

A row gives its cells by heading, so a new column is one more key in the rows that have a value for it.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from dynorig_perf.repeats import mean
from dynorig_perf.report import words
from dynorig_perf.result import Metrics

Cells = Mapping[str, str]
"""By heading. A cell may hold several lines."""


@dataclass(frozen=True)
class Row:
    labels: Cells
    """What the row is about. These columns come first."""
    figures: Cells = field(default_factory=dict)
    """These are set flush right."""
    remarks: Cells = field(default_factory=dict)
    """These come last."""
    kind: Literal["plain", "winner", "invalid", "mean", "published", "difference"] = "plain"
    run: int | None = None
    """The place in the report of the run that the labels name. They are shown only in that run's first row."""


@dataclass(frozen=True)
class Line:
    """A row with a cell for every column."""

    cells: list[str]
    kind: str
    run: int | None
    """In a run's first row, its place in the report."""


@dataclass(frozen=True)
class Table:
    """Text cells under their headings. It is false if it has no rows."""

    title: str
    mark: str
    """Says so when metrics in it are simulated or predicted."""
    columns: list[str]
    rows: list[Line]
    numeric: range
    notes: list[str]

    @property
    def heading(self) -> str:
        return f"{self.title} ({self.mark})" if self.mark else self.title

    def __bool__(self) -> bool:
        return bool(self.rows)


def build(title: str, rows: Iterable[Row], mark: str = "", notes: Iterable[str] = ()) -> Table:
    """Lines the rows up in columns, in the order in which headings first appear. A blank column is left out."""
    rows, lines, previous = list(rows), [], None
    labels = _headings([row.labels for row in rows])
    figures = _headings([row.figures for row in rows])
    remarks = _headings([row.remarks for row in rows])
    for row in rows:
        continues, previous = row.run is not None and row.run == previous, row.run
        groups = ({} if continues else row.labels, labels), (row.figures, figures), (row.remarks, remarks)
        cells = [given.get(heading, "") for given, headings in groups for heading in headings]
        lines.append(Line(cells, row.kind, None if continues else row.run))
    numeric = range(len(labels), len(labels) + len(figures))
    return Table(title, mark, [*labels, *figures, *remarks], lines, numeric, list(notes))


def means(rows: Sequence[Metrics], metrics: Iterable[str], limits: Mapping[str, float] | None = None) -> dict[str, str]:
    """By label, the mean of each metric, with the digits that show whether it is within its limit."""
    return {words.label(name): words.figure(name, mean(rows, name), (limits or {}).get(name)) for name in metrics}


def changes(ours: Sequence[Metrics], theirs: Sequence[Metrics], metrics: Iterable[str]) -> dict[str, str]:
    """By label, how each metric's mean differs: in points for a share, and otherwise in percent."""

    def change(metric: str) -> str:
        new, old = mean(ours, metric), mean(theirs, metric)
        if metric.endswith("_percent") and new is not None and old is not None:
            return f"{new - old:+.1f} points"
        return words.change(new, old)

    return {words.label(metric): change(metric) for metric in metrics}


def _headings(rows: Sequence[Cells]) -> list[str]:
    headings = dict.fromkeys(heading for cells in rows for heading in cells)
    return [heading for heading in headings if any(cells.get(heading) for cells in rows)]
