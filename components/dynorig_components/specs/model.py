"""What the offline checks know about a checkpoint."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from dynorig_components.specs.serving import Repository
from dynorig_perf.model import Spec


class Layers(Spec):
    """Identical transformer layers."""

    count: PositiveInt
    kind: Literal["full", "sliding", "latent", "unknown"] = "full"
    """`latent` caches one vector per token (MLA). With any `unknown` layer, the KV cache is not sized."""
    attention_heads: PositiveInt = 1
    kv_heads: PositiveInt = 1
    head_size: PositiveInt = 1
    """For `latent`, the length of the cached vector."""
    window: PositiveInt | None = None
    """For `sliding`, the number of tokens that a layer keeps."""


class ModelFacts(Spec):
    """The size and shape of one checkpoint. `dynorig init` reads them from Hugging Face."""

    repository: Repository
    weights_gb: PositiveFloat | None = Field(default=None, le=1e6)
    """The size of the weights, in 10^9 bytes."""
    files_gb: dict[str, PositiveFloat] = {}
    """The size of each GGUF file."""
    parameters_billion: PositiveFloat | None = Field(default=None, le=1e6)
    active_parameters_billion: PositiveFloat | None = Field(default=None, le=1e6)
    """For a mixture of experts, the parameters that one token uses."""
    max_context_length: PositiveInt | None = None
    kv_cache_dtype: str = "bfloat16"
    """The KV cache's type when the engine's setting is `auto`."""
    layers: list[Layers] = []
    weight_block_size: PositiveInt | None = None
    """For block-FP8 weights, the side of a block. vLLM gives each GPU whole blocks of the next two widths."""
    mlp_width: PositiveInt | None = None
    """The intermediate size of the dense layers."""
    expert_width: PositiveInt | None = None
    """The intermediate size of one expert."""

    def cuts_blocks(self, width: int | None, gpus: int) -> bool:
        """Whether splitting a matrix of this width over `gpus` leaves them parts of a quantized block."""
        return bool(width and self.weight_block_size and gpus > 1 and width % (gpus * self.weight_block_size))

    def weight_bytes(self, file: str | None = None) -> int | None:
        gigabytes = self.files_gb.get(file) if file else self.weights_gb
        return None if gigabytes is None else round(gigabytes * 1e9)


class ModelLimits(Spec):
    """What the download Job checks a model against, before any GPU starts."""

    checkpoints: list[str] = []
    """The repositories that a worker loads, the model first."""
    draft_folders: list[str] = []
    """The folders on the volume whose config.json is not the model's."""
    weight_bytes: int | None = None
    """The most that their weights may take together."""
    context_length: int | None = None
    """The model's config.json must allow this context."""
