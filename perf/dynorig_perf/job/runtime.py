"""What every Job shares: its input, log, summary and folders. Runs on Python 3.10, without pydantic."""

import json
import os
import signal
import time
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import NoReturn, TypeVar
from urllib.parse import quote

from dynorig_perf.errors import RunError, explain
from dynorig_perf.secrets import redact
from dynorig_perf.text import printable

VOLUME = PurePosixPath("/model-cache")
JOB_GROUP = 47213
"""The supplemental group of dynorig's Jobs, which run as different users and share folders."""
PERF = VOLUME / "perf"
"""Open only to `JOB_GROUP`: the download Job, which runs first and as root, makes it so."""
UPLOADS = PERF / "uploads"
WORKLOADS = PERF / "workloads"
RUNS = PERF / "runs"
"""One folder per benchmark Job, named by its uid. It holds `result.json` and each point's `folder`."""
POINTS = PERF / "points"
"""An index of finished points, by what they measured."""

ROLE_LABEL = "dynorig.io/role"
"""`frontend`, or `worker` for every worker group."""
SPEC_LABEL = "dynorig.io/spec"
"""A hash that differs between groups, and between versions of a group."""
GRAPH_LABEL = "nvidia.com/dynamo-graph-deployment-name"
GPU = "nvidia.com/gpu"
_SUMMARY_LIMIT_BYTES = 4096
RETRY_PAUSES_SECONDS: tuple[float, ...] = (1, 2, 4, 8, 15)

_T = TypeVar("_T")


class TransientError(RunError):
    """A fault that may clear by itself. Its message is shown if it persists."""


def run_job(work: Callable[[str], Mapping[str, object]], summary_file: str = "/dev/termination-log") -> NoReturn:
    """Calls `work` with the Job's input. Its return value, or why it failed, becomes the termination message."""
    signal.signal(signal.SIGTERM, _terminate)
    os.umask(0o002)  # The next Job, or whoever clears the volume, may be another user of the Jobs' group.
    try:
        summary = work(os.environ["DYNORIG_INPUT"])
    except (Exception, KeyboardInterrupt) as error:
        message = explain(error)
        while len(json.dumps({"error": message})) > _SUMMARY_LIMIT_BYTES:
            message = message[:-100] + "..."
        summary = {"error": message}
        say(message)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    Path(summary_file).write_text(json.dumps(summary))
    os._exit(1 if "error" in summary else 0)  # A normal exit would wait for threads that are hashing.


def say(line: str) -> None:
    print(printable(redact(line), lines=True), flush=True)


def on_volume(path: PurePosixPath) -> Path:
    """The path as this pod sees it. `HF_HOME` is where each pod mounts the volume."""
    return Path(os.environ.get("HF_HOME", VOLUME)) / path.relative_to(VOLUME)


def with_retries(attempt: Callable[[], _T], log: Callable[[str], None] = say) -> _T:
    for pause in RETRY_PAUSES_SECONDS:
        try:
            return attempt()
        except TransientError as error:
            log(f"{str(error).partition('. ')[0]}. Trying again in {pause} s.")
            time.sleep(pause)
    return attempt()


def size_text(count: float) -> str:
    for unit in ("bytes", "kB", "MB"):
        if count < 1000:
            return f"{count:.0f} {unit}"
        count /= 1000
    return f"{count:,.1f} GB"


def pinned_path(repository: str, revision: str) -> PurePosixPath:
    """A link to the snapshot that the download verified."""
    return VOLUME / "pinned" / repository / quote(revision, safe="")


def _terminate(*_: object) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt  # The pod is being deleted.
