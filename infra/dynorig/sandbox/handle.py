"""A running sandbox, seen from the host."""

import fcntl
import json
import os
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from dynorig.sandbox.control import control_address
from dynorig.sandbox.hub.rules import HubRule
from dynorig.sandbox.toolbox import node_tools
from dynorig_perf.errors import RunError

LOCK = "node.lock"
"""Locked for as long as any process of the sandbox lives. It holds the id of their process group."""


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
        with suppress(RunError):
            self._ask("stop")
        if not _ended(self.folder, within_seconds=20):
            with suppress(ProcessLookupError, ValueError):
                os.killpg(int((self.folder / LOCK).read_text()), signal.SIGKILL)
            _ended(self.folder, within_seconds=10)
        if self._process:
            self._process.wait()

    def pause_operator(self) -> None:
        """Graphs are left as they are, finalizers included, until `resume_operator`."""
        self._ask("pause_operator")

    def resume_operator(self) -> None:
        self._ask("resume_operator")

    def interrupt_api(self, seconds: float) -> None:
        """Drops the host's connections to the API, and new ones for this long. Returns at once; 0 ends an outage."""
        self._ask("interrupt_api", seconds)

    def set_hub(self, rules: Mapping[str, HubRule]) -> None:
        """Replaces the hub mirror's rules, which go by repository id. With none, it serves everything to everyone."""
        self._ask("set_hub", {repository: asdict(rule) for repository, rule in rules.items()})

    def hub_requests(self) -> list[tuple[str, str]]:
        """The method and path of each request that the hub mirror has had."""
        return [(method, path) for method, path in self._ask("hub_requests")]

    def _ask(self, command: str, *arguments: object) -> Any:
        try:
            with control_address(self.folder) as address, socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(10)
                connection.connect(address)
                connection.sendall(json.dumps([command, *arguments]).encode() + b"\n")
                with connection.makefile() as answer:
                    return json.loads(answer.readline())
        except (OSError, ValueError) as error:
            raise RunError(f"The sandbox in {self.folder} does not answer. Start a new one.") from error


def attach(folder: Path) -> Sandbox | None:
    """The sandbox that runs in this folder, if one does."""
    return None if _ended(folder, within_seconds=0) else Sandbox(folder.absolute())


def discard(folder: Path) -> None:
    """Removes a folder that a sandbox has used, with the files that its pods own."""
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        subprocess.run([*as_namespace_root(_node_tools()), "rm", "-rf", "--", folder], capture_output=True)
    if folder.exists():
        raise RunError(f"Could not remove {folder}. Remove it as root.")


def as_namespace_root(node: Path) -> list[str]:
    """What makes a command root of a new user namespace. One mapped id is not enough: pods use others."""
    ids = ["--map-auto", "--map-root-user"] if os.geteuid() else ["--map-users=0:0:65536", "--map-groups=0:0:65536"]
    return [str(node / "bin/unshare"), *ids]


def _node_tools() -> Path:
    return node_tools(lambda _: None)


def _ended(folder: Path, *, within_seconds: float) -> bool:
    deadline = time.monotonic() + within_seconds
    while True:
        try:
            with (folder / LOCK).open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return True
        except FileNotFoundError:
            return True
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.02)
