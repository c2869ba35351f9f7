"""SGLang, as a plain server or as a Dynamo worker."""

from collections.abc import Iterator

from dynorig_components.engines import _rules as rules
from dynorig_components.engines._contract import DYNAMO_COMMAND, DYNAMO_WORKING_DIR, Batching, Images, Launch
from dynorig_components.engines._flags import Flags
from dynorig_components.engines._options import config_key, known_options, shown
from dynorig_components.engines._settings import Settings, count, model_location, number, repositories, size_in_bytes
from dynorig_components.specs.deployment import KvCacheSettings
from dynorig_components.specs.serving import ServingSpec, image_name_and_tag
from dynorig_perf.errors import Problem

IMAGES = Images(plain="lmsysorg/sglang:v0.5.18", dynamo="nvcr.io/nvidia/ai-dynamo/sglang-runtime:1.5.0")
REJECTS_LONG_ANSWERS = True
PREDICTED_SETTINGS = (
    "max-running-requests",
    "chunked-prefill-size",
    "kv-cache-dtype",
    "mem-fraction-static",
    "disable-radix-cache",
)

_PORT = 8000
_IMAGES_WITH_KNOWN_OPTIONS = {("sglang", "v0.5.18"), ("sglang-runtime", "1.5.0")}
_DRAFT = "speculative-draft-model-path"
_GEMMA_4_ATTENTION = ("trtllm_mha", "triton", "ascend", "intel_xpu", "intel_amx")
# The offline checks and the download read these.
_CONFIGURED_FLAGS = ("disable-radix-cache", "enable-hierarchical-cache", "hicache-size", "mem-fraction-static", _DRAFT)
_MINIMUMS = {"max-running-requests": 1, "page-size": 1, "hicache-size": 0, "speculative-num-steps": 1}
_RESERVED = {
    **dict.fromkeys(("model-path", "revision"), rules.SET_MODEL),
    **dict.fromkeys(("tp-size", "pp-size", "nnodes"), rules.SET_GPUS),
    **dict.fromkeys(("served-model-name", "host", "port", "api-key", "download-dir"), rules.SET_BY_DYNORIG),
    **dict.fromkeys(("config", "disagg-config"), "Put the file's keys in serving.engineConfig."),
    "context-length": rules.SET_CONTEXT,
    "kv-events-config": rules.SET_KV_EVENTS,
    **rules.OTHER_ROLES,
}


def _flags(serving: ServingSpec) -> Flags:
    others = ("dynamo", "dynamo-sglang") if serving.dynamo else ()
    return Flags(serving, known_options("sglang", *others), abbreviations=True)


def _derived(serving: ServingSpec) -> Settings:
    settings: Settings = {
        "model-path": model_location(serving),
        "served-model-name": serving.model,
        "tp-size": max(1, serving.gpus_per_worker),
        "context-length": serving.context_length,
    }
    if not serving.dynamo:
        return settings | {"host": "0.0.0.0", "port": _PORT}
    if serving.kv_events:
        settings["kv-events-config"] = {"publisher": "zmq", "topic": "kv-events", "endpoint": "tcp://*:5557"}
    if serving.role != "aggregated":
        # Decode workers connect to a prefill worker's bootstrap server, which otherwise listens on loopback.
        settings |= {"disaggregation-mode": serving.role, "host": "0.0.0.0"}
    return settings


def launch(serving: ServingSpec) -> Launch:
    defaults: Settings = {} if serving.role == "aggregated" else {"disaggregation-transfer-backend": "nixl"}
    args = _flags(serving).command_line(defaults, _derived(serving))
    if serving.dynamo:
        args = ["-m", "dynamo.sglang", *args]
        return Launch(list(DYNAMO_COMMAND), args, env=dict(serving.env), working_dir=DYNAMO_WORKING_DIR)
    # /health would otherwise generate a token for every probe, also while a point is measured.
    env = {"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"} | serving.env
    return Launch(["python3", "-m", "sglang.launch_server"], args, env=env, port=_PORT)


def problems(serving: ServingSpec, gpu_product: str | None = None) -> list[Problem]:
    flags, derived = _flags(serving), _derived(serving) | {"pp-size": 1, "nnodes": 1}
    complete = image_name_and_tag(serving.image) in _IMAGES_WITH_KNOWN_OPTIONS
    return [
        *rules.common_problems(serving),
        *(rules.dynamo_problems(serving) if serving.dynamo else ()),
        *rules.tensor_parallel_problems(serving),
        *rules.flag_problems(flags, _RESERVED, derived, configured=_CONFIGURED_FLAGS, complete=complete),
        *rules.range_problems(flags.in_config, _MINIMUMS, "mem-fraction-static"),
        *rules.draft_problems(flags.in_config, _DRAFT),
        *_own_problems(serving, flags.effective),
        *(_gemma_4_problems(flags.effective) if rules.is_gemma_4(serving) else ()),
    ]


def _own_problems(serving: ServingSpec, settings: Settings) -> Iterator[Problem]:
    if not serving.gpus_per_worker:
        yield Problem("serving.gpusPerWorker", "is 0, but sglang needs a GPU.", "On CPUs use the engine llamacpp.")
    if "tool-call-parser" in settings and "dyn-tool-call-parser" in settings:
        message = "is set beside dyn-tool-call-parser, and the worker exits if it gets both."
        yield Problem(config_key("tool-call-parser"), message, "Remove it.")
    if _DRAFT in settings and "speculative-algorithm" not in settings:
        message = f"is not set, so {_DRAFT} would have no effect."
        yield Problem(config_key("speculative-algorithm"), message, "Set one such as EAGLE3 or NEXTN.")
    if (replicas := number(settings.get("dp-size")) or 1) > 1 and settings.get("enable-dp-attention") is not True:
        message = f"is {replicas:g}, which needs {replicas:g} times the worker's GPUs."
        yield Problem(config_key("dp-size"), message, "Set enable-dp-attention to true, or raise serving.workers.")


def _gemma_4_problems(settings: Settings) -> Iterator[Problem]:
    if (backend := settings.get("attention-backend", "triton")) not in _GEMMA_4_ATTENTION:
        message = f"is {shown(backend)}, which SGLang rejects for Gemma 4."
        yield Problem(config_key("attention-backend"), message, "Remove it, or use triton or trtllm_mha.")
    if str(settings.get("speculative-algorithm")).upper() == "EAGLE3" and "-assistant" in str(settings.get(_DRAFT)):
        message = "is EAGLE3, which SGLang rejects for Gemma 4's assistant model."
        yield Problem(config_key("speculative-algorithm"), message, "Use NEXTN.")


def draft_models(serving: ServingSpec) -> list[str]:
    return repositories(_flags(serving).effective.get(_DRAFT))


def prefix_caching(serving: ServingSpec) -> bool:
    return _flags(serving).effective.get("disable-radix-cache") is not True


def host_cache_bytes(serving: ServingSpec) -> int:
    settings = _flags(serving).effective
    per_rank = size_in_bytes(settings.get("hicache-size"), 10**9)
    return per_rank * serving.gpus_per_worker if settings.get("enable-hierarchical-cache") is True else 0


def memory_fraction(serving: ServingSpec) -> float | None:
    """SGLang's default depends on the GPU and the batch size."""
    return number(_flags(serving).effective.get("mem-fraction-static"))


def offloads_weights(serving: ServingSpec) -> bool:
    return any(
        (number(_flags(serving).effective.get(name)) or 0) > 0 for name in ("cpu-offload-gb", "offload-group-size")
    )


def kv_cache(serving: ServingSpec) -> KvCacheSettings:
    return KvCacheSettings(dtype=str(_flags(serving).effective.get("kv-cache-dtype", "auto")))


def batching(serving: ServingSpec) -> Batching:
    settings = _flags(serving).effective
    return Batching(
        count(settings, "max-running-requests", 256),
        count(settings, "chunked-prefill-size", 8192),
        count(settings, "speculative-num-steps", 0),
    )
