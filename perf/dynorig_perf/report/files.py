"""Writes a report in the format that the file's ending names."""

from collections.abc import Sequence
from pathlib import Path

from dynorig_perf.atomic import write_atomically
from dynorig_perf.errors import InputError
from dynorig_perf.report import markdown, spreadsheet
from dynorig_perf.report.builder import Table
from dynorig_perf.report.runs import Run


def write(path: Path, runs: Sequence[Run], extra: Table | None = None, conclusion: str = "") -> None:
    """A page or Markdown opens with the caller's `conclusion`, if any, and shows `extra` right after the answer."""
    match path.suffix.lower():
        case ".html" | ".htm":
            from dynorig_perf.report import page  # matplotlib takes a second to load

            text = page.render(runs, extra, conclusion)
        case ".md" | ".markdown":
            text = markdown.render(runs, extra, conclusion)
        case ".csv":
            text = spreadsheet.render(runs)
        case _:
            raise InputError(f"The ending of {path} names no report format. Use .html, .md or .csv.")
    try:
        write_atomically(path, text)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Choose another path.") from None
