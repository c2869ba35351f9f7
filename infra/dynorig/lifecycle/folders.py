"""Prepares the folder for a result."""

import shutil
import tempfile
from pathlib import Path

from dynorig_perf import store
from dynorig_perf.errors import InputError


def require_writable(folder: Path, remedy: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        link = next((path for path in (folder, *folder.parents) if path.is_symlink() and not path.exists()), None)
        reason = f"{link} is a link to {link.readlink()}, which does not exist" if link else error.strerror
        raise InputError(f"Results cannot be written to {folder}: {reason}. {remedy}") from None


def prepare_out(out: Path) -> None:
    """Moves an earlier result into `earlier/`, so that it is neither lost nor mistaken for the new one."""
    require_writable(out, "Give --out another folder.")
    if (out / store.FILE_NAME).exists():
        aside = out / "earlier" / str(len(list(out.glob("earlier/*"))) + 1)
        require_writable(aside, "Give --out another folder.")
        for name in (store.FILE_NAME, "points", "warmups"):
            if (out / name).exists():
                shutil.move(out / name, aside)
