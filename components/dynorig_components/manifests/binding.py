"""Ties a deployment's pod templates to a stack: its PVC, its Secrets, its nodes and dynorig's labels."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass

from dynorig_components.graphs.binding import bind_graph
from dynorig_components.manifests.local_copy import use_local_copy
from dynorig_components.manifests.pods import (
    CACHE_VOLUME,
    GPU_TOLERATION,
    HTTP_PORT,
    PRODUCT_LABEL,
    ROLE_LABEL,
    SERVING_LABEL,
    SPEC_LABEL,
    Input,
    Manifest,
    PodSetup,
)
from dynorig_components.manifests.serving import RECREATE
from dynorig_components.specs.deployment import ModelDeployment, WorkerGroup
from dynorig_components.specs.placement import WorkerPlacement
from dynorig_perf.job.layout import VOLUME


@dataclass(frozen=True)
class Bound:
    """The DynamoGraphDeployment or Deployment to apply."""

    manifest: Manifest
    templates: Mapping[str, Manifest]
    """The pod templates inside `manifest`, by component name."""

    def label(self, hashes: Mapping[str, Input]) -> None:
        """Marks each component's pods with the hash that identifies them as up to date."""
        for name, template in self.templates.items():
            template["metadata"]["labels"][SPEC_LABEL] = hashes[name]


def bind(deployment: ModelDeployment, setup: PodSetup, placement: WorkerPlacement) -> Bound:
    if deployment.manifest is None:
        return _bind_recipe(deployment, setup, placement)
    graph, components = bind_graph(deployment, setup, placement)
    for each in components:
        role = "worker" if each.is_worker else "frontend"
        each.metadata.setdefault("labels", {}).update(_labels(deployment, role))
    return Bound(graph, {each.name: {"metadata": each.metadata, "spec": each.pod} for each in components})


def _bind_recipe(deployment: ModelDeployment, setup: PodSetup, placement: WorkerPlacement) -> Bound:
    if deployment.graph is None:
        (only,) = deployment.groups
        templates = {only.name: {"spec": copy.deepcopy(dict(only.pod))}}
        manifest: Manifest = {
            "spec": {
                "replicas": only.replicas,
                "strategy": {"type": "Recreate"},
                "selector": {"matchLabels": _labels(deployment, "worker")},
                "template": templates[only.name],
            }
        }
    else:
        manifest = copy.deepcopy(dict(deployment.graph))
        templates = {each["name"]: each["podTemplate"] for each in manifest["spec"]["components"]}
    groups = {group.name: group for group in deployment.groups}
    for name, template in templates.items():
        pod, group = template["spec"], groups.get(name)
        metadata = template.setdefault("metadata", {})
        metadata.setdefault("labels", {}).update(_labels(deployment, "worker" if group else "frontend"))
        if group:
            _place(pod, group, placement)
        if group and placement.local_disk and deployment.checkpoints:
            main, folder = pod["containers"][0], placement.local_disk
            use_local_copy(pod, main, deployment.checkpoints, volume=CACHE_VOLUME, cache=VOLUME, folder=folder)
        if group and deployment.dynamo:
            metadata.setdefault("annotations", {}).update(RECREATE)
        _use_stack(pod, deployment, setup)
    return Bound(manifest, templates)


def service_spec(deployment: ModelDeployment) -> Manifest:
    """The Service of a plain Deployment."""
    return {
        "type": "ClusterIP",
        "selector": _labels(deployment, "worker"),
        "ports": [{"name": "http", "port": HTTP_PORT, "targetPort": "http"}],
    }


def _labels(deployment: ModelDeployment, role: str) -> dict[str, str]:
    return {SERVING_LABEL: deployment.name, ROLE_LABEL: role}


def _use_stack(pod: Manifest, deployment: ModelDeployment, setup: PodSetup) -> None:
    main = pod["containers"][0]
    for volume in pod.get("volumes", []):
        if volume.get("persistentVolumeClaim", {}).get("claimName") in deployment.claims:
            volume["persistentVolumeClaim"]["claimName"] = setup.claim
    if main.pop("envFrom", None) and setup.token_secret is not None:
        main["envFrom"] = [{"secretRef": {"name": setup.token_secret}}]
    if setup.hub_endpoint and all(each["name"] != "HF_ENDPOINT" for each in main["env"]):
        main["env"].insert(1, {"name": "HF_ENDPOINT", "value": setup.hub_endpoint})
    if setup.pull_secret is not None:
        pod["imagePullSecrets"] = [{"name": setup.pull_secret}]
    if setup.tolerations:
        pod.setdefault("tolerations", []).extend(map(dict, setup.tolerations))


def _place(pod: Manifest, group: WorkerGroup, placement: WorkerPlacement) -> None:
    requests = pod["containers"][0].setdefault("resources", {}).setdefault("requests", {})
    requests["memory"] = f"{placement.group_memory_gi.get(group.name, placement.memory_gi)}Gi"
    if group.gpus:
        pod.setdefault("tolerations", []).append(dict(GPU_TOLERATION))
    if placement.gpu_product:
        term = {"matchExpressions": [{"key": PRODUCT_LABEL, "operator": "In", "values": [placement.gpu_product]}]}
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
        pod["affinity"] = {"nodeAffinity": required}
    if placement.runtime_class:
        pod["runtimeClassName"] = placement.runtime_class
