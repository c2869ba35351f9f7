"""A plan as the inputs of Dynamo's replay (its workers, router and trace), and which settings those leave out."""

import json
import math
import random
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from dynorig.checks.roofline import roofline_of
from dynorig.clusters import kind_of
from dynorig.config import sandbox_workloads as generated
from dynorig.config.facts import gpu_rates, published_workload
from dynorig.config.merge import at, leaves
from dynorig.config.plan import Plan
from dynorig.config.recipes import is_url
from dynorig.config.sandbox_layer import HUB
from dynorig.tune.screening import Row
from dynorig.tune.variants import Space, as_sets
from dynorig_components.deployment.workers import router_options
from dynorig_components.engines import Fact, WorkerOptions, is_on, is_predicted, number, settings_in
from dynorig_components.kv_cache import kv_pool_bytes
from dynorig_components.specs.deployment import ModelDeployment, WorkerGroup
from dynorig_components.specs.serving import ServingSpec
from dynorig_perf.errors import InputError
from dynorig_perf.specs import WorkloadSpec
from dynorig_perf.workloads import survey
from dynorig_perf.workloads.trace import BLOCK_TOKENS

_LIMIT_REQUESTS = 100_000
_FIXED_BLOCK_TOKENS = 64
_DRAFT_ACCEPTANCE = 0.8
"""The assumed chance that a draft token is accepted, if the one before it was."""
_MOST_DRAFT_TOKENS = 5
_RDMA_GBPS_PER_GPU = 400
"""Assumed of a fabric other than EFA."""
_ARGUMENTS = {
    "aggregated": ("extra_engine_args", "num_workers"),
    "prefill": ("prefill_engine_args", "num_prefill_workers"),
    "decode": ("decode_engine_args", "num_decode_workers"),
}
_ROUTER_WEIGHTS = {
    "temperature": "router_temperature",
    "kv-overlap-score-credit": "overlap_score_credit",
    "kv-overlap-score-credit-decay": "overlap_score_credit_decay",
    "prefill-load-scale": "prefill_load_scale",
    "decode-active-request-weight": "decode_active_request_weight",
}
"""From a frontend's `--router-` flag to the replay's setting."""
_SEEN = re.compile(
    r"serving\.(model|router|kvEvents|contextLength|prefill|(prefill\.)?(workers|gpusPerWorker))"
    r"|benchmark\.(concurrency|requestRate|(workload|search|slo|goodput)(\..*)?)"
)
_JUDGED_BY_EFFECT = ("serving.frontend", "serving.manifestValues")


class UnpredictableError(Exception):
    """The message says why a plan has no prediction, as the end of a sentence."""


class Setting(NamedTuple):
    owner: str
    name: str
    """As the engine, the frontend or the graph calls it."""
    value: object
    is_predicted: bool


@dataclass(frozen=True)
class Trace:
    rows: list[Row]
    block_tokens: int
    generated: bool = False
    """It has the published trace's size and lengths, but not its rows."""

    def prefill_context(self, context_length: int) -> float:
        """The number of earlier tokens that a prompt's token attends to, on average."""
        lengths = [min(row["input_length"], context_length) for row in self.rows]
        return float(sum(length * length for length in lengths) / (2 * sum(lengths)))

    def write(self, path: Path, request_rate: float | None = None) -> None:
        """With `request_rate`, conversations start at Poisson arrivals, at that many requests per second overall."""
        chance, now = random.Random(0), 0.0
        conversations = len({row["session_id"] for row in self.rows})
        started = set()
        with path.open("w") as file:
            for row in self.rows:
                if request_rate and row["session_id"] not in started:
                    started.add(row["session_id"])
                    row = row | {"timestamp": now}
                    now += 1000 * chance.expovariate(request_rate * conversations / len(self.rows))
                print(json.dumps(row), file=file)


def trace_of(spec: WorkloadSpec) -> Trace:
    """Works offline: a published trace is replaced with a generated one of its shape."""
    if spec.kind == "sharegpt":
        raise UnpredictableError("the lengths of a chat's answers are not known before it runs")
    if spec.kind == "fixed":
        return Trace(list(_whole_prompts(_fixed_rows(spec), _FIXED_BLOCK_TOKENS)), _FIXED_BLOCK_TOKENS)
    source, block_tokens = spec.source or "", spec.block_tokens or BLOCK_TOKENS
    rows: list[Row] = []
    published = published_workload(source, spec.sha256) if is_url(source) and not source.startswith(HUB) else None
    if not is_url(source):
        block_tokens = survey(spec, Path(source), None, keep=rows.append).block_tokens or BLOCK_TOKENS
    elif (published or source == f"{HUB}/workloads/trace.jsonl") and not spec.schedule:
        text = generated.trace(published["rows"], "real") if published else generated.trace()
        rows = [json.loads(line) for line in text.splitlines()[: spec.requests]]
    else:
        raise UnpredictableError("its trace is not read offline. Set benchmark.workload.source to a local copy")
    return Trace(list(_whole_prompts(rows, block_tokens)), block_tokens, generated=bool(published))


def draft_tokens(plan: Plan) -> int:
    return min(plan.deployment.groups[-1].options.count("draft_tokens") or 0, _MOST_DRAFT_TOKENS)


def replay_arguments(plan: Plan, trace: Trace, drafts: int) -> dict[str, Any]:
    """Everything but the trace file and the load. `drafts` is the number of draft tokens in a step."""
    deployment = plan.deployment
    groups = deployment.groups
    if len({group.role for group in groups}) < len(groups):
        raise UnpredictableError("several kinds of worker in one role are not modelled")
    if deployment.dynamo and deployment.router not in ("kv", "round-robin", "random"):
        raise UnpredictableError(
            f"the frontend's router, {deployment.router or 'which cannot be read'}, is not modelled"
        )
    # Reported speeds over TCP differ a hundredfold, and the replay lets no transfer wait for another.
    lacks_fabric = plan.transport == "tcp" or (plan.transport == "unknown" and not kind_of(plan).simulated)
    if lacks_fabric and any(group.role == "prefill" for group in groups):
        raise UnpredictableError(
            f"its serving.transport is {plan.transport}, and a KV transfer over TCP is not modelled"
        )
    arguments: dict[str, Any] = {"trace_block_size": trace.block_tokens}
    for group in groups:
        engine, workers = _ARGUMENTS[group.role]
        arguments |= {engine: _engine(plan, group, trace, drafts * (group.role != "prefill")), workers: group.replicas}
    if deployment.router == "kv":
        arguments |= {"router_mode": "kv_router", "router_config": _kv_router(deployment)}
    if cap := plan.benchmark.workload.time_cap_seconds:
        arguments["max_sim_time_ms"] = 1000 * cap
    return arguments


def unseen(keys: Iterable[str]) -> list[str]:
    """The settings among `keys` whose effect a prediction does not include."""
    return [key for key in keys if not (_SEEN.fullmatch(key) or is_predicted(key.partition(".engineConfig.")[2]))]


def unseen_in(space: Space) -> list[str]:
    """Like `unseen`, but a key of the frontend or a placeholder is judged by what its values change."""
    return [key for key in unseen(space.keys) if not (key.startswith(_JUDGED_BY_EFFECT) and _is_seen(space, key))]


def differences(before: Plan, after: Plan) -> set[Setting]:
    """The settings that only one of the two has. One with another value is there twice."""
    return set(_settings(before)) ^ set(_settings(after))


def dashed(name: str) -> str:
    """Engines take a flag with dashes or underscores."""
    return name.replace("_", "-")


def _fixed_rows(spec: WorkloadSpec) -> Iterator[Row]:
    shared = list(range((spec.shared_prefix_tokens or 0) // _FIXED_BLOCK_TOKENS))
    for _ in range(spec.requests or 0):
        yield {"input_length": spec.input_tokens, "output_length": spec.output_tokens, "hash_ids": shared}


def _whole_prompts(rows: Iterable[Row], block_tokens: int) -> Iterator[Row]:
    """A later turn is sent after its conversation so far. A block with no hash is shared with nothing."""
    fresh = count()
    numbers: defaultdict[int, int] = defaultdict(fresh.__next__)
    histories: dict[str, tuple[int, list[int]]] = {}
    for index, row in enumerate(rows):
        if index == _LIMIT_REQUESTS:
            raise UnpredictableError(f"it has over {_LIMIT_REQUESTS:,} requests. Lower benchmark.workload.requests")
        session = row.get("session_id") or f"row-{index}"
        before, known = histories.get(session) or (0, [numbers[each] for each in row.get("hash_ids", [])])
        length = before + row["input_length"]
        blocks = [*known, *(next(fresh) for _ in range(math.ceil(length / block_tokens) - len(known)))]
        histories[session] = length + row["output_length"], blocks[: length // block_tokens]
        yield row | {"session_id": session, "input_length": length, "hash_ids": blocks}


def _is_modelled_router_option(deployment: ModelDeployment, name: str) -> bool:
    return deployment.router == "kv" and name in (*_ROUTER_WEIGHTS, "load-aware", "kv-events")


def _kv_router(deployment: ModelDeployment) -> dict[str, float]:
    options = deployment.router_options
    if deployment.frontend_replicas > 1 and not is_on(options.get("replica-sync")):
        raise UnpredictableError("several kv routers without --router-replica-sync are not modelled")
    config = {"overlap_score_credit": 1.0}
    for name in filter(_ROUTER_WEIGHTS.__contains__, options):
        if (value := number(options[name])) is None:
            raise UnpredictableError(f"the router's {name} cannot be read")
        config[_ROUTER_WEIGHTS[name]] = value
    # Without events, the router gives no credit for what a worker has cached, and so routes by load.
    if not deployment.router_knows_caches or is_on(options.get("load-aware")):
        config["overlap_score_credit"] = 0.0
    return config


def _limit(options: WorkerOptions, fact: Fact) -> int:
    """A value such as -1 leaves the limit to the engine, and counts as its default."""
    return options.count(fact) or WorkerOptions(options.engine).count(fact) or 1


def _engine(plan: Plan, group: WorkerGroup, trace: Trace, drafts: int) -> dict[str, Any]:
    options, repository = group.options, plan.deployment.repository
    if not group.is_readable or options.unread_file:
        raise UnpredictableError(f"the settings of {group.name} cannot be read")
    if not group.is_one_replica:
        raise UnpredictableError("only tensor parallelism is modelled")
    if group.nodes > 1:
        raise UnpredictableError("the network between a worker's nodes is not modelled")
    if not group.gpus or options.engine.loads_gguf or group.offloads_weights:
        raise UnpredictableError("only models that vLLM, SGLang or TensorRT-LLM hold wholly in GPU memory are modelled")
    if not gpu_rates(plan.hardware.gpu_product or "") or not plan.hardware.gpu_memory_gi:
        raise UnpredictableError(f"the peak rates of {plan.hardware.gpu_product or 'its GPU'} are not known")
    if not (roofline := roofline_of(plan, group, drafts)):
        name = repository or plan.deployment.model
        raise UnpredictableError(f"the shape of {name} is not known. `dynorig init` adds it to a recipe")
    if not (context := group.context_length or roofline.model.max_context_length):
        raise UnpredictableError("its context is not known")
    # The replay has one pool, so a sliding window's share is spread over a typical request's tokens.
    typical = max(1, sum(min(row["input_length"], context) for row in trace.rows) // len(trace.rows))
    token_bytes = roofline.kv.of(typical) / typical
    loaded = sum(filter(None, plan.weight_bytes().values()))
    pool_tokens = int(kv_pool_bytes(group, plan.hardware.gpu_memory_gi * 2**30, loaded) / token_bytes)
    if pool_tokens < typical:
        raise UnpredictableError("a worker has no room for a typical request")
    engine: dict[str, Any] = {
        "backend": options.engine.name,
        "worker_type": group.role,
        "block_size": trace.block_tokens,
        "num_gpu_blocks": max(1, pool_tokens // trace.block_tokens),
        "max_model_len": context,
        "max_num_seqs": _limit(options, "max_requests"),
        "max_num_batched_tokens": _limit(options, "max_tokens"),
        "enable_prefix_caching": options.prefix_caching,
        "timing_model": roofline.table(
            prefill_context=trace.prefill_context(context),
            context_length=context,
            pool_tokens=pool_tokens,
        ),
    }
    if drafts:
        engine |= {"aic_nextn": drafts, "aic_nextn_accept_rates": ",".join([str(_DRAFT_ACCEPTANCE)] * drafts)}
    if group.role != "aggregated":
        engine |= {"kv_transfer_bytes_per_token": int(token_bytes), "kv_transfer_bandwidth": _transfer_rate(plan)}
    return engine


def _transfer_rate(plan: Plan) -> float:
    """The GB/s from prefill to decode. Each GPU has its share of the fabric, so the smaller worker sets the pace."""
    hardware, gbps_per_gpu = plan.hardware, float(_RDMA_GBPS_PER_GPU)
    if plan.needs_efa:
        if not hardware.efa_gbps:
            raise UnpredictableError("the speed of its EFAs is not known. Set hardware.efaGbps")
        gbps_per_gpu = hardware.efa_gbps / hardware.gpus_per_node
    return min(group.gpus for group in plan.deployment.groups) * gbps_per_gpu / 8


def _is_seen(space: Space, key: str) -> bool:
    for setting in {as_sets({key: each.overrides[key]})[0] for each in space.variants if key in each.changed}:
        try:
            found = differences(space.baseline.plan, space.settings.plan(setting))
        except InputError:  # It is valid only with the rest of its group.
            return False
        if not found or not all(each.is_predicted for each in found):
            return False
    return True


def _settings(plan: Plan) -> Iterator[Setting]:
    deployment = plan.deployment
    for group in deployment.groups:
        yield Setting(group.name, "replicas", group.replicas, True)
        yield Setting(group.name, "gpus", group.gpus, True)
        yield Setting(group.name, "nodes", group.nodes, True)
        engine, settings = group.options.engine, dict(group.options.settings)
        sizes = {dashed(name) for name in (*engine.options_of("tensor_parallel"), *engine.options_of("context"))}
        for path in leaves(settings):
            name = ".".join(path)
            yield Setting(group.name, name, str(at(settings, path)), is_predicted(name) or dashed(name) in sizes)
    yield Setting("frontend", "frontend-replicas", deployment.frontend_replicas, False)
    yield Setting("frontend", "router-mode", deployment.router, True)
    for name, value in deployment.router_options.items():
        yield Setting("frontend", f"router-{name}", value, _is_modelled_router_option(deployment, name))
    if isinstance(plan.serving, ServingSpec):
        flags, env = settings_in(plan.serving.frontend.args), plan.serving.frontend.env
        others = {name: str(value) for name, value in flags.items() if not router_options({name: value}, {})}
        others |= {name: value for name, value in env.items() if not router_options({}, {name: value})}
        yield from (Setting("frontend", name, value, False) for name, value in others.items())
