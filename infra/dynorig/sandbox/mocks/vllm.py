"""`vllm serve` and `python -m dynamo.vllm`."""

import json
import sys
import time

from .engine import MockEngine, exit_on_sigterm, model_context, role_of, snapshot
from .flags import Flags
from .group import Group
from .mocker import BLOCK_TOKENS, serve
from .server import serve_http

_SHORT = {
    "tp": "tensor-parallel-size",
    "pp": "pipeline-parallel-size",
    "dp": "data-parallel-size",
    "dpl": "data-parallel-size-local",
    "n": "nnodes",
    "r": "node-rank",
    "sc": "speculative-config",
}


def worker() -> None:
    started = time.monotonic()
    exit_on_sigterm()
    flags = Flags(sys.argv[1:], ["vllm", "dynamo", "dynamo-vllm"], _SHORT)
    engine = engine_from(flags.text("model"), flags)
    if engine.role == "prefill" and not flags.text("kv-transfer-config"):
        sys.exit("ValueError: --disaggregation-mode prefill needs --kv-transfer-config")
    serve(engine, started)


def server() -> None:
    started = time.monotonic()
    exit_on_sigterm()
    flags = Flags(sys.argv[1:], ["vllm", "vllm-server"], _SHORT)
    if len(flags.positional) != 2 or flags.positional[0] != "serve":
        sys.exit("usage: vllm serve MODEL [options]")
    serve_http(
        engine_from(flags.positional[1], flags), flags.text("host", "0.0.0.0"), flags.number("port", 8000), started
    )


def engine_from(model: str, flags: Flags) -> MockEngine:
    folder = snapshot(model, flags.text("revision", "main"))
    speculation = json.loads(flags.text("speculative-config", "{}"))
    if draft := speculation.get("model") or flags.text("speculative-config.model") or flags.text("spec-model"):
        snapshot(draft, speculation.get("revision", "main"))
    prefix_caching = flags.switch("enable-prefix-caching", True)
    events = json.loads(flags.text("kv-events-config", "{}")).get("enable_kv_cache_events", False)
    tensor_parallel = flags.number("tensor-parallel-size", 1)
    all_ranks = 1 if flags.text("data-parallel-rank") else flags.number("data-parallel-size", 1)
    data_parallel = flags.number("data-parallel-size-local", all_ranks)
    return MockEngine(
        model=folder,
        served_name=flags.text("served-model-name", model),
        context_length=flags.number("max-model-len", model_context(folder)),
        output_counts=True,
        max_batch_size=flags.number("max-num-seqs", 256),
        max_batch_tokens=flags.number("max-num-batched-tokens", 8192),
        prefix_caching=prefix_caching,
        kv_events=prefix_caching and events,
        metric_names=None if flags.switch("disable-log-stats", False) else "vllm",
        role=role_of(flags.text("disaggregation-mode")),
        tensor_parallel=tensor_parallel,
        gpus=tensor_parallel * flags.number("pipeline-parallel-size", 1) * data_parallel,
        group=_group(flags),
        cache_tokens=flags.number("num-gpu-blocks-override", 0) * BLOCK_TOKENS,
    )


def _group(flags: Flags) -> Group:
    rank = flags.number("node-rank", 0)
    if flags.switch("headless", False) != (rank > 0):
        sys.exit("The sandbox's vLLM needs --headless on each node with a --node-rank above 0, and on no other.")
    leader = flags.text("master-addr", "127.0.0.1")
    return Group(flags.number("nnodes", 1), rank, leader, flags.number("master-port", 29501))


if __name__ == "__main__":
    server()
