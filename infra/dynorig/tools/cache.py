"""The cache folder, and installing into it exactly once."""

import fcntl
import hashlib
import os
import shutil
import subprocess
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from dynorig_perf.errors import RunError

Progress = Callable[[str], None]


def cache_folder() -> Path:
    """`$DYNORIG_CACHE`, or `dynorig` in the user's cache folder."""
    if chosen := os.environ.get("DYNORIG_CACHE"):
        return Path(chosen).expanduser().resolve()
    return (Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dynorig").resolve()


def installed(name: str, pins: Iterable[str], build: Callable[[Path], None], progress: Progress, *, what: str) -> Path:
    """The folder that `build` filled for these pins.

    Environments cannot be moved, so `build` works in place, and a marker written last tells whole from interrupted.
    """
    digest = hashlib.sha256("\n".join(pins).encode()).hexdigest()[:8]
    folder = cache_folder() / f"{name}-{digest}"
    marker = folder / ".complete"
    if marker.exists():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with (folder.parent / f".{folder.name}.lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                progress(f"Waiting for another dynorig that is installing {what}")
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not marker.exists():
                progress(f"Installing {what} (once)")
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                build(folder)
                # Sandbox pods read these files under other user ids, whatever the umask.
                run(["chmod", "-R", "go+rX", folder])
                marker.touch()
    except (OSError, RunError) as error:
        raise RunError(
            f"Could not install {what} into {folder}: {error}\n"
            "Check the network and the free space, or set DYNORIG_CACHE to another folder, and run the command again."
        ) from error
    return folder


def run(command: Sequence[str | Path], *, cwd: Path | None = None, env: Mapping[str, str] | None = None) -> str:
    """Runs one step of an install, quietly unless it fails. `env` is added to the environment."""
    done = subprocess.run(
        command, cwd=cwd, env={**os.environ, **(env or {})}, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if done.returncode:
        last_lines = "\n".join((done.stderr or done.stdout).strip().splitlines()[-12:])
        raise RunError(f"{Path(command[0]).name} exited with {done.returncode}:\n{last_lines}")
    return done.stdout
