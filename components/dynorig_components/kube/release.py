"""Stops a stack's workers at once, without waiting for `pulumi destroy` to reach them."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from dynorig_components.kube.api import KubeApi, Object
from dynorig_components.kube.operator import COMPONENTS, component_deployments
from dynorig_components.manifests.pods import GRAPH_LABEL, ROLE_LABEL, ROUND_LABEL, SERVING_LABEL, STACK_LABEL
from dynorig_perf.errors import RunError
from dynorig_perf.job.readiness import live_pods

_PATIENCE_SECONDS = 120
_WEBHOOK_KINDS = ("validatingwebhookconfigurations", "mutatingwebhookconfigurations")


@dataclass(frozen=True)
class Servers:
    """A stack's DynamoGraphDeployments or Deployments."""

    recorded: Mapping[str, bool]
    """By name, whether each one that the state has is a graph."""
    stack: str = ""
    name: str = ""
    """The stack's `serving.name`. In a shared namespace, someone else's stack may have the same label."""

    def find(self, api: KubeApi) -> dict[str, bool]:
        """Like `recorded`, and with those that a killed update created without recording them."""
        found = dict(self.recorded)
        for dynamo in (True, False) if self.stack else ():
            path = api.path(_plural(dynamo))
            for each in api.list_if_allowed(path, labelSelector=f"{STACK_LABEL}={self.stack}") or []:
                metadata = each["metadata"]
                if self.name == metadata["labels"].get(ROUND_LABEL, metadata["name"]):
                    found.setdefault(metadata["name"], dynamo)
        return found


def workers_of(api: KubeApi, *names: str) -> list[Object]:
    return [pod for name in names for pod in live_pods(api.list("pods", labelSelector=_worker_selector(name)))]


def release_workers(
    api: KubeApi, servers: Servers, *, progress: Callable[[str], None], spare: Collection[str] = ()
) -> None:
    """Deletes the servers, and waits until no worker runs and nothing would start one. It needs no operator.

    The servers that `spare` names stay.
    """
    ending = {name: dynamo for name, dynamo in sorted(servers.find(api).items()) if name not in spare}
    for name, dynamo in ending.items():
        api.delete(_plural(dynamo), name)
    give_up = time.monotonic() + _PATIENCE_SECONDS
    while left := [each for name, dynamo in ending.items() for each in _delete_next(api, name, dynamo=dynamo)]:
        if time.monotonic() > give_up:
            raise RunError(f"These have not ended after {_PATIENCE_SECONDS} s: {', '.join(left)}. Check their nodes.")
        time.sleep(0.2)
    if ending or not spare:
        progress(f"No worker of {', '.join(ending) or servers.stack} is running.")


def blocker(api: KubeApi, name: str) -> str | None:
    """Why a deleted graph is still there, and what removes it."""
    metadata = (api.get("dynamographdeployments", name) or {}).get("metadata", {})
    if "deletionTimestamp" not in metadata or not metadata.get("finalizers"):
        return None
    held = [f"dgd/{name}", *(f"dcd/{each['metadata']['name']}" for each in component_deployments(api, name))]
    patch = """'{"metadata":{"finalizers":null}}'"""
    webhooks = " ".join(_operator_webhooks(api)) or "WEBHOOK_CONFIGURATIONS_OF_THE_OPERATOR"
    return (
        f"The DynamoGraphDeployment {name} is held by the finalizer {', '.join(metadata['finalizers'])}, which the"
        " Dynamo operator has not cleared. Get the operator running again, and it removes the graph within a minute."
        " While the operator is down, its webhooks reject any change to a finalizer. Only if it is gone for good,"
        " remove them, which affects the whole cluster, and then the finalizers:\n"
        f"  kubectl delete {webhooks}\n"
        f"  kubectl -n {api.namespace} patch {' '.join(held)} --type merge -p {patch}"
    )


def _plural(dynamo: bool) -> str:
    return "dynamographdeployments" if dynamo else "deployments"


def _delete_next(api: KubeApi, name: str, *, dynamo: bool) -> list[str]:
    """Deletes from the top down, because each owner would recreate what is below it. Returns what it found."""
    found = []
    if dynamo:
        # A deleted one may stay for its finalizer, but the operator no longer acts on it.
        found += _delete(api, COMPONENTS, component_deployments(api, name))
        found += _delete(api, "deployments", api.list("deployments", labelSelector=f"{GRAPH_LABEL}={name}"))
        # Only multi-node workers have these. Other graphs need neither the API nor the rights.
        for plural in ("leaderworkersets", "statefulsets"):
            found += _delete(
                api, plural, api.list_if_allowed(api.path(plural), labelSelector=_worker_selector(name)) or []
            )
    found += _delete(api, "replicasets", api.list("replicasets", labelSelector=_worker_selector(name)))
    workers = [pod for pod in workers_of(api, name) if not _has_ended(pod)]
    if not found:
        _delete(api, "pods", workers)
    return [*found, *(f"pods/{pod['metadata']['name']}" for pod in workers)]


def _delete(api: KubeApi, plural: str, resources: Sequence[Object]) -> list[str]:
    names = [each["metadata"]["name"] for each in resources if "deletionTimestamp" not in each["metadata"]]
    for name in names:
        api.delete(plural, name)
    return [f"{plural}/{name}" for name in names]


def _operator_webhooks(api: KubeApi) -> list[str]:
    """The names of the operator's webhook configurations. Empty for a user who may not list them."""
    names = []
    for kind in _WEBHOOK_KINDS:
        for each in api.list_if_allowed(f"/apis/admissionregistration.k8s.io/v1/{kind}") or []:
            rules = [rule for webhook in each.get("webhooks", []) for rule in webhook.get("rules", [])]
            if any("dynamographdeployments" in rule.get("resources", []) for rule in rules):
                names.append(f"{kind}/{each['metadata']['name']}")
    return names


def _worker_selector(name: str) -> str:
    return f"{SERVING_LABEL}={name},{ROLE_LABEL}=worker"


def _has_ended(pod: Object) -> bool:
    states = [container["state"] for container in pod["status"].get("containerStatuses", [])]
    return "deletionTimestamp" in pod["metadata"] and bool(states) and all("terminated" in state for state in states)
