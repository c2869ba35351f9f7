"""vLLM, as a plain server or as a Dynamo worker."""

from collections.abc import Iterator

from dynorig_components.engines import _rules as rules
from dynorig_components.engines._contract import DYNAMO_COMMAND, DYNAMO_WORKING_DIR, Batching, Images, Launch
from dynorig_components.engines._flags import Flags
from dynorig_components.engines._options import config_key, known_options
from dynorig_components.engines._settings import (
    Settings,
    count,
    lookup,
    model_location,
    number,
    repositories,
    size_in_bytes,
)
from dynorig_components.specs.deployment import KvCacheSettings
from dynorig_components.specs.serving import ServingSpec, image_name_and_tag
from dynorig_perf.errors import Problem

IMAGES = Images(plain="vllm/vllm-openai:v0.28.0", dynamo="nvcr.io/nvidia/ai-dynamo/vllm-runtime:1.5.0")
REJECTS_LONG_ANSWERS = True
PREDICTED_SETTINGS = (
    "max-num-seqs",
    "max-num-batched-tokens",
    "kv-cache-dtype",
    "gpu-memory-utilization",
    "enable-prefix-caching",
)

_PORT = 8000
_DEFAULT_MEMORY_FRACTION = 0.92
_IMAGES_WITH_KNOWN_OPTIONS = {("vllm-openai", "v0.28.0"), ("vllm-runtime", "1.5.1")}
# The offline checks and the download read these.
_CONFIGURED_FLAGS = (
    "enable-prefix-caching",
    "gpu-memory-utilization",
    "kv-offloading-size",
    "spec-model",
    "speculative-config",
)
_MINIMUMS = {"max-num-seqs": 1, "kv-offloading-size": 0, "speculative-config.num_speculative_tokens": 1}


def _flags(serving: ServingSpec) -> Flags:
    others = ("dynamo", "dynamo-vllm") if serving.dynamo else ("vllm-server",)
    return Flags(serving, known_options("vllm", *others))


def _derived(serving: ServingSpec) -> Settings:
    settings: Settings = {
        "served-model-name": serving.model,
        "tensor-parallel-size": max(1, serving.gpus_per_worker),
        "max-model-len": serving.context_length,
    }
    if not serving.dynamo:
        return settings | {"host": "0.0.0.0", "port": _PORT}
    if serving.kv_events:
        settings["kv-events-config"] = {"enable_kv_cache_events": True}
    if serving.role != "aggregated":
        settings["disaggregation-mode"] = serving.role
    return settings


def launch(serving: ServingSpec) -> Launch:
    model = model_location(serving)
    defaults: Settings = {}
    if serving.role != "aggregated":
        defaults["kv-transfer-config"] = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
    if not serving.dynamo:
        defaults["enable-prompt-tokens-details"] = True  # Without it, vLLM's own server reports no cache hits.
    args = _flags(serving).command_line(defaults, _derived(serving))
    if serving.dynamo:
        args = ["-m", "dynamo.vllm", "--model", model, *args]
        return Launch(list(DYNAMO_COMMAND), args, env=dict(serving.env), working_dir=DYNAMO_WORKING_DIR)
    return Launch(["vllm", "serve"], [model, *args], env=dict(serving.env), port=_PORT)


def _reserved(serving: ServingSpec) -> dict[str, str]:
    reserved = dict.fromkeys(("model", "revision"), rules.SET_MODEL)
    reserved |= dict.fromkeys(
        ("tensor-parallel-size", "pipeline-parallel-size", "data-parallel-size", "nnodes"), rules.SET_GPUS
    )
    reserved |= dict.fromkeys(("served-model-name", "host", "port", "api-key", "download-dir"), rules.SET_BY_DYNORIG)
    reserved |= {"max-model-len": rules.SET_CONTEXT, "hf-token": rules.SET_TOKEN}
    if serving.dynamo:
        server_only = known_options("vllm-server").keys() - _flags(serving).options.keys()
        reserved |= dict.fromkeys(sorted(server_only), rules.SET_BY_FRONTEND)
        reserved |= {"tool-call-parser": "Use dyn-tool-call-parser.", "kv-events-config": rules.SET_KV_EVENTS}
    return reserved | rules.OTHER_ROLES


def problems(serving: ServingSpec, gpu_product: str | None = None) -> list[Problem]:
    flags = _flags(serving)
    derived = _derived(serving) | {"pipeline-parallel-size": 1, "data-parallel-size": 1, "nnodes": 1}
    complete = image_name_and_tag(serving.image) in _IMAGES_WITH_KNOWN_OPTIONS
    return [
        *rules.common_problems(serving),
        *(rules.dynamo_problems(serving) if serving.dynamo else ()),
        *rules.tensor_parallel_problems(serving),
        *rules.flag_problems(flags, _reserved(serving), derived, configured=_CONFIGURED_FLAGS, complete=complete),
        *rules.range_problems(flags.in_config, _MINIMUMS, "gpu-memory-utilization"),
        *rules.draft_problems(flags.in_config, "speculative-config.model", "spec-model"),
        *_own_problems(serving, flags.effective),
    ]


def _own_problems(serving: ServingSpec, given: Settings) -> Iterator[Problem]:
    if (
        serving.role != "aggregated"
        and rules.is_gemma_4(serving)
        and lookup(given, "speculative-config.method") == "mtp"
    ):
        message = "is mtp, which is reported to crash or do nothing for Gemma 4 with prefill workers (vllm#54926)."
        yield Problem(config_key("speculative-config.method"), message, "Remove speculative-config.", warning=True)
    key = config_key("max-num-batched-tokens")
    if (tokens := number(given.get("max-num-batched-tokens"))) is None:
        return
    if given.get("enable-chunked-prefill") is False and tokens < serving.context_length:
        message = f"is {tokens:,.0f}, below the context of {serving.context_length:,}, with chunked prefill off."
        yield Problem(key, message, "Raise it, or set enable-chunked-prefill to true.")
    elif tokens < (sequences := number(given.get("max-num-seqs")) or 1):
        yield Problem(key, f"is {tokens:,.0f}, below max-num-seqs ({sequences:,.0f}).", "Raise it.")


def draft_models(serving: ServingSpec) -> list[str]:
    given = _flags(serving).effective
    return repositories(lookup(given, "speculative-config.model") or given.get("spec-model"))


def prefix_caching(serving: ServingSpec) -> bool:
    return _flags(serving).effective.get("enable-prefix-caching") is not False


def host_cache_bytes(serving: ServingSpec) -> int:
    return size_in_bytes(_flags(serving).effective.get("kv-offloading-size"), 2**30)


def memory_fraction(serving: ServingSpec) -> float | None:
    return number(_flags(serving).effective.get("gpu-memory-utilization", _DEFAULT_MEMORY_FRACTION))


def offloads_weights(serving: ServingSpec) -> bool:
    return any(
        (number(_flags(serving).effective.get(name)) or 0) > 0 for name in ("cpu-offload-gb", "offload-group-size")
    )


def kv_cache(serving: ServingSpec) -> KvCacheSettings:
    return KvCacheSettings(dtype=str(_flags(serving).effective.get("kv-cache-dtype", "auto")), needs_full_context=True)


def batching(serving: ServingSpec) -> Batching:
    settings = _flags(serving).effective
    return Batching(
        count(settings, "max-num-seqs", 256),
        count(settings, "max-num-batched-tokens", 8192),
        count(settings, "speculative-config.num_speculative_tokens", 0),
    )
