"""Ties a deployment to a stack. `connect` makes the changes that serving needs, and `bind` adds those of a run."""

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count
from pathlib import PurePosixPath

from dynorig_components.deployment.components import WORKER_TYPES, Component, components_of, references
from dynorig_components.deployment.multinode import await_followers, spread
from dynorig_components.deployment.node_caches import keep_compile_caches, use_local_copy
from dynorig_components.deployment.weights import hub_cache
from dynorig_components.manifests.pods import (
    GPU_TOLERATION,
    HTTP_PORT,
    PRODUCT_LABEL,
    ROLE_LABEL,
    SERVING_LABEL,
    SPEC_LABEL,
    TERMINATION_GRACE_SECONDS,
    Input,
    Manifest,
    PodSetup,
    http_probe,
    probe_period,
)
from dynorig_components.manifests.tenancy import FRONTEND, Requests, finish_pod
from dynorig_components.specs.deployment import ModelDeployment
from dynorig_components.specs.placement import WorkerPlacement
from dynorig_components.specs.serving import STACK_SECRET

GROVE = "nvidia.com/enable-grove"
"""On a cluster with Grove, the operator would create PodCliques, which the waits and the release do not know."""
_OFFLINE = {"HF_HUB_OFFLINE": "1"}
"""Without it, an engine would fetch a newer commit than the verified one, on GPU time."""
_OWN_MODULES = {"HF_MODULES_CACHE": "/tmp/hf-modules"}
"""Transformers copies a model's code there and imports it. Its default is on the volume, which other pods can mount."""
_NO_CANARY = {"DYN_HEALTH_CHECK_ENABLED": "false"}
"""From 1.5, the operator turns on canary requests, which fail while a worker is busy with long prompts."""
_EARLY_ERRORS = {"DYN_HTTP_PRE_COMMIT_ERROR_PEEK_MS": "500"}
"""Without it, a worker's error arrives inside a stream that began with HTTP 200. Older frontends ignore it."""
_RECREATE = {"nvidia.com/deployment-strategy": "Recreate"}
"""A rolling update stalls when the old workers hold every GPU."""
_LIVENESS = {
    "httpGet": {"path": "/live", "port": "system"},
    "periodSeconds": 5,
    "timeoutSeconds": 4,
    "failureThreshold": 12,
}
"""The operator's default can restart a loaded worker after one slow answer."""
_ADDED_VOLUME = "dynorig-cache"
# A graph that was exported from a cluster carries these, and they describe that cluster's copy.
_LIVE_ANNOTATIONS = re.compile(
    r"kubectl\.kubernetes\.io/last-applied-.*|nvidia\.com/(current-worker-hash.*|workload-provider)"
)


@dataclass(frozen=True)
class Bound:
    """The DynamoGraphDeployment or Deployment to apply."""

    manifest: Manifest
    components: Mapping[str, Component]
    """Views into `manifest`, by name."""

    def label(self, hashes: Mapping[str, Input]) -> None:
        """Marks each component's pods with the hash that identifies them as up to date."""
        for name, component in self.components.items():
            component.metadata["labels"][SPEC_LABEL] = hashes[name]


def bind(deployment: ModelDeployment, setup: PodSetup, placement: WorkerPlacement) -> Bound:
    """Returns the deployment as a stack applies it: connected, watched, and quick to start and to release."""
    from dynorig_components.deployment.telemetry import sample_gpus  # It would slow the start of `check`.

    manifest = copy.deepcopy(dict(deployment.manifest))
    _drop_grove_fields(manifest["spec"], components_of(manifest))
    components = connect(manifest, deployment, setup, placement, for_benchmark=True)
    for component in components:
        _prepare_for_benchmark(component)
        role = "worker" if component.is_worker else "frontend"
        component.metadata.setdefault("labels", {}).update(_labels(deployment, role))
        if component.is_worker and placement.local_disk and deployment.checkpoints:
            _use_local_copy(component, deployment, placement.local_disk)
        group = next((each for each in deployment.groups if each.name == component.name), None)
        if group and placement.local_disk:
            keep_compile_caches(component, group, deployment, f"{placement.local_disk}-compiled")
        finish_component(component, setup, placement)
        if group:
            sample_gpus(component, group)
    if deployment.dynamo:
        manifest["metadata"]["annotations"][GROVE] = "false"
    else:
        manifest["spec"] |= {
            "strategy": {"type": "Recreate"},
            "selector": {"matchLabels": _labels(deployment, "worker")},
        }
    return Bound(manifest, {each.name: each for each in components})


def connect(
    manifest: Manifest,
    deployment: ModelDeployment,
    setup: PodSetup,
    placement: WorkerPlacement,
    *,
    for_benchmark: bool,
) -> list[Component]:
    """Gives `manifest`, a copy of the deployment's, its volume, Secrets, ports and nodes. Returns its components.

    Each of them still has to pass through `finish_component`.
    """
    annotations, spec = manifest["metadata"].setdefault("annotations", {}), manifest["spec"]
    for name in list(filter(_LIVE_ANNOTATIONS.fullmatch, annotations)):
        del annotations[name]
    spec.pop("restart", None)  # The operator rejects it in a new graph.
    _use_secrets(manifest, deployment, setup)
    components = components_of(manifest)
    for component in components:
        _name_port(component, deployment.ports.get(component.name))
        if placement.own_namespace:
            _drop_other_claims(component, deployment.claims)
        _use_volume(component, deployment.claims, setup)
        _place(component, setup, placement)
        _add_safeguards(component)
        if component.name in placement.spread_groups:
            spread(component)
        if component.nodes > 1 and deployment.engine == "trtllm":
            await_followers(component)
        if component.plain:
            _expose(component, probe_period(for_benchmark))
    if "pvcs" in spec or any(each.fields.get("volumeMounts") for each in components):
        others = [each for each in spec.get("pvcs", []) if each["name"] not in deployment.claims]
        spec["pvcs"] = [{"create": False, "name": setup.claim}, *([] if placement.own_namespace else others)]
    return components


def finish_component(component: Component, setup: PodSetup, placement: WorkerPlacement) -> None:
    """Gives a component's pods the resources that the manifest does not state, and the patch."""
    worker = Requests(
        placement.group_cpus.get(component.name, placement.cpus),
        placement.group_memory_gi.get(component.name, placement.memory_gi),
    )
    stated = {kind: component.resources(kind) for kind in ("requests", "limits")}
    requests = worker if component.is_worker else FRONTEND
    finish_pod(setup, component.metadata, component.pod, component.main, requests, stated)


def service_spec(deployment: ModelDeployment) -> Manifest:
    """The Service of a plain Deployment."""
    return {
        "type": "ClusterIP",
        "selector": _labels(deployment, "worker"),
        "ports": [{"name": "http", "port": HTTP_PORT, "targetPort": "http"}],
    }


def _labels(deployment: ModelDeployment, role: str) -> dict[str, str]:
    return {SERVING_LABEL: deployment.name, ROLE_LABEL: role}


def _drop_grove_fields(spec: Manifest, components: Sequence[Component]) -> None:
    """Removes what the operator rejects in a new graph without Grove. The graph's priority moves to its pods."""
    priority = spec.pop("priorityClassName", None)
    spec.pop("providerOverride", None)
    for component in components:
        for field in ("providerOverride", "minAvailable"):
            component.fields.pop(field, None)
        component.fields.get("experimental", {}).pop("grove", None)
        if priority:
            component.pod.setdefault("priorityClassName", priority)


def _name_port(component: Component, listens_on: int | None) -> None:
    """Gives the server's port the name that its Service and probes use. A `ports` list replaces the operator's."""
    name, default = component.server_port
    ports = component.ports
    named = next((each["containerPort"] for each in ports if each.get("name") == name), None)
    port = listens_on or named or default
    if port == named:
        return
    same = next((each for each in ports if each["containerPort"] == port), {})
    others = [each for each in ports if each is not same and each.get("name") != name]
    component.main["ports"] = [*others, same | {"name": name, "containerPort": port}]
    for action in component.probe_actions:
        if action["port"] == same.get("name"):
            action["port"] = port


def _expose(component: Component, probe_seconds: int) -> None:
    """Gives a plain server the readiness probe that the operator gives a Dynamo worker."""
    port = next(each["containerPort"] for each in component.ports if each.get("name") == "http")
    probe = http_probe("/health", port, period_seconds=probe_seconds, timeout_seconds=4, patience_seconds=30)
    component.main.setdefault("readinessProbe", probe)
    # A Service named `vllm` would otherwise set VLLM_PORT, which vLLM reads as its own.
    component.pod.setdefault("enableServiceLinks", False)


def _use_secrets(manifest: Manifest, deployment: ModelDeployment, setup: PodSetup) -> None:
    for reference, key in references(manifest["spec"], "Secret"):
        if reference[key] == STACK_SECRET:
            reference[key] = setup.worker_secret or STACK_SECRET
            continue
        if reference[key] not in deployment.token_secrets:
            continue
        if setup.token_secret is not None:
            reference[key] = setup.token_secret
        if "key" in reference:  # The stack's Secret is empty if there is no token.
            reference |= {"key": "HF_TOKEN", "optional": True}
        elif setup.token_secret is None and key != "envFromSecret":
            reference["optional"] = True


def _drop_other_claims(component: Component, claims: frozenset[str]) -> None:
    """Turns other PVCs into empty folders, because a new namespace has only the stack's."""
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
        name = _free_volume_name(component)
        roots = [PurePosixPath("/", name)]
        volume = {"name": name, "persistentVolumeClaim": {"claimName": setup.claim}}
        component.pod.setdefault("volumes", []).append(volume)
        component.main.setdefault("volumeMounts", []).append({"name": name, "mountPath": str(roots[0])})
    if hub_cache(component) not in [str(root / "hub") for root in roots]:
        component.set_env("HF_HOME", str(roots[0]))
        if "HF_HUB_CACHE" in component.env:
            component.set_env("HF_HUB_CACHE", str(roots[0] / "hub"))
    if setup.hub_endpoint:
        component.set_env("HF_ENDPOINT", setup.hub_endpoint)


def _free_volume_name(component: Component) -> str:
    """A name that no volume or top-level mount has."""
    taken = {each["name"] for each in (*component.pod.get("volumes", []), *component.fields.get("volumeMounts", []))}
    taken |= {part for mount in component.mounts for part in mount.path.parts[1:2]}
    names = chain([_ADDED_VOLUME], (f"{_ADDED_VOLUME}-{number}" for number in count(2)))
    return next(name for name in names if name not in taken)


def _use_local_copy(component: Component, deployment: ModelDeployment, folder: str) -> None:
    cache, volumes = PurePosixPath(hub_cache(component)).parent, {each.path: each.name for each in component.mounts}
    if cache in volumes and cache / "hub" not in volumes:  # A path takes one mount.
        use_local_copy(component, deployment.checkpoints, volume=volumes[cache], cache=cache, folder=folder)


def _place(component: Component, setup: PodSetup, placement: WorkerPlacement) -> None:
    pod, product = component.pod, placement.gpu_product
    labels, on_gpu_nodes = component.node_labels(), component.needs_gpu_node
    if setup.pull_secret is not None:
        pod["imagePullSecrets"] = [{"name": setup.pull_secret}]
    if product and (component.is_worker or PRODUCT_LABEL in labels):
        for requirement in component.node_requirements:
            if (requirement["key"], requirement["operator"]) == (PRODUCT_LABEL, "In"):
                requirement["values"] = [product]
        if PRODUCT_LABEL in pod.get("nodeSelector", {}) or not labels.get(PRODUCT_LABEL):
            pod.setdefault("nodeSelector", {})[PRODUCT_LABEL] = product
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
    """Adds the variables and the liveness probe that protect a server, where the manifest sets none."""
    component.default_env((_OFFLINE if component.is_worker else {}) | _OWN_MODULES)
    if not component.plain and component.type in WORKER_TYPES and "livenessProbe" not in component.fields:
        component.main.setdefault("livenessProbe", copy.deepcopy(_LIVENESS))


def _prepare_for_benchmark(component: Component) -> None:
    component.pod["terminationGracePeriodSeconds"] = TERMINATION_GRACE_SECONDS
    if not component.is_worker:
        component.default_env(_EARLY_ERRORS)
    elif not component.plain:
        component.default_env(_NO_CANARY)
        component.metadata.setdefault("annotations", {}).update(_RECREATE)
