"""llama.cpp's server, on one GGUF file."""

import re
from collections.abc import Iterator

from dynorig_components.engines import _rules as rules
from dynorig_components.engines._contract import Batching, Launch
from dynorig_components.engines._flags import args_problems, as_flags, flag_settings, settings_in
from dynorig_components.engines._options import known_options, option_problems, shown
from dynorig_components.engines._settings import Settings, count, number, size_in_bytes
from dynorig_components.specs.deployment import KvCacheSettings
from dynorig_components.specs.serving import ServingSpec
from dynorig_perf.errors import Problem
from dynorig_perf.job.layout import VOLUME, pinned_path

_PORT = 8080
_DEFAULT_CACHE_MIB = 8192
_RESERVED = {
    **dict.fromkeys(("model", "model-url", "hf-repo", "hf-file"), "Set serving.model and serving.modelFile instead."),
    **dict.fromkeys(("alias", "host", "port", "api-key", "api-key-file", "api-prefix"), rules.SET_BY_DYNORIG),
    "ctx-size": "Set serving.contextLength, the tokens of one request. dynorig multiplies it by the slots.",
    "hf-token": rules.SET_TOKEN,
}
_CONFIGURED_FLAGS = ("cache-prompt", "cache-ram", "kv-unified", "parallel")


def _given(serving: ServingSpec) -> Settings:
    return flag_settings(serving.engine_config, known_options("llamacpp"))


def _in_args(serving: ServingSpec) -> Settings:
    return flag_settings(settings_in(serving.args), known_options("llamacpp"))


def _derived(serving: ServingSpec) -> Settings:
    given = _given(serving)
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
    args = as_flags(_given(serving) | _derived(serving), known_options("llamacpp")) + serving.args
    return Launch(["/app/llama-server"], args, env=dict(serving.env), port=_PORT)


def problems(serving: ServingSpec, gpu_product: str | None = None) -> list[Problem]:
    given, options = _given(serving), known_options("llamacpp")
    free = {name: value for name, value in given.items() if name not in _RESERVED}
    return [
        *rules.common_problems(serving),
        *rules.reserved_problems(given, _RESERVED, _derived(serving)),
        *option_problems(free, options, complete=False),
        *rules.range_problems(given, {"parallel": 1}),
        *args_problems(_in_args(serving), options, reserved=_RESERVED, configured=[*_CONFIGURED_FLAGS, *given]),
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
    name, tag = rules.image_name_and_tag(serving.image)
    if serving.gpus_per_worker and name == "llama.cpp" and re.fullmatch(r"(server|full)(-b\d+)?", tag):
        message = f"{serving.image} is built for CPUs, so it would leave the GPU idle."
        yield Problem("serving.image", message, "Use a server-cuda13 tag, or set serving.gpusPerWorker to 0.")


def draft_models(serving: ServingSpec) -> list[str]:
    return []


def prefix_caching(serving: ServingSpec) -> bool:
    return _given(serving).get("cache-prompt") is not False


def host_cache_bytes(serving: ServingSpec) -> int:
    return size_in_bytes(_given(serving).get("cache-ram", _DEFAULT_CACHE_MIB), 2**20)


def memory_fraction(serving: ServingSpec) -> float | None:
    return None


def offloads_weights(serving: ServingSpec) -> bool:
    settings = _given(serving) | _in_args(serving)
    partly = any(settings.get(name) not in (None, False, "0") for name in ("cpu-moe", "n-cpu-moe", "override-tensor"))
    return partly or settings.get("n-gpu-layers", "all") != "all"


def kv_cache(serving: ServingSpec) -> KvCacheSettings:
    settings = _given(serving) | _in_args(serving)
    keys, values = (str(settings.get(f"cache-type-{part}", "f16")) for part in "kv")
    on_gpu = settings.get("kv-offload") is not False
    return KvCacheSettings(dtype=keys if keys == values and on_gpu else None, needs_full_context=True)


def batching(serving: ServingSpec) -> Batching:
    settings = _given(serving)
    return Batching(count(settings, "parallel", 4), count(settings, "batch-size", 2048))
