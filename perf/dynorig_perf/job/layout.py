"""Where things lie on the shared volume, and how the benchmark Job says that it is done with the GPUs."""

from pathlib import PurePosixPath
from urllib.parse import quote

VOLUME = PurePosixPath("/model-cache")
PERF = VOLUME / "perf"
"""Writable by every user: the download Job, which runs first and as root, sees to that."""
UPLOADS = PERF / "uploads"
WORKLOADS = PERF / "workloads"
RUNS = PERF / "runs"
"""One folder per benchmark Job, named by its uid. It holds `result.json` and each point's `folder`."""
POINTS = PERF / "points"
"""An index of finished points, by what they measured."""

GPUS_IDLE = "The GPUs are no longer needed."
"""The line that the benchmark Job prints once nothing more that it does needs the server."""


def pinned_path(repository: str, revision: str) -> PurePosixPath:
    """A link to the snapshot that the download verified."""
    return VOLUME / "pinned" / repository / quote(revision, safe="")
