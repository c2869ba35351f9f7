"""Workers against the pool, weights against the GPUs, requests against the nodes, checkpoints against the volume."""

import math
from collections.abc import Iterator

from dynorig.clusters import kind_of
from dynorig.config.facts import checkpoint_bytes
from dynorig.config.plan import Plan
from dynorig_components.engines import engine_for
from dynorig_components.specs.cluster import ExistingSpec
from dynorig_perf.errors import Problem

_GIB = 2**30
_WORKING_BYTES = 2 * _GIB
"""The least that an engine needs beside the weights, for activations and a KV cache."""
_RISKY_UNIFIED_FRACTION = 0.7
_OFFLOAD_OPTIONS = ("cpu-offload-gb", "cpu-moe", "n-cpu-moe", "n-gpu-layers", "ngl")


def problems(plan: Plan) -> Iterator[Problem]:
    pool = list(_pool(plan))
    yield from pool
    if all(problem.warning for problem in pool):
        yield from _node_memory(plan)
    yield from _worker_memory(plan)
    yield from _unified_memory(plan)
    yield from _benchmark_job(plan)
    yield from _checkpoints(plan)


def _pool(plan: Plan) -> Iterator[Problem]:
    workers, each = plan.serving.workers, plan.serving.gpus_per_worker
    nodes, per_node = plan.hardware.nodes, plan.hardware.gpus_per_node
    pool = f"{_count(nodes, 'node')} x {_count(per_node, 'GPU')} = {nodes * per_node}"
    wanted = f"{_count(workers, 'worker')} x {_count(each, 'GPU')} = {_count(plan.gpus, 'GPU')}"
    if each > per_node:
        message = f"is {each}, but a worker stays on one node, which has {_count(per_node, 'GPU')}."
        yield Problem("serving.gpusPerWorker", message, f"Use {per_node} or fewer, or other hardware.")
    elif each and workers > (room := nodes * (per_node // each)):
        packing = f", and each node holds {_count(per_node // each, 'whole worker')}" if per_node % each else ""
        yield Problem(
            "serving.workers",
            f"{wanted}, but the pool has {pool}{packing}.",
            f"Use {room} or fewer, or set hardware.nodes to {math.ceil(workers / (per_node // each))}.",
        )
    elif kind_of(plan).rents_nodes and plan.gpus < nodes * per_node:
        message = f"{wanted}, but the pool has {pool}, and all are billed."
        yield Problem("serving.workers", message, "Add workers or lower hardware.nodes to use them.", warning=True)


def _node_memory(plan: Plan) -> Iterator[Problem]:
    hardware, request = plan.hardware, plan.worker_memory_gi
    workers = math.ceil(plan.serving.workers / hardware.nodes)
    job = plan.benchmark.memory_gi if _job_beside_workers(plan) else 0
    needed, room = workers * request + job, hardware.allocatable_memory_gi
    if needed <= room:
        return
    most = math.floor((room - job) / workers)
    yield Problem(
        "serving.memoryGi",
        f"{_count(workers, 'worker')} x {request} GiB{f' + {job} GiB for the benchmark' if job else ''} = "
        f"{needed} GiB, but pods can request {max(0, math.floor(room))} GiB of a node's {hardware.memory_gi}.",
        f"Use {most} or less." if most > 0 else "Lower benchmark.memoryGi, or correct hardware.memoryGi.",
    )


def _worker_memory(plan: Plan) -> Iterator[Problem]:
    serving = plan.serving
    cache = engine_for(serving).host_cache_bytes(serving) / _GIB
    needed = cache + serving.shared_memory_gi
    if needed > plan.worker_memory_gi:
        yield Problem(
            "serving.memoryGi",
            f"a worker's host cache of {cache:,.4g} GiB + {serving.shared_memory_gi} GiB of shared memory = "
            f"{needed:,.4g} GiB, but {'it requests' if serving.memory_gi else 'its share of the node is'} "
            f"{plan.worker_memory_gi} GiB.",
            "Shrink the host cache in serving.engineConfig or serving.sharedMemoryGi, or raise serving.memoryGi.",
        )


def _unified_memory(plan: Plan) -> Iterator[Problem]:
    fraction = engine_for(plan.serving).memory_fraction(plan.serving)
    if plan.hardware.unified_memory and fraction and fraction >= _RISKY_UNIFIED_FRACTION:
        yield Problem(
            "serving.engineConfig",
            f"a memory fraction of {fraction:g} takes {fraction * plan.hardware.gpu_memory_gi:.0f} GiB of the "
            f"{plan.hardware.gpu_memory_gi:g} GiB that the GPU shares with the host. "
            f"From {_RISKY_UNIFIED_FRACTION} up, running out at start-up can hang the whole host.",
            "Stop other programs first and be ready to power-cycle it, or lower the fraction.",
            warning=True,
        )


def _job_beside_workers(plan: Plan) -> bool:
    """Another cluster may have CPU nodes that the settings do not describe."""
    return plan.benchmark.enabled and kind_of(plan).runs_on_one_node(plan)


def _benchmark_job(plan: Plan) -> Iterator[Problem]:
    job = plan.benchmark
    if _job_beside_workers(plan) and job.cpus >= plan.hardware.cpus:
        message = f"is {job.cpus:g}, but the node has {plan.hardware.cpus} for all its pods."
        yield Problem("benchmark.cpus", message, "Lower it, or correct hardware.cpus.")


def _checkpoints(plan: Plan) -> Iterator[Problem]:
    serving = plan.serving
    sizes = {serving.model: checkpoint_bytes(serving.model, serving.model_file)}
    sizes |= {draft: checkpoint_bytes(draft) for draft in engine_for(serving).draft_models(serving)}
    for name in (name for name, size in sizes.items() if size is None):
        yield Problem(
            "serving.model" if name == serving.model else "serving.engineConfig",
            f"the size of {name} is not known offline, so it is left out of the checks of memory and volume.",
            "Compare its files on the hub with the GPUs' memory yourself.",
            warning=True,
        )
    if known := {name: size for name, size in sizes.items() if size}:
        terms = " + ".join(f"{name} {_gb(size)}" for name, size in known.items())
        yield from _weights(plan, sum(known.values()), terms)
        yield from _volume(plan, sum(known.values()), terms)


def _weights(plan: Plan, total: int, terms: str) -> Iterator[Problem]:
    serving = plan.serving
    gpus, memory = serving.gpus_per_worker, plan.hardware.gpu_memory_gi * _GIB
    if not gpus:
        if total > plan.worker_memory_gi * _GIB:
            message = f"is {plan.worker_memory_gi} GiB, but the worker holds {terms} in memory."
            yield Problem("serving.memoryGi", message, f"Use more than {math.ceil(total / _GIB)}, or a smaller model.")
        return
    if not memory:
        message = "is not set, so the weights are not checked against it."
        yield Problem("hardware.gpuMemoryGi", message, "Set it to the memory of one GPU.", warning=True)
        return
    fraction = engine_for(serving).memory_fraction(serving) or 1
    needed = total / gpus + _WORKING_BYTES
    if needed > memory * fraction:
        room = f"{_gb(memory)} x the memory fraction {fraction:g} = " if fraction != 1 else ""
        yield Problem(
            "serving.model",
            f"{f'({terms}) / {gpus} GPUs' if gpus > 1 else terms} + {_gb(_WORKING_BYTES)} to work in = {_gb(needed)}, "
            f"but one GPU offers {room}{_gb(memory * fraction)}.",
            f"Use a smaller checkpoint or more GPUs a worker{', or a higher fraction' if needed <= memory else ''}.",
            warning=_offloads(plan),
        )


def _offloads(plan: Plan) -> bool:
    """Then an unknown part of the weights stays in the host's memory."""
    options = {name.replace("_", "-"): value for name, value in plan.serving.engine_config.items()}
    return any(options.get(name, 0) not in (0, "all") for name in _OFFLOAD_OPTIONS)


def _volume(plan: Plan, total: int, terms: str) -> Iterator[Problem]:
    own_claim = isinstance(plan.cluster, ExistingSpec) and plan.cluster.claim
    needed = math.ceil(total / _GIB) + 1
    if not own_claim and needed > plan.storage.size_gi:
        message = f"is {plan.storage.size_gi}, but {terms} + 1 GiB for workloads and results = {needed} GiB."
        yield Problem("storage.sizeGi", message, f"Use {needed} or more.")


def _gb(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
