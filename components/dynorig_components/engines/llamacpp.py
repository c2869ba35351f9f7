"""llama.cpp's server, on one GGUF file."""

import re
from collections.abc import Iterator

from dynorig_components.engines import _rules as rules
from dynorig_components.engines._flags import as_flag_settings, command_line, settings_in
from dynorig_components.engines._settings import Settings, is_on, number, size_in_bytes
from dynorig_components.engines._table import Engine, Launch, Option
from dynorig_components.specs.deployment import WorkerGroup
from dynorig_components.specs.serving import ServingSpec, image_name_and_tag
from dynorig_perf.errors import Problem
from dynorig_perf.job.runtime import VOLUME, pinned_path

_PORT = 8080
_DEFAULT_CACHE_MIB = 8192
_RESERVED = {
    **dict.fromkeys(("model", "model-url", "hf-repo", "hf-file"), "Set serving.model and serving.modelFile instead."),
    **dict.fromkeys(("alias", "host", "port", "api-key", "api-key-file", "api-prefix"), rules.SET_BY_DYNORIG),
    "ctx-size": "Set serving.contextLength, the tokens of one request. dynorig multiplies it by the slots.",
    "hf-token": rules.SET_TOKEN,
}


def _context_shares(settings: Settings) -> int:
    """The server divides its context among the slots, unless they share one pool, as they do by default."""
    return 1 if is_on(settings.get("kv-unified")) else max(1, int(number(settings.get("parallel")) or 1))


def _launch(serving: ServingSpec) -> Launch:
    given = as_flag_settings(serving.engine_config | settings_in(serving.args), ENGINE, serving.dynamo)
    folder = VOLUME / serving.model_path if serving.model_path else pinned_path(serving.model, serving.revision)
    derived: Settings = {
        "model": f"{folder}/{serving.model_file}",
        "alias": serving.model,
        "host": "0.0.0.0",
        "port": _PORT,
        "ctx-size": serving.context_length * _context_shares(given),
    }
    return Launch(command_line(ENGINE, serving, derived, {"metrics": True}), derived)


def _kv_dtype(settings: Settings) -> str | None:
    keys, values = (str(settings.get(f"cache-type-{part}", "f16")) for part in "kv")
    return keys if keys == values and settings.get("kv-offload") is not False else None


def _offloads_weights(settings: Settings) -> bool:
    partly = any(settings.get(name) not in (None, False, "0") for name in ("cpu-moe", "n-cpu-moe", "override-tensor"))
    return partly or settings.get("n-gpu-layers", "all") != "all"


def _problems(group: WorkerGroup, model: str, gpu_product: str) -> Iterator[Problem]:
    name, tag = image_name_and_tag(group.image)
    if group.gpus and name == "llama.cpp" and re.fullmatch(r"(server|full)(-b\d+)?", tag):
        message = f"{group.image} is built for CPUs, so it would leave the GPU idle."
        yield Problem("image", message, "Use a server-cuda13 tag, or give the worker no GPU.")


ENGINE: Engine = Engine(
    name="llamacpp",
    commands=(("/app/llama-server",),),
    image="ghcr.io/ggml-org/llama.cpp:server-cuda13-b11669",
    plain_options=("llamacpp",),
    underscores=True,
    facts={
        "model": Option("model"),
        "served_name": Option("alias"),
        "host": Option("host"),  # The official image sets it to 0.0.0.0.
        "api_key": Option("api-key", "api-key-file"),
        "port": Option("port", default=_PORT),
        "context": lambda given: int(number(given.get("ctx-size")) or 0) // _context_shares(given) or None,
        "max_requests": Option("parallel", default=4),
        "max_tokens": Option("batch-size", default=2048),
        "kv_dtype": _kv_dtype,
        "prefix_caching": Option("cache-prompt"),
        "host_cache_bytes": lambda given: size_in_bytes(given.get("cache-ram", _DEFAULT_CACHE_MIB), 2**20),
        "offloads_weights": _offloads_weights,
    },
    minimums={"parallel": 1},
    compile_caches=("CUDA_CACHE_PATH",),
    loads_gguf=True,
    chooses_parsers=True,
    needs_full_context=True,
    problems=_problems,
    reserved=lambda serving: _RESERVED,
    launch=_launch,
)
