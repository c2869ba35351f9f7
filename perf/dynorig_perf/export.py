"""Reads an AIPerf export: the summary for what was asked, and the records, one at a time, for what happened."""

import json
from collections.abc import Iterator
from pathlib import Path

from dynorig_perf.errors import InputError
from dynorig_perf.records import ExportSummary, RequestRecord, parse_request, parse_summary
from dynorig_perf.text import open_text

RECORDS = "profile_export.jsonl"
SILENT_TOKENS = "silent-tokens.txt"
"""Beside the records, if a trial showed that the server starts its answers with tokens that it does not stream."""
MAX_DOCUMENT_CHARS = 32 * 2**20
"""For one record, or the summary. A record takes about 10 characters per output token."""
COPY_AGAIN = "Copy the export again, or repeat the run."

_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, ArithmeticError, RecursionError)


def find_records(path: Path) -> Path:
    """The records file, given itself, its folder, or a folder above it that holds no other export."""
    if path.is_file():
        beside = path.with_name(path.stem.removesuffix("_aiperf") + ".jsonl")
        return beside if path.suffix == ".json" and beside.is_file() else path
    if not path.is_dir():
        raise InputError(f"{path} does not exist. Give AIPerf's artifact folder, which holds {RECORDS}.")
    if (path / RECORDS).is_file():
        return path / RECORDS
    found = sorted(path.rglob(RECORDS))
    if len(found) > 1:
        folders = "".join(f"\n  {file.parent}" for file in found[:20])
        raise InputError(f"{path} holds {len(found)} exports. Give one of them:{folders}")
    if not found:
        raise InputError(
            f"{path / RECORDS} is missing, and a verdict needs the per-request records. "
            "Run AIPerf with --export-level records or, if the file has another name, give its path."
        )
    return found[0]


def read_summary(records: Path) -> ExportSummary | None:
    """The summary beside the records. None when there is none, as after a run in which nothing succeeded."""
    candidates = (records.with_name(records.stem + ending) for ending in ("_aiperf.json", ".json"))
    path = next((path for path in candidates if path != records and path.is_file()), None)
    if path is None:
        return None
    text = ""
    for _, line in _lines(path):
        text += line
        if len(text) > MAX_DOCUMENT_CHARS:
            raise InputError(f"{path} is over {MAX_DOCUMENT_CHARS >> 20} MiB, so it is not an AIPerf summary.")
    if not text:
        raise InputError(f"{path} is empty. {COPY_AGAIN}")
    try:
        return parse_summary(json.loads(text))
    except _MALFORMED as error:
        raise InputError(f"{path} is truncated or is not an AIPerf summary ({_why(error)}). {COPY_AGAIN}") from None


def read_requests(records: Path, summary: ExportSummary | None) -> Iterator[RequestRecord]:
    """The measured requests, without the warm-up."""
    asked = summary or ExportSummary()
    # A stream that ends without the usage block is broken, provided that this server sends one at all.
    usage_expected = any('"usage_completion_tokens"' in line for _, line in _lines(records))
    silent_tokens = _read_silent_tokens(records.with_name(SILENT_TOKENS))
    count = 0
    for number, line in _lines(records):
        try:
            record = json.loads(line)
            if record["metadata"].get("benchmark_phase") == "warmup":
                continue
            request = parse_request(record, asked, usage_expected, silent_tokens)
        except _MALFORMED as error:
            raise InputError(
                f"{records}, line {number}, is truncated or is not an AIPerf record ({_why(error)}). {COPY_AGAIN}"
            ) from None
        count += 1
        yield request
    if count == 0:
        raise InputError(f"{records} is empty: it has no record of a measured request. {COPY_AGAIN}")


def _read_silent_tokens(path: Path) -> int:
    try:
        return int(path.read_bytes()) if path.is_file() else 0
    except ValueError:
        raise InputError(f"{path} does not hold a number. {COPY_AGAIN}") from None


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_DOCUMENT_CHARS + 1), ""), 1):
            if len(line) > MAX_DOCUMENT_CHARS:
                raise InputError(f"{path}, line {number}, is over {MAX_DOCUMENT_CHARS >> 20} MiB: not AIPerf's.")
            if not line.isspace():
                yield number, line


def _why(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return "broken JSON"
    if isinstance(error, KeyError):
        return f"no {error}"
    return str(error)[:100] if isinstance(error, ValueError) else "wrong structure"
