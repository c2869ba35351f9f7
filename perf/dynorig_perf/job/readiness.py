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
        ready = sum(map(_is_ready, own))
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
    if model not in [entry.get("id") for entry in _objects(models, "data")]:
        return f"the server does not list {model} yet"
    return None


def completion_request(model: str) -> Json:
    return {"model": model, "messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 16, "stream": False}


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


def _is_ready(pod: Json) -> bool:
    conditions = _objects(pod.get("status"), "conditions")
    return any(each.get("type") == "Ready" and each.get("status") == "True" for each in conditions)


def _objects(body: object, key: str) -> list[Json]:
    """The objects in a body's list, whatever a server that is still starting has sent."""
    items = body.get(key) if isinstance(body, dict) else None
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
