"""llama.cpp's server, on one GGUF file."""

import re
from collections.abc import Iterator

from dynorig_components.engines import _rules as rules
from dynorig_components.engines._contract import Batching, Images, Launch
from dynorig_components.engines._flags import Flags
from dynorig_components.engines._options import known_options, shown
from dynorig_components.engines._settings import Settings, count, number, size_in_bytes
from dynorig_components.specs.deployment import KvCacheSettings
from dynorig_components.specs.serving import ServingSpec, image_name_and_tag
from dynorig_perf.errors import Problem
from dynorig_perf.job.layout import VOLUME, pinned_path

IMAGES = Images(plain="ghcr.io/ggml-org/llama.cpp:server-cuda13-b11669")
REJECTS_LONG_ANSWERS = False
PREDICTED_SETTINGS = ()  # GGUF models have no prediction.

_PORT = 8080
_DEFAULT_CACHE_MIB = 8192
_RESERVED = {
    **dict.fromkeys(("model", "model-url", "hf-repo", "hf-file"), "Set serving.model and serving.modelFile instead."),
    **dict.fromkeys(("alias", "host", "port", "api-key", "api-key-file", "api-prefix"), rules.SET_BY_DYNORIG),
    "ctx-size": "Set serving.contextLength, the tokens of one request. dynorig multiplies it by the slots.",
    "hf-token": rules.SET_TOKEN,
}
_CONFIGURED_FLAGS = ("cache-prompt", "cache-ram", "kv-unified", "parallel")


def _flags(serving: ServingSpec) -> Flags:
    return Flags(serving, known_options("llamacpp"))


def _derived(serving: ServingSpec) -> Settings:
    given = _flags(serving).effective
    # The server divides its context among the slots, unless they share one pool, as they do by default.
    shares = 1 if given.get("kv-unified") is True else max(1, int(number(given.get("parallel")) or 1))
    folder = VOLUME / serving.model_path if serving.model_path else pinned_path(serving.model, serving.revision)
    return {
        "model": f"{folder}/{serving.model_file}",
        "alias": serving.model,
        "host": "0.0.0.0",
        "port": _PORT,
        "ctx-size": serving.context_length * shares,
    }


def launch(serving: ServingSpec) -> Launch:
    args = _flags(serving).command_line({}, _derived(serving))
    return Launch(["/app/llama-server"], args, env=dict(serving.env), port=_PORT)


def problems(serving: ServingSpec, gpu_product: str | None = None) -> list[Problem]:
    flags = _flags(serving)
    return [
        *rules.common_problems(serving),
        *rules.flag_problems(flags, _RESERVED, _derived(serving), configured=_CONFIGURED_FLAGS, complete=False),
        *rules.range_problems(flags.in_config, {"parallel": 1}),
        *_own_problems(serving),
    ]


def _own_problems(serving: ServingSpec) -> Iterator[Problem]:
    if serving.dynamo:
        yield Problem("serving.dynamo", "is true, but llama.cpp is not a Dynamo backend.", "Set it to false.")
    if not re.fullmatch(r"(\w[\w.+-]*/)*\w[\w.+-]*\.gguf", serving.model_file or ""):
        message = f"is {shown(serving.model_file)}, but llama.cpp loads one GGUF file."
        yield Problem("serving.modelFile", message, "Give its path in the repository, such as model-Q4_K_M.gguf.")
    elif re.search(r"-(?!00001)\d{5}-of-\d{5}\.gguf$", serving.model_file or ""):
        yield Problem("serving.modelFile", "is a later part of a split model.", "Name the part numbered 00001.")
    if not serving.tokenizer:
        message = "is not set, and AIPerf cannot read the tokenizer inside a GGUF file."
        yield Problem("serving.tokenizer", message, "Name a repository with the model's tokenizer.json.")
    name, tag = image_name_and_tag(serving.image)
    if serving.gpus_per_worker and name == "llama.cpp" and re.fullmatch(r"(server|full)(-b\d+)?", tag):
        message = f"{serving.image} is built for CPUs, so it would leave the GPU idle."
        yield Problem("serving.image", message, "Use a server-cuda13 tag, or set serving.gpusPerWorker to 0.")


def draft_models(serving: ServingSpec) -> list[str]:
    return []


def prefix_caching(serving: ServingSpec) -> bool:
    return _flags(serving).effective.get("cache-prompt") is not False


def host_cache_bytes(serving: ServingSpec) -> int:
    return size_in_bytes(_flags(serving).effective.get("cache-ram", _DEFAULT_CACHE_MIB), 2**20)


def memory_fraction(serving: ServingSpec) -> float | None:
    return None


def offloads_weights(serving: ServingSpec) -> bool:
    settings = _flags(serving).effective
    partly = any(settings.get(name) not in (None, False, "0") for name in ("cpu-moe", "n-cpu-moe", "override-tensor"))
    return partly or settings.get("n-gpu-layers", "all") != "all"


def kv_cache(serving: ServingSpec) -> KvCacheSettings:
    settings = _flags(serving).effective
    keys, values = (str(settings.get(f"cache-type-{part}", "f16")) for part in "kv")
    on_gpu = settings.get("kv-offload") is not False
    return KvCacheSettings(dtype=keys if keys == values and on_gpu else None, needs_full_context=True)


def batching(serving: ServingSpec) -> Batching:
    settings = _flags(serving).effective
    return Batching(count(settings, "parallel", 4), count(settings, "batch-size", 2048))
