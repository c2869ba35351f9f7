"""Sizes the system node, and what it takes to bring the checkpoints to EFS and from there to the GPU nodes."""

import re
from collections.abc import Iterator, Sequence

from dynorig.clusters.eks.names import eks_spec, general_purpose_vcpus
from dynorig.clusters.eks.prices import standing_usd
from dynorig.clusters.node_fit import PodCounts, overflows, side_by_side
from dynorig.clusters.protocol import WeightsCost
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
    least = general_purpose_vcpus(system_instance_type(plan)) or 0
    families = (_FAMILIES[plan.hardware.arch], _OLDER_FAMILIES[plan.hardware.arch])
    sized = [(size, f"{family}.{size}xlarge") for family, sizes in families for size in sizes if 4 * size >= least]
    return [name for _, name in sorted(sized, key=lambda each: each[0])]


def problems(plan: Plan) -> Iterator[Problem]:
    return _overflows(plan, _pods(plan), system_instance_type(plan))


def holds(plans: Sequence[Plan]) -> bool:
    """Whether the node that the first plan gets has room for the pods of all."""
    return not any(_overflows(plans[0], _pods(*plans), system_instance_type(plans[0])))


def _pods(*plans: Plan) -> PodCounts:
    return {pod: count for pod, count in side_by_side(plans).items() if not pod.on_gpu_nodes}


def _overflows(plan: Plan, pods: PodCounts, instance_type: str) -> Iterator[Problem]:
    """Only the name of a C, M or R type tells its size."""
    if size := re.fullmatch(r"([cmr])\d[\w-]*\.((?:[1-9]\d{0,2})?x)?large", instance_type):
        cpus = 4 * int(size[2].removesuffix("x") or 1) if size[2] else 2
        node = HardwareSpec(gpus_per_node=0, cpus=cpus, memory_gi=cpus * _GIB_PER_VCPU[size[1]])
        name, larger = f"the system node ({instance_type})", "set a larger cluster.systemInstanceType"
        yield from overflows(plan, pods, node, name=name, larger=larger)


_DOWNLOAD_BYTES_PER_SECOND = 200e6
"""Assumed, for fetching and verifying together."""
_READ_BYTES_PER_SECOND = 1500 * 2**20
"""The most that EFS gives one client."""

# The us-east-1 list prices of elastic throughput, by the GB.
_WRITE_USD, _READ_USD, _MONTH_USD = 0.06, 0.03, 0.30


def weights_cost(plan: Plan) -> WeightsCost:
    """For a new stack, whose file system is empty. A parked one downloads, and no node reads."""
    sizes, hardware = plan.weight_bytes(), plan.hardware
    unknown = [name for name, size in sizes.items() if size is None]
    lines = [
        f"The size of {name} is not known offline, so its download, EFS's charges and the nodes' wait come on top."
        for name in unknown
    ]
    if not (size := sum(filter(None, sizes.values()))):
        return WeightsCost(unknown_sizes=unknown, arithmetic=lines)
    gb, minutes = size / 1e9, size / _DOWNLOAD_BYTES_PER_SECOND / 60
    hourly = standing_usd(system_instance_type(plan))
    workers = sum(group.replicas for group in plan.deployment.groups)
    reads = 0 if plan.parked else hardware.nodes if hardware.local_nvme else max(hardware.nodes, workers)
    cluster, write, read = minutes / 60 * hourly, gb * _WRITE_USD, gb * _READ_USD
    per_day = gb * _MONTH_USD / 30
    lines[:0] = [
        f"{minutes:,.1f} min with no GPU on: {gb:,.1f} GB download at {_DOWNLOAD_BYTES_PER_SECOND / 1e6:.0f} MB/s "
        f"(assumed), while the cluster bills ${hourly:.2f}/h = ${cluster:,.2f}.",
        f"EFS bills ${write:,.2f} to write them, ${read:,.2f} to verify them, "
        + f"{reads} x ${read:,.2f} for the GPU nodes to read them, " * bool(reads)
        + f"and ${per_day:,.2f} a day to keep them.",
    ]
    return WeightsCost(
        known_bytes=size,
        unknown_sizes=unknown,
        download_minutes=round(minutes, 1),
        read_minutes=round(size / _READ_BYTES_PER_SECOND / 60, 1) if reads else 0,
        nodes_keep_a_copy=hardware.local_nvme,
        usd=round(cluster + write + (1 + reads) * read, 2),
        usd_per_day=round(per_day, 2),
        arithmetic=lines,
    )
