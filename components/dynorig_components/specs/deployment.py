"""A resolved deployment: a frontend and a list of worker groups. Checks and components read only this."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dynorig_components.specs.download import Checkpoint
from dynorig_components.specs.serving import ServingSpec
from dynorig_components.specs.serving import WorkerRole as WorkerRole
from dynorig_perf.errors import Problem

CLAIM = "shared-model-cache"
"""The PVC name in a recipe's pod templates. It is replaced with the stack's own."""
TOKEN_SECRET = "hf-token-secret"
"""The name of the Hugging Face token's Secret in pod templates. It is replaced with the stack's own."""


@dataclass(frozen=True, kw_only=True)
class KvCacheSettings:
    """The engine settings that decide how many tokens a worker's KV cache holds."""

    dtype: str | None = None
    """In the engine's own words. `auto` leaves it to the checkpoint, and None means that it is unknown."""
    free_memory_fraction: float = 1
    """The cache's share of the memory that the weights leave."""
    needs_full_context: bool = False
    """The engine does not start unless one request as long as the context fits."""


@dataclass(frozen=True, kw_only=True)
class WorkerGroup:
    """Identical workers: one component of a DynamoGraphDeployment, or a plain Deployment."""

    name: str
    """The component's name."""
    role: WorkerRole
    replicas: int
    gpus: int
    """GPUs for each worker."""
    pod: Mapping[str, Any]
    """The pod spec before it is bound to a stack. The engine runs in the container `main`."""
    memory_gi: int | None = None
    """Each worker's memory request. None: a recipe's worker gets its share of the node, a manifest's gets none."""
    shared_memory_gi: float = 8
    host_cache_bytes: int = 0
    """Host memory that each worker reserves for its KV cache."""
    memory_fraction: float | None = None
    """The share of GPU memory that weights and KV cache may use, if the engine has that setting."""
    offloads_weights: bool = False
    """An unknown part of the weights stays in host memory."""
    kv_cache: KvCacheSettings = KvCacheSettings()
    serving: ServingSpec | None = None
    """The recipe keys that made this group. None for a manifest's group."""
    key: str = "serving"
    """Where the user configures the group: `serving`, `serving.prefill` or `serving.manifest`."""

    def setting(self, name: str) -> str:
        """The config key that an error about `name` should point at."""
        return f"{self.key}.{name}" if self.serving else self.key


@dataclass(frozen=True, kw_only=True)
class ManifestReading:
    """What reading `serving.manifest` found beside the deployment."""

    problems: tuple[Problem, ...]
    foreign_folders: tuple[str, ...]
    """Folders of weights that are not on the stack's volume, as the container sees them."""
    complete: bool
    """The model, and each worker's role and GPUs, are known."""


@dataclass(frozen=True, kw_only=True)
class ModelDeployment:
    """Everything that is known offline about what is served."""

    name: str
    """Of the DynamoGraphDeployment or the Deployment."""
    model: str
    """The served model name. It need not be a repository."""
    engine: str
    tokenizer: str
    tokenizer_revision: str = "main"
    context_length: int | None
    """The smallest context of any group. None if a manifest leaves it to the checkpoint."""
    groups: tuple[WorkerGroup, ...]
    checkpoints: tuple[Checkpoint, ...]
    """What must be on the volume: the model first, then draft models, then the tokenizer."""
    weights: Mapping[str, str | None]
    """The repositories that a worker loads into memory, the model first, each with its one file if it is GGUF."""
    images: tuple[str, ...]
    """Each distinct image, the frontend's first."""
    prefix_caching: bool
    start_timeout_minutes: int
    graph: Mapping[str, Any] | None
    """The DynamoGraphDeployment before it is bound to a stack. None serves the one group as a plain Deployment."""
    frontend: str | None = None
    """The name of the graph's frontend component."""
    frontend_replicas: int = 1
    model_folders: tuple[str, ...] = ()
    """Folders of weights that must already be on the volume, from its root."""
    config_maps: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """The data of each ConfigMap that the pods use, by name."""
    claims: frozenset[str] = frozenset({CLAIM})
    """PVC names in the pod templates that mean the stack's volume."""
    token_secrets: frozenset[str] = frozenset({TOKEN_SECRET})
    """Secret names in the pod templates that mean the stack's Hugging Face token."""
    faked_acceptance: tuple[str, ...] = ()
    """The settings that accept draft tokens without verifying them."""
    manifest: ManifestReading | None = None
    """None for a recipe's `serving` keys."""

    @property
    def max_request_tokens(self) -> int:
        """The context, or a number that no request reaches if it is unknown."""
        return self.context_length or 2**31 - 1

    @property
    def dynamo(self) -> bool:
        return self.graph is not None

    @property
    def workers(self) -> int:
        return sum(group.replicas for group in self.groups)

    @property
    def gpus(self) -> int:
        return sum(group.replicas * group.gpus for group in self.groups)

    @property
    def service(self) -> str:
        """The Service that answers requests."""
        return f"{self.name}-{self.frontend.lower()}" if self.frontend else self.name
