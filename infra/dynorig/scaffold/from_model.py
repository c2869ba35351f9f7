"""Reads a Hugging Face model's shape, and drafts a recipe: Dynamo and vLLM on the cheapest type that holds it."""

import math
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from dynorig.config.facts import instances
from dynorig.scaffold.draft import FEWEST_CPUS, Draft, first_benchmark, region_of
from dynorig_components.kv_cache import WORKING_BYTES, kv_size
from dynorig_components.specs.hardware import HardwareSpec
from dynorig_components.specs.model import Layers, ModelFacts
from dynorig_components.specs.serving import Repository
from dynorig_perf.errors import InputError
from dynorig_perf.job import hub
from dynorig_perf.job.hub import max_context, text_config, weight_bytes

_IMAGE = "nvcr.io/nvidia/ai-dynamo/vllm-runtime:1.5.0"
_MEMORY_FRACTION = 0.9
_LONGEST_CONTEXT = 32_768
_FULL_CONTEXTS = 4
"""A worker gets enough GPUs to hold this many requests as long as the context."""
_UNKNOWN_CACHE_SHARE = 0.25
"""A KV cache that cannot be sized is assumed to take this share of the weights' size."""
_SHARED_MEMORY_GI = 8
_MOST_LAYERS = 10_000
_KINDS = {"full_attention": "full", "attention": "full", "sliding_attention": "sliding"}
# Each of these announces layers whose cache is not one key and one value for each head and token: state-space or
# linear attention, sparse indexes, compressed, shared or chunked caches, and layers that differ one by one.
_UNMODELLED_KEYS = (
    *("hybrid_override_pattern", "layers_block_type", "hybrid_layer_pattern", "linear_attn_config", "attn_type_list"),
    *("full_attention_interval", "full_attn_idxs", "attn_layer_period", "mamba_d_state", "state_size", "block_types"),
    *("index_head_dim", "sparse_attention_config", "compress_ratios", "num_kv_shared_layers", "attention_chunk_size"),
    *("block_configs", "attention_other_setting", "cross_attention_layers", "is_encoder_decoder", "multi_query"),
    *("multi_query_attention", "num_kv_heads"),
)
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_EXPERT_WIDTHS = ("moe_intermediate_size", "intermediate_size")
_ALL_LAYERS_SLIDE = ("mistral", "mixtral", "phi3", "starcoder2")
_SLIDING_PATTERNS = {"gemma2": 2, "gemma3_text": 6, "cohere2": 4}
"""Every nth layer has full attention, in configs that are older than `layer_types`."""


def from_model(name: str, model: str, instance: str | None) -> Draft:
    facts, listing = _read_hub(model)
    context = min(facts.max_context_length or _LONGEST_CONTEXT, _LONGEST_CONTEXT)
    instance, hardware, gpus = _place(facts, context, instance)
    workers = hardware.gpus_per_node // gpus
    engine_config: dict[str, float | bool] = {"gpu-memory-utilization": _MEMORY_FRACTION}
    notes = []
    if facts.cuts_blocks(facts.expert_width, gpus):
        engine_config["enable-expert-parallel"] = True
        notes.append(f"Expert parallelism is on, because the experts' FP8 blocks do not divide over {gpus} GPUs.")
    recipe = {
        "description": f"{facts.repository} on one {instance}, with Dynamo and vLLM.",
        "cluster": {"kind": "eks"},
        "hardware": {"instanceType": instance},
        "storage": {"sizeGi": math.ceil(sum(file.size for file in listing.files) * 1.1 / 2**30) + 20},
        "serving": {
            "name": name,
            "model": facts.repository,
            "revision": listing.commit,
            "engine": "vllm",
            "image": _IMAGE,
            "workers": workers,
            "gpusPerWorker": gpus,
            "contextLength": context,
            "sharedMemoryGi": min(_SHARED_MEMORY_GI * gpus, hardware.worker_memory_gi(gpus) // 2),
            "engineConfig": engine_config,
        },
        "benchmark": first_benchmark(workers, context),
        "models": [facts.model_dump(exclude_none=True, exclude={"files_gb"})],
    }
    if context < (facts.max_context_length or 0):
        notes.append(f"The context is {context:,} tokens. The model allows up to {facts.max_context_length:,}.")
    if any(file.path.startswith("modeling") and file.path.endswith(".py") for file in listing.files):
        notes.append("The repository has its own code. If vLLM needs it, set serving.engineConfig.trust-remote-code.")
    return Draft(recipe, region_of(instance), notes=notes)


def facts_from_config(
    repository: str, config: Mapping[str, Any], weight_bytes: int, parameters: int | None
) -> ModelFacts:
    text = text_config(config)
    active = _active_parameters(text, parameters) if parameters else None
    return ModelFacts(
        repository=repository,
        weights_gb=_billions(weight_bytes),
        parameters_billion=_billions(parameters),
        active_parameters_billion=_billions(active),
        max_context_length=max_context(config),
        kv_cache_dtype=_kv_cache_dtype(text),
        layers=_layers(text),
        **_block_widths(text),
    )


def _read_hub(model: str) -> tuple[ModelFacts, hub.Listing]:
    """`model` is `owner/name` or its page's URL, with an optional `@revision`."""
    repository, _, revision = model.strip().removeprefix("https://huggingface.co/").rstrip("/").partition("@")
    try:
        TypeAdapter(Repository).validate_python(repository)
    except ValidationError:
        raise InputError("--model: write a Hugging Face repository as owner/name or owner/name@revision.") from None
    hub.prepare_client()
    listing = hub.probe(repository, revision or "main", [])
    sizes = {file.path: file.size for file in listing.files if not file.path.endswith(".gguf")}
    if "config.json" not in sizes or not weight_bytes(sizes):
        raise InputError(
            f"{repository} has no config.json or no weights that vLLM loads. For a GGUF file, write a recipe that "
            "extends dgx-spark-q4 or cpu. For an adapter, name a repository with the merged weights."
        )
    with tempfile.TemporaryDirectory() as folder:
        config = hub.fetch_config(listing, Path(folder))
        if not config.get("quantization_config"):  # Older releases of ModelOpt write it to a file of its own.
            config["quantization_config"] = hub.fetch_config(listing, Path(folder), "hf_quant_config.json")
    return facts_from_config(repository, config, weight_bytes(sizes), listing.parameters), listing


def _place(facts: ModelFacts, context: int, chosen: str | None) -> tuple[str, HardwareSpec, int]:
    """Returns the instance type, its hardware and the GPUs for each worker. Room for one request is the last resort."""
    for contexts in (_FULL_CONTEXTS, 1):
        for instance in [chosen] if chosen else _candidates():
            hardware = HardwareSpec.model_validate(instances()[instance])
            for gpus in (1, 2, 4, 8):
                if gpus <= hardware.gpus_per_node and _holds(facts, hardware, gpus, context, contexts):
                    return instance, hardware, gpus
    where = f"one {chosen}" if chosen else "one node of any known instance type"
    raise InputError(
        f"The {facts.weights_gb:,.1f} GB of weights of {facts.repository}, with a KV cache for {context:,} tokens, do "
        f"not fit on {where}. Use a quantized checkpoint{' or a larger --instance' if chosen else ''}."
    )


def _candidates() -> list[str]:
    """Returns the types that can be rented on demand, the cheapest first."""
    known = instances()
    usable = [name for name, facts in known.items() if "onDemandUsd" in facts and facts["cpus"] >= FEWEST_CPUS]
    return sorted(usable, key=lambda name: known[name]["onDemandUsd"])


def _holds(facts: ModelFacts, hardware: HardwareSpec, gpus: int, context: int, requests: int) -> bool:
    if any(layers.attention_heads % gpus for layers in facts.layers if layers.kind != "unknown"):
        return False
    if facts.cuts_blocks(facts.mlp_width, gpus):
        return False
    weights, size = facts.weight_bytes() or 0, kv_size(facts, "auto", gpus)
    cache = requests * size.of(context) if size else weights * _UNKNOWN_CACHE_SHARE * requests / _FULL_CONTEXTS
    return weights + cache <= gpus * (hardware.gpu_memory_gi * 2**30 * _MEMORY_FRACTION - WORKING_BYTES)


def _billions(count: int | None) -> float | None:
    return float(f"{count / 1e9:.4g}") if count else None


def _count(config: Mapping[str, Any], *keys: str) -> int:
    """Returns the first positive integer among the keys' values, or 0."""
    return next((config[key] for key in keys if type(config.get(key)) is int and config[key] > 0), 0)


def _section(config: Mapping[str, Any], key: str) -> dict[str, Any]:
    return found if isinstance(found := config.get(key), dict) else {}


def _quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    """ModelOpt may nest its settings one level deeper."""
    outer = _section(config, "quantization_config")
    return outer | _section(outer, "quantization")


def _block_widths(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the block size of block-FP8 weights with the widths that it constrains, or nothing for other weights."""
    quantization = _quantization(config)
    groups = _section(quantization, "config_groups")  # The form of compressed-tensors.
    shapes = [_section(_section(groups, name), "weights").get("block_structure") for name in groups]
    shapes.append(quantization.get("weight_block_size"))
    sides = [side for shape in shapes if isinstance(shape, list) for side in shape if type(side) is int and side > 0]
    if not sides:
        return {}
    has_experts = _count(config, *_EXPERT_COUNTS) > 0
    has_dense_layers = not has_experts or _count(config, "first_k_dense_replace")
    return {
        "weight_block_size": math.lcm(*sides),
        "mlp_width": (_count(config, "intermediate_size") or None) if has_dense_layers else None,
        "expert_width": (_count(config, *_EXPERT_WIDTHS) or None) if has_experts else None,
    }


def _kv_cache_dtype(config: Mapping[str, Any]) -> str:
    quantization = _quantization(config)
    if _section(quantization, "kv_cache_scheme").get("num_bits") == 8:
        return "fp8"
    if (algorithm := str(quantization.get("kv_cache_quant_algo")).lower()) in ("fp8", "nvfp4"):
        return algorithm
    # The engines run a float32 checkpoint in 16 bits.
    return "float16" if "float16" in (config.get("dtype"), config.get("torch_dtype")) else "bfloat16"


def _layers(config: Mapping[str, Any]) -> list[Layers]:
    total = _count(config, "num_hidden_layers", "n_layer", "num_layers")
    if not 0 < total <= _MOST_LAYERS:
        return []
    kinds = ["unknown"] * total if any(config.get(key) for key in _UNMODELLED_KEYS) else _kinds(config, total)
    return [_shape(config, kind, count) for kind, count in Counter(kinds).items()]


def _kinds(config: Mapping[str, Any], total: int) -> list[str]:
    if isinstance(listed := config.get("layer_types"), list):
        return [_KINDS.get(str(kind), "unknown") for kind in listed[:total]]
    if not _count(config, "sliding_window") or config.get("use_sliding_window") is False:
        return ["full"] * total
    model_type = str(config.get("model_type"))
    if period := _count(config, "sliding_window_pattern") or _SLIDING_PATTERNS.get(model_type):
        return ["sliding" if (index + 1) % period else "full" for index in range(total)]
    return ["sliding" if model_type in _ALL_LAYERS_SLIDE else "unknown"] * total


def _shape(config: Mapping[str, Any], kind: str, count: int) -> Layers:
    heads = _count(config, "num_attention_heads", "n_head")
    if kind == "full" and heads and (rank := _count(config, "kv_lora_rank")):
        size = rank + _count(config, "qk_rope_head_dim")
        return Layers(count=count, kind="latent", attention_heads=heads, head_size=size)
    # Gemma 4 gives its full-attention layers a shape of their own.
    full = config if kind == "full" else {}
    kv_heads = _count(full, "num_global_key_value_heads") or _count(config, "num_key_value_heads") or heads
    size = _count(full, "global_head_dim") or _count(config, "head_dim", "kv_channels")
    size = size or _count(config, "hidden_size", "n_embd") // max(1, heads)
    window = _count(config, "sliding_window") if kind == "sliding" else None
    if kind == "unknown" or not heads or not size or window == 0:
        return Layers(count=count, kind="unknown")
    return Layers(
        count=count,
        kind="sliding" if window else "full",
        attention_heads=heads,
        kv_heads=kv_heads,
        head_size=size,
        window=window,
    )


def _active_parameters(config: Mapping[str, Any], parameters: int) -> int | None:
    """Subtracts the three matrices of each expert that a token does not use. Returns None for a dense model."""
    experts = _count(config, *_EXPERT_COUNTS)
    used = _count(config, "num_experts_per_tok", "top_k_experts", "experts_per_token")
    layers = _count(config, "num_hidden_layers") - _count(config, "first_k_dense_replace")
    each = 3 * _count(config, "hidden_size") * _count(config, *_EXPERT_WIDTHS)
    idle = layers * (experts - used) * each
    return parameters - idle if used and 0 < idle < parameters else None
