"""Reads text files as people save them: with a BOM, with CRLF, as UTF-16 or gzipped. Makes text safe to show."""

import gzip
import io
import json
import re
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from dynorig_perf.errors import InputError

_CHUNK_CHARS = 1 << 18
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_JOINERS = "\u200c\u200d"
"""Emoji and some scripts are spelled with these."""


@contextmanager
def open_text(path: Path, name: str | None = None) -> Iterator[TextIO]:
    """Opens the file with `\\n` line ends. A read error becomes an InputError that calls the file `name`."""
    name = name or str(path)
    try:
        with path.open("rb") as raw:
            binary = gzip.GzipFile(fileobj=raw) if raw.peek().startswith(b"\x1f\x8b") else raw
            if (head := binary.peek(len(_LFS_POINTER))).startswith(_LFS_POINTER):
                raise InputError(
                    f"{name}, line 1: this is a Git LFS pointer, not the file that it stands for. "
                    "Run `git lfs pull`, or use the file's download URL."
                )
            text = io.TextIOWrapper(binary, json.detect_encoding(head))
            try:
                yield text
            except UnicodeDecodeError as error:
                text.seek(0)
                text.reconfigure(errors="replace")
                line = next((number for number, row in enumerate(text, 1) if "\ufffd" in row), 1)
                message = f"{name}, line {line}: this is not {error.encoding.upper()} text. Save the file as UTF-8."
                raise InputError(message) from None
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{name} is a damaged or incomplete gzip file. Fetch or pack it again.") from None
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}. Check the path and its permissions.") from None


def stream_text(path: Path, *, limit_bytes: int, name: str | None = None) -> Iterator[str]:
    """Yields the file's text in chunks. The size limit also applies after unpacking."""
    with open_text(path, name) as file:
        while chunk := file.read(_CHUNK_CHARS):
            if max(path.stat().st_size, file.buffer.tell()) > limit_bytes:
                message = f"is larger than the limit of {limit_bytes:,} bytes, unpacked. Use a smaller file."
                raise InputError(f"{name or path} {message}")
            if "\0" in chunk:
                raise InputError(f"{name or path} is not a text file. Unpack or export it, and save it as UTF-8.")
            yield chunk
    yield ""  # Marks the end, even of an empty file.


def read_text(path: Path, *, limit_bytes: int) -> str:
    return "".join(stream_text(path, limit_bytes=limit_bytes))


def printable(text: str, *, lines: bool = False) -> str:
    """The text with nothing that a terminal would act on, on one line unless `lines` is set.

    Colours are dropped, and any other control or invisible character is spelled out, as in `\\x1b`.
    """

    def spelled(char: str) -> str:
        if char.isprintable() or char in _JOINERS or unicodedata.category(char) == "Zs" or (lines and char in "\n\t"):
            return char
        return " " if char.isspace() else repr(char)[1:-1]

    return text if text.isprintable() else "".join(map(spelled, _COLOUR.sub("", text)))
