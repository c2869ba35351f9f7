"""Every pod that a plan starts, with what it requests, and the pinning of their images."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from dynorig.config.plan import Plan
from dynorig_components.deployment.bind import finish_component
from dynorig_components.deployment.components import Component, copied_components, maps_in
from dynorig_components.manifests.pods import PodSetup
from dynorig_components.manifests.tenancy import HELPER, PREPARATION, Requests, pod_amounts
from dynorig_components.specs.cluster import ExistingSpec
from dynorig_components.specs.deployment import WorkerGroup
from dynorig_components.specs.placement import WorkerPlacement

PodRole = Literal["preparation", "access", "frontend", "worker", "benchmark"]


@dataclass(frozen=True)
class PlannedPod:
    """Identical pods."""

    name: str
    """For a frontend or a worker, its component's name."""
    role: PodRole
    """`preparation` pods have ended before the workers start. All others run at the same time."""
    replicas: int
    cpus: float
    """What the scheduler counts for one pod, sidecars and init containers included."""
    memory_gi: float
    on_gpu_nodes: bool = False
    """True for workers, and for any other pod that asks for a GPU or for a GPU node."""


def planned_pods(plan: Plan) -> list[PlannedPod]:
    def single(name: str, role: PodRole, requests: Requests) -> PlannedPod:
        return PlannedPod(name, role, 1, requests.cpus, requests.memory_gi)

    pods = [single("model-download", "preparation", PREPARATION), single("image-check", "preparation", HELPER)]
    placement = worker_requests(plan)
    pods += [_serving(each, placement) for each in copied_components(plan.deployment.manifest)]
    if (job := plan.benchmark).enabled:
        pods += [
            single("workload-staging", "preparation", PREPARATION),
            single("volume-access", "access", HELPER),
            single("benchmark", "benchmark", Requests(job.cpus, job.memory_gi)),
        ]
    if isinstance(plan.cluster, ExistingSpec):
        pods.append(single("guard", "access", HELPER))
    return pods


def pod_memory_gi(plan: Plan, group: WorkerGroup) -> int:
    """The memory request of each of a worker's pods."""
    return group.memory_gi or plan.hardware.worker_memory_gi(group.gpus_per_pod)


def worker_requests(plan: Plan) -> WorkerPlacement:
    """What the workers request if they state nothing."""
    groups, hardware = plan.deployment.groups, plan.hardware
    return WorkerPlacement(
        memory_gi=pod_memory_gi(plan, groups[0]),
        group_memory_gi={group.name: pod_memory_gi(plan, group) for group in groups},
        group_cpus={group.name: hardware.worker_cpus(group.gpus_per_pod) for group in groups},
    )


def pin_images(tree: object, digests: Mapping[str, str]) -> list[str]:
    """Adds its digest to each `image` in `tree`. Returns the images that stay without one."""
    unpinned = {}
    for each in maps_in(tree):
        if isinstance(image := each.get("image"), str) and "@" not in image:
            if digest := digests.get(image):
                each["image"] = f"{image}@{digest}"
            else:
                unpinned[image] = True
    return list(unpinned)


def _serving(component: Component, placement: WorkerPlacement) -> PlannedPod:
    finish_component(component, PodSetup(claim=""), placement)
    amounts = pod_amounts(component.as_template()["spec"])
    role: PodRole = "worker" if component.is_worker else "frontend"
    cpus, memory_gi = amounts["requests.cpu"], amounts["requests.memory"] / 2**30
    on_gpu_nodes = component.is_worker or component.needs_gpu_node
    return PlannedPod(component.name, role, component.pods, cpus, memory_gi, on_gpu_nodes)
