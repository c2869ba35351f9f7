"""When a deployment counts as serving. The Job and the program outside the cluster both ask `check_readiness`."""

from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from statistics import fmean
from typing import NamedTuple

from dynorig_perf.client import CHAT, HEALTH, MODELS, Json, NoReplyError, ServerClient, listed_models, objects
from dynorig_perf.endpoint import Endpoint, PodGroup
from dynorig_perf.errors import RunError
from dynorig_perf.job.runtime import GPU, ROLE_LABEL, SPEC_LABEL
from dynorig_perf.secrets import redact_error

WORKER_INDEX_LABEL = "leaderworkerset.sigs.k8s.io/worker-index"
"""On the pods of a multi-node worker. Its leader has 0, and the others are its followers."""


class Serving(NamedTuple):
    """The deployment at the moment when it was found to serve."""

    pods: list[Json]
    health: Json


class Pending(NamedTuple):
    reason: str
    listed: bool = False
    """The server lists the model and its workers, so only a chat completion fails."""


class GpuArrival(NamedTuple):
    last: datetime
    """When the last worker got its node. The deadline and the start timeout count from here."""
    mean: datetime
    """The mean over the GPUs. GPU time counts from here, so it includes what some held while others waited."""


def check_readiness(
    client: ServerClient, endpoint: Endpoint, pods: list[Json], client_of: Callable[[Json], ServerClient] | None = None
) -> Serving | Pending:
    """A deployment serves once its pods are ready, it lists exactly their workers and the model, and it answers.

    Dynamo reports "healthy" even with no worker. Each frontend finds the workers by itself, and the Service reaches
    only one of them, so with `client_of`, which reaches a pod, several frontends are each asked.
    """
    assert endpoint.pods
    watched, pods = endpoint.pods, live_pods(pods)
    if reason := pods_pending(pods, watched.groups):
        return Pending(reason)
    frontends = [pod for pod in pods if role_of(pod) == "frontend"]
    for each in map(client_of, frontends) if client_of and len(frontends) > 1 else [client]:
        health = own_health(each.read(HEALTH), pods)
        workers = worker_instances(health)
        if watched.dynamo and len(workers) != watched.workers:
            return Pending(f"the frontend lists {len(workers)} workers, not {watched.workers}")
        if endpoint.model not in listed_models(each.read(MODELS)):
            return Pending(f"the server does not list {endpoint.model} yet")
    has_prefill = any(group.role == "prefill" for group in watched.groups)
    ask_for_route = {"nvext": {"extra_fields": ["worker_id"]}} if has_prefill else {}
    try:
        _, body = complete_chat(client, endpoint.model, **ask_for_route)
    except RunError as failure:
        return Pending(str(failure), listed=True)
    # Older frontends may skip the prefill workers. Some releases name no workers without the `kv` router.
    route = (body.get("nvext") or {}).get("worker_id") or {}
    if (
        has_prefill
        and (prefill := route.get("prefill_worker_id")) is not None
        and prefill == route.get("decode_worker_id")
    ):
        return Pending("A chat completion was served by one worker, not by a prefill and a decode worker.", listed=True)
    return Serving(pods, health)


def complete_chat(client: ServerClient, model: str, **fields: object) -> tuple[str, Json]:
    """The answer and the whole body. `fields` replace those of a short greeting. Raises RunError without an answer."""
    request = {"model": model, "messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 16}
    try:
        reply = client.post(CHAT, request | {"stream": False} | fields)
    except NoReplyError as error:
        raise RunError(f"A chat completion got no answer ({error.reason}).") from None
    for choice in objects(reply.json, "choices"):
        message = choice.get("message")
        if isinstance(message, dict) and choice.get("finish_reason") != "error":
            for key in ("content", "reasoning_content", "reasoning"):  # A model may not get past its thinking.
                if isinstance(text := message.get(key), str) and text:
                    return text, reply.json
    raise RunError(f"A chat completion failed with HTTP {reply.status}: {redact_error(reply.text)[:300].strip()}")


def pods_pending(pods: list[Json], groups: Sequence[PodGroup]) -> str | None:
    """What the pods are still missing. None when all are up to date and ready, and no old pod remains."""
    running = live_pods(pods)
    current = [pod for pod in running if group_of(pod, groups)]
    for group in groups:
        own = [pod for pod in current if group_of(pod, groups) is group]
        role, wanted = group.name, group.pods
        ready = sum(map(is_ready, own))
        if ready < wanted:
            return f"{ready} of {wanted} {role} pods are ready"
        if len(own) > wanted:
            return f"there are {len(own)} {role} pods, not {wanted}"
    if old := len(running) - len(current):
        return f"{old} old pods have yet to end" if old > 1 else "1 old pod has yet to end"
    return None


def gpu_arrival(pods: list[Json], groups: Sequence[PodGroup]) -> GpuArrival | None:
    """When the workers got their nodes. None while one has yet to."""
    placed = [
        (datetime.fromisoformat(condition["lastTransitionTime"]), gpus_of(pod) or 1)
        for pod in live_pods(pods)
        if group_of(pod, groups) and role_of(pod) == "worker"
        for condition in objects(pod.get("status"), "conditions")
        if (condition.get("type"), condition.get("status")) == ("PodScheduled", "True")
    ]
    if not placed or len(placed) < sum(group.pods for group in groups if group.role != "frontend"):
        return None
    times, gpus = zip(*placed, strict=True)
    last = max(times)
    return GpuArrival(last, last - timedelta(seconds=fmean([(last - each).total_seconds() for each in times], gpus)))


def own_health(health: Json, pods: list[Json]) -> Json:
    """`/health` with only the instances of these pods. A frontend lists every graph in its Kubernetes namespace."""
    namespaces = {_dynamo_namespace(pod) for pod in pods if role_of(pod) == "worker"}
    if not namespaces or None in namespaces or "instances" not in health:
        return health
    return health | {
        "instances": [each for each in objects(health, "instances") if each.get("namespace") in namespaces]
    }


def is_simulated(health: Json) -> bool:
    return any(instance.get("component") == "mocker" for instance in objects(health, "instances"))


def worker_instances(health: Json) -> frozenset[str]:
    """The ids of the workers that a Dynamo frontend lists. Each also registers endpoints other than `generate`."""
    instances = objects(health, "instances")
    return frozenset(str(each.get("instance_id")) for each in instances if each.get("endpoint") == "generate")


def live_pods(pods: list[Json]) -> list[Json]:
    """An evicted pod stays listed, but serves nothing."""
    return [pod for pod in pods if pod.get("status", {}).get("phase") not in ("Failed", "Succeeded")]


def role_of(pod: Json) -> str:
    return str(pod["metadata"].get("labels", {}).get(ROLE_LABEL, ""))


def is_follower(pod: Json) -> bool:
    return bool(pod["metadata"].get("labels", {}).get(WORKER_INDEX_LABEL, "0") != "0")


def group_of(pod: Json, groups: Sequence[PodGroup]) -> PodGroup | None:
    """None for a pod that is out of date or is being deleted."""
    metadata = pod["metadata"]
    label = None if metadata.get("deletionTimestamp") else metadata.get("labels", {}).get(SPEC_LABEL)
    return next((group for group in groups if group.spec_hash == label), None)


def is_ready(pod: Json) -> bool:
    conditions = objects(pod.get("status"), "conditions")
    return any(each.get("type") == "Ready" and each.get("status") == "True" for each in conditions)


def gpus_of(pod: Json) -> int:
    containers = objects(pod.get("spec"), "containers")
    return sum(int(each.get("resources", {}).get("limits", {}).get(GPU, 0)) for each in containers)


def _dynamo_namespace(pod: Json) -> str | None:
    """Where a worker registers, from the variables that the operator gives it."""
    main = next((each for each in objects(pod.get("spec"), "containers") if each.get("name") == "main"), None)
    env = {each["name"]: each.get("value") for each in objects(main, "env")}
    namespace, suffix = env.get("DYN_NAMESPACE"), env.get("DYN_NAMESPACE_WORKER_SUFFIX")
    return f"{namespace}-{suffix}" if namespace and suffix else namespace
