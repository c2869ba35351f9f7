"""Decides what carries the KV cache and NCCL's traffic between the workers' pods, and gives them its settings."""

import copy
import re
from dataclasses import dataclass, replace

from dynorig_components.deployment.components import Component, components_of, worker_components
from dynorig_components.deployment.multinode import (
    TEMPLATE_KEY,
    claims_compute_domain,
    compute_domain,
    has_compute_domain,
)
from dynorig_components.deployment.rdma import EFA, asks_for_rdma, edit_texts, remove_rdma
from dynorig_components.deployment.read import read_deployment
from dynorig_components.engines import lookup
from dynorig_components.manifests.pods import Manifest
from dynorig_components.specs.deployment import ModelDeployment, WorkerGroup
from dynorig_components.specs.hardware import HardwareSpec
from dynorig_components.specs.manifest import ManifestSpec
from dynorig_components.specs.serving import ChosenTransport
from dynorig_perf.specs import Traffic, Transport

_EFA_ENV = {
    "FI_PROVIDER": "efa",
    "FI_EFA_USE_DEVICE_RDMA": "1",
    "FI_EFA_ENABLE_SHM_TRANSFER": "0",
    "FI_EFA_USE_HUGE_PAGE": "0",  # A node reserves enough huge pages for only two pods.
}
_NVLINK_ENV = dict.fromkeys(("NCCL_MNNVL_ENABLE", "NCCL_CUMEM_ENABLE", "NCCL_NVLS_ENABLE"), "1")
_CHANNEL = "compute-domain-channel"
_DOMAIN_LABEL = "compute-domain"
_CLIQUE = "nvidia.com/gpu.clique"


@dataclass(frozen=True)
class Nodes:
    """What is known of the nodes that the workers run on."""

    hardware: HardwareSpec | None = None
    on_eks: bool = False
    """The stack creates them, and with them the fabric."""

    @property
    def share_nvlink(self) -> bool:
        """Whether NVLink joins the GPUs of several nodes."""
        return bool(self.hardware and re.search(r"\bGB[23]00\b", self.hardware.gpu_product or ""))

    def share_of(self, group: WorkerGroup) -> float:
        """The part of a node's GPUs that one pod takes."""
        return group.gpus_per_pod / self.hardware.gpus_per_node if self.hardware and self.hardware.gpus_per_node else 0

    def efas_of(self, group: WorkerGroup) -> float:
        return round(self.share_of(group) * self.hardware.efas, 6) if self.hardware else 0


def with_transport(
    written: ModelDeployment, spec: ManifestSpec, nodes: Nodes, *, is_recipe: bool, for_benchmark: bool
) -> ModelDeployment:
    """Returns the deployment with its transport. A manifest that already asks for that one keeps its settings."""
    asked = _asked_for(written)
    chosen = spec.transport or (_default(written, nodes) if is_recipe else None)
    transport: Transport | None = chosen or asked or _unasked(written, nodes, is_recipe)
    keeps_rdma = asked == "nvlink" and any(asks_for_rdma(each, written) for each in worker_components(written))
    sets_up = bool(chosen) and (chosen != asked or keeps_rdma)
    manifest = copy.deepcopy(dict(written.manifest))
    domain = f"{written.name}-compute-domain"
    if sets_up and not is_recipe:
        remove_rdma(manifest, written)
    if sets_up and chosen:
        _set_up(manifest, written, chosen, nodes, domain, is_recipe=is_recipe)
    deployment = _read_again(manifest, written, spec) if sets_up else written
    if transport == "efa" and for_benchmark:
        components = {each.name: each for each in components_of(manifest)}
        for group in deployment.groups:
            _log_proof(components[group.name], group)
        deployment = _read_again(manifest, written, spec)
    extra_objects = written.extra_objects
    if any(map(claims_compute_domain, deployment.groups)) and not any(map(claims_compute_domain, written.groups)):
        extra_objects += (compute_domain(domain, _channel_of(domain)),)
    return replace(deployment, transport=transport, sets_up_transport=sets_up, extra_objects=extra_objects)


def network_traffic(group: WorkerGroup) -> list[Traffic]:
    """What the group's pods send to other pods, apart from NCCL's traffic inside a compute domain."""
    kinds: dict[Traffic, bool] = {
        "kv": group.role != "aggregated",
        "nccl": group.nodes > 1 and not claims_compute_domain(group),
    }
    return [kind for kind, is_sent in kinds.items() if is_sent]


def efa_traffic(deployment: ModelDeployment) -> dict[str, list[Traffic]]:
    """By worker group, what a real run must prove to go over EFA."""
    groups = deployment.groups if deployment.transport == "efa" else ()
    return {group.name: traffic for group in groups if (traffic := network_traffic(group))}


def _asked_for(written: ModelDeployment) -> Transport | None:
    workers = worker_components(written)
    if any(EFA in each.resources("limits") | each.resources("requests") for each in workers):
        return "efa"
    if has_compute_domain(written):
        return "nvlink"
    return "rdma" if any(asks_for_rdma(each, written) for each in workers) else None


def _default(written: ModelDeployment, nodes: Nodes) -> ChosenTransport | None:
    """Returns a recipe's transport if it names none.

    NCCL fails if NVLink is missing. A KV transfer falls back to TCP in silence, and only EFA can be proven.
    """
    if not (nodes.on_eks and written.has_pod_traffic):
        return None
    return "nvlink" if nodes.share_nvlink and all(each.role == "aggregated" for each in written.groups) else "efa"


def _unasked(written: ModelDeployment, nodes: Nodes, is_recipe: bool) -> Transport | None:
    """Returns the transport of workers that ask for no fabric.

    Someone else's cluster may still give one to a pod that is privileged, has a DRA claim or gets a patch.
    """
    if not written.has_pod_traffic:
        return None
    sees_devices = any(each.is_privileged or each.pod.get("resourceClaims") for each in worker_components(written))
    return "unknown" if is_recipe or (sees_devices and not nodes.on_eks) else "tcp"


def _read_again(manifest: Manifest, written: ModelDeployment, spec: ManifestSpec) -> ModelDeployment:
    config_maps = [
        {"kind": "ConfigMap", "metadata": {"name": name}, "data": data} for name, data in written.config_maps.items()
    ]
    return read_deployment([*config_maps, manifest], spec)


def _set_up(
    manifest: Manifest, written: ModelDeployment, transport: Transport, nodes: Nodes, domain: str, *, is_recipe: bool
) -> None:
    components = {each.name: each for each in components_of(manifest)}
    has_own_domain = any(map(claims_compute_domain, written.groups))
    for group in written.groups:
        component = components[group.name]
        if transport == "efa":
            _use_efa(component, group, nodes)
        elif transport == "nvlink":
            _use_nvlink(component, group, is_recipe)
        if has_own_domain:
            continue
        # NCCL finds NVLink between nodes by itself, and fails there without a compute domain.
        finds_nvlink = nodes.share_nvlink and group.nodes > 1
        if transport == "nvlink" or (transport == "efa" and finds_nvlink):
            _join_domain(component, domain)
        elif finds_nvlink:
            component.default_env({"NCCL_MNNVL_ENABLE": "0"})


def _channel_of(domain: str) -> str:
    return f"{domain}-channel"


def _resources(component: Component) -> Manifest:
    owner = component.fields if component.alpha else component.main
    resources: Manifest = owner.setdefault("resources", {})
    return resources


def _use_efa(component: Component, group: WorkerGroup, nodes: Nodes) -> None:
    if count := int(nodes.efas_of(group)):
        limits = _resources(component).setdefault("limits", {})
        (limits.setdefault("custom", {}) if component.alpha else limits)[EFA] = str(count)
    component.add_capabilities("IPC_LOCK")
    security = component.main["securityContext"]
    # Dynamo asks for it, but a privileged pod sees every GPU of its node, and Kubernetes rejects the two together.
    if nodes.share_of(group) == 1 and security.get("allowPrivilegeEscalation") is not False:
        security["privileged"] = True
    component.default_env(_EFA_ENV)
    if group.role != "aggregated":
        transfer = group.options.engine.kv_transfer
        component.default_env(dict.fromkeys(filter(None, [transfer.backend_variable]), "LIBFABRIC"))
        edit_texts(component, lambda text: transfer.with_backend(text, "LIBFABRIC"))


def _use_nvlink(component: Component, group: WorkerGroup, is_recipe: bool) -> None:
    component.default_env(_NVLINK_ENV)
    if group.role != "aggregated":
        component.default_env({"UCX_CUDA_IPC_ENABLE_MNNVL": "y"})
        flags = group.options.engine.kv_transfer.nvlink_flags
        if is_recipe and flags and group.options.settings.keys().isdisjoint(flags):
            component.main["args"].append(f"--{flags[0]}")


def _join_domain(component: Component, domain: str) -> None:
    claim = {"name": _CHANNEL, TEMPLATE_KEY: _channel_of(domain)}
    component.pod.setdefault("resourceClaims", []).append(claim)
    _resources(component).setdefault("claims", []).append({"name": _CHANNEL})
    label = {_DOMAIN_LABEL: domain}
    component.metadata.setdefault("labels", {}).update(label)
    same_clique = {"labelSelector": {"matchLabels": label}, "topologyKey": _CLIQUE}
    affinity = component.pod.setdefault("affinity", {}).setdefault("podAffinity", {})
    affinity.setdefault("requiredDuringSchedulingIgnoredDuringExecution", []).append(same_clique)
    component.default_env(_NVLINK_ENV)


def _log_proof(component: Component, group: WorkerGroup) -> None:
    """Raises the log levels that would hide whether EFA is in use."""
    traffic, transfer = network_traffic(group), group.options.engine.kv_transfer
    wanted = {"NCCL_DEBUG": "INFO"} if "nccl" in traffic else {}
    if "kv" in traffic:
        backend = [component.env.get(transfer.backend_variable), group.options.settings.get(transfer.backend_option)]
        library = lookup(group.options.settings, transfer.library_option)
        if "LIBFABRIC" not in str(backend) or library == "UCX":
            wanted["UCX_LOG_LEVEL"] = "info"
        elif transfer.log_variable:
            wanted[transfer.log_variable] = "INFO"
        elif "NIXL_LOG_LEVEL" in component.env:  # Unset, NIXL names its backend.
            wanted["NIXL_LOG_LEVEL"] = "INFO"
    for name, level in wanted.items():
        if component.env.get(name, {}).get("value", "").upper() not in ("INFO", "DEBUG", "TRACE"):
            component.set_env(name, level)
