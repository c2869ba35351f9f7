"""Finds and removes what ties a manifest to InfiniBand, RoCE, GKE's RDMA or EFA."""

import re
from collections.abc import Callable, Collection, Iterator
from functools import partial

from dynorig_components.deployment import shell
from dynorig_components.deployment.components import Component, components_of, maps_in
from dynorig_components.deployment.workers import read_worker
from dynorig_components.engines import all_engines
from dynorig_components.manifests.pods import Manifest
from dynorig_components.specs.deployment import ModelDeployment, WorkerGroup

EFA = "vpc.amazonaws.com/efa"
RDMA = re.compile(r"rdma|/efa\b|infiniband|roce(?!ss)|hostdev|mlnx|mellanox|/gib$|/(shared_)?ib(_|\d|$)", re.IGNORECASE)
"""Matches the name of an RDMA device's resource, network or path."""
_NETWORKS = ("k8s.v1.cni.cncf.io/networks", "networking.gke.io/interfaces", "networking.gke.io/default-interface")
_VARIABLES = re.compile(
    r"UCX_(TLS|NET_DEVICES|MAX_RNDV_RAILS|(IB|RC|DC|UD|RNDV)_\w+)|NCCL_(CROSS_NIC|NET|(IB|NET|TUNER)_\w+)"
    r"|(FI|OFI_NCCL|NIXL_LIBFABRIC)_\w+|NVSHMEM_(IB|HCA)\w+|DYN_KVBM_NIXL_BACKEND_(UCX|LIBFABRIC)"
)
_SUITS_TCP = {
    "UCX_TLS": r"\^(?!.*tcp).*|all|(?!\^)(?!.*\b(rc|dc|ud|ib|srd)).*tcp.*",
    "UCX_NET_DEVICES": "all|eth0",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NET": "Socket",
}
_NEEDS_RDMA = {"UCX_NET_DEVICES": r"mlx", "NCCL_IB_HCA": r"mlx", "UCX_TLS": r"^(?!\^|.*tcp).*\b(rc|dc|ib)"}


def asks_for_rdma(component: Component, deployment: ModelDeployment) -> str | None:
    """Names the first thing by which a worker asks for RDMA. Only a resource counts if nothing would use it."""
    named = [*component.resources("limits"), *component.resources("requests")]
    if deployment.has_pod_traffic:
        named += map(_host_path, component.pod.get("volumes", []))
    if found := next(filter(RDMA.search, named), None):
        return f"the RDMA {'folder' if found.startswith('/') else 'resource'} {found}"
    for name, pattern in _NEEDS_RDMA.items():
        if deployment.has_pod_traffic and re.search(pattern, value := component.env.get(name, {}).get("value", "")):
            return f"RDMA with {name}={value}"
    return None


def remove_rdma(manifest: Manifest, deployment: ModelDeployment) -> None:
    """Removes RDMA's devices and settings from `manifest`, a copy. `remaining_rdma` tells what is left."""
    components = components_of(manifest)
    asking = [each for each in components if asks_for_rdma(each, deployment)]
    for component in components:
        _remove_devices(component)
        edit_texts(component, _without_rdma)
    for component in asking:
        # It would still reach the node's devices. Its script may raise the limit of locked memory.
        if component.main.get("securityContext", {}).pop("privileged", False):
            component.add_capabilities("IPC_LOCK", "SYS_RESOURCE")
    for owner in list(maps_in(manifest["spec"])):
        for key in (key for key in ("env", "envs") if isinstance(owner.get(key), list)):
            names = {each["name"] for each in owner[key] if _is_for_rdma(each["name"], each.get("value", ""))}
            _remove_named(owner, key, names)
        for name in _NETWORKS if isinstance(owner.get("annotations"), dict) else ():
            owner["annotations"].pop(name, None)


def remaining_rdma(component: Component, group: WorkerGroup, deployment: ModelDeployment) -> Iterator[str]:
    """The settings for RDMA that a worker still has, each as a phrase that follows its name."""
    env = read_worker(component, deployment.config_maps, deployment.engine).env
    texts = " ".join([*component.words, *(each.get("value", "") for each in component.env.values())])
    for name in (name for name, value in env.items() if name not in component.env and _is_for_rdma(name, value)):
        yield f"gets {name} from a ConfigMap or from a part of its script that cannot be removed safely"
    for name in dict.fromkeys(re.findall(r"\$[({]?(\w+)(?!\w|:?[-+=])", texts)):
        if name not in env and _is_for_rdma(name, ""):
            yield f"uses the value of {name}"
    transfer, settings = group.options.engine.kv_transfer, group.options.settings
    yield from (f"names RDMA devices in {flag}" for flag in transfer.device_flags if flag in settings)
    if deployment.transport != "efa" and "LIBFABRIC" in str(settings.get(transfer.backend_option)):
        yield f"chooses LIBFABRIC in {transfer.backend_option}"


def edit_texts(component: Component, edit: Callable[[str], str]) -> None:
    """Edits each word of the main container's command, and the value of each of its variables."""
    for key in ("command", "args"):
        if key in component.main:
            component.main[key] = [edit(word) for word in component.main[key]]
    for entry in component.env.values():
        if "value" in entry:
            entry["value"] = edit(entry["value"])


def _remove_named(owner: Manifest, key: str, names: Collection[str]) -> None:
    if key in owner:
        owner[key] = [each for each in owner[key] if each["name"] not in names]


def _host_path(volume: Manifest) -> str:
    return str(volume.get("hostPath", {}).get("path", ""))


def _is_for_rdma(name: str, value: str) -> bool:
    if name.endswith("_SOCKET_IFNAME"):
        return bool(re.match(r"=?(ib|rdma)", value))
    if name in _SUITS_TCP:
        return not re.fullmatch(_SUITS_TCP[name], value)
    if name.startswith(tuple(filter(None, (engine.kv_transfer.backend_variable for engine in all_engines())))):
        return value != "UCX"
    return bool(_VARIABLES.fullmatch(name))


def _device_flags() -> str:
    return "|".join(f"--{flag}" for engine in all_engines() for flag in engine.kv_transfer.device_flags)


def _remove_devices(component: Component) -> None:
    for owner in (component.fields, *component.containers):
        for amounts in list(maps_in(owner.get("resources"))):
            for name in list(filter(RDMA.search, amounts)):
                del amounts[name]
    volumes = {each["name"] for each in component.pod.get("volumes", []) if RDMA.search(_host_path(each))}
    _remove_named(component.pod, "volumes", volumes)
    for container in component.containers:
        _remove_named(container, "volumeMounts", volumes)
    if args := component.main.get("args"):
        is_flag = partial(re.fullmatch, _device_flags())
        component.main["args"] = [
            word
            for before, word in zip(["", *args], args, strict=False)
            if not (is_flag(before) or re.fullmatch(rf"({_device_flags()})(=\S*)?", word))
        ]


def _without_rdma(text: str) -> str:
    """Removes RDMA's settings from an argument, a variable's value or a script."""
    for engine in all_engines():
        text = engine.kv_transfer.with_backend(text, None)
    text = re.sub(rf"""(?<!\S)({_device_flags()})[ =]("[^"`(]*"|'[^']*'|[\w,:${{}}]+)(?!\S) ?""", "", text)
    is_script = "=" in text and re.search(r"\s", text)
    return shell.without_variables(text, _is_for_rdma) if is_script else text
