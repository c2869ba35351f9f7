"""A resolved deployment: a frontend and a list of worker groups. Checks and components read only this."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from dynorig_components.specs.download import Checkpoint
from dynorig_components.specs.serving import PrefillSpec
from dynorig_components.specs.serving import WorkerRole as WorkerRole
from dynorig_perf.errors import Problem
from dynorig_perf.specs import Transport

if TYPE_CHECKING:
    from dynorig_components.engines import WorkerOptions

GRAPH = "DynamoGraphDeployment"
PLAIN = "Deployment"
MANIFEST_KEY = "serving.manifest"
_PREFILL_KEYS = {"", *(each.alias for each in PrefillSpec.model_fields.values())}
_IN_A_MANIFEST = {
    "args": "command",
    "gpusPerWorker": "GPU limit",
    "nodesPerWorker": "nodeCount",
    "memoryGi": "memory request",
}


@dataclass(frozen=True)
class Origin:
    """Where the user wrote a worker group's settings. It serves only to name keys in messages."""

    key: str = MANIFEST_KEY
    """`serving`, `serving.prefill` or `serving.manifest`."""
    engine_config: frozenset[str] = frozenset()
    """The options that are written in `engineConfig`."""
    args: frozenset[str] = frozenset()
    """The options that are written in `args`."""

    def setting(self, name: str) -> str:
        """Returns the config key that a message about the `serving` key `name` should point at."""
        if self.key == MANIFEST_KEY:
            return self.key
        return f"{self.key if name.partition('.')[0] in _PREFILL_KEYS else 'serving'}.{name}".removesuffix(".")


@dataclass(frozen=True, kw_only=True)
class WorkerGroup:
    """Identical workers: one component of a DynamoGraphDeployment, or a plain Deployment."""

    name: str
    """The component's name."""
    role: WorkerRole
    replicas: int
    gpus: int
    """GPUs for each worker, on all its nodes."""
    nodes: int = 1
    """Pods for each worker. Several form one group of a LeaderWorkerSet."""
    pod: Mapping[str, Any]
    """The pod spec before it is bound to a stack, with only the engine's container."""
    options: WorkerOptions
    """What the engine is told. It states the facts in the engine's table."""
    is_readable: bool = True
    """False if the command cannot be read, so that `options` has only the engine's defaults."""
    memory_gi: int | None = None
    """Each pod's memory request. None gives it its share of the node."""
    memory_limit_gi: int | None = None
    shared_memory_gi: float = 8
    host_cache_bytes: int = 0
    """Host memory that each pod reserves for its KV cache."""
    origin: Origin = Origin()

    @property
    def gpus_per_pod(self) -> int:
        return math.ceil(self.gpus / self.nodes)

    @property
    def pods(self) -> int:
        return self.replicas * self.nodes

    @property
    def image(self) -> str:
        return str(self.pod["containers"][0].get("image", ""))

    @property
    def context_length(self) -> int | None:
        return self.options.count("context")

    @property
    def memory_fraction(self) -> float | None:
        """The share of GPU memory that weights and KV cache may use, if the engine has that setting."""
        return self.options.share("memory_fraction")

    @property
    def offloads_weights(self) -> bool:
        """Whether an unknown part of the weights stays in host memory."""
        return self.options.is_on("offloads_weights")

    @property
    def kv_dtype(self) -> str | None:
        """In the engine's own words. `auto` leaves it to the checkpoint, and None means that it is unknown."""
        return self.options.text("kv_dtype") if self.is_readable and not self.options.unread_file else None

    @property
    def tensor_parallel(self) -> int | None:
        """The GPUs over which the attention heads are split. None if they are not, or if that is unknown."""
        return self.options.count("tensor_parallel") if self.is_readable and self.options.parallel_sizes else None

    @property
    def model_copies(self) -> int:
        """The data-parallel ranks that each load all the weights. For a mixture of experts, there may be fewer."""
        return self.options.count("model_copies") or 1

    @property
    def gpus_per_copy(self) -> int:
        """The GPUs that hold one copy of the model and its KV cache."""
        in_use = self.options.gpus_in_use(self.gpus) if self.is_readable else self.gpus
        return min(in_use, max(1, in_use // self.model_copies))

    @property
    def is_one_replica(self) -> bool:
        """Whether the worker's GPUs hold one copy of the model and one KV cache, as the models of both assume."""
        return self.gpus <= 1 or self.tensor_parallel == self.gpus

    def setting(self, name: str) -> str:
        return self.origin.setting(name)

    def locate(self, problem: Problem) -> Problem:
        """Gives a problem whose key is relative to `serving` the key that the user wrote."""
        section, _, option = problem.key.partition(".")
        if self.origin.key == MANIFEST_KEY:
            owner = self.name if self.options.dynamo else "the server"
            subject = f"{owner}'s {option or _IN_A_MANIFEST.get(section, section)} " if section else ""
            return replace(problem, key=MANIFEST_KEY, message=subject + problem.message)
        if section == "engineConfig" and option.partition(".")[0] in self.origin.args:
            return replace(problem, key=self.setting("args"), message=f"{option} {problem.message}")
        return replace(problem, key=self.setting(problem.key))


@dataclass(frozen=True, kw_only=True)
class ModelDeployment:
    """Everything that is known offline about what is served."""

    manifest: Mapping[str, Any]
    """The DynamoGraphDeployment or the Deployment, before it is bound to a stack."""
    config_maps: Mapping[str, Mapping[str, str]]
    """The data of each ConfigMap that the pods use, by name."""
    extra_objects: tuple[Mapping[str, Any], ...] = ()
    """The ComputeDomains and ResourceClaimTemplates that the pods claim. They come and go with the graph."""
    model: str
    """The served model name. It need not be a repository."""
    repository: str | None
    """Where the model's weights come from, if that is known."""
    tokenizer: str
    tokenizer_revision: str
    context_length: int | None
    """The smallest context of any group. None if it is left to the checkpoint."""
    groups: tuple[WorkerGroup, ...]
    checkpoints: tuple[Checkpoint, ...]
    """What must be on the volume: the model first, then draft models, then the tokenizer."""
    served_checkpoints: tuple[Checkpoint, ...]
    """The same, without a tokenizer that only AIPerf loads."""
    weights: Mapping[str, str | None]
    """The repositories that a worker loads into memory, the model first, each with its one file if it is GGUF."""
    images: tuple[str, ...]
    """Each distinct image, the frontend's first."""
    start_timeout_minutes: int
    frontend: str | None
    """The name of the graph's frontend component."""
    frontend_replicas: int
    ports: Mapping[str, int]
    """By component, the port on which it answers probes, if that can be read."""
    router: str | None
    """The frontend's `--router-mode`. None without a frontend, or if its command cannot be read."""
    router_options: Mapping[str, str]
    """The router's other flags and variables, by the name that follows `--router-`."""
    router_knows_caches: bool
    """The router learns what each worker has cached, from their events or by its own estimate."""
    model_folders: tuple[str, ...]
    """Folders of weights that must already be on the volume, from its root."""
    draft_folders: tuple[str, ...]
    """Those of `model_folders` that hold a draft model."""
    folders_without_source: tuple[str, ...]
    """Folders of the volume that the workers load, and that `serving.folders` must name."""
    foreign_folders: tuple[str, ...]
    """Folders of weights that are not on the stack's volume, as the container sees them."""
    claims: frozenset[str]
    """PVC names in the pod templates that mean the stack's volume."""
    token_secrets: frozenset[str]
    """Secret names in the pod templates that mean the stack's Hugging Face token."""
    secret_keys: frozenset[str]
    """The keys that the pods read from the stack's Secret for workers."""
    trusts_tokenizer_code: bool
    """The engine is told to run the code that comes with `tokenizer`."""
    faked_acceptance: tuple[str, ...]
    """The settings that accept draft tokens without verifying them."""
    complete: bool
    """The model, and each worker's role and GPUs, are known."""
    problems: tuple[Problem, ...]
    """What is wrong with the settings as they are written, or cannot be told from them."""
    transport: Transport | None = None
    """What carries traffic between the workers' pods. None if there is none, and nothing asks for a fabric."""
    sets_up_transport: bool = False
    """dynorig wrote the transport's settings. Otherwise they are the manifest's own."""

    @property
    def has_pod_traffic(self) -> bool:
        """Whether the KV cache or NCCL's traffic passes between the workers' pods."""
        return self.spans_nodes or any(group.role == "prefill" for group in self.groups)

    @property
    def name(self) -> str:
        return str(self.manifest["metadata"]["name"])

    @property
    def dynamo(self) -> bool:
        return bool(self.manifest["kind"] == GRAPH)

    @property
    def engine(self) -> str:
        return self.groups[0].options.engine.name

    @property
    def prefix_caching(self) -> bool:
        return any(group.options.prefix_caching for group in self.groups)

    @property
    def max_request_tokens(self) -> int:
        """The context, or a number that no request reaches if it is unknown."""
        return self.context_length or 2**31 - 1

    @property
    def workers(self) -> int:
        return sum(group.replicas for group in self.groups)

    @property
    def gpus(self) -> int:
        return sum(group.replicas * group.gpus for group in self.groups)

    @property
    def spans_nodes(self) -> bool:
        """Whether any worker has pods on several nodes, so that the cluster needs LeaderWorkerSet."""
        return any(group.nodes > 1 for group in self.groups)

    @property
    def service(self) -> str:
        """The Service that answers requests."""
        return f"{self.name}-{self.frontend.lower()}" if self.frontend else self.name
