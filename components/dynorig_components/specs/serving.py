"""What is served, and how."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue, PositiveInt

from dynorig_perf.model import Spec

REPOSITORY_PATTERN = r"^[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*$"
Repository = Annotated[str, Field(pattern=REPOSITORY_PATTERN, max_length=193)]


class ServingSpec(Spec):
    """One model on one engine."""

    name: str
    """The name of the DynamoGraphDeployment or Deployment."""
    model: Repository
    """Hugging Face repository, as `owner/name`. It is also the served name."""
    revision: str = Field(default="main", pattern=r"^\w[\w./-]*$")
    """Branch, tag or commit. The result records the commit that it resolved to."""
    model_file: str | None = None
    """The one GGUF file to download, for `llamacpp`."""
    tokenizer: Repository | None = None
    """The repository of AIPerf's tokenizer. Defaults to `model`."""
    engine: str = "trtllm"
    """The inference engine."""
    dynamo: bool = True
    """`true` creates a DynamoGraphDeployment; `false` creates a Deployment and a Service."""
    image: str
    """The engine's image. A Dynamo frontend runs in it too."""
    runtime_version: str | None = Field(default=None, pattern=r"^\d+\.\d+\.\d+$")
    """The Dynamo version in `image`. The operator needs it when the tag is not a version."""
    workers: PositiveInt = 1
    """The number of worker replicas."""
    gpus_per_worker: int = Field(default=1, ge=0)
    """The tensor parallel size; 0 serves on CPUs."""
    context_length: PositiveInt
    """The maximum tokens per request."""
    router: Literal["kv", "round-robin", "random"] = "kv"
    """How the Dynamo frontend picks a worker."""
    kv_events: bool = False
    """Workers publish KV cache events to the router. Without them, `kv` routes by load alone."""
    engine_config: dict[str, JsonValue] = {}
    """TensorRT-LLM's engine config, or the flags of vLLM or llama.cpp without their dashes."""
    args: list[str] = []
    """Extra worker arguments."""
    env: dict[str, str] = {}
    """Worker environment variables."""
    memory_gi: PositiveInt | None = None
    """Each worker's memory request. Defaults to its share of the node."""
    shared_memory_gi: PositiveInt = 8
    """Size of each worker's `/dev/shm`."""
    start_timeout_minutes: PositiveInt = 90
    """How long healthy workers may take to pull their image and load."""
