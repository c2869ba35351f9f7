"""What an engine module must define."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Protocol

from dynorig_components.specs.deployment import KvCacheSettings
from dynorig_components.specs.serving import ServingSpec, image_name_and_tag
from dynorig_perf.errors import Problem

DYNAMO_COMMAND = ("/bin/bash", "-lc", 'exec python3 "$@"', "--")
"""Dynamo's images set their paths in the login profile. The arguments pass through the shell as text."""
DYNAMO_WORKING_DIR = "/workspace/"
CONFIG_DIR = "/config"


@dataclass(frozen=True)
class Launch:
    """How to start one worker."""

    command: list[str]
    args: list[str]
    files: dict[str, str] = field(default_factory=dict)
    """From name to text, to be mounted at `/config`."""
    env: dict[str, str] = field(default_factory=dict)
    """It includes `serving.env`."""
    working_dir: str | None = None
    port: int = 8000
    """Where a plain server listens."""
    health_path: str = "/health"
    """A plain server answers 200 here once its model is loaded."""


@dataclass(frozen=True)
class Batching:
    """The limits of one engine step."""

    max_requests: int
    max_tokens: int
    draft_tokens: int = 0


@dataclass(frozen=True)
class Images:
    """An engine's official images. Errors suggest them, and an image with the same name is taken to hold the engine."""

    plain: str | None = None
    dynamo: str | None = None

    @property
    def names(self) -> set[str]:
        return {image_name_and_tag(image)[0] for image in (self.plain, self.dynamo) if image}


class Engine(Protocol):
    """Each public module of this package is one. No function raises on a spec, however wrong its `engineConfig`.

    The spec is that of one worker group, and `serving.role` says which. A setting is read alike in every spelling that
    the engine has for it, in `engineConfig` or in `args`.
    """

    IMAGES: Images
    REJECTS_LONG_ANSWERS: bool
    """True if it rejects a request whose answer may not fit in the context, and False if it cuts the answer short."""
    PREDICTED_SETTINGS: Collection[str]
    """The dotted `engineConfig` keys whose effect a prediction includes.

    They are those behind `batching`, `kv_cache`, `memory_fraction` and `prefix_caching`, except for speculation.
    """

    def launch(self, serving: ServingSpec) -> Launch:
        """The worker's container."""

    def problems(self, serving: ServingSpec, gpu_product: str | None = None) -> list[Problem]:
        """What the engine would reject, or would serve wrongly."""

    def draft_models(self, serving: ServingSpec) -> list[str]:
        """Repositories that it loads beside the model."""

    def prefix_caching(self, serving: ServingSpec) -> bool:
        """Whether one request can speed up a later one."""

    def host_cache_bytes(self, serving: ServingSpec) -> int:
        """Host memory that one worker sets aside for its cache."""

    def memory_fraction(self, serving: ServingSpec) -> float | None:
        """The share of GPU memory that weights plus cache may take, if the engine has that setting."""

    def offloads_weights(self, serving: ServingSpec) -> bool:
        """Whether a part of the weights may stay in host memory."""

    def kv_cache(self, serving: ServingSpec) -> KvCacheSettings:
        """The settings that decide how many tokens the KV cache holds."""

    def batching(self, serving: ServingSpec) -> Batching:
        """The batch limits, with the engine's defaults for those that are not set."""
