"""TensorRT-LLM, as a Dynamo worker."""

import yaml

from dynorig_components.engines._contract import CONFIG_DIR, DYNAMO_COMMAND, DYNAMO_WORKING_DIR, Launch
from dynorig_components.engines._settings import Settings, cleaned, lookup, model_location, number, repositories
from dynorig_components.specs.serving import ServingSpec
from dynorig_perf.errors import Problem

_ENGINE_FILE = "agg.yaml"
_ALSO_FLAGS = ("tensor_parallel_size", "max_batch_size", "max_num_tokens", "max_seq_len")


def _engine_file(serving: ServingSpec) -> Settings:
    settings = cleaned(serving.engine_config)
    settings |= {"tensor_parallel_size": serving.gpus_per_worker, "max_seq_len": serving.context_length}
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
    args += ["--extra-engine-args", f"{CONFIG_DIR}/{_ENGINE_FILE}"]
    if serving.kv_events:
        args.append("--publish-kv-events")
    return Launch(
        command=list(DYNAMO_COMMAND),
        args=args + serving.args,
        files={_ENGINE_FILE: yaml.safe_dump(settings)},
        env=dict(serving.env),
        working_dir=DYNAMO_WORKING_DIR,
    )


def problems(serving: ServingSpec, gpu_product: str | None = None) -> list[Problem]:
    return []


def draft_models(serving: ServingSpec) -> list[str]:
    return repositories(lookup(serving.engine_config, "speculative_config.speculative_model"))


def prefix_caching(serving: ServingSpec) -> bool:
    return lookup(serving.engine_config, "kv_cache_config.enable_block_reuse") is not False


def host_cache_bytes(serving: ServingSpec) -> int:
    per_rank = number(lookup(serving.engine_config, "kv_cache_config.host_cache_size")) or 0
    return int(per_rank) * serving.gpus_per_worker


def memory_fraction(serving: ServingSpec) -> float | None:
    """`free_gpu_memory_fraction` is a share of what the weights leave, so it sets no limit on them."""
    return None
