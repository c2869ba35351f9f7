"""A running sandbox, seen from the host."""

import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from dynorig.tools.installers import node_tools
from dynorig_perf.errors import RunError

PID_FILE = "node.lock"
"""Holds the id of the sandbox's outermost process."""
PROCESS_NAME = "dynorig-sandbox"


class Sandbox:
    """Leaving its `with` block stops it."""

    def __init__(self, folder: Path, process: subprocess.Popen[str] | None = None) -> None:
        self.folder = folder
        self.kubeconfig = folder / "kubeconfig"
        self._process = process

    @property
    def kubectl_bin(self) -> Path:
        """A folder that holds only `kubectl`."""
        return _node_tools() / "kubectl-only"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Ends every process and removes the folder."""
        self.halt()
        discard(self.folder)

    def halt(self) -> None:
        """Ends every process, and leaves the folder with its logs."""
        if self._process and self._process.stdin:
            with suppress(OSError):
                self._process.stdin.close()
        if outermost := _outermost_process(self.folder):
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                processes = [outermost, *outermost.children(recursive=True)]
                os.killpg(outermost.pid, signal.SIGTERM)
                if not _wait_for_exit(processes, seconds=20):
                    os.killpg(outermost.pid, signal.SIGKILL)
                    _wait_for_exit(processes, seconds=10)
        if self._process:
            self._process.wait()


def attach(folder: Path) -> Sandbox | None:
    """Returns the sandbox that runs in this folder, if there is one."""
    return Sandbox(folder.absolute()) if _outermost_process(folder) else None


def discard(folder: Path) -> None:
    """Removes a folder that a sandbox has used, with the files that its pods own."""
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        subprocess.run([*as_namespace_root(_node_tools()), "rm", "-rf", "--", folder], capture_output=True)
    if folder.exists():
        raise RunError(f"Could not remove {folder}. Remove it as root.")


def as_namespace_root(node: Path) -> list[str]:
    """Returns the prefix that runs a command as root of a new user namespace, with the pods' user ids mapped too."""
    ids = ["--map-auto", "--map-root-user"] if os.geteuid() else ["--map-users=0:0:65536", "--map-groups=0:0:65536"]
    return [str(node / "bin/unshare"), *ids]


def _node_tools() -> Path:
    return node_tools(lambda _: None)


def _outermost_process(folder: Path) -> psutil.Process | None:
    """Process ids are reused, so this also checks the command line and the working directory."""
    with suppress(OSError, ValueError, psutil.Error):
        process = psutil.Process(int((folder / PID_FILE).read_text()))
        if PROCESS_NAME in process.cmdline() and folder.samefile(process.cwd()):
            return process
    return None


def _wait_for_exit(processes: list[psutil.Process], *, seconds: float) -> bool:
    """`psutil.wait_procs` would wait forever for a zombie, which a container without an init process never reaps."""
    deadline = time.monotonic() + seconds
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                if time.monotonic() >= deadline:
                    return False
                time.sleep(0.02)
    return True
