"""The paths on the shared volume."""

from pathlib import PurePosixPath
from urllib.parse import quote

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


def pinned_path(repository: str, revision: str) -> PurePosixPath:
    """A link to the snapshot that the download verified."""
    return VOLUME / "pinned" / repository / quote(revision, safe="")
