"""A round's requests, the graphs that run them side by side, and their outcomes."""

import contextlib
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dynorig.automation.state import Deployed
from dynorig.checks.rules.names import longest_round_name
from dynorig.clusters import kind_of
from dynorig.config.invocation import ALONE, Graph
from dynorig.config.plan import Plan
from dynorig.config.pods import worker_requests
from dynorig.lifecycle.stacks import Failure
from dynorig.progress import Progress
from dynorig_components.deployment.bind import bind
from dynorig_components.deployment.components import copied_components
from dynorig_components.deployment.rollout import restart_causes
from dynorig_components.kube.api import KubeApi
from dynorig_components.kube.pod_logs import PodLogs, no_result_name, remember_secrets
from dynorig_components.kube.release import workers_of
from dynorig_components.kube.triage import container_statuses
from dynorig_components.manifests.pods import PodSetup, digest
from dynorig_perf.errors import RunError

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


@dataclass(frozen=True)
class Outcome:
    """How one request ended."""

    folder: Path | None
    """The folder of this run's result. It is never that of an earlier run."""
    failure: Failure | None
    ran_out_of_time: bool = False
    pool_seconds: float = 0
    """How long the round held the GPU pool. The results of a round share it by their GPUs."""
    kept_workers: bool = False
    """The worker pods were those of the round before."""


@dataclass
class GraphRun:
    """One graph's state during a round."""

    graph: Graph
    logs: PodLogs
    failure: Failure | None = None
    """Its own, as opposed to the update's."""
    is_deployed: bool = True
    inherited_pods: set[tuple[str, int]] = field(default_factory=set)
    """The workers that the round before left for it."""
    kept_workers: bool = False


def least_limit(requests: Sequence[RunRequest]) -> float | None:
    return min((each.limit_seconds for each in requests if each.limit_seconds is not None), default=None)


def title_of(requests: Sequence[RunRequest], stack: str) -> str:
    titles = [each.title or each.result_name or stack for each in requests]
    return titles[0] if len(titles) == 1 else "; ".join(f"[{n}] {each}" for n, each in enumerate(titles, start=1))


def fit_together(plans: Sequence[Plan]) -> bool:
    """Whether plans whose GPUs fit the pool also find the CPUs, the memory and the ports to run side by side."""
    return len(plans) == 1 or (kind_of(plans[0]).has_room(plans) and sum(map(_opens_node_ports, plans)) < 2)


def graphs_of(requests: Sequence[RunRequest], root: Path, *, follows_round: bool = False) -> list[Graph]:
    """Returns a graph for each request. With `follows_round`, a single one is named as a round's first."""
    # Under that name it can keep the workers of the round before.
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


def workers_key(plan: Plan) -> object:
    """Returns a key that is equal for plans that can be measured on each other's running worker pods."""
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


def worker_pods(deployed: Deployed, graph: Graph) -> set[tuple[str, int]]:
    """Returns the uid and the restart count of each worker pod. Empty if the cluster does not tell."""
    pods = []
    if deployed.connection:
        with contextlib.suppress(RunError):
            pods = workers_of(KubeApi(deployed.connection, patience_seconds=0), graph.name)
    return {
        (pod["metadata"]["uid"], sum(each.get("restartCount", 0) for each in container_statuses(pod))) for pod in pods
    }


def pod_logs_of(graph: Graph, read_state: Callable[[], Deployed], progress: Progress) -> PodLogs:
    def connect() -> "KubeApi | None":
        deployed = read_state()
        remember_secrets(deployed.secrets)
        return KubeApi(deployed.connection, patience_seconds=0) if deployed.connection else None

    return PodLogs(graph.name, connect, progress, lambda line: progress(line, "yellow"))


def logs_folder(graph: Graph) -> Path:
    """Returns where the logs of a graph go if it has no result."""
    return graph.results / graph.resource_name(no_result_name()) if graph.run_folders else graph.results


def _opens_node_ports(plan: Plan) -> bool:
    """Whether a pod uses a node's ports. A worker that takes whole nodes meets no other there."""
    whole_nodes = {each.name for each in plan.deployment.groups if each.gpus_per_pod >= plan.hardware.gpus_per_node}
    return any(
        each.pod.get("hostNetwork") or any(port.get("hostPort") for port in each.ports)
        for each in copied_components(plan.deployment.manifest)
        if each.name not in whole_nodes
    )


def _round_names(plans: Sequence[Plan]) -> list[str]:
    """Returns names of one length: a frontend takes the workers of every graph whose name starts with its own."""
    stem, digits = plans[0].serving.name, len(str(len(plans)))
    room = min(map(longest_round_name, plans)) - len("-") - digits
    if len(stem) > room:  # The digest keeps it apart from another stack's name with the same start.
        stem = (stem[: max(0, room - _DIGEST_LENGTH)] + digest(stem))[: max(1, room)]
    return [f"{stem}-{position:0{digits}}" for position in range(1, len(plans) + 1)]
