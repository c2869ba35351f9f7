"""Serves with Dynamo's own mock worker."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from importlib import import_module
from typing import Any

from .engine import MockEngine, fault, load
from .group import check_gpus, follow, lead
from .metrics import relay_system_port
from .nvidia_smi import visible_gpus
from .timing import speedup, write_timing_table

COMPONENT = "mocker"
"""The frontend's /health shows it, and from that a run knows that it is simulated."""
BLOCK_TOKENS = 64
CACHE_TOKENS = 4 << 20


def serve(engine: MockEngine, started: float) -> None:
    if engine.group.rank:
        load(engine, started)
        follow(engine.group)
    # Only a graph's pod may read how many GPUs it has.
    if engine.gpus * engine.group.nodes > 1 and "DYN_PARENT_DGD_K8S_NAME" in os.environ:
        check_gpus(engine.gpus, visible_gpus(), engine.group.nodes)
    followers = lead(engine.group)
    # Only the images have Dynamo.
    mocker = import_module("dynamo.mocker.main")
    budgets = import_module("dynamo.common.token_budget")
    namespace = import_module("dynamo.common.utils.namespace").get_worker_namespace()
    endpoint = f"{namespace}.{'prefill' if engine.role == 'prefill' else COMPONENT}.generate"
    stock_config = mocker.build_runtime_config

    def as_a_real_worker(engine_args: object) -> tuple[int, Any]:
        block_size, config = stock_config(engine_args)
        budgets.publish_token_budget(config, budgets.TokenBudget(engine.context_length, True, engine.output_counts))
        # The mocker always publishes KV events. Under another block size none of them matches a prompt, so the router
        # goes by load alone, as it does with real workers that publish none.
        scale = 1 if engine.kv_events else 2
        config.total_kv_blocks //= scale
        return scale * block_size, config

    load(engine, started)
    followers.wait()
    relay_system_port(engine)
    if fault() in ("listed-but-failing", "short-answers"):
        asyncio.run(_serve_badly(engine, endpoint))
        return
    vars(mocker)["build_runtime_config"] = as_a_real_worker
    # The mocker drains for many seconds; there is nothing here to save.
    vars(mocker)["graceful_shutdown"] = lambda _: os._exit(0)
    sys.argv[1:] = mocker_arguments(engine, endpoint)
    mocker.main()


def mocker_arguments(engine: MockEngine, endpoint: str) -> list[str]:
    return [
        f"--model-path={engine.model}",
        f"--model-name={engine.served_name}",
        f"--endpoint=dyn://{endpoint}",
        f"--disaggregation-mode={engine.role}",
        f"--max-model-len={engine.context_length}",
        f"--max-num-seqs={engine.max_batch_size}",
        f"--max-num-batched-tokens={engine.max_batch_tokens}",
        f"--block-size={BLOCK_TOKENS}",
        f"--num-gpu-blocks-override={(engine.cache_tokens or CACHE_TOKENS) // BLOCK_TOKENS}",
        f"--planner-profile-data={write_timing_table()}",
        "--kv-bytes-per-token=1024",
        f"--speedup-ratio={speedup(engine.tensor_parallel)}",
        "--enable-prefix-caching" if engine.prefix_caching else "--no-enable-prefix-caching",
    ]


async def _serve_badly(engine: MockEngine, path: str) -> None:
    """The mocker cannot be made to fail, so the faults have a worker of their own."""
    llm = import_module("dynamo.llm")
    runtime, _ = import_module("dynamo.common.utils.runtime").create_runtime(os.environ["DYN_DISCOVERY_BACKEND"], "tcp")
    endpoint = runtime.endpoint(path)

    async def generate(request: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
        if fault() == "listed-but-failing":
            raise RuntimeError("simulated engine failure")
        for _ in range(max(1, (request["stop_conditions"].get("max_tokens") or 16) // 2)):
            await asyncio.sleep(0.005)
            yield {"token_ids": [1000]}
        yield {"token_ids": [], "finish_reason": "length"}

    await llm.register_model(
        llm.ModelInput.Tokens,
        llm.ModelType.Chat,
        endpoint,
        str(engine.model),
        engine.served_name,
        worker_type=llm.WorkerType.Aggregated,
        kv_cache_block_size=BLOCK_TOKENS,
    )
    await endpoint.serve_endpoint(generate)
