"""`python -m dynamo.trtllm`: Dynamo's own argument parser, the engine file, and a mock worker."""

import json
import sys
import time
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import yaml

from .engine import MockEngine, exit_on_sigterm, model_context, role_of, snapshot
from .mocker import serve
from .mpi import launched_group

_DEFAULTS = {"max_batch_size": 2048, "max_num_tokens": 8192, "max_seq_len": None, "max_beam_width": 1}


def worker() -> None:
    started = time.monotonic()
    exit_on_sigterm()
    serve(engine_from(sys.argv[1:]), started)


def engine_from(arguments: Sequence[str]) -> MockEngine:
    flags = _parse(arguments)
    # As in the real worker, the file wins over the flags.
    settings = {name: getattr(flags, name) for name in (*_DEFAULTS, "tensor_parallel_size", "pipeline_parallel_size")}
    if flags.extra_engine_args:
        try:
            settings |= yaml.safe_load(Path(flags.extra_engine_args).read_text()) or {}
        except (OSError, yaml.YAMLError) as error:
            sys.exit(f"Cannot read the engine file: {error}")
    settings |= json.loads(flags.override_engine_args or "{}")
    model = snapshot(flags.model)  # The real worker takes --revision, and uses it only for diffusion models.
    speculation = settings.get("speculative_config") or {}
    if draft := speculation.get("speculative_model") or speculation.get("speculative_model_dir"):
        snapshot(draft)
    role = role_of(flags.disaggregation_mode.value)
    if role != "agg" and not (settings.get("cache_transceiver_config") or {}).get("backend"):
        sys.exit(f"A {role} worker needs cache_transceiver_config.backend in its engine file.")
    cache = settings.get("kv_cache_config") or {}
    prefix_caching = cache.get("enable_block_reuse", True)
    gpus = settings["tensor_parallel_size"] * settings["pipeline_parallel_size"]
    group, ranks = launched_group()
    if ranks not in (None, gpus):
        sys.exit(f"ValueError: the world size ({gpus}) must equal the number of MPI ranks ({ranks})")
    return MockEngine(
        model=model,
        served_name=flags.served_model_name or flags.model,
        context_length=settings["max_seq_len"] or model_context(model),
        output_counts=False,
        max_batch_size=settings["max_batch_size"],
        max_batch_tokens=settings["max_num_tokens"],
        prefix_caching=prefix_caching,
        kv_events=prefix_caching and flags.publish_kv_events,
        role=role,
        tensor_parallel=settings["tensor_parallel_size"],
        gpus=gpus,
        group=group,
        cache_tokens=cache.get("max_tokens"),
    )


def _parse(arguments: Sequence[str]) -> Any:
    # All that the parser takes from TensorRT-LLM is these defaults.
    llmapi = ModuleType("tensorrt_llm.llmapi")
    fields = {name: SimpleNamespace(default=default) for name, default in _DEFAULTS.items()}
    vars(llmapi)["BuildConfig"] = SimpleNamespace(model_fields=fields)
    sys.modules[llmapi.__name__] = llmapi
    return import_module("dynamo.trtllm.args").parse_args(arguments)
