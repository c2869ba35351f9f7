"""TensorRT-LLM, as a Dynamo worker."""

import contextlib
import json
import re
from collections.abc import Iterator

import yaml

from dynorig_components.engines import _rules as rules
from dynorig_components.engines._contract import (
    CONFIG_DIR,
    DYNAMO_COMMAND,
    DYNAMO_WORKING_DIR,
    Batching,
    Images,
    Launch,
)
from dynorig_components.engines._flags import args_problems, flag_settings, settings_in
from dynorig_components.engines._options import config_key, known_options, option_problems
from dynorig_components.engines._settings import (
    Settings,
    cleaned,
    count,
    lookup,
    merged,
    model_location,
    number,
    repositories,
    size_in_bytes,
)
from dynorig_components.specs.deployment import KvCacheSettings
from dynorig_components.specs.serving import ServingSpec
from dynorig_perf.errors import Problem

IMAGES = Images(dynamo="nvcr.io/nvidia/ai-dynamo/tensorrtllm-runtime:1.5.0")
REJECTS_LONG_ANSWERS = False
PREDICTED_SETTINGS = (
    "max_batch_size",
    "max_num_tokens",
    "kv_cache_config.dtype",
    "kv_cache_config.free_gpu_memory_fraction",
    "kv_cache_config.enable_block_reuse",
)

_DEFAULT_FREE_MEMORY_FRACTION = 0.9
_ALSO_FLAGS = ("tensor_parallel_size", "max_batch_size", "max_num_tokens", "max_seq_len")
_DRAFT_KEYS = ("speculative_config.speculative_model", "speculative_config.speculative_model_dir")
_RESERVED_KEYS = {
    "model": rules.SET_MODEL,
    "revision": rules.SET_MODEL,
    "tensor_parallel_size": rules.SET_GPUS,
    "pipeline_parallel_size": rules.SET_GPUS,
    "max_seq_len": rules.SET_CONTEXT,
}
_RESERVED_FLAGS = {key.replace("_", "-"): remedy for key, remedy in _RESERVED_KEYS.items()} | {
    "model-path": rules.SET_MODEL,
    "served-model-name": rules.SET_BY_DYNORIG,
    "extra-engine-args": "Put the file's keys in serving.engineConfig.",
    "publish-kv-events": rules.SET_KV_EVENTS,
    "publish-events-and-metrics": rules.SET_KV_EVENTS,
    "host": rules.SET_BY_FRONTEND,
    "port": rules.SET_BY_FRONTEND,
    **rules.OTHER_ROLES,
}
# The engine file silently wins over these.
_CONFIGURED_FLAGS = ("max-batch-size", "max-num-tokens", "free-gpu-memory-fraction")
_MINIMUMS = {
    "max_batch_size": 1,
    "max_num_tokens": 1,
    "kv_cache_config.host_cache_size": 0,
    "speculative_config.max_draft_len": 1,
}


def _derived(serving: ServingSpec) -> Settings:
    return {"tensor_parallel_size": serving.gpus_per_worker, "max_seq_len": serving.context_length}


def _in_args(serving: ServingSpec) -> Settings:
    return flag_settings(settings_in(serving.args), known_options("dynamo", "dynamo-trtllm"))


def _overrides(serving: ServingSpec) -> Settings:
    """Engine keys in `serving.args`, as --override-engine-args JSON or as --trtllm.<key>. They win over the file."""
    flags, as_json = _in_args(serving), None
    with contextlib.suppress(ValueError, RecursionError):
        as_json = json.loads(str(flags.get("override-engine-args")))
    dotted: Settings = {
        name.removeprefix("trtllm."): {"true": True, "false": False}.get(str(value).lower(), value)
        for name, value in flags.items()
        if name.startswith("trtllm.")
    }
    return merged(as_json if isinstance(as_json, dict) else {}, dotted)


def _effective(serving: ServingSpec) -> Settings:
    return cleaned(merged(serving.engine_config, _overrides(serving)))


def _engine_file(serving: ServingSpec) -> Settings:
    defaults: Settings = {}
    if serving.role != "aggregated":
        defaults["cache_transceiver_config"] = {"backend": "DEFAULT"}
    if serving.role == "prefill":
        defaults["disable_overlap_scheduler"] = True
    settings = defaults | cleaned(serving.engine_config) | _derived(serving)
    if defaults and isinstance(transceiver := settings["cache_transceiver_config"], dict):
        transceiver.setdefault("backend", "DEFAULT")
    graphs = settings.get("cuda_graph_config")
    if isinstance(graphs, dict) and "batch_sizes" not in graphs and "max_batch_size" in settings:
        graphs.setdefault("max_batch_size", settings["max_batch_size"])
    return settings


def launch(serving: ServingSpec) -> Launch:
    settings = _engine_file(serving)
    args = ["-m", "dynamo.trtllm", "--model-path", model_location(serving), "--served-model-name", serving.model]
    for key in _ALSO_FLAGS:
        if key in settings:
            args += [f"--{key.replace('_', '-')}", str(settings[key])]
    file = "agg.yaml" if serving.role == "aggregated" else f"{serving.role}.yaml"
    args += ["--extra-engine-args", f"{CONFIG_DIR}/{file}"]
    if serving.role != "aggregated":
        args += ["--disaggregation-mode", serving.role]
    if serving.kv_events:
        args.append("--publish-kv-events")
    return Launch(
        command=list(DYNAMO_COMMAND),
        args=args + serving.args,
        files={file: yaml.safe_dump(settings)},
        env=dict(serving.env),
        working_dir=DYNAMO_WORKING_DIR,
    )


def problems(serving: ServingSpec, gpu_product: str | None = None) -> list[Problem]:
    given = _effective(serving)
    flags = {name: value for name, value in _in_args(serving).items() if not name.startswith("trtllm.")}
    return [
        *rules.common_problems(serving),
        *rules.dynamo_problems(serving),
        *rules.tensor_parallel_problems(serving),
        *rules.reserved_problems(given, _RESERVED_KEYS, _derived(serving) | {"pipeline_parallel_size": 1}),
        *option_problems(cleaned(serving.engine_config), known_options("trtllm"), complete=False),
        *rules.range_problems(given, _MINIMUMS, "kv_cache_config.free_gpu_memory_fraction"),
        *rules.draft_problems(given, *_DRAFT_KEYS),
        *args_problems(
            flags, known_options("dynamo", "dynamo-trtllm"), reserved=_RESERVED_FLAGS, configured=_CONFIGURED_FLAGS
        ),
        *_own_problems(serving, given),
        *(_hopper_problems(serving, given, gpu_product) if gpu_product else ()),
    ]


def _own_problems(serving: ServingSpec, given: Settings) -> Iterator[Problem]:
    if not serving.dynamo:
        yield Problem("serving.dynamo", "is false, but trtllm runs only as a Dynamo worker.", "Set it to true.")
    if not serving.gpus_per_worker:
        yield Problem("serving.gpusPerWorker", "is 0, but trtllm needs a GPU.", "On CPUs use the engine llamacpp.")
    if isinstance(speculation := given.get("speculative_config"), dict) and "decoding_type" not in speculation:
        remedy = "Set one such as MTP, or set speculative_config to null."
        yield Problem(config_key("speculative_config.decoding_type"), "is missing.", remedy)
    batch_tokens = number(given.get("max_num_tokens", 8192))
    if given.get("enable_chunked_prefill", False) is False and batch_tokens and batch_tokens < serving.context_length:
        yield Problem(
            config_key("enable_chunked_prefill"),
            f"is off, so prompts above max_num_tokens ({batch_tokens:,.0f}) are rejected "
            f"although the context is {serving.context_length:,}.",
            "Set it to true, raise max_num_tokens or lower serving.contextLength.",
        )


def _hopper_problems(serving: ServingSpec, given: Settings, gpu_product: str) -> Iterator[Problem]:
    if not re.search(r"\bG?H(20|100|200|800)\b", gpu_product) or not rules.is_gemma_4(serving):
        return
    # These are limits of the published image. A later one may lift them.
    other_image = "gemma-4-31b-dev" not in serving.image

    def limit(key: str, fault: str, remedy: str) -> Problem:
        return Problem(key, f"{fault} for Gemma 4 on {gpu_product}.", remedy, warning=other_image)

    if "nvfp4" in serving.model.lower():
        yield limit("serving.model", "is in NVFP4, which is not supported", "Use google/gemma-4-31B-it.")
    if lookup(given, "kv_cache_config.dtype") == "fp8":
        yield limit(config_key("kv_cache_config.dtype"), "is fp8, which aborts the engine's start", "Use auto.")
    if given.get("attn_backend") != "FLASHINFER":
        yield limit(config_key("attn_backend"), "must be FLASHINFER", "The default runs only on Blackwell.")
    if lookup(given, "speculative_config.decoding_type") == "MTP":
        yield limit(config_key("speculative_config"), "asks for MTP, which is not supported", "Set it to null.")


def draft_models(serving: ServingSpec) -> list[str]:
    return [name for key in _DRAFT_KEYS for name in repositories(lookup(_effective(serving), key))][:1]


def prefix_caching(serving: ServingSpec) -> bool:
    return lookup(_effective(serving), "kv_cache_config.enable_block_reuse") is not False


def host_cache_bytes(serving: ServingSpec) -> int:
    per_rank = size_in_bytes(lookup(_effective(serving), "kv_cache_config.host_cache_size"))
    return per_rank * serving.gpus_per_worker


def memory_fraction(serving: ServingSpec) -> float | None:
    """`free_gpu_memory_fraction` is a share of what the weights leave, so it sets no limit on them."""
    return None


def offloads_weights(serving: ServingSpec) -> bool:
    return False


def kv_cache(serving: ServingSpec) -> KvCacheSettings:
    settings = _effective(serving)
    fraction = number(lookup(settings, "kv_cache_config.free_gpu_memory_fraction")) or _DEFAULT_FREE_MEMORY_FRACTION
    return KvCacheSettings(
        dtype=str(lookup(settings, "kv_cache_config.dtype") or "auto"), free_memory_fraction=fraction
    )


def batching(serving: ServingSpec) -> Batching:
    settings = _effective(serving)
    return Batching(
        count(settings, "max_batch_size", 2048),
        count(settings, "max_num_tokens", 8192),
        count(settings, "speculative_config.max_draft_len", 0),
    )
