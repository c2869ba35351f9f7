"""Writes a report in the format that the file's ending names."""

from collections.abc import Sequence
from pathlib import Path

from dynorig_perf.atomic import write_atomically
from dynorig_perf.errors import InputError
from dynorig_perf.report import markdown, spreadsheet
from dynorig_perf.report.runs import Run
from dynorig_perf.report.tables import Table


def write(path: Path, runs: Sequence[Run], baseline: Table | None = None) -> None:
    match path.suffix.lower():
        case ".html" | ".htm":
            from dynorig_perf.report import page  # matplotlib takes a second to load

            text = page.render(runs, baseline)
        case ".md" | ".markdown":
            text = markdown.render(runs, baseline)
        case ".csv":
            text = spreadsheet.render(runs)
        case _:
            raise InputError(f"The ending of {path} names no report format. Use .html, .md or .csv.")
    try:
        write_atomically(path, text)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Choose another path.") from None
