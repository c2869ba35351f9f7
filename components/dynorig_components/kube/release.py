"""Stops a deployment's workers at once, without waiting for `pulumi destroy` to reach them."""

import time
from collections.abc import Callable

from dynorig_components.kube.api import KubeApi, Object
from dynorig_components.manifests.pods import ROLE_LABEL, SERVING_LABEL
from dynorig_perf.errors import RunError
from dynorig_perf.job.readiness import live_pods

_PATIENCE_SECONDS = 120


def workers_of(api: KubeApi, name: str) -> list[Object]:
    return live_pods(api.list("pods", labelSelector=f"{SERVING_LABEL}={name},{ROLE_LABEL}=worker"))


def release_workers(api: KubeApi, name: str, *, dynamo: bool, progress: Callable[[str], None]) -> None:
    """Returns once no worker runs."""
    api.delete("dynamographdeployments" if dynamo else "deployments", name)
    give_up = time.monotonic() + _PATIENCE_SECONDS
    while workers := [pod for pod in workers_of(api, name) if not _has_ended(pod)]:
        # The graph keeps its pods for as long as a dead operator leaves its finalizer on.
        staying = [pod for pod in workers if "deletionTimestamp" not in pod["metadata"]]
        for deployment in {pod["metadata"]["labels"].get("nvidia.com/selector", name) for pod in staying}:
            api.delete("deployments", deployment)
        for pod in staying:
            api.delete("pods", pod["metadata"]["name"])
        if time.monotonic() > give_up:
            names = ", ".join(pod["metadata"]["name"] for pod in workers)
            raise RunError(f"These workers have not ended after {_PATIENCE_SECONDS} s: {names}. Check their nodes.")
        time.sleep(0.2)
    progress(f"No worker of {name} is running.")


def blocker(api: KubeApi, name: str) -> str | None:
    """Why a deleted graph is still there."""
    metadata = (api.get("dynamographdeployments", name) or {}).get("metadata", {})
    if "deletionTimestamp" not in metadata or not metadata.get("finalizers"):
        return None
    patch = """'{"metadata":{"finalizers":null}}'"""
    return (
        f"The graph {name} is held by the finalizer {', '.join(metadata['finalizers'])}, which the Dynamo operator has"
        " not cleared. Repair the operator, or run:"
        f" kubectl -n {api.namespace} patch dgd {name} --type merge -p {patch}"
    )


def _has_ended(pod: Object) -> bool:
    states = [container["state"] for container in pod["status"].get("containerStatuses", [])]
    return "deletionTimestamp" in pod["metadata"] and bool(states) and all("terminated" in state for state in states)
