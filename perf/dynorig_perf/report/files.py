"""Writes a report in the format that the file's ending names: Markdown, CSV or HTML."""

import csv
import html
import io
import re
from collections.abc import Sequence
from pathlib import Path

from dynorig_perf.atomic import write_atomically
from dynorig_perf.errors import InputError
from dynorig_perf.repeats import stored_name
from dynorig_perf.report import tables
from dynorig_perf.report.answer import answer
from dynorig_perf.report.builder import Table
from dynorig_perf.report.history import HistoryEntry
from dynorig_perf.report.notes import SIMULATED, notes
from dynorig_perf.report.runs import Run, simulated_mark
from dynorig_perf.report.words import setting
from dynorig_perf.result import METRICS
from dynorig_perf.search import small_samples
from dynorig_perf.text import printable

_SIGNATURES = {
    ".html": r'<!doctype html>.*<p class="kicker">dynorig benchmark report',
    ".md": r"# Benchmark report\n.*\n\| Run +\|",
    ".csv": r'"?stack"?\W"?runId"?\W"?simulated',
}
"""How each release's reports begin."""
_OTHER_ENDINGS = {".htm": ".html", ".markdown": ".md"}
_MARKUP = re.compile(r"[\\`*_\[\]|~$#!@]")
_COLUMNS = [
    *("stack", "runId", "simulated", "concurrency", "repeat", "valid", "sloMet", "capped", "reused"),
    *("planned", "complete", "tooLong", "failed", "cutShort"),
    *("outputTokensPerSecondPerGpu", "outputTokensPerSecond", "prefillTokensPerSecond", "requestsPerSecond"),
    *(f"{name}P{percent}" for name in ("userTokensPerSecond", "ttftMs", "tpotMs", "e2eMs") for percent in (50, 95, 99)),
    *("cacheHitPercent", "usdPerMillionOutputTokens"),
    *("outputTokens", "durationSeconds", "model", "gpus", "runValid", "overrides", "problems"),
    # New columns go last, so that a sheet that counts columns keeps working.
    *("requestRate", "achievedRequestRate", "overloaded", "goodputRequestsPerSecond", "goodPercent"),
    *("hung", "conversations", "tokensPerChunk", "accuracy", "failedProbes", "warnings"),
]
_COLUMNS += [name for name in map(stored_name, METRICS) if name not in _COLUMNS]
_COLUMNS += ["smallSample", "cause", "gpuWatts", "joulesPerOutputToken", "transport"]


def format_of(path: Path) -> str:
    """The format's usual ending. Raises InputError if there is none, or if the file exists and is not a report."""
    ending = _OTHER_ENDINGS.get(path.suffix.lower(), path.suffix.lower())
    if ending not in _SIGNATURES:
        raise InputError(f"The ending of {path} names no report format. Use .html, .md or .csv.")
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            start = file.read(2**16)
    except FileNotFoundError:
        return ending
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Choose another path.") from None
    if start and not re.match(_SIGNATURES[ending], start, re.DOTALL):
        raise InputError(f"{path} exists and is not a dynorig report. Choose another path, or delete it first.")
    return ending


def write(
    path: Path,
    runs: Sequence[Run],
    extra: Sequence[Table] = (),
    conclusion: str = "",
    histories: Sequence[Sequence[HistoryEntry]] = (),
) -> None:
    """Writes the report to `path`.

    A page or Markdown opens with `conclusion`, if any, and shows `extra` next. A page also plots `histories`.
    """
    match format_of(path):
        case ".html":
            from dynorig_perf.report import page  # matplotlib takes a second to load

            text = page.render(runs, extra, conclusion, histories)
        case ".md":
            text = as_markdown(runs, extra, conclusion)
        case _:
            text = as_csv(runs)
    try:
        write_atomically(path, text)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Choose another path.") from None


def as_markdown(runs: Sequence[Run], extra: Sequence[Table] = (), conclusion: str = "") -> str:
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


def as_csv(runs: Sequence[Run]) -> str:
    text = io.StringIO()
    # Quoted throughout, so that a spreadsheet that splits at semicolons finds no formula inside a cell.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    text.write(",".join(_COLUMNS) + writer.dialect.lineterminator)
    for run in runs:
        result = run.result
        shared = {
            "stack": result.stack,
            "runId": result.run_id,
            "simulated": result.simulated if result.simulated or result.points else None,
            "model": run.model,
            "gpus": result.provenance.gpus,
            "accuracy": result.accuracy.score if result.accuracy and not result.simulated else None,
            "failedProbes": " ".join(probe.name for probe in result.probes if probe.status == "failed"),
            "warnings": " ".join(result.provenance.warnings),
            "transport": result.provenance.transport,
            "runValid": run.valid,
            "overrides": " ".join(f"{key}={setting(value)}" for key, value in result.provenance.overrides.items()),
        }
        points = [
            each.model_dump()
            | each.requests.model_dump()
            | {
                "smallSample": " ".join(small_samples([each], run.slo)),
                "cause": each.diagnosis and each.diagnosis.cause,
            }
            for each in run.points
        ]
        for point in points or [{"valid": False, "problems": []}]:
            row = shared | point | {"problems": " ".join(point["problems"] or result.problems)}
            writer.writerow(_cell(row.get(column)) for column in _COLUMNS)
    return text.getvalue()


def _text(text: str) -> str:
    return html.escape(_MARKUP.sub(r"\\\g<0>", printable(text)), quote=False)


def _table(table: Table) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(_text(cell.replace("\n±", " ±").replace("\n", ", ")) for cell in cells) + " |"

    rule = "|" + "|".join("--:" if index in table.numeric else "---" for index in range(len(table.columns))) + "|"
    grid = "\n".join([line(table.columns), rule, *(line(row.cells) for row in table.rows)])
    return "\n\n".join([f"## {_text(table.heading)}", grid, *(f"Note: {_text(note)}" for note in table.notes)])


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return round(value, 4)
    if isinstance(value, str):
        text = printable(value)
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
    return value
