"""Checks that the nodes and the workers can use the transport, and warns where it slows or may slow the result."""

import json
import re
from collections.abc import Iterator

from dynorig.clusters import kind_of
from dynorig.config.plan import Plan
from dynorig.config.sandbox_layer import RDMA_RESOURCES
from dynorig_components.deployment.components import Component, worker_components
from dynorig_components.deployment.multinode import claims_compute_domain
from dynorig_components.deployment.rdma import EFA, RDMA, asks_for_rdma, remaining_rdma
from dynorig_components.deployment.transport import network_traffic
from dynorig_components.deployment.workers import read_worker
from dynorig_components.engines import is_unknown, lookup
from dynorig_components.specs.deployment import MANIFEST_KEY, WorkerGroup
from dynorig_components.specs.serving import image_name_and_tag
from dynorig_perf.errors import Advice, Problem
from dynorig_perf.specs import TRAFFIC_NAMES

KEY = "serving.transport"
_TCP = "set `serving.transport: tcp`, which is far slower"
_EFA_RELEASE = "1.4.0"
"""A release for which each engine is known to have an -efa image."""
_HUGE_PAGES, _HUGE_PAGE_BYTES = "hugepages-2Mi", 5128 * 2**21
"""What the EFA driver of EKS's AMI reserves on each node."""
_NO_INFINIBAND = (r"(?!=?(ib|rdma)).*", "names an interface that the pods lack")
_NCCL_VARIABLES = {
    "efa": {
        "NCCL_NET": (r".*(libfabric|ofi).*", "keeps NCCL off EFA"),
        "NCCL_NET_PLUGIN": (r"(?!none$).*", "keeps NCCL off EFA"),
        "NCCL_DEBUG": (r"INFO|DEBUG|TRACE", "hides the proof of EFA"),
        "NCCL_DEBUG_FILE": (r"/dev/std(out|err)", "hides the proof of EFA"),
        "NCCL_DEBUG_SUBSYS": (r"\^.*|.*\b(INIT|NET|ALL)\b.*", "hides the proof of EFA"),
        "NCCL_SOCKET_IFNAME": _NO_INFINIBAND,
    },
    "tcp": {"NCCL_NET": (r"Socket", "makes NCCL fail without that network"), "NCCL_SOCKET_IFNAME": _NO_INFINIBAND},
}
"""By transport and variable, the values that work and what any other does."""
_EFA_VARIABLES = {"FI_PROVIDER": (r"\^(?!.*efa).*|(?!\^).*efa.*", "keeps libfabric off EFA")}


def problems(plan: Plan) -> Iterator[Problem]:
    deployment = plan.deployment
    workers = list(zip(deployment.groups, worker_components(deployment), strict=True))
    for group, component in workers:
        yield from _other_fabric(plan, group, component)
        yield from _variables(plan, group, component)
        yield from _privileged(plan, group, component)
        yield from _missing_domain(plan, group, component)
    if plan.needs_efa:
        yield from _efas(plan, workers)
        yield from _huge_pages(plan, workers)
        for group in deployment.groups:
            yield from _efa_image(plan, group)
            yield from _efa_backend(plan, group)
    if plan.needs_compute_domain:
        yield from _compute_domain(plan)
    yield from _cautions(plan)


def _other_fabric(plan: Plan, group: WorkerGroup, component: Component) -> Iterator[Problem]:
    deployment, kind = plan.deployment, kind_of(plan)
    if deployment.sets_up_transport and plan.manifest_objects:
        for reason in remaining_rdma(component, group, deployment):
            message = f"is {plan.transport}, but {group.name} {reason}."
            yield Problem(KEY, message, "Remove that from the file: it is for another fabric.")
    all_to_all = str(group.options.settings.get(group.options.engine.all_to_all_option))
    if plan.transport == "tcp" and "nccl" in network_traffic(group) and all_to_all.startswith("deepep"):
        message = f"is tcp, but {group.name} spans nodes with {all_to_all}, which works only over RDMA or NVLink."
        yield Problem(KEY, message, f"Change {group.options.engine.all_to_all_option}, or use a cluster with RDMA.")
    if not (kind.rents_nodes or kind.simulated):
        return
    offered = {*RDMA_RESOURCES} if kind.simulated else {EFA}
    resources = sorted({*component.resources("limits"), *component.resources("requests")} - offered)
    asked = next((f"the RDMA resource {name}" for name in resources if RDMA.search(name)), None)
    if kind.rents_nodes and not plan.needs_efa:
        asked = asks_for_rdma(component, deployment)
    if asked:
        ways = "tcp` to run it without RDMA, far more slowly"
        ways += "; or `nvlink`" if plan.gpu_nodes.share_nvlink else "; or `efa`" * bool(plan.hardware.efas)
        message = f"{group.name} requests {asked}, which the nodes that dynorig creates do not have."
        yield Problem(group.origin.key, message, f"Use an existing cluster that offers it, or set `{KEY}: {ways}.")


def _variables(plan: Plan, group: WorkerGroup, component: Component) -> Iterator[Problem]:
    """Finds variables of the user's that defeat the transport, which would show only once the model has loaded."""
    deployment, traffic = plan.deployment, network_traffic(group)
    if not (traffic and (plan.needs_efa or deployment.sets_up_transport or kind_of(plan).rents_nodes)):
        return
    rules = _NCCL_VARIABLES.get(plan.transport or "", {}) if "nccl" in traffic else {}
    env = read_worker(component, deployment.config_maps, deployment.engine).env
    for name, (works, harm) in (rules | (_EFA_VARIABLES if plan.needs_efa else {})).items():
        if (value := env.get(name)) and not is_unknown(value) and not re.fullmatch(works, value, re.IGNORECASE):
            message = f"is {plan.transport}, but {group.name} has {name}={value}, which {harm}."
            yield Problem(KEY, message, "Remove that variable.")


def _privileged(plan: Plan, group: WorkerGroup, component: Component) -> Iterator[Problem]:
    """Finds privileged workers that may share a node. Each starts at the node's first GPU, whoever was given that."""
    groups = [each for each in plan.deployment.groups if each.gpus]
    may_share = 0 < plan.gpu_nodes.share_of(group) < 1 and sum(each.replicas for each in groups) > 1
    if may_share and component.is_privileged and "CUDA_VISIBLE_DEVICES" not in json.dumps(component.main):
        yield Problem(
            group.origin.key,
            f"{group.name} is privileged, so it sees every GPU of its node, and workers that share a node would load "
            "onto the same ones.",
            "Replace `privileged` with the capability IPC_LOCK, or give each pod a whole node.",
            warning=sum(each.pods for each in groups) <= plan.hardware.nodes,
        )


def _efas(plan: Plan, workers: list[tuple[WorkerGroup, Component]]) -> Iterator[Problem]:
    hardware, sets_up = plan.hardware, plan.deployment.sets_up_transport
    if not (sets_up or kind_of(plan).rents_nodes):
        return
    if not hardware.efas or "A10G" in (hardware.gpu_product or ""):
        lack = "EFA without RDMA" if hardware.efas else "no EFA (hardware.efas is 0)"
        message = f"is efa, but {hardware.instance_type or 'the hardware'} has {lack}."
        yield Problem(KEY, message, f"Choose a type such as p5en.48xlarge, or {_TCP}.")
        return
    total = 0.0
    for group, component in workers:
        asked = component.amount(EFA)
        total += group.pods * asked
        if sets_up and (not (share := plan.gpu_nodes.efas_of(group)) or share % 1):
            message = (
                f"is efa, but a pod of {group.name} with {group.gpus_per_pod} of a node's {hardware.gpus_per_node} "
                f"GPUs would get {share:g} of its {hardware.efas} EFAs, and pods cannot share one."
            )
            yield Problem(KEY, message, f"Give each worker more GPUs, or {_TCP}.")
        elif not sets_up and asked > hardware.efas:
            message = f"{group.name} requests {asked:g} EFAs, and a {hardware.instance_type} has {hardware.efas}."
            yield Problem(MANIFEST_KEY, message, "Choose the instance type that the file was written for.")
            return
        elif not (sets_up or asked) and network_traffic(group) and not component.is_privileged:
            message = f"asks for EFA, but {group.name} requests none, so its traffic would go over TCP."
            yield Problem(MANIFEST_KEY, message, f"Give it a limit of {EFA}, or {_TCP}.")
    if not sets_up and total > hardware.nodes * hardware.efas:
        message = f"is {hardware.nodes}, with {hardware.efas} EFAs each, but the workers request {total:g} in all."
        yield Problem("hardware.nodes", message, f"Add nodes, or request less of {EFA} in the file.")


def _huge_pages(plan: Plan, workers: list[tuple[WorkerGroup, Component]]) -> Iterator[Problem]:
    asked = [(group.pods, size) for group, component in workers if (size := component.amount(_HUGE_PAGES))]
    if not (asked and kind_of(plan).rents_nodes):
        return
    for least in sorted({size for _, size in asked}):
        pods, room = sum(count for count, size in asked if size >= least), int(_HUGE_PAGE_BYTES // least)
        if pods > room * plan.hardware.nodes:
            message = (
                f"has {pods} pods with {least / 2**20:,.0f}Mi or more of {_HUGE_PAGES}, but a node's "
                f"{_HUGE_PAGE_BYTES // 2**20:,}Mi hold {room} of them, and hardware.nodes is {plan.hardware.nodes}."
            )
            yield Problem(MANIFEST_KEY, message, "Remove that resource, and set FI_EFA_USE_HUGE_PAGE=0.")
            return


def _efa_image(plan: Plan, group: WorkerGroup) -> Iterator[Problem]:
    """Only an image's name tells whether it has libfabric and the NCCL plugin."""
    name, tag = image_name_and_tag(group.image)
    if not network_traffic(group) or re.search(r"(?<![a-z])efa(?![a-z])", f"{name}:{tag}"):
        return
    engine, key = group.options.engine, group.setting("image")
    example = f"{(engine.dynamo_image or 'IMAGE:').rpartition(':')[0]}:{_EFA_RELEASE}-efa"
    ways = f"Use an -efa image, such as {example}, or {_TCP}."
    is_official = engine.is_in(group.image) and bool(tag)
    if plan.deployment.sets_up_transport and (is_official or not plan.serving.transport):
        own = "" if is_official else f" If you built EFA into this image, set `{KEY}: efa`."
        yield Problem(key, f"has {group.image}, which is not an image with EFA support.", ways + own)
    else:
        message = f"has {group.image}, which may lack EFA support. If so, the run ends after the warm-up."
        yield Advice(key, message, ways)


def _efa_backend(plan: Plan, group: WorkerGroup) -> Iterator[Problem]:
    if not plan.deployment.sets_up_transport or group.role == "aggregated" or not group.is_readable:
        return
    transfer, settings = group.options.engine.kv_transfer, group.options.settings
    if transfer.library_option and (library := lookup(settings, transfer.library_option)) not in transfer.nixl_values:
        message = f"is efa, which needs NIXL, but {group.name}'s {transfer.library_option} is {library or 'unset'}."
        yield Problem(KEY, message, f"Set it to {next(iter(transfer.nixl_values))}, or {_TCP}.")
    if transfer.backend_option and "backends" not in str(settings.get(transfer.backend_option)):
        message = f"is efa, but NIXL's backend could not be written into the {transfer.backend_option} of {group.name}."
        yield Problem(KEY, message, 'Give NixlConnector "kv_connector_extra_config": {"backends": ["LIBFABRIC"]}.')


def _missing_domain(plan: Plan, group: WorkerGroup, component: Component) -> Iterator[Problem]:
    """NCCL finds NVLink between nodes by itself, and fails there without a compute domain."""
    finds_nvlink = kind_of(plan).rents_nodes and plan.gpu_nodes.share_nvlink and "nccl" in network_traffic(group)
    env = read_worker(component, plan.deployment.config_maps, plan.deployment.engine).env if finds_nvlink else {}
    if finds_nvlink and env.get("NCCL_MNNVL_ENABLE") != "0" and env.get("NCCL_P2P_DISABLE") != "1":
        message = f"{group.name} spans nodes that NVLink joins, and claims no compute domain, so NCCL would fail."
        yield Problem(group.origin.key, message, f"Set `{KEY}: nvlink`, or set NCCL_MNNVL_ENABLE=0.")


def _compute_domain(plan: Plan) -> Iterator[Problem]:
    hardware, sets_up = plan.hardware, plan.deployment.sets_up_transport
    is_known = kind_of(plan).rents_nodes or (sets_up and plan.transport == "nvlink" and hardware.gpu_product)
    if is_known and not plan.gpu_nodes.share_nvlink:
        message = f"needs a compute domain, but NVLink does not join nodes with {hardware.gpu_product}."
        yield Problem(KEY if plan.serving.transport else MANIFEST_KEY, message, "Use GB200 or GB300 nodes.")
    pods = sum(group.pods for group in plan.deployment.groups if claims_compute_domain(group))
    if not (sets_up and kind_of(plan).rents_nodes):
        return
    if pods > hardware.nodes:
        message = f"is {hardware.nodes}, but {pods} pods claim the compute domain, which takes one pod on each node."
        spans = any(group.nodes > 1 for group in plan.deployment.groups)  # Those claim it with EFA too.
        other = "add nodes" if spans else f"set `{KEY}: efa`"
        yield Problem("hardware.nodes", message, f"Give each worker whole nodes, or {other}.")
    elif pods > hardware.block_nodes > 1:
        message = f"is {hardware.block_nodes}, the nodes that NVLink joins, but {pods} pods claim the compute domain."
        yield Problem("hardware.blockNodes", message, "Use fewer workers, or set it to the size of your UltraServer.")


def _cautions(plan: Plan) -> Iterator[Problem]:
    """Warns of a slow or unproven transport. The result records these beside its figures."""
    kinds = dict.fromkeys(kind for group in plan.deployment.groups for kind in network_traffic(group))
    if not (traffic := " and ".join(TRAFFIC_NAMES[kind] for kind in kinds)):
        return
    if plan.transport == "tcp":
        message = f"is tcp: the workers' pods exchange {traffic} over TCP, which can be 100 times slower than RDMA."
        yield Problem(KEY, message, "Say so wherever you quote the result.", warning=True)
    elif plan.transport == "unknown" and not kind_of(plan).simulated:
        message = f"is unknown: the workers ask for no RDMA device, so they may exchange {traffic} over TCP."
        yield Problem(KEY, message, "Set it, or use a manifest that requests the cluster's RDMA.", warning=True)
    elif plan.transport == "nvlink" and "kv" in kinds:
        message = "is nvlink, with no proof that the KV cache took it: a transfer can fall back to RDMA or TCP unseen."
        yield Problem(KEY, message, "Compare the TTFT with that of aggregated workers.", warning=True)
    elif plan.transport == "rdma" and not kind_of(plan).simulated:
        message = f"is rdma, with no proof that {traffic} took it: NIXL and NCCL can fall back to TCP unseen."
        yield Problem(KEY, message, "Check the workers' logs before you quote the result.", warning=True)
