"""Whether pods fit the CPUs and the memory of one node."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from dynorig.config.plan import Plan
from dynorig.config.pods import PlannedPod, planned_pods
from dynorig_components.specs.deployment import MANIFEST_KEY
from dynorig_components.specs.hardware import HardwareSpec
from dynorig_perf.errors import Problem
from dynorig_perf.specs import memory_bytes, most_processes

PodCounts = Mapping[PlannedPod, float]
"""How many of each pod one node holds. A share of several nodes' total may be a fraction."""


def running_pods(plan: Plan) -> list[PlannedPod]:
    """The pods that run at the same time. The Job counts with AIPerf's processes if they take more than it requests."""
    aiperf_gi = math.ceil(memory_bytes(most_processes(plan.benchmark)) / 2**30)
    return [
        replace(pod, memory_gi=max(pod.memory_gi, aiperf_gi)) if pod.role == "benchmark" else pod
        for pod in planned_pods(plan)
        if pod.role != "preparation" and pod.replicas  # Those are small, and can take turns.
    ]


def side_by_side(plans: Sequence[Plan]) -> Counter[PlannedPod]:
    """The running pods of several plans together. They share the helpers."""
    counts: Counter[PlannedPod] = Counter()
    for plan in plans:
        counts.update({pod: pod.replicas for pod in running_pods(plan) if pod.role != "access" or not counts})
    return counts


def overflows(plan: Plan, pods: PodCounts, node: HardwareSpec, *, name: str, larger: str) -> Iterator[Problem]:
    """Gives one problem for each resource that the node lacks, at the setting of the pods that ask for most of it.

    `name` is what the message calls the node, and `larger` is the step that gives it more.
    """
    for setting, unit, each, room, size in (
        ("cpus", "CPUs", {pod: pod.cpus for pod in pods}, node.allocatable_cpus, node.cpus),
        ("memoryGi", "GiB", {pod: pod.memory_gi for pod in pods}, node.allocatable_memory_gi, node.memory_gi),
    ):
        totals = {pod: count * each[pod] for pod, count in pods.items()}
        if not pods or (needed := sum(totals.values())) <= room:
            continue
        largest = max(totals, key=lambda pod: totals[pod])
        terms = " + ".join(_term(plan, pod, count, f"{_amount(each[pod])} {unit}") for pod, count in pods.items())
        key = _key(plan, largest, setting)
        most = math.floor(each[largest] - (needed - room) / pods[largest])
        less = f"Use {most} or less" if most > 0 and key.endswith(setting) else "Lower it"
        if key == MANIFEST_KEY:
            less = f"Lower {largest.name}'s request{f' to {most} {unit} or less' if most > 0 else ''}"
        offered = f"pods can request {_amount(max(0, room))} of the {size} on {name}"
        yield Problem(key, f"{terms} = {_amount(needed)} {unit}, but {offered}.", f"{less}, or {larger}.")


def _key(plan: Plan, pod: PlannedPod, setting: str) -> str:
    groups = plan.deployment.groups
    if pod.role == "worker":
        return next((group for group in groups if group.name == pod.name), groups[-1]).setting(setting)
    if pod.role == "frontend":
        return groups[-1].setting("frontend.replicas")
    by_processes = setting == "memoryGi" and pod.memory_gi > plan.benchmark.memory_gi
    return f"benchmark.{'processes' if by_processes else setting}"


def _term(plan: Plan, pod: PlannedPod, count: float, amount: str) -> str:
    if pod.role not in ("worker", "frontend"):
        return f"{amount} for the {pod.name}"
    group = next((group for group in plan.deployment.groups if group.name == pod.name), None)
    noun = f"{group.role} worker" if group and group.role != "aggregated" else pod.role
    noun += " pod" if group and group.nodes > 1 else ""
    return f"{_amount(count)} {noun}{'' if count == 1 else 's'} x {amount}"


def _amount(value: float) -> str:
    return f"{value:.2f}".rstrip("0").rstrip(".")
