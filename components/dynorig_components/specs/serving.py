"""What is served, and how."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue, PositiveInt

from dynorig_perf.model import Spec

REPOSITORY_PATTERN = r"^[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*$"
Repository = Annotated[str, Field(pattern=REPOSITORY_PATTERN, max_length=193)]


class ServingSpec(Spec):
    """One model on one engine."""

    name: str
    """Name of the Dynamo graph or the Deployment."""
    model: Repository
    """Hugging Face repository, as `owner/name`. It is also the served name."""
    revision: str = Field(default="main", pattern=r"^\w[\w./-]*$")
    """Branch, tag or commit. The result records the commit that it resolved to."""
    model_file: str | None = None
    """The one GGUF file to download, for `llamacpp`."""
    tokenizer: Repository | None = None
    """Where AIPerf gets its tokenizer, if not from `model`."""
    engine: str = "trtllm"
    """`trtllm`, `vllm` or `llamacpp`."""
    dynamo: bool = True
    """`true` serves through a Dynamo graph; `false` as a plain Deployment and Service."""
    image: str
    """The engine's image. A Dynamo frontend runs in it too."""
    runtime_version: str | None = Field(default=None, pattern=r"^\d+\.\d+\.\d+$")
    """The Dynamo version in `image`. The operator needs it when the tag is not a version."""
    workers: PositiveInt = 1
    """Copies of the model."""
    gpus_per_worker: int = Field(default=1, ge=0)
    """The tensor parallel size; 0 serves on CPUs."""
    context_length: PositiveInt
    """The most tokens in one request."""
    router: Literal["kv", "round-robin", "random"] = "kv"
    """How the Dynamo frontend picks a worker."""
    kv_events: bool = False
    """Workers tell the router what they have cached. Without this, `kv` routes by load alone."""
    engine_config: dict[str, JsonValue] = {}
    """Passed to the engine: TensorRT-LLM's engine file, or the flags of vLLM and llama.cpp without their dashes."""
    args: list[str] = []
    """More arguments for the worker."""
    env: dict[str, str] = {}
    """The worker's environment."""
    memory_gi: PositiveInt | None = None
    """Each worker's memory request. Unset, it follows from the node."""
    shared_memory_gi: PositiveInt = 8
    """Size of each worker's `/dev/shm`."""
    start_timeout_minutes: PositiveInt = 90
    """How long healthy workers may take to pull their image and load."""
