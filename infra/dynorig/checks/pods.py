"""Every pod that a plan starts, with what it requests."""

import copy
from dataclasses import dataclass
from typing import Literal

from dynorig.config.plan import Plan
from dynorig_components.deployment.components import Component, components_of
from dynorig_components.deployment.workers import quantity
from dynorig_components.manifests.pods import Manifest
from dynorig_components.manifests.requests import FRONTEND, HELPER, PREPARATION, Requests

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


def planned_pods(plan: Plan) -> list[PlannedPod]:
    def single(name: str, role: PodRole, requests: Requests) -> PlannedPod:
        return PlannedPod(name, role, 1, requests.cpus, requests.memory_gi)

    pods = [single("model-download", "preparation", PREPARATION), single("image-check", "preparation", HELPER)]
    pods += [_serving(plan, each) for each in components_of(copy.deepcopy(dict(plan.deployment.manifest)))]
    if (job := plan.benchmark).enabled:
        pods += [
            single("workload-staging", "preparation", PREPARATION),
            single("volume-access", "access", HELPER),
            single("benchmark", "benchmark", Requests(job.cpus, job.memory_gi)),
        ]
    return pods


def _serving(plan: Plan, component: Component) -> PlannedPod:
    group = next((each for each in plan.deployment.groups if each.name == component.name), None)
    default = Requests(plan.hardware.worker_cpus(group.gpus), plan.memory_gi_of(group)) if group else FRONTEND
    main = {"resources": {kind: component.resources(kind) for kind in ("requests", "limits")}}
    running = [_requests(main, default), *(_requests(each, HELPER) for each in component.containers[1:])]
    cpus, memory_gi = sum(each.cpus for each in running), sum(each.memory_gi for each in running)
    role: PodRole = "worker" if component.is_worker else "frontend"
    return PlannedPod(component.name, role, component.replicas, cpus, memory_gi)


def _requests(container: Manifest, default: Requests) -> Requests:
    resources = container.get("resources", {})
    stated = resources.get("limits", {}) | resources.get("requests", {})
    memory_gi = (quantity(stated.get("memory")) or 0) / 2**30
    return Requests(quantity(stated.get("cpu")) or default.cpus, memory_gi or default.memory_gi)
