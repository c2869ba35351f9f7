"""Reads the objects of a JSON Lines file or a JSON array one at a time, and defines the request that each becomes."""

import itertools
import json
import mmap
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dynorig_perf.errors import InputError
from dynorig_perf.text import stream_text

FILE_LIMIT_BYTES = 2 << 30
ROW_LIMIT_CHARACTERS = 16 << 20
_LOADABLE_BYTES = 256 << 20
"""The largest array that may be built whole in memory."""
_REMEDY = (
    "The file must be one JSON object per line, or a JSON array of objects. Fix it there, or fetch it again if it "
    "was cut short."
)


def read_rows(path: Path, name: str, limit_bytes: int | None = None) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each object after its place for messages, such as `name, line 3` or `name, item 3`."""
    chunks = stream_text(path, limit_bytes=limit_bytes or FILE_LIMIT_BYTES, name=name)
    head = []
    for chunk in chunks:
        head.append(chunk)
        if chunk.strip() or len(head) * len(chunk) > ROW_LIMIT_CHARACTERS:
            break
    is_array = head[-1].lstrip().startswith("[")
    text = itertools.chain(head, chunks)
    for number, raw in enumerate(_items(text, name) if is_array else _lines(text), 1):
        place = f"{name}, {'item' if is_array else 'line'} {number}"
        if len(raw) > ROW_LIMIT_CHARACTERS:
            raise InputError(f"{place}: the row is longer than {ROW_LIMIT_CHARACTERS:,} characters. {_REMEDY}")
        # Joining files that each have a BOM leaves some inside.
        if row := raw.lstrip("\ufeff").strip():
            yield place, _parse(row, place)


class WorkloadRequest(NamedTuple):
    row: dict[str, Any]
    """As AIPerf reads it."""
    input_tokens: int
    """The whole prompt, with the earlier turns of its conversation."""
    output_tokens: int
    opens_conversation: bool = True
    changes: Collection[str] = ()
    """How the request differs from the file's row. Each is a sentence in which `{}` stands for a number of rows."""
    prompt_hash: int | None = None
    """Equal for literal prompts that are the same."""
    shared_tokens: int = 0
    """The start of the prompt that an earlier request had too, and that a prefix cache can skip."""


class RowError(Exception):
    """A row cannot be replayed as it is meant. The reader adds the file and the line."""


def unknown_keys(row: dict[str, Any], known: Collection[str]) -> list[str]:
    """A change for each key that has a value and is not replayed."""
    names = (repr(key[:40])[1:-1].replace("{}", "") for key in row if key not in known and row[key] is not None)
    return [f"`{name}` is ignored in {{}}." for name in names]


def _lines(chunks: Iterable[str]) -> Iterator[str]:
    """Stops reading within a line that is over the limit."""
    rest = ""
    for chunk in chunks:
        *lines, last = chunk.split("\n")
        for line in lines:
            yield rest + line
            rest = ""
        rest += last
        if len(rest) > ROW_LIMIT_CHARACTERS:
            break
    yield rest


def _items(chunks: Iterable[str], name: str) -> Iterator[str]:
    """Only the start of an item that is over the limit is decoded."""
    import msgspec  # It is slow to import, and few files need it.

    with tempfile.TemporaryFile() as utf8:
        utf8.writelines(chunk.encode() for chunk in chunks)
        utf8.flush()
        array = mmap.mmap(utf8.fileno(), 0, access=mmap.ACCESS_READ)
    try:
        # This finds the items without building them, which takes gigabytes for the public ShareGPT file.
        items = msgspec.json.decode(array, type=list[msgspec.Raw])
    except (msgspec.DecodeError, RecursionError) as error:
        if len(array) > _LOADABLE_BYTES:
            raise InputError(f"{name}: this is not valid JSON ({error}). {_REMEDY}") from None
        # `json` names the line, and it accepts the NaN and the lone surrogates that Python programs write.
        return (json.dumps(item) for item in _loads(array[:].decode(), name, whole_file=True))
    return (str(memoryview(item)[: 4 * (ROW_LIMIT_CHARACTERS + 1)], "utf-8", "replace") for item in items)


def _parse(text: str, place: str) -> dict[str, Any]:
    if not text.startswith("{"):
        raise InputError(f"{place}: expected a JSON object, found {text[:30]!r}. {_REMEDY}")
    row: dict[str, Any] = _loads(text, place)
    return row


def _loads(text: str, place: str, *, whole_file: bool = False) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        place += f", line {error.lineno}" if whole_file else ""
        raise InputError(
            f"{place}: this is not valid JSON ({error.msg.removesuffix(' at').removesuffix(' starting')}). {_REMEDY}"
        ) from None
    except (RecursionError, ValueError):
        raise InputError(f"{place}: this is nested too deeply, or holds an absurdly long number. {_REMEDY}") from None
