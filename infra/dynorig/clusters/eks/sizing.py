"""Chooses the system node's instance type, and checks that its pods fit."""

import re
from collections.abc import Iterator, Sequence

from dynorig.clusters.eks.names import eks_spec
from dynorig.clusters.node_fit import PodCounts, overflows, side_by_side
from dynorig.config.plan import Plan
from dynorig_components.specs.hardware import HardwareSpec
from dynorig_perf.errors import Problem

_FAMILIES = {"amd64": ("m7i", (2, 4, 8, 12, 16, 24, 48)), "arm64": ("m7g", (2, 4, 8, 12, 16))}
"""The frontend runs the workers' image, which may exist for their architecture alone."""
_OLDER_FAMILIES = {"amd64": ("m6i", (2, 4, 8, 12, 16, 24, 32)), "arm64": ("m6g", (2, 4, 8, 12, 16))}
"""A Local Zone offers few families, and often only these."""
_GIB_PER_VCPU = {"c": 2, "m": 4, "r": 8}
_SMALL_POOL_CPUS = 64


def system_instance_type(plan: Plan) -> str:
    """The user's choice, or the smallest type that holds the pods, or else the largest."""
    if chosen := eks_spec(plan).system_instance_type:
        return chosen
    family, sizes = _FAMILIES[plan.hardware.arch]
    # A large pool keeps the frontend and AIPerf far busier than their requests say.
    smallest = 2 if plan.hardware.cpus * plan.hardware.nodes <= _SMALL_POOL_CPUS else 8
    types, pods = [f"{family}.{size}xlarge" for size in sizes if size >= smallest], _pods(plan)
    return next((each for each in types if not any(_overflows(plan, pods, each))), types[-1])


def local_zone_types(plan: Plan) -> list[str]:
    """The types to ask a Local Zone for, the best first. None is smaller than the usual one."""
    if chosen := eks_spec(plan).system_instance_type:
        return [chosen]
    usual = node_size(system_instance_type(plan))
    assert usual
    families = (_FAMILIES[plan.hardware.arch], _OLDER_FAMILIES[plan.hardware.arch])
    sized = [(size, f"{family}.{size}xlarge") for family, sizes in families for size in sizes if 4 * size >= usual.cpus]
    return [name for _, name in sorted(sized, key=lambda each: each[0])]


def node_size(instance_type: str) -> HardwareSpec | None:
    """The CPUs and memory of a C, M or R type, which its name tells. None for other types."""
    size = re.fullmatch(r"([cmr])\d[\w-]*\.((?:[1-9]\d{0,2})?x)?large", instance_type)
    if not size:
        return None
    cpus = 4 * int(size[2].removesuffix("x") or 1) if size[2] else 2
    return HardwareSpec(gpus_per_node=0, cpus=cpus, memory_gi=cpus * _GIB_PER_VCPU[size[1]])


def problems(plan: Plan) -> Iterator[Problem]:
    return _overflows(plan, _pods(plan), system_instance_type(plan))


def holds(plans: Sequence[Plan]) -> bool:
    """Whether the node that the first plan gets has room for the pods of all."""
    return not any(_overflows(plans[0], _pods(*plans), system_instance_type(plans[0])))


def _pods(*plans: Plan) -> PodCounts:
    return {pod: count for pod, count in side_by_side(plans).items() if not pod.on_gpu_nodes}


def _overflows(plan: Plan, pods: PodCounts, instance_type: str) -> Iterator[Problem]:
    if node := node_size(instance_type):
        name, larger = f"the system node ({instance_type})", "set a larger cluster.systemInstanceType"
        yield from overflows(plan, pods, node, name=name, larger=larger)
