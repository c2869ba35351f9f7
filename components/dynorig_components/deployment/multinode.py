"""What workers that span nodes need beside what the operator gives them: placement, a wait, and device claims."""

import copy
import re
from collections.abc import Mapping, Sequence
from typing import Any

from dynorig_components.deployment.components import Component, maps_in, servers_in
from dynorig_components.manifests.pods import UNPRIVILEGED, Manifest
from dynorig_components.specs.deployment import ModelDeployment, WorkerGroup

DOMAIN = "ComputeDomain"
TEMPLATE = "ResourceClaimTemplate"
TEMPLATE_KEY = "resourceClaimTemplateName"

_LWS = "leaderworkerset.sigs.k8s.io"
_OWN_NODE = {
    "labelSelector": {"matchExpressions": [{"key": f"{_LWS}/worker-index", "operator": "Exists"}]},
    "matchLabelKeys": [f"{_LWS}/group-key"],
    "topologyKey": "kubernetes.io/hostname",
}
"""Keeps a pod off the nodes of its own group's other pods."""
_SSH_PORT = 2222
# It does nothing in a follower, or under Grove, which sets none of these variables.
AWAIT_FOLLOWERS = """import os, socket, sys, time
if os.environ.get("LWS_WORKER_INDEX") == "0":
    for index in range(1, int(os.environ["LWS_GROUP_SIZE"])):
        host = os.environ["LWS_LEADER_ADDRESS"].replace(".", f"-{index}.", 1)
        print("Waiting for sshd on", host, flush=True)
        while True:
            try:
                socket.create_connection((host, int(sys.argv[1])), timeout=2).close()
                break
            except OSError:
                time.sleep(1)
"""


def spread(component: Component) -> None:
    """Keeps a worker's pods on different nodes. The scheduler would put small ones side by side."""
    apart = component.pod.setdefault("affinity", {}).setdefault("podAntiAffinity", {})
    apart.setdefault("requiredDuringSchedulingIgnoredDuringExecution", []).append(copy.deepcopy(_OWN_NODE))


def await_followers(component: Component) -> None:
    """Holds TensorRT-LLM's leader back until each follower has its image and weights.

    The operator waits only for their DNS names, and `mpirun` fails if one has no sshd yet.
    """
    waiter = {
        "name": "wait-for-followers",
        "image": component.main.get("image", ""),
        "imagePullPolicy": "IfNotPresent",
        "command": ["python3", "-IS", "-c", AWAIT_FOLLOWERS, str(_SSH_PORT)],
        "securityContext": copy.deepcopy(UNPRIVILEGED),
    }
    component.pod["initContainers"] = [*component.pod.get("initContainers", []), waiter]


def template_name(source: Mapping[str, Any]) -> str:
    """The name by which pods claim from a ComputeDomain or a ResourceClaimTemplate."""
    return str(_template_metadata(source)["name"])


def claims_compute_domain(group: WorkerGroup) -> bool:
    return _names_compute_domain(group.pod.get("resourceClaims"))


def has_compute_domain(deployment: ModelDeployment) -> bool:
    """Whether the deployment brings a ComputeDomain, or a worker claims someone else's."""
    brings_one = any(each["kind"] == DOMAIN for each in deployment.extra_objects)
    return brings_one or any(map(claims_compute_domain, deployment.groups))


def compute_domain(name: str, channel: str) -> Manifest:
    """Returns a ComputeDomain. With `numNodes: 0`, a pod starts without waiting for the other nodes."""
    return {
        "apiVersion": "resource.nvidia.com/v1beta1",
        "kind": DOMAIN,
        "metadata": {"name": name},
        "spec": {"numNodes": 0, "channel": {"resourceClaimTemplate": {"name": channel}}},
    }


def missing_domains(objects: Sequence[Manifest]) -> list[Manifest]:
    """A ComputeDomain for each channel that the pods claim, and that `objects` do not supply."""
    supplied = {template_name(each) for each in objects if each["kind"] in (DOMAIN, TEMPLATE)}
    claims = [each for each in maps_in(servers_in(objects)) if TEMPLATE_KEY in each and _names_compute_domain(each)]
    channels = dict.fromkeys(each[TEMPLATE_KEY] for each in claims)
    return [compute_domain(channel, channel) for channel in channels if channel not in supplied]


def claim_sources(objects: Sequence[Manifest], graph: Manifest, prefix: str) -> list[Manifest]:
    """Copies the ComputeDomains and templates among `objects`, and gives their names `prefix`, in `graph` too.

    A template that is named like a domain's channel is left out: the DRA driver makes it, with the domain's id.
    """
    channels = {template_name(each) for each in objects if each["kind"] == DOMAIN}
    sources = [
        copy.deepcopy(each)
        for each in objects
        if each["kind"] == DOMAIN or (each["kind"] == TEMPLATE and template_name(each) not in channels)
    ]
    names = [template_name(each) for each in sources]
    for claim in maps_in(graph["spec"]):
        if claim.get(TEMPLATE_KEY) in names:
            claim[TEMPLATE_KEY] = prefix + claim[TEMPLATE_KEY]
    for source, name in zip(sources, names, strict=True):
        source["metadata"].pop("namespace", None)
        source["metadata"]["name"] = prefix + source["metadata"]["name"]
        _template_metadata(source)["name"] = prefix + name
    return sources


def _names_compute_domain(claims: object) -> bool:
    """Whether the claims are for a ComputeDomain. For someone else's template, only the names tell."""
    return bool(re.search(r"compute-?domain|channel|imex", str(claims)))


def _template_metadata(source: Mapping[str, Any]) -> Manifest:
    is_domain = source["kind"] == DOMAIN
    return source["spec"]["channel"]["resourceClaimTemplate"] if is_domain else source["metadata"]  # type: ignore[no-any-return]
