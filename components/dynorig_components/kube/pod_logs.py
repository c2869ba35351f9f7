"""Follows the serving pods' logs while they run, so that no teardown has to wait for them.

A dynorig command follows them itself. Under bare Pulumi, the steps that wait for the server and the benchmark do.
"""

import base64
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from itertools import chain, count
from pathlib import Path
from typing import Any

from dynorig_components.kube.api import Connection, KubeApi, Object
from dynorig_components.kube.waits import say
from dynorig_components.manifests.pods import SERVING_LABEL
from dynorig_perf.atomic import write_atomically
from dynorig_perf.errors import InputError, RunError
from dynorig_perf.events import LISTENER_VARIABLE, Printer
from dynorig_perf.secrets import redact, remember
from dynorig_perf.text import printable

_FOLDER = "logs"
HEAD_BYTES = 256 * 2**10
TAIL_BYTES = 768 * 2**10
_MAX_CONTAINERS = 64
_POLL_SECONDS = 1
_LAST_LINES_SECONDS = 2
_REMOVED = b"unable to retrieve container logs"
"""What the kubelet sends, as a success, in place of the log of a container that it has removed."""
_OF_STEPS: dict[tuple[str, str], "PodLogs"] = {}
"""By namespace and server. All steps of an update run in one process."""


class Excerpt:
    """The start and the end of a log. An engine prints its settings first, and the cause of its death last."""

    def __init__(self) -> None:
        self._head, self._tail, self._size = bytearray(), bytearray(), 0
        self._lock = threading.Lock()

    def add(self, chunk: bytes) -> None:
        with self._lock:
            room = HEAD_BYTES - len(self._head)
            self._head += chunk[:room]
            self._tail += chunk[room:]
            del self._tail[:-TAIL_BYTES]
            self._size += len(chunk)

    def text(self) -> str:
        """Returns the excerpt with credentials hidden."""
        with self._lock:
            content = self._head + self._tail
            if len(content) < self._size:
                # Half of a credential would not be recognized, so only whole lines stay.
                head, tail = self._head[: self._head.rfind(b"\n") + 1], self._tail.partition(b"\n")[2]
                content = head + f"[{self._size - len(head) - len(tail):,} bytes are left out]\n".encode() + tail
        # Colours go first, because they can stand between a credential and its name.
        lines = content.decode(errors="replace").replace("\r\n", "\n").replace("\r", "\n").split("\n")
        return redact("\n".join(printable(line, lines=True) for line in lines))


class PodLogs:
    """The logs of one deployment's workers, frontend and init containers. All its work is done on other threads."""

    def __init__(self, server: str, connect: Callable[[], KubeApi | None], progress: Printer, warn: Printer) -> None:
        """`connect` returns None if there is no cluster. It also has `remember_secrets` hide the stack's Secrets."""
        self._server, self._connect, self._progress, self._warn = server, connect, progress, warn
        self._excerpts: dict[str, dict[int, Excerpt]] = {}
        """By pod and container, and then by restart count."""
        self._names: dict[str, str] = {}
        """What each pod's files are called, by its uid."""
        self._readers: dict[tuple[str, int], threading.Thread] = {}
        self._complete: set[tuple[str, int]] = set()
        self._left_out: set[str] = set()
        self._error = ""
        self._ending, self._saved = threading.Event(), threading.Event()
        self._finder = threading.Thread(target=self._find_containers, daemon=True)
        self._writer: threading.Thread | None = None

    def follow(self) -> None:
        """Starts to follow the logs, unless that has already begun."""
        if self._finder.ident is None:
            self._finder.start()

    def end(self) -> None:
        """Takes a last look at the pods, and gives their last lines a moment to arrive."""
        self._ending.set()
        if self._finder.ident is None or self._saved.is_set():
            return
        give_up = time.monotonic() + _LAST_LINES_SECONDS
        self._finder.join(_LAST_LINES_SECONDS)
        for reader in list(self._readers.values()):
            reader.join(max(0, give_up - time.monotonic()))
        self._saved.set()

    def save(self, folder: Path, *, announce: bool) -> None:
        """Writes the files on another thread. They are in `folder/logs` when `wait` returns."""
        self._ending.set()
        if self._finder.ident is not None:
            self._writer = threading.Thread(target=self._write, args=(folder / _FOLDER, announce), daemon=True)
            self._writer.start()

    def wait(self) -> None:
        self._ending.set()
        if self._writer:
            self._writer.join()

    def _find_containers(self) -> None:
        api = None
        while True:
            is_last = self._ending.is_set()
            try:
                if not (api := api or self._connect()):
                    return
                for pod in api.list("pods", labelSelector=f"{SERVING_LABEL}={self._server}"):
                    # One that is already leaving belongs to the deployment before this one.
                    if pod["metadata"]["uid"] in self._names or "deletionTimestamp" not in pod["metadata"]:
                        self._follow_new(api, pod)
            except (InputError, RunError) as error:
                self._error = str(error)
            if is_last:
                return
            self._ending.wait(_POLL_SECONDS)

    def _name_of(self, pod: Object) -> str:
        """Numbers a name that was used before: a multi-node worker's pods are recreated under the same names."""
        name, uid = pod["metadata"]["name"], pod["metadata"]["uid"]
        if uid not in self._names:
            names = chain([name], (f"{name}.{number}" for number in count(2)))
            self._names[uid] = next(each for each in names if each not in self._names.values())
        return self._names[uid]

    def _follow_new(self, api: KubeApi, pod: Object) -> None:
        pod_name = self._name_of(pod)
        for container, restarts, previous in _started_containers(pod):
            name = f"{pod_name}.{container}"
            if name not in self._excerpts and len(self._excerpts) >= _MAX_CONTAINERS:
                self._left_out.add(name)
                continue
            self._excerpts.setdefault(name, {})
            reader = self._readers.get((name, restarts))
            if (name, restarts) not in self._complete and not (reader and reader.is_alive()):
                chunks = api.follow_log(pod["metadata"]["name"], container, previous=previous)
                reader = threading.Thread(target=self._read, args=(name, restarts, chunks), daemon=True)
                reader.start()
                self._readers[name, restarts] = reader

    def _read(self, name: str, restarts: int, chunks: Iterator[bytes]) -> None:
        """Reads one log. A stream that breaks is read again from its start, after the next look at the pods."""
        excerpt = Excerpt()
        try:
            for chunk in chunks:
                if self._saved.is_set() or chunk.startswith(_REMOVED):
                    break
                excerpt.add(chunk)
                runs = self._excerpts[name]
                runs[restarts] = excerpt
                runs.pop(restarts - 2, None)
        except RunError as error:
            self._error = str(error)
        else:
            self._complete.add((name, restarts))

    def _write(self, folder: Path, announce: bool) -> None:
        self.end()
        files = {
            f"{name}{ending}": excerpt
            for name, runs in list(self._excerpts.items())
            for ending, (_, excerpt) in zip((".log", ".previous.log"), sorted(runs.items())[::-1], strict=False)
        }
        try:
            for name, excerpt in files.items():
                write_atomically(folder / name, excerpt.text())
        except OSError as error:
            self._warn(f"The pods' logs cannot be written to {folder}: {error.strerror}.")
            return
        finally:
            self._excerpts = {name: {} for name in self._excerpts}  # A search keeps this object for each trial.
        if files and announce:
            self._progress(f"The pods' logs are in {folder}")
        if not files and self._error:
            self._warn(f"The pods' logs could not be kept. {self._error}")
        if self._left_out:
            self._warn(f"Only the logs of the first {_MAX_CONTAINERS} containers are kept.")


def follow_in_step(args: dict[str, Any]) -> PodLogs | None:
    """Follows the logs of the server that a step's `logs` names. Returns None if a command follows them."""
    if os.environ.get(LISTENER_VARIABLE) or not (source := args.get("logs")):
        return None
    connection = Connection.model_validate(args["connection"])

    def connect() -> KubeApi:
        api = KubeApi(connection, patience_seconds=0)
        remember_secrets(api.get("secrets", name) or {} for name in source.get("secrets", []))
        return api

    logs = _OF_STEPS.setdefault((connection.namespace, source["server"]), PodLogs(source["server"], connect, say, say))
    logs.follow()
    return logs


def remember_secrets(secrets: Iterable[Object]) -> None:
    """Hides the values of these Secrets in all later output. Those from Pulumi's config are in no variable."""
    for secret in secrets:
        for value in (secret.get("data") or {}).values():
            remember(base64.b64decode(value).decode(errors="replace"))


def no_result_name() -> str:
    """Returns the name of the folder for the logs of a run that has no result."""
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-no-result"


def _started_containers(pod: Object) -> Iterator[tuple[str, int, bool]]:
    """For each run of a container that has a log: its name, the restarts before it, and whether it is `previous`."""
    status = pod.get("status", {})
    for each in [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]:
        restarts, has_started = each.get("restartCount", 0), "waiting" not in each.get("state", {"waiting": {}})
        if "terminated" in each.get("lastState", {}):
            # A container that waits to restart has not been counted again yet.
            yield each["name"], restarts - has_started, True
        if has_started:
            yield each["name"], restarts, False
