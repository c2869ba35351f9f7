"""vLLM, as a plain server or as a Dynamo worker."""

from dynorig_components.engines._contract import DYNAMO_COMMAND, DYNAMO_WORKING_DIR, Launch
from dynorig_components.engines._flags import as_flags, flag_settings
from dynorig_components.engines._settings import Settings, lookup, model_location, number, repositories
from dynorig_components.specs.serving import ServingSpec
from dynorig_perf.errors import Problem


def launch(serving: ServingSpec) -> Launch:
    settings: Settings = flag_settings(serving.engine_config) | {
        "served-model-name": serving.model,
        "tensor-parallel-size": serving.gpus_per_worker,
        "max-model-len": serving.context_length,
    }
    args = as_flags(settings, negatable=settings) + serving.args
    if serving.dynamo:
        return Launch(
            list(DYNAMO_COMMAND),
            ["-m", "dynamo.vllm", "--model", model_location(serving), *args],
            env=dict(serving.env),
            working_dir=DYNAMO_WORKING_DIR,
        )
    return Launch(
        ["vllm", "serve"],
        [model_location(serving), "--host", "0.0.0.0", "--port", "8000", *args],
        env=dict(serving.env),
    )


def problems(serving: ServingSpec, gpu_product: str | None = None) -> list[Problem]:
    return []


def draft_models(serving: ServingSpec) -> list[str]:
    return repositories(lookup(flag_settings(serving.engine_config), "speculative-config.model"))


def prefix_caching(serving: ServingSpec) -> bool:
    return flag_settings(serving.engine_config).get("enable-prefix-caching") is not False


def host_cache_bytes(serving: ServingSpec) -> int:
    return int((number(flag_settings(serving.engine_config).get("kv-offloading-size")) or 0) * 2**30)


def memory_fraction(serving: ServingSpec) -> float | None:
    return number(flag_settings(serving.engine_config).get("gpu-memory-utilization", 0.92))
