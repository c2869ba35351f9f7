"""The report as terminal tables. Every cell is `Text`, so that no name is read as markup."""

from collections.abc import Sequence
from dataclasses import replace

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from dynorig_perf.report import tables, words
from dynorig_perf.report.notes import SIMULATED, Note, notes
from dynorig_perf.report.runs import name_runs
from dynorig_perf.report.tables import Table
from dynorig_perf.result import Point, Result

_STYLES = {"plain": "", "invalid": "red", "mean": "bold", "published": "cyan", "difference": "cyan"}
_SHORT_HEADERS = {"User tok/s P50": "User\ntok/s\nP50", "TTFT P50 ms": "TTFT\nP50\nms"}


def show(results: Sequence[Result], console: Console) -> None:
    """The headline table of one or more results, and what must be read with it."""
    runs = name_runs(results)
    if not runs:
        return
    headline = tables.headline(runs)
    if len(runs) == 1:
        title = f"{runs[0].name}, run {words.plain(runs[0].result.run_id)}"
        show_table(_without_first_column(replace(headline, title=title)), console)
        _show_notes(notes(runs[0]), console)
    else:
        show_table(replace(headline, columns=[_SHORT_HEADERS.get(name, name) for name in headline.columns]), console)
        for table in filter(None, [tables.against_first(runs)]):
            show_table(table, console)
        for run in runs:
            console.print(Text(f"{run.label}, run {words.plain(run.result.run_id)}", "bold"))
            _show_notes(notes(run), console)
    if headline.mark:
        console.print(Text(SIMULATED, "yellow"))


def show_point(point: Point, title: str, console: Console, *, simulated: bool) -> None:
    """One point in full: its verdict, counts and every figure."""
    counts = point.requests
    tally = f"{counts.too_long:,} too long, {counts.failed:,} failed, {counts.cut_short:,} cut short"
    lines = [
        Note("Verdict", words.verdict(point), alarming=not point.valid),
        Note("Complete", words.progress(counts.complete, counts.planned, capped=point.capped)),
        Note("Others", tally),
        Note("Concurrency", str(point.concurrency or "not recorded")),
        Note("Output", f"{point.output_tokens or 0:,} tokens in {words.duration(point.duration_seconds or 0)}"),
        *(Note("Problem", words.plain(text), alarming=True) for text in point.problems),
    ]
    console.print(Text(words.plain(title) + (" (simulated)" if simulated else ""), "bold"), soft_wrap=True)
    _show_notes(lines, console)
    if point.valid:
        show_table(tables.point_figures(point, simulated=simulated), console)
    if simulated:
        console.print(Text(SIMULATED, "yellow"))


def show_table(table: Table, console: Console) -> None:
    heading = Text(table.title, "bold")
    if table.mark:
        heading.append(f" ({table.mark})", "bold yellow")
    console.print(heading)
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, column in enumerate(table.columns):
        # Only names may fold: a figure or a count that is broken over lines misleads.
        is_name = column == "Run"
        justify: rich.console.JustifyMethod = "right" if index in table.numeric else "left"
        grid.add_column(Text(column), justify=justify, overflow="fold", no_wrap=not is_name and console.width >= 78)
    for row in table.rows:
        grid.add_row(*map(Text, row.cells), style=_STYLES[row.kind])
    console.print(grid)
    for note in table.notes:
        console.print(Text(note))
    console.print()


def _without_first_column(table: Table) -> Table:
    rows = [replace(row, cells=row.cells[1:]) for row in table.rows]
    numeric = range(table.numeric.start - 1, table.numeric.stop - 1)
    return replace(table, columns=table.columns[1:], rows=rows, numeric=numeric)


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
