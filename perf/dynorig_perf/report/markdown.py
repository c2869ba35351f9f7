"""The report as Markdown, for a pull request or a wiki."""

import html
import re
from collections.abc import Sequence

from dynorig_perf.report import tables
from dynorig_perf.report.answer import answer
from dynorig_perf.report.builder import Table
from dynorig_perf.report.notes import SIMULATED, notes
from dynorig_perf.report.runs import Run, simulated_mark
from dynorig_perf.text import printable

_MARKUP = re.compile(r"[\\`*_\[\]|~$#!@]")


def render(runs: Sequence[Run], extra: Sequence[Table] = (), conclusion: str = "") -> str:
    opening = answer(runs, conclusion)
    blocks = ["# Benchmark report", f"**{_text(opening.sentence).strip()}**"]
    blocks += [f"> Caution: {_text(text)}" for text in opening.cautions]
    if simulated_mark(runs):
        blocks.append(f"> {SIMULATED}")
    first = [opening.table, opening.apart, *extra, tables.headline(runs), tables.causes(runs)]
    blocks += [_table(table) for table in first if table]
    for run in runs:
        if found := notes(run):
            mark = " (simulated)" * run.result.simulated
            blocks.append(f"### {_text(run.name)}, run {_text(run.result.run_id)}{mark}")
            blocks.append("\n".join(f"- **{note.topic}:** {_text(note.text)}" for note in found))
    rest = [
        tables.against_first(runs),
        *map(tables.other_published, runs),
        tables.all_metrics(runs),
        tables.differences(runs),
    ]
    blocks += [_table(table) for table in rest if table]
    return "\n\n".join(blocks) + "\n"


def _text(text: str) -> str:
    return html.escape(_MARKUP.sub(r"\\\g<0>", printable(text)), quote=False)


def _table(table: Table) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(_text(cell.replace("\n±", " ±").replace("\n", ", ")) for cell in cells) + " |"

    rule = "|" + "|".join("--:" if index in table.numeric else "---" for index in range(len(table.columns))) + "|"
    grid = "\n".join([line(table.columns), rule, *(line(row.cells) for row in table.rows)])
    return "\n\n".join([f"## {_text(table.heading)}", grid, *(f"Note: {_text(note)}" for note in table.notes)])
