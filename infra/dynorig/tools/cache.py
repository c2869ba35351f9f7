"""dynorig's own folders: the cache, into which each tool is installed exactly once, and the state."""

import hashlib
import os
import shutil
import subprocess
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import filelock

from dynorig_perf.errors import RunError
from dynorig_perf.events import Printer


def cache_folder() -> Path:
    """`$DYNORIG_CACHE`, or `dynorig` in the user's cache folder."""
    if chosen := os.environ.get("DYNORIG_CACHE"):
        return Path(chosen).expanduser().resolve()
    return (Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dynorig").resolve()


def installed(name: str, pins: Iterable[str], build: Callable[[Path], None], progress: Printer, *, what: str) -> Path:
    """Returns the cache folder for these pins, and calls `build` to fill it the first time.

    Environments cannot be moved, so `build` works in place. A marker file, written last, shows that it finished.
    """
    digest = hashlib.sha256("\n".join(pins).encode()).hexdigest()[:8]
    folder = cache_folder() / f"{name}-{digest}"
    marker = folder / ".complete"
    if marker.exists():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder.parent / f".{folder.name}.lock")
        try:
            held = lock.acquire(blocking=False)
        except filelock.Timeout:
            progress(f"Waiting for another dynorig that is installing {what}")
            held = lock.acquire(poll_interval=0.5)
        with held:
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


def run(
    command: Sequence[str | Path],
    *,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    on_line: Callable[[str], None] = lambda _: None,
) -> str:
    """Runs one step of an install and returns its output, which is shown only if the step fails.

    `env` is added to the environment. `on_line` gets each line of output as it is written.
    """
    lines = []
    with subprocess.Popen(
        command,
        cwd=cwd,
        env={**os.environ, **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            lines.append(line.rstrip())
            on_line(lines[-1])
    if process.returncode:
        raise RunError("\n".join([f"{Path(command[0]).name} exited with {process.returncode}:", *lines[-12:]]))
    return "\n".join(lines)


def state_home() -> Path:
    home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "dynorig"
    home.mkdir(parents=True, exist_ok=True, mode=0o700)
    return home


def kept_sandboxes(root: Path) -> Path:
    """Holds a folder for each stack of a project whose sandbox stays up between commands."""
    return state_home() / "sandboxes" / hashlib.sha256(bytes(root)).hexdigest()[:12]
