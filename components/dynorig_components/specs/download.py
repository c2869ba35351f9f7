"""Which checkpoints reach the volume, and from where."""

from pydantic import Field, PositiveInt

from dynorig_components.specs.serving import Repository
from dynorig_perf.model import Spec


class Checkpoint(Spec):
    """One revision of one repository."""

    repository: Repository
    revision: str = "main"
    include: list[str] = []
    """Glob patterns of the files to fetch; none means all."""


class DownloadSpec(Spec):
    """The Job that fills the volume."""

    endpoint: str | None = Field(default=None, pattern=r"^https?://[^@\s]+$")
    """A mirror of the Hugging Face hub."""
    image: str = "python:3.10-slim"
    """Any image with Python 3.10 or later. The Job installs `huggingface_hub` if the image lacks it."""
    timeout_minutes: PositiveInt = 120
    """How long the download may take."""


class StorageSpec(Spec):
    """The volume that holds checkpoints, workloads and results."""

    size_gi: PositiveInt = 1200
    """Size of a new claim."""
