"""Reads text files as people save them: with a BOM, with CRLF, as UTF-16 or gzipped."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path

from dynorig_perf.errors import InputError

_CHUNK_BYTES = 1 << 18
_GZIP = b"\x1f\x8b"
_LFS_POINTER = "version https://git-lfs.github.com/spec/"


def read_text(path: Path, *, limit_bytes: int) -> str:
    """The file's text, with `\\n` line ends. The limit applies after unpacking."""
    return "".join(stream_text(path, limit_bytes=limit_bytes))


def stream_text(path: Path, *, limit_bytes: int, name: str | None = None) -> Iterator[str]:
    """The same text in pieces. Messages call the file `name`, if that is given."""
    name = name or str(path)
    decoder = None
    line = 1
    try:
        for chunk in _unpacked(path, limit_bytes, name):
            first = decoder is None
            if decoder is None:
                characters = codecs.getincrementaldecoder(json.detect_encoding(chunk))()
                decoder = io.IncrementalNewlineDecoder(characters, translate=True)
            text = decoder.decode(chunk, final=not chunk)
            if first and text.startswith(_LFS_POINTER):
                raise InputError(
                    f"{name}, line 1: this is a Git LFS pointer, not the file that it stands for. "
                    "Run `git lfs pull`, or use the file's download URL."
                )
            if "\0" in text:
                raise InputError(f"{name} is not a text file. Unpack or export it, and save it as UTF-8.")
            line += text.count("\n")
            yield text
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        raise InputError(
            f"{name}, line {line}: this is not {error.encoding.upper()} text. Save the file as UTF-8."
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{name} is a damaged or incomplete gzip file. Fetch or pack it again.") from None
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}. Check the path and its permissions.") from None


def _unpacked(path: Path, limit_bytes: int, name: str) -> Iterator[bytes]:
    """The file's bytes, and then one empty chunk."""
    too_large = InputError(f"{name} is larger than the limit of {limit_bytes:,} bytes, unpacked. Use a smaller file.")
    with path.open("rb") as file:
        if path.stat().st_size > limit_bytes:
            raise too_large
        source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
        total = 0
        while chunk := source.read(_CHUNK_BYTES):
            total += len(chunk)
            if total > limit_bytes:
                raise too_large
            yield chunk
    yield b""
