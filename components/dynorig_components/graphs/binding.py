"""Changes a user's graph as little as possible: only what ties it to the stack, and what keeps a run safe."""

import copy
import re
from pathlib import PurePosixPath

from dynorig_components.graphs.components import Component, components_of, references
from dynorig_components.graphs.weights import hub_cache
from dynorig_components.manifests.local_copy import use_local_copy
from dynorig_components.manifests.pods import (
    GPU,
    GPU_TOLERATION,
    PRODUCT_LABEL,
    TERMINATION_GRACE_SECONDS,
    Manifest,
    PodSetup,
)
from dynorig_components.manifests.serving import EARLY_ERRORS, LIVENESS, NO_CANARY, OFFLINE, RECREATE
from dynorig_components.specs.deployment import ModelDeployment
from dynorig_components.specs.placement import WorkerPlacement

_ADDED_VOLUME = "dynorig-cache"
# A graph that was exported from a cluster carries these, and they describe that cluster's copy.
_LIVE_ANNOTATIONS = re.compile(r"kubectl\.kubernetes\.io/last-applied-.*|nvidia\.com/current-worker-hash.*")


def bind_graph(
    deployment: ModelDeployment, setup: PodSetup, placement: WorkerPlacement
) -> tuple[Manifest, list[Component]]:
    """Returns the graph to apply, and its components."""
    graph = copy.deepcopy(dict(deployment.graph or {}))
    annotations = graph["metadata"].get("annotations", {})
    for name in list(filter(_LIVE_ANNOTATIONS.fullmatch, annotations)):
        del annotations[name]
    _use_token(graph, deployment, setup)
    components = components_of(graph)
    for component in components:
        if placement.own_namespace:
            _drop_other_claims(component, deployment.claims)
        _use_volume(component, deployment.claims, setup)
        _place(component, setup, placement)
        _add_safeguards(component)
        if component.is_worker and placement.local_disk and deployment.checkpoints:
            _use_local_copy(component, deployment, placement.local_disk)
    if "pvcs" in graph["spec"] or any(each.fields.get("volumeMounts") for each in components):
        others = [each for each in graph["spec"].get("pvcs", []) if each["name"] not in deployment.claims]
        graph["spec"]["pvcs"] = [{"create": False, "name": setup.claim}, *([] if placement.own_namespace else others)]
    return graph, components


def _use_token(graph: Manifest, deployment: ModelDeployment, setup: PodSetup) -> None:
    for reference, key in references(graph["spec"], "Secret"):
        if reference[key] in deployment.token_secrets and setup.token_secret is not None:
            reference[key] = setup.token_secret
            if "key" in reference:  # The stack's Secret is empty if there is no token.
                reference |= {"key": "HF_TOKEN", "optional": True}


def _drop_other_claims(component: Component, claims: frozenset[str]) -> None:
    """A new namespace has no PVC but the stack's, so the others become empty folders."""
    component.fields.pop("compilationCache", None)
    for entry in list(component.fields.get("volumeMounts", [])):
        if entry["name"] not in claims:
            component.fields["volumeMounts"].remove(entry)
            if path := entry.get("mountPoint"):
                component.main.setdefault("volumeMounts", []).append({"name": entry["name"], "mountPath": path})
    _declare_volumes(component)
    for volume in component.pod.get("volumes", []):
        if "persistentVolumeClaim" in volume and volume["persistentVolumeClaim"]["claimName"] not in claims:
            del volume["persistentVolumeClaim"]
            volume["emptyDir"] = {}


def _declare_volumes(component: Component) -> None:
    """Writes out the PVC that the operator would add for a container's mount with no volume."""
    declared = {each["name"] for each in (*component.pod.get("volumes", []), *component.fields.get("volumeMounts", []))}
    for name in dict.fromkeys(entry["name"] for entry in component.main.get("volumeMounts", [])):
        if name not in declared:
            component.pod.setdefault("volumes", []).append({"name": name, "persistentVolumeClaim": {"claimName": name}})


def _use_volume(component: Component, claims: frozenset[str], setup: PodSetup) -> None:
    """Makes the container find the downloaded checkpoints, so that nothing is fetched while GPUs are on."""
    roots = [mount.path for mount in component.mounts if mount.claim in claims and not mount.sub_path]
    _declare_volumes(component)
    for volume in component.pod.get("volumes", []):
        if volume.get("persistentVolumeClaim", {}).get("claimName") in claims:
            volume["persistentVolumeClaim"]["claimName"] = setup.claim
    # In v1alpha1 a service's mount is named after its PVC, and containers refer to the volume by that name.
    short = {entry["name"] for entry in component.fields.get("volumeMounts", [])} & claims
    for owner in (component.fields, *component.containers):
        for entry in owner.get("volumeMounts", []):
            if entry["name"] in short:
                entry["name"] = setup.claim
    if not roots:
        roots = [PurePosixPath("/", _ADDED_VOLUME)]
        volume = {"name": _ADDED_VOLUME, "persistentVolumeClaim": {"claimName": setup.claim}}
        component.pod.setdefault("volumes", []).append(volume)
        component.main.setdefault("volumeMounts", []).append({"name": _ADDED_VOLUME, "mountPath": str(roots[0])})
    if hub_cache(component) not in [str(root / "hub") for root in roots]:
        _set_env(component, "HF_HOME", str(roots[0]))
        if "HF_HUB_CACHE" in component.env:
            _set_env(component, "HF_HUB_CACHE", str(roots[0] / "hub"))
    if setup.hub_endpoint:
        _set_env(component, "HF_ENDPOINT", setup.hub_endpoint)


def _use_local_copy(component: Component, deployment: ModelDeployment, folder: str) -> None:
    cache = PurePosixPath(hub_cache(component)).parent
    for entry in [*component.fields.get("volumeMounts", []), *component.main.get("volumeMounts", [])]:
        if PurePosixPath(entry.get("mountPath") or entry.get("mountPoint", "")) == cache:
            pod, main = component.pod, component.main
            use_local_copy(pod, main, deployment.checkpoints, volume=entry["name"], cache=cache, folder=folder)
            return


def _set_env(component: Component, name: str, value: str) -> None:
    others = [entry for entry in component.main.get("env", []) if entry["name"] != name]
    component.main["env"] = [*others, {"name": name, "value": value}]


def _place(component: Component, setup: PodSetup, placement: WorkerPlacement) -> None:
    pod, product = component.pod, placement.gpu_product
    labels = component.node_labels()
    if setup.pull_secret is not None:
        pod["imagePullSecrets"] = [{"name": setup.pull_secret}]
    if product and (component.is_worker or PRODUCT_LABEL in labels):
        for requirement in component.node_requirements:
            if (requirement["key"], requirement["operator"]) == (PRODUCT_LABEL, "In"):
                requirement["values"] = [product]
        if PRODUCT_LABEL in pod.get("nodeSelector", {}) or not labels.get(PRODUCT_LABEL):
            pod.setdefault("nodeSelector", {})[PRODUCT_LABEL] = product
    on_gpu_nodes = component.is_worker or any(label.startswith(GPU) for label in labels)
    for toleration in [*([GPU_TOLERATION] if on_gpu_nodes else []), *setup.tolerations]:
        if toleration not in pod.get("tolerations", []):
            pod.setdefault("tolerations", []).append(dict(toleration))
    if placement.own_cluster:
        # A cluster that dynorig creates has only the default of each.
        for name in ("runtimeClassName", "priorityClassName", "schedulerName"):
            if pod.get(name) != "default-scheduler":
                pod.pop(name, None)
        # The offline check has compared these with the hardware. The sandbox's node cannot carry them.
        for label in ("kubernetes.io/arch", "node.kubernetes.io/instance-type"):
            pod.get("nodeSelector", {}).pop(label, None)
    if placement.runtime_class and component.is_worker:
        pod["runtimeClassName"] = placement.runtime_class


def _add_safeguards(component: Component) -> None:
    """Adds what a recipe's pods also get. The file's own variables and liveness probe take precedence."""
    for name, value in (OFFLINE | NO_CANARY if component.is_worker else EARLY_ERRORS).items():
        if name not in component.env:
            _set_env(component, name, value)
    if component.is_worker:
        component.metadata.setdefault("annotations", {}).update(RECREATE)
    if component.type in ("worker", "prefill", "decode") and "livenessProbe" not in component.fields:
        component.main.setdefault("livenessProbe", copy.deepcopy(LIVENESS))
    component.pod["terminationGracePeriodSeconds"] = TERMINATION_GRACE_SECONDS
