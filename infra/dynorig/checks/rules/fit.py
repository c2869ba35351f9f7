"""Checks that the pods fit the nodes, and that the weights fit the GPUs and the PVC."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from dynorig.checks.rules.model import gpus_sharing_weights, pool_bytes, worker_noun
from dynorig.checks.rules.workload import Totals
from dynorig.clusters import kind_of
from dynorig.clusters.node_fit import PodCounts, overflows, running_pods
from dynorig.config.plan import Plan
from dynorig.config.pods import pod_memory_gi
from dynorig_components.engines import number
from dynorig_components.kv_cache import WORKING_BYTES
from dynorig_components.specs.cluster import ExistingSpec
from dynorig_components.specs.deployment import MANIFEST_KEY, WorkerGroup
from dynorig_perf.errors import Advice, Problem
from dynorig_perf.specs import memory_bytes, most_processes

_GIB = 2**30
_RISKY_UNIFIED_FRACTION = 0.7
_LOW_DEFAULT_FRACTION = 0.6
"""Where the engine chooses its share of GPU memory, its KV cache is taken to get only this much of the room."""


def problems(plan: Plan) -> Iterator[Problem]:
    pool = list(_pool(plan))
    yield from pool
    if all(problem.warning for problem in pool):
        yield from _nodes(plan)
    for group in plan.deployment.groups:
        yield from _worker_memory(plan, group)
        yield from _unified_memory(plan, group)
    yield from _checkpoints(plan)


def job_problems(plan: Plan, totals: Totals | None) -> Iterator[Problem]:
    """Checks AIPerf against the Job's memory limit. Of a file, only the prompts that no cache can skip are counted."""
    job, processes = plan.benchmark, most_processes(plan.benchmark)
    tokens = max(totals.prefill_tokens, totals.requests * (job.workload.input_tokens or 0)) if totals else 0
    if (needed := memory_bytes(processes, tokens) / _GIB) > job.memory_limit_gi:
        yield Problem(
            "benchmark.memoryGi",
            f"gives the Job a limit of {job.memory_limit_gi} GiB, but AIPerf needs about {needed:,.0f} GiB for "
            f"{processes:,} processes{f' and {tokens:,} prompt tokens' if tokens else ''}.",
            f"Use {math.ceil(job.memory_gi * needed / job.memory_limit_gi)} or more, "
            "or lower benchmark.processes or benchmark.workload.requests.",
        )


def nodes_needed(groups: Sequence[WorkerGroup], per_node: int) -> int:
    """Packs the widest pods first, or those of the workers that span the most nodes if that takes fewer."""
    by_width = sorted((group for group in groups if group.gpus), key=lambda group: -group.gpus_per_pod)
    return min(_packed(order, per_node) for order in (by_width, sorted(by_width, key=lambda group: -group.nodes)))


def _pool(plan: Plan) -> Iterator[Problem]:
    groups = plan.deployment.groups
    nodes, per_node = plan.hardware.nodes, plan.hardware.gpus_per_node
    pool = f"{_count(nodes, 'node')} x {_count(per_node, 'GPU')} = {nodes * per_node}"
    terms = " + ".join(
        f"{_count(group.replicas, worker_noun(group))} x {_count(group.gpus, 'GPU')}" for group in groups
    )
    wanted, key = f"{terms} = {_count(plan.gpus, 'GPU')}", groups[-1].setting("workers")
    if too_wide := [group for group in groups if group.gpus_per_pod > per_node]:
        yield from (_too_wide(group, per_node) for group in too_wide)
    elif (needed := nodes_needed(groups, per_node)) > nodes:
        packing, fewer = "", "Use fewer workers"
        if (widest := max(groups, key=lambda group: group.nodes)).nodes > nodes:
            key, packing = widest.setting("nodesPerWorker"), f", and a {worker_noun(widest)} spans {widest.nodes} nodes"
            fewer = "Use smaller workers"
        elif len(groups) == 1 and widest.nodes == 1:
            each = per_node // groups[0].gpus
            packing = f", and each node holds {_count(each, 'whole worker')}" if per_node % groups[0].gpus else ""
            fewer = f"Use {nodes * each} or fewer"
        elif plan.gpus <= nodes * per_node:
            packing = ", and a pod cannot span nodes" + " or share one with its worker's others" * (widest.nodes > 1)
        yield Problem(
            key, f"{wanted}, but the pool has {pool}{packing}.", f"{fewer}, or set hardware.nodes to {needed}."
        )
    elif kind_of(plan).rents_nodes and plan.gpus < nodes * per_node:
        message = f"{wanted}, but the pool has {pool}, and all are billed."
        smaller = f"set hardware.nodes to {needed}" if 0 < needed < nodes else "choose an instance type with fewer GPUs"
        yield Problem(key, message, f"Add workers to use them, or {smaller}.", warning=True)


def _too_wide(group: WorkerGroup, per_node: int) -> Problem:
    room = f"a node has {_count(per_node, 'GPU')}."
    if group.origin.key == MANIFEST_KEY:
        problem = Problem(
            "gpusPerWorker", f"is {group.gpus_per_pod}, but {room}", f"Use {per_node} or fewer, or other hardware."
        )
        return group.locate(problem)
    can_span = per_node and group.options.dynamo and not group.gpus % per_node
    other = f"set {group.setting('nodesPerWorker')} to {group.gpus // per_node}" if can_span else "other hardware"
    message = f"is {group.gpus} on {_count(group.nodes, 'node')}, but {room}"
    return Problem(group.setting("gpusPerWorker"), message, f"Use {per_node * group.nodes} or fewer, or {other}.")


def _packed(groups: Sequence[WorkerGroup], per_node: int) -> int:
    """Nodes are counted by their free GPUs, so any replica count is quick."""
    nodes: Counter[int] = Counter()
    for group in groups:
        left = group.pods
        for free in sorted(free for free in nodes if free >= group.gpus_per_pod):
            taken = min(left, nodes[free] * _pods_on_node(group, free))
            filled = _filled(group, free, taken)
            nodes[free] -= filled.total()
            nodes.update(filled)
            left -= taken
        nodes.update(_filled(group, per_node, left))
    return nodes.total()


def _pods_on_node(group: WorkerGroup, free: int) -> int:
    """A node holds at most one pod of each worker."""
    return max(1, min(free // group.gpus_per_pod, group.replicas))


def _filled(group: WorkerGroup, free: int, pods: int) -> Counter[int]:
    """The nodes that `pods` occupy, counted by the GPUs that stay free on each."""
    each, gpus = _pods_on_node(group, free), group.gpus_per_pod
    full, rest = divmod(pods, each)
    return Counter({free - each * gpus: full}) + Counter({free - rest * gpus: int(rest > 0)})


def _nodes(plan: Plan) -> Iterator[Problem]:
    # Another cluster may have CPU nodes that the settings do not describe.
    pods = [pod for pod in running_pods(plan) if pod.on_gpu_nodes or kind_of(plan).runs_on_one_node(plan)]
    nodes = plan.hardware.nodes
    # Pods can be spread over several nodes in many ways. Certain are only the average, and each kind's fullest node.
    average: PodCounts = {pod: pod.replicas / nodes for pod in pods}
    fullest: list[PodCounts] = [{pod: math.ceil(count)} for pod, count in average.items()]
    larger = "use larger nodes" if kind_of(plan).rents_nodes else "correct the node's size under hardware"
    for counts in [average, *fullest] if len(pods) > 1 else fullest:
        if found := list(overflows(plan, counts, plan.hardware, name="a node", larger=larger)):
            yield from found
            return


def _worker_memory(plan: Plan, group: WorkerGroup) -> Iterator[Problem]:
    ratio = max(0, number(group.options.get("host_cache_ratio")) or 0) * group.model_copies
    on_gpus = (pool_bytes(plan, group) or 0) * (1 if group.memory_fraction else _LOW_DEFAULT_FRACTION)
    cache = (group.host_cache_bytes + ratio * on_gpus / group.nodes) / _GIB
    room = group.memory_limit_gi or pod_memory_gi(plan, group)
    # Shared memory counts only as far as it is used, so its size alone is no fault.
    needed = cache + group.shared_memory_gi
    if cache and needed > room:
        has = (
            "its limit is"
            if group.memory_limit_gi
            else "it requests"
            if group.memory_gi
            else "its share of the node is"
        )
        yield Problem(
            group.setting("memoryGi"),
            f"a {worker_noun(group)}'s host cache of {cache:,.4g} GiB + {group.shared_memory_gi:g} GiB of "
            f"shared memory = {needed:,.4g} GiB, but {has} {room} GiB.",
            "Shrink the host cache or the shared memory, or give the worker more memory.",
        )


def _unified_memory(plan: Plan, group: WorkerGroup) -> Iterator[Problem]:
    fraction = group.memory_fraction
    if plan.hardware.unified_memory and fraction and fraction >= _RISKY_UNIFIED_FRACTION:
        yield Advice(
            group.setting("engineConfig"),
            f"a memory fraction of {fraction:g} takes {fraction * plan.hardware.gpu_memory_gi:.0f} GiB of the "
            f"{plan.hardware.gpu_memory_gi:g} GiB that the GPU shares with the host. "
            f"From {_RISKY_UNIFIED_FRACTION} up, running out at start-up can hang the whole host.",
            "Stop other programs first and be ready to power-cycle it, or lower the fraction.",
        )


def _checkpoints(plan: Plan) -> Iterator[Problem]:
    deployment = plan.deployment
    sizes = plan.weight_bytes()
    for name in (name for name, size in sizes.items() if size is None):
        yield Advice(
            deployment.groups[-1].setting("model" if name == next(iter(sizes)) else "engineConfig"),
            f"the size of {name} is not known offline, so it is left out of the checks of memory and volume.",
            "The download Job checks it before any GPU starts. To check it now, copy `models` from the recipe that "
            f"`dynorig init NAME --model {name}` writes.",
        )
    if known := {name: size for name, size in sizes.items() if size}:
        terms = " + ".join(f"{name} {_gb(size)}" for name, size in known.items())
        for group in deployment.groups:
            yield from _weights(plan, group, sum(known.values()), terms)
        yield from _volume(plan, sum(known.values()), terms)


def _weights(plan: Plan, group: WorkerGroup, total: int, terms: str) -> Iterator[Problem]:
    gpus, memory = gpus_sharing_weights(plan, group), plan.hardware.gpu_memory_gi * _GIB
    if not gpus:
        if total > pod_memory_gi(plan, group) * _GIB:
            message = f"is {pod_memory_gi(plan, group)} GiB, but the worker holds {terms} in memory."
            yield Problem(
                group.setting("memoryGi"), message, f"Use more than {math.ceil(total / _GIB)}, or a smaller model."
            )
        return
    if not memory:
        message = "is not set, so the weights are not checked against it."
        yield Advice("hardware.gpuMemoryGi", message, "Set it to the memory of one GPU.")
        return
    fraction = group.memory_fraction or 1
    needed = total / gpus + WORKING_BYTES
    if needed > memory * fraction:
        room = f"{_gb(memory)} x the memory fraction {fraction:g} = " if fraction != 1 else ""
        yield Problem(
            group.setting("model"),
            f"{f'({terms}) / {gpus} GPUs' if gpus > 1 else terms} + {_gb(WORKING_BYTES)} to work in = {_gb(needed)}, "
            f"but one GPU offers {room}{_gb(memory * fraction)}.",
            f"Use a smaller checkpoint or more GPUs for it{', or a higher fraction' if needed <= memory else ''}.",
            warning=group.offloads_weights,
        )


def _volume(plan: Plan, total: int, terms: str) -> Iterator[Problem]:
    own_claim = isinstance(plan.cluster, ExistingSpec) and plan.cluster.claim
    needed = math.ceil(total / _GIB) + 1
    if not own_claim and needed > plan.storage.size_gi:
        message = f"is {plan.storage.size_gi}, but {terms} + 1 GiB for workloads and results = {needed} GiB."
        yield Problem("storage.sizeGi", message, f"Use {needed} or more.")


def _gb(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"


def _count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
