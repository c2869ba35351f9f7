"""Sizes a worker's KV cache, layer by layer."""

import math
from dataclasses import dataclass

from dynorig_components.specs.deployment import WorkerGroup
from dynorig_components.specs.model import Layers, ModelFacts

WORKING_BYTES = 2 * 2**30
"""The least that an engine needs on each GPU for activations."""

# Block formats store a scale beside each block: 16 values in NVFP4, and 32 in llama.cpp's types.
_ELEMENT_BYTES = {
    **dict.fromkeys(("float32", "f32"), 4.0),
    **dict.fromkeys(("bfloat16", "float16", "bf16", "f16"), 2.0),
    **dict.fromkeys(("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_inc", "int8"), 1.0),
    "nvfp4": 9 / 16,
    "q8_0": 34 / 32,
    "q4_0": 18 / 32,
}


@dataclass(frozen=True)
class KvSize:
    """The KV cache of one replica, over all its GPUs."""

    bytes_per_token: int
    """In the layers that keep every token."""
    windows: tuple[tuple[int, int], ...]
    """The window and the bytes per token of each kind of sliding-window layer."""

    @property
    def bytes_per_sequence(self) -> int:
        """In the sliding-window layers, once their windows are full."""
        return sum(window * each for window, each in self.windows)

    def of(self, tokens: int) -> int:
        """Returns the bytes that one request of this length takes."""
        return tokens * self.bytes_per_token + sum(min(tokens, window) * each for window, each in self.windows)


def kv_size(facts: ModelFacts, dtype: str | None, gpus: int) -> KvSize | None:
    """Returns None if a kind of layer or the cache's type is unknown. `gpus` is the tensor parallel size."""
    element = _ELEMENT_BYTES.get((facts.kv_cache_dtype if dtype == "auto" else dtype or "").lower())
    unknown = any(each.kind == "unknown" or (each.kind == "sliding" and not each.window) for each in facts.layers)
    if unknown or not element or not facts.layers:
        return None
    gpus = max(1, gpus)

    def per_token(layers: Layers) -> int:
        # Each GPU holds whole heads, so a layer with fewer heads than GPUs is duplicated. So is a latent vector.
        vectors = 1 if layers.kind == "latent" else 2 * math.ceil(layers.kv_heads / gpus)
        return round(layers.count * gpus * vectors * layers.head_size * element)

    return KvSize(
        sum(per_token(each) for each in facts.layers if each.kind != "sliding"),
        tuple((each.window or 0, per_token(each)) for each in facts.layers if each.kind == "sliding"),
    )


def kv_pool_bytes(group: WorkerGroup, gpu_bytes: float, weight_bytes: int, working_bytes: int = WORKING_BYTES) -> int:
    """Returns the most that one copy of the model has left for its KV cache. `gpu_bytes` is the memory of one GPU."""
    free = group.gpus_per_copy * (gpu_bytes * (group.memory_fraction or 1) - working_bytes) - weight_bytes
    return max(0, int(free * (group.options.share("free_memory_fraction") or 1)))
