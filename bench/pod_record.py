"""Kubernetes' own record of when worker pods began, became ready and ended."""

import json
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import IO, Any

from dynorig_components.manifests.pods import ROLE_LABEL


class PodRecord:
    """Its times are whole seconds."""

    def __init__(self) -> None:
        self._created: list[float] = []
        self._ready: list[float] = []
        self._ended: list[float] = []

    @property
    def held_seconds(self) -> float:
        return max(self._ended) - min(self._created)

    @property
    def start_seconds(self) -> float:
        return max(self._ready) - min(self._created)

    def read(self, events: IO[str]) -> None:
        for line in events:
            self._note(json.loads(line)["object"])

    def _note(self, pod: dict[str, Any]) -> None:
        self._created.append(_seconds(pod["metadata"]["creationTimestamp"]))
        for condition in pod["status"].get("conditions", []):
            if (condition["type"], condition["status"]) == ("Ready", "True"):
                self._ready.append(_seconds(condition["lastTransitionTime"]))
        for container in pod["status"].get("containerStatuses", []):
            if finished := container["state"].get("terminated", {}).get("finishedAt"):
                self._ended.append(_seconds(finished))


@contextmanager
def recording(kubectl: list[str]) -> Iterator[PodRecord]:
    record = PodRecord()
    watch = f"/api/v1/pods?watch=true&resourceVersion=0&labelSelector={ROLE_LABEL}%3Dworker"
    with subprocess.Popen([*kubectl, "get", "--raw", watch], stdout=subprocess.PIPE, text=True) as process:
        reader = threading.Thread(target=record.read, args=[process.stdout])
        reader.start()
        try:
            yield record
        finally:
            process.terminate()
            reader.join()


def _seconds(stamp: str) -> float:
    return datetime.fromisoformat(stamp).timestamp()
