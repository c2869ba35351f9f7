"""llama.cpp's server, on one GGUF file."""

from dynorig_components.engines._contract import Launch
from dynorig_components.engines._flags import as_flags, flag_settings
from dynorig_components.engines._settings import Settings, number
from dynorig_components.specs.serving import ServingSpec
from dynorig_perf.errors import Problem
from dynorig_perf.job.layout import pinned_path


def launch(serving: ServingSpec) -> Launch:
    given = flag_settings(serving.engine_config)
    slots = 1 if given.get("kv-unified") is True else int(number(given.get("parallel")) or 1)
    settings: Settings = {
        "model": f"{pinned_path(serving.model, serving.revision)}/{serving.model_file}",
        "alias": serving.model,
        "host": "0.0.0.0",
        "port": 8080,
        "ctx-size": serving.context_length * slots,
    }
    return Launch(
        ["/app/llama-server"],
        as_flags(settings | given, negatable=given) + serving.args,
        env=dict(serving.env),
        port=8080,
    )


def problems(serving: ServingSpec, gpu_product: str | None = None) -> list[Problem]:
    return []


def draft_models(serving: ServingSpec) -> list[str]:
    return []


def prefix_caching(serving: ServingSpec) -> bool:
    return flag_settings(serving.engine_config).get("cache-prompt") is not False


def host_cache_bytes(serving: ServingSpec) -> int:
    return int(max(0, number(flag_settings(serving.engine_config).get("cache-ram", 8192)) or 0) * 2**20)


def memory_fraction(serving: ServingSpec) -> float | None:
    return None
