"""The checkpoints to download, and the PVC that stores them."""

import re
from typing import Annotated

from pydantic import Field, PositiveInt

from dynorig_components.specs.serving import Repository
from dynorig_perf.model import Spec

_COMMIT = r"^[0-9a-f]{40}$"


def is_commit(revision: str) -> bool:
    return re.fullmatch(_COMMIT, revision) is not None


class Checkpoint(Spec):
    """One revision of one repository."""

    repository: Repository
    revision: str = "main"
    include: list[str] = []
    """Glob patterns of the files to download. An empty list means all files."""
    folder: str | None = None
    """A path from the volume's root that becomes a link to the files, for workers that load a folder."""


class DownloadSpec(Spec):
    """The Job that downloads the model to the PVC."""

    endpoint: str | None = Field(default=None, pattern=r"^https?://[^@\s]+$")
    """The URL of a Hugging Face mirror."""
    image: str = "python:3.10-slim"
    """Any image with Python 3.10 or later. The Job installs `huggingface_hub` if needed."""
    refresh: int = Field(default=0, ge=0)
    """A branch is resolved to a commit only once. Raise this to resolve it again."""
    commits: dict[str, Annotated[str, Field(pattern=_COMMIT)]] = {}
    """By repository, the commit to download, whatever its branch points to now. It also pins draft models."""
    timeout_minutes: PositiveInt | None = None
    """Defaults to 120, plus one for every 3 GB that Hugging Face lists."""


class StorageSpec(Spec):
    """The PVC that stores checkpoints, workloads and results."""

    size_gi: PositiveInt = 1200
    """The size of a new PVC."""
