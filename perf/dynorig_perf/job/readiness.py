"""When a deployment counts as serving. Pure, so that the Job and the program outside the cluster agree."""

from collections.abc import Sequence
from typing import Any

from dynorig_perf.endpoint import PodGroup, WatchedPods

ROLE_LABEL = "dynorig.io/role"
"""`frontend`, or `worker` for every worker group."""
SPEC_LABEL = "dynorig.io/spec"
"""A hash that differs between groups, and between versions of a group."""

Json = dict[str, Any]


def pods_pending(pods: list[Json], groups: Sequence[PodGroup]) -> str | None:
    """What the pods are still missing. None when all are up to date and ready, and no old pod remains."""
    running = live_pods(pods)
    current = [pod for pod in running if group_of(pod, groups)]
    for group in groups:
        own = [pod for pod in current if group_of(pod, groups) is group]
        role, wanted = group.name, group.replicas
        ready = sum(map(is_ready, own))
        if ready < wanted:
            return f"{ready} of {wanted} {role} pods are ready"
        if len(own) > wanted:
            return f"there are {len(own)} {role} pods, not {wanted}"
    if old := len(running) - len(current):
        return f"{old} old pods have yet to end" if old > 1 else "1 old pod has yet to end"
    return None


def serving_pending(health: Json, models: Json, model: str, watched: WatchedPods) -> str | None:
    """What `/health` and `/v1/models` are still missing. Dynamo reports "healthy" even with no worker."""
    if watched.dynamo and (listed := len(worker_instances(health))) != watched.workers:
        return f"the frontend lists {listed} workers, not {watched.workers}"
    return None if lists_model(models, model) else f"the server does not list {model} yet"


def lists_model(models: Json, model: str) -> bool:
    return model in [entry.get("id") for entry in _objects(models, "data")]


def own_health(health: Json, pods: list[Json]) -> Json:
    """`/health` with only the instances of these pods. A frontend lists every graph in its Kubernetes namespace."""
    namespaces = {_dynamo_namespace(pod) for pod in pods if role_of(pod) == "worker"}
    if not namespaces or None in namespaces or "instances" not in health:
        return health
    return health | {
        "instances": [each for each in _objects(health, "instances") if each.get("namespace") in namespaces]
    }


def _dynamo_namespace(pod: Json) -> str | None:
    """Where a worker registers, from the variables that the operator gives it."""
    main = next((each for each in _objects(pod.get("spec"), "containers") if each.get("name") == "main"), None)
    env = {each["name"]: each.get("value") for each in _objects(main, "env")}
    namespace, suffix = env.get("DYN_NAMESPACE"), env.get("DYN_NAMESPACE_WORKER_SUFFIX")
    return f"{namespace}-{suffix}" if namespace and suffix else namespace


def completion_request(model: str, groups: Sequence[PodGroup] = ()) -> Json:
    """With prefill workers, it also asks Dynamo which workers served it."""
    request = {"model": model, "messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 16}
    return request | {"stream": False} | ({"nvext": {"extra_fields": ["worker_id"]}} if _has_prefill(groups) else {})


def route_pending(body: Json, groups: Sequence[PodGroup]) -> str | None:
    """Whether the answer to `completion_request` skipped the prefill workers, as older frontends allow.

    Some releases name the workers only with the `kv` router. An answer that names none is accepted.
    """
    workers = (body.get("nvext") or {}).get("worker_id") or {}
    prefill = workers.get("prefill_worker_id")
    if _has_prefill(groups) and prefill is not None and prefill == workers.get("decode_worker_id"):
        return "A chat completion was served by one worker, not by a prefill and a decode worker."
    return None


def _has_prefill(groups: Sequence[PodGroup]) -> bool:
    return any(group.role == "prefill" for group in groups)


def completion_text(body: Json) -> str | None:
    """The answer in a chat completion, or None if there is none. A reasoning model may not get past its thinking."""
    for choice in _objects(body, "choices"):
        message = choice.get("message")
        if isinstance(message, dict) and choice.get("finish_reason") != "error":
            for key in ("content", "reasoning_content", "reasoning"):
                if isinstance(text := message.get(key), str) and text:
                    return text
    return None


def is_simulated(health: Json) -> bool:
    return any(instance.get("component") == "mocker" for instance in _objects(health, "instances"))


def worker_instances(health: Json) -> frozenset[str]:
    """The ids of the workers that a Dynamo frontend lists. Each also registers endpoints other than `generate`."""
    instances = _objects(health, "instances")
    return frozenset(str(each.get("instance_id")) for each in instances if each.get("endpoint") == "generate")


def live_pods(pods: list[Json]) -> list[Json]:
    """An evicted pod stays listed, but serves nothing."""
    return [pod for pod in pods if pod.get("status", {}).get("phase") not in ("Failed", "Succeeded")]


def role_of(pod: Json) -> str:
    return str(pod["metadata"].get("labels", {}).get(ROLE_LABEL, ""))


def group_of(pod: Json, groups: Sequence[PodGroup]) -> PodGroup | None:
    """None for a pod that is out of date or is being deleted."""
    metadata = pod["metadata"]
    label = None if metadata.get("deletionTimestamp") else metadata.get("labels", {}).get(SPEC_LABEL)
    return next((group for group in groups if group.spec_hash == label), None)


def is_ready(pod: Json) -> bool:
    conditions = _objects(pod.get("status"), "conditions")
    return any(each.get("type") == "Ready" and each.get("status") == "True" for each in conditions)


def _objects(body: object, key: str) -> list[Json]:
    """The objects in a body's list, whatever a server that is still starting has sent."""
    items = body.get(key) if isinstance(body, dict) else None
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
