"""Reads the objects of a JSON Lines file or a JSON array, one at a time."""

import json
import mmap
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from dynorig_perf.errors import InputError
from dynorig_perf.text import stream_text

FILE_LIMIT_BYTES = 2 << 30
ROW_LIMIT_CHARACTERS = 16 << 20
_REMEDY = (
    "The file must be one JSON object per line, or a JSON array of objects. Fix it there, or fetch it again if it "
    "was cut short."
)


def read_rows(path: Path, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each object after its place for messages, such as `name, line 3` or `name, item 3`."""
    with tempfile.TemporaryFile() as utf8:
        utf8.writelines(chunk.encode() for chunk in stream_text(path, limit_bytes=FILE_LIMIT_BYTES, name=name))
        utf8.write(b"\n")  # An empty file cannot be mapped.
        utf8.flush()
        content = mmap.mmap(utf8.fileno(), 0, access=mmap.ACCESS_READ)
    is_array = re.match(rb"\s*\[", content)
    for number, raw in enumerate(_items(content, name) if is_array else iter(content.readline, b""), 1):
        place = f"{name}, {'item' if is_array else 'line'} {number}"
        # Joining files that each have a BOM leaves some inside.
        if text := raw.decode().lstrip("\ufeff").strip():
            yield place, _parse(text, place)


def _items(array: mmap.mmap, name: str) -> Iterator[bytes]:
    try:
        # This finds the items without building them, which takes gigabytes for the public ShareGPT file.
        return map(bytes, msgspec.json.decode(array, type=list[msgspec.Raw]))
    except (msgspec.DecodeError, RecursionError):
        # `json` names the line, and it accepts the NaN and the lone surrogates that Python programs write.
        return (json.dumps(item).encode() for item in _loads(array[:].decode(), name, whole_file=True))


def _parse(text: str, place: str) -> dict[str, Any]:
    if len(text) > ROW_LIMIT_CHARACTERS:
        raise InputError(f"{place}: the row is longer than {ROW_LIMIT_CHARACTERS:,} characters. {_REMEDY}")
    if not text.startswith("{"):
        raise InputError(f"{place}: expected a JSON object, found {text[:30]!r}. {_REMEDY}")
    row: dict[str, Any] = _loads(text, place)
    return row


def _loads(text: str, place: str, *, whole_file: bool = False) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        place += f", line {error.lineno}" if whole_file else ""
        raise InputError(f"{place}: this is not valid JSON ({error.msg}). {_REMEDY}") from None
    except (RecursionError, ValueError):
        raise InputError(f"{place}: this is nested too deeply, or holds an absurdly long number. {_REMEDY}") from None
