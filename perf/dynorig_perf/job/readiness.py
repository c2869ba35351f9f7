"""When a deployment counts as serving. Pure, so that the Job and the program outside the cluster agree."""

from collections.abc import Mapping
from typing import Any

ROLE_LABEL = "dynorig.io/role"
SPEC_LABEL = "dynorig.io/spec"

Json = dict[str, Any]


def pods_pending(pods: list[Json], spec_hashes: Mapping[str, str], workers: int) -> str | None:
    """What is still awaited of the deployment's pods; None when all are current and ready, and no other remains."""
    running = live_pods(pods)
    current = [pod for pod in running if is_current(pod, spec_hashes)]
    for role in sorted(spec_hashes, reverse=True):
        own = [pod for pod in current if role_of(pod) == role]
        wanted = workers if role == "worker" else 1
        ready = sum(map(_is_ready, own))
        if ready < wanted:
            return f"{ready} of {wanted} {role} pods are ready"
        if len(own) > wanted:
            return f"there are {len(own)} {role} pods, not {wanted}"
    if old := len(running) - len(current):
        return f"{old} old pods have yet to end" if old > 1 else "1 old pod has yet to end"
    return None


def serving_pending(health: Json, models: Json, model: str, workers: int, dynamo: bool) -> str | None:
    """What is still awaited of the bodies of `/health` and `/v1/models`. Dynamo is "healthy" with no worker at all."""
    if dynamo and (listed := len(worker_instances(health))) != workers:
        return f"the frontend lists {listed} workers, not {workers}"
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


def is_current(pod: Json, spec_hashes: Mapping[str, str]) -> bool:
    metadata = pod["metadata"]
    wanted = spec_hashes.get(role_of(pod), "")
    return not metadata.get("deletionTimestamp") and metadata.get("labels", {}).get(SPEC_LABEL) == wanted


def _is_ready(pod: Json) -> bool:
    conditions = _objects(pod.get("status"), "conditions")
    return any(each.get("type") == "Ready" and each.get("status") == "True" for each in conditions)


def _objects(body: object, key: str) -> list[Json]:
    """The objects in a body's list, whatever a server that is still starting has sent."""
    items = body.get(key) if isinstance(body, dict) else None
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
