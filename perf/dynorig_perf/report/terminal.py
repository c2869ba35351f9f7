"""The report as terminal tables. Every cell is `Text`, so that no name is read as markup."""

import textwrap
from collections.abc import Sequence

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from dynorig_perf.report import tables, words
from dynorig_perf.report.answer import answer
from dynorig_perf.report.builder import Table
from dynorig_perf.report.notes import SIMULATED, Note, diagnoses, notes
from dynorig_perf.report.runs import Run, name_runs, simulated_mark
from dynorig_perf.result import Result
from dynorig_perf.specs import SloSpec
from dynorig_perf.text import printable

_STYLES = {"plain": "", "winner": "bold", "invalid": "red", "mean": "bold", "published": "cyan", "difference": "cyan"}


def show(results: Sequence[Result], console: Console, slo: SloSpec | None = None) -> None:
    """The answer, a table for each result with what must be read beside it, and how the later ones differ."""
    runs = name_runs(results, slo=slo)
    if len(runs) > 1 or any(len(run.points) > 1 for run in runs):  # One point's own table is the whole answer.
        found = answer(runs)
        console.print(Text(found.sentence, "bold"), *(Text(text, "red") for text in found.cautions), "", sep="\n")
        if len(runs) > 1:
            for table in filter(None, [found.table, found.apart]):
                show_table(table, console)
    for run in runs:
        title = f"{run.name}, run {printable(run.result.run_id)}"
        show_table(tables.headline([run], title=title), console)
        _show_notes(diagnoses(run), console)
        if others := tables.other_published(run):
            show_table(others, console)
        _show_notes(notes(run), console)
    if runs and (changes := tables.against_first(runs)):
        show_table(changes, console)
    if simulated_mark(runs):
        console.print(Text(SIMULATED, "yellow"))


def show_point(run: Run, title: str, console: Console) -> None:
    """A run's only point in full: its verdict, counts and every metric."""
    (point,) = run.points
    counts = point.requests
    tally = f"{counts.too_long:,} too long, {counts.failed:,} failed, {counts.cut_short:,} cut short"
    load = Note("Concurrency", str(point.concurrency or "not recorded"))
    if point.achieved_request_rate:
        offered = f"{point.load} offered, " if point.request_rate else ""
        load = Note("Request rate", f"{offered}{words.number(point.achieved_request_rate)} req/s sent")
    lines = [
        Note("Verdict", words.verdict(point), alarming=not point.valid),
        *(Note("Verdict", text, alarming=True) for text in run.small_samples),
        Note("Complete", words.progress(counts.complete, counts.planned, capped=point.capped)),
        Note("Others", tally),
        load,
        Note("Output", f"{point.output_tokens or 0:,} tokens in {words.duration(point.duration_seconds or 0)}"),
        *diagnoses(run),
        *notes(run),
    ]
    console.print(Text(printable(title) + (" (simulated)" if run.result.simulated else ""), "bold"), soft_wrap=True)
    _show_notes(lines, console)
    if point.valid:
        show_table(tables.point_metrics(run, point), console)
    if run.result.simulated:
        console.print(Text(SIMULATED, "yellow"))


def show_table(table: Table, console: Console) -> None:
    heading = Text(table.title, "bold")
    if table.mark:
        heading.append(f" ({table.mark})", "bold yellow")
    console.print(heading)
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, column in enumerate(_headings(table, console.width)):
        grid.add_column(
            Text(column),
            justify="right" if index in table.numeric else "left",
            overflow="fold",
            # Where room is short, names and headers wrap, and counts stay on one line.
            no_wrap=column in ("Requests", "Verdict") and console.width >= 76,
        )
    for row in table.rows:
        grid.add_row(*map(Text, row.cells), style=_STYLES[row.kind])
    if table:
        console.print(grid)
    for note in table.notes:
        console.print(Text(note))
    console.print()


def _headings(table: Table, room: int) -> list[str]:
    """Where room is short, each is wrapped to the width of its cells. Rich would split words and numbers instead."""
    places = range(len(table.columns))
    widths = [max((len(line) for row in table.rows for line in row.cells[i].split("\n")), default=1) for i in places]
    columns = list(zip(table.columns, widths, strict=True))
    if sum(max(width, len(column)) + 2 for column, width in columns) - 2 <= room:
        return table.columns
    return [textwrap.fill(column, max(width, 7), break_long_words=False) for column, width in columns]


def _show_notes(lines: Sequence[Note], console: Console) -> None:
    grid = rich.table.Table.grid(padding=(0, 2))
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(overflow="fold")
    for index, note in enumerate(lines):
        topic = "" if index and lines[index - 1].topic == note.topic else note.topic
        grid.add_row(Text(topic), Text(note.text, "red" if note.alarming else ""))
    if lines:
        console.print(grid)
        console.print()
