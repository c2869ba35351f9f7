"""Gives one command a results folder of its own."""

import fcntl
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from dynorig_perf import store
from dynorig_perf.errors import InputError
from dynorig_perf.events import Printer

_OTHER_OUT = "Give --out another folder."


def require_writable(folder: Path, remedy: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        link = next((path for path in (folder, *folder.parents) if path.is_symlink() and not path.exists()), None)
        reason = f"{link} is a link to {link.readlink()}, which does not exist" if link else error.strerror
        raise InputError(f"Results cannot be written to {folder}: {reason}. {remedy}") from None


@contextmanager
def locked(folder: Path | None) -> Iterator[None]:
    """Creates the folder, and keeps other commands out of it. The lock is no file, and ends with its holder."""
    if folder is None:
        yield
        return
    require_writable(folder, _OTHER_OUT)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            message = f"Another dynorig command is writing to {folder}. Wait for it, or give --out another folder."
            raise InputError(message) from None
        yield
    finally:
        os.close(descriptor)


def prepare_out(out: Path, progress: Printer, *, also: Sequence[str] = ()) -> None:
    """Moves an earlier run's files aside, and those named in `also`. The caller holds the folder's lock."""
    try:
        aside = store.move_aside(out, also)
    except OSError as error:
        raise InputError(f"The earlier files in {out} cannot be moved aside: {error.strerror}. {_OTHER_OUT}") from None
    if aside:
        progress(f"The earlier files in {out} are now in {aside}")
