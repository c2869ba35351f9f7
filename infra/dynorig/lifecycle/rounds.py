"""Turns a round's requests into graphs that can run side by side."""

import copy
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dynorig.checks.rules.names import longest_round_name
from dynorig.clusters import kind_of
from dynorig.config.invocation import ALONE, Graph
from dynorig.config.plan import Plan
from dynorig.config.pods import worker_requests
from dynorig_components.deployment.bind import bind
from dynorig_components.deployment.components import components_of
from dynorig_components.deployment.rollout import restart_causes
from dynorig_components.manifests.pods import PodSetup, digest

_DIGEST_LENGTH = 5


@dataclass(frozen=True)
class RunRequest:
    """One deployment to measure."""

    plan: Plan
    out: Path | None = None
    result_name: str | None = None
    """Names the result and its folder, in place of the stack."""
    title: str = ""
    """Names the deployment in progress lines."""
    limit_seconds: float | None = None
    """Stops the whole round this long after its first workers begin to start."""
    afresh: bool = False
    """It measures every point itself, as a request on kept workers always does."""


def fit_together(plans: Sequence[Plan]) -> bool:
    """Whether plans whose GPUs fit the pool also find the CPUs, the memory and the ports to run side by side."""
    return len(plans) == 1 or (kind_of(plans[0]).has_room(plans) and sum(map(_opens_node_ports, plans)) < 2)


def _opens_node_ports(plan: Plan) -> bool:
    """A worker that takes whole nodes meets no other there."""
    whole_nodes = {each.name for each in plan.deployment.groups if each.gpus_per_pod >= plan.hardware.gpus_per_node}
    return any(
        each.pod.get("hostNetwork") or any(port.get("hostPort") for port in each.ports)
        for each in components_of(copy.deepcopy(dict(plan.deployment.manifest)))
        if each.name not in whole_nodes
    )


def graphs_of(requests: Sequence[RunRequest], root: Path, *, follows_round: bool = False) -> list[Graph]:
    """With `follows_round`, a single graph is named as a round's first, whose workers it can then keep."""
    names = _round_names([request.plan for request in requests]) if len(requests) > 1 or follows_round else [""]
    return [
        Graph(
            plan=request.plan,
            results=request.out or root / "results" / (request.result_name or request.plan.stack),
            run_folders=request.out is None,
            title=request.result_name or request.plan.stack,
            position=position if name else ALONE,
            round_name=name,
        )
        for position, (request, name) in enumerate(zip(requests, names, strict=True), start=1)
    ]


def _round_names(plans: Sequence[Plan]) -> list[str]:
    """All have one length: a Dynamo frontend takes the workers of every graph whose name starts with its own."""
    stem, digits = plans[0].serving.name, len(str(len(plans)))
    room = min(map(longest_round_name, plans)) - len("-") - digits
    if len(stem) > room:  # The digest keeps it apart from another stack's name with the same start.
        stem = (stem[: max(0, room - _DIGEST_LENGTH)] + digest(stem))[: max(1, room)]
    return [f"{stem}-{position:0{digits}}" for position in range(1, len(plans) + 1)]


def workers_key(plan: Plan) -> object:
    """Plans with equal keys can be measured on each other's worker pods, with none started or restarted."""
    deployment = plan.deployment
    bound, causes = bind(deployment, PodSetup(claim=""), worker_requests(plan)), restart_causes(deployment)
    groups = [(group.replicas, bound.components[group.name].pod, causes[group.name]) for group in deployment.groups]
    # A graph with another name, version or set of components is a new graph.
    graph = deployment.manifest["metadata"], deployment.manifest["apiVersion"], sorted(causes)
    return graph, groups, deployment.checkpoints, plan.download


def measured_afresh(graph: Graph) -> Graph:
    """Makes its Job a new one, which takes over no point of kept workers or of an unfinished run on the volume."""
    benchmark = graph.plan.benchmark.model_copy(update={"rerun": f"afresh-{uuid.uuid4().hex[:12]}"})
    return Graph.model_validate(dict(graph) | {"plan": graph.plan.model_copy(update={"benchmark": benchmark})})
