"""Checks the deployment's Kubernetes objects against what the stack and its cluster provide."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from dynorig.clusters import kind_of
from dynorig.config.plan import Plan
from dynorig_components.deployment.components import Component, copied_components, maps_in, references
from dynorig_components.deployment.multinode import DOMAIN, TEMPLATE, TEMPLATE_KEY, template_name
from dynorig_components.deployment.rdma import RDMA
from dynorig_components.deployment.read import image_version
from dynorig_components.manifests.pods import GPU, PRODUCT_LABEL
from dynorig_components.manifests.tenancy import quantity
from dynorig_components.specs.deployment import MANIFEST_KEY as KEY
from dynorig_components.specs.serving import STACK_SECRET
from dynorig_components.suggestions import TYPO, closest
from dynorig_perf.errors import Problem

_NOT_YET = "dynorig cannot provide that yet."
_RESOURCES = ("cpu", "memory", "ephemeral-storage", GPU)
_NODE_LABELS = (PRODUCT_LABEL, f"{GPU}.present", "kubernetes.io/arch", "kubernetes.io/os")
_FEATURES = {
    "gpuMemoryService": "takes its GPUs through a DRA claim",
    "failover": "runs standby engines and needs gpuMemoryService",
    "checkpoint": "the operator rejects unless snapshots are installed, and which takes more GPUs to make one",
}
_NAMING_PORTS = ("ports", "command", "args", "env")
_OWN_NAMESPACE = "Set cluster.namespace to a namespace that has it, or remove it from the file."


def problems(plan: Plan) -> Iterator[Problem]:
    components = copied_components(plan.deployment.manifest)
    yield from _objects(plan)
    yield from _claim_sources(plan)
    yield from _device_claims(plan, components)
    if plan.deployment.dynamo:
        yield from _graph(plan, components)
    for component in components:
        yield from _unsupported(component)
        yield from container_problems(component)
        yield from _wiring(component, plan.deployment.ports.get(component.name))
        yield from _placement(plan, component)
    for reference, key in references(dict(plan.deployment.manifest), "Secret"):
        if reference[key] == STACK_SECRET and "key" not in reference:
            message = f"uses all of the Secret {STACK_SECRET}, which holds only the keys that are named."
            yield Problem(KEY, message, "Name each key with a `secretKeyRef`.")
    if not plan.shared_namespace:
        yield from _references(plan, components)
    yield from _foreign_folders(plan, components)


def own_cluster(plan: Plan) -> bool:
    """Whether dynorig made the cluster, and so knows everything that it offers."""
    kind = kind_of(plan)
    return kind.rents_nodes or kind.simulated


def container_problems(component: Component) -> Iterator[Problem]:
    name, image = component.name, component.main.get("image", "")
    if not image:
        yield Problem(KEY, f"{name} has no image for its main container.", "Name the container `main`, and set one.")
    elif not (component.plain or image_version(component) or re.search(r"[<$]|:my-tag", image)):
        message = f"is not set, and Dynamo's operator can read no version from the tag of {image}."
        yield Problem("serving.runtimeVersion", message, "Set it to the image's Dynamo release, such as 1.5.0.")
    limits = component.resources("limits")
    for resource, request in component.resources("requests").items():
        asked, allowed = quantity(request), quantity(limits.get(resource, request))
        if asked is not None and allowed is not None and asked > allowed:
            message = f"{name} requests {request} of {resource}, above its limit of {limits[resource]}."
            yield Problem(KEY, message, "Lower the request, or raise the limit.")
    gpus = limits.get(GPU, 0)
    if (count := quantity(gpus)) is None or count != int(count):
        yield Problem(KEY, f"{name} has the GPU limit {gpus!r}.", "Use a whole number.")
    elif component.is_worker and not (GPU in limits or component.plain):
        yield Problem(KEY, f"{name} has no {GPU} limit, so its GPUs cannot be counted.", "Set one.")
    elsewhere = [each for each in component.containers[1:] if GPU in each.get("resources", {}).get("limits", {})]
    if elsewhere or (count and not component.is_worker):
        yield Problem(
            KEY, f"{name} takes GPUs outside a worker's main container, where they are not counted.", _NOT_YET
        )


def _repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def _objects(plan: Plan) -> Iterator[Problem]:
    objects, served = plan.manifest_objects, plan.deployment.manifest["kind"]
    kinds = ("ConfigMap", DOMAIN, TEMPLATE)
    for kind in sorted({each["kind"] for each in objects} - {served, *kinds}):
        remedy = f"Did you mean {meant}?" if (meant := closest(kind, kinds, TYPO)) else "Remove it from the file."
        message = f"holds a {kind}, and only a {served}, ConfigMaps and the sources of its claims are deployed."
        yield Problem(KEY, message, remedy)
    for kind in kinds:
        for name in _repeated(each["metadata"]["name"] for each in objects if each["kind"] == kind):
            yield Problem(KEY, f"holds two {kind}s named {name}.", "Remove one.")
    if any("binaryData" in each for each in objects):
        yield Problem(KEY, "holds a ConfigMap with binaryData.", _NOT_YET)


def _graph(plan: Plan, components: list[Component]) -> Iterator[Problem]:
    frontends = [each for each in components if each.type == "frontend"]
    if len(frontends) != 1 or not frontends[0].replicas:
        message = f"has {sum(bool(each.replicas) for each in frontends)} frontend components with replicas."
        yield Problem(KEY, message, "The benchmark needs exactly one to send its requests to.")
    for name in _repeated(each.name.lower() for each in components):
        yield Problem(KEY, f"has two components named {name}.", "Rename one.")
    if any("clusterTopologyName" in each for each in maps_in(plan.deployment.manifest["spec"].get("experimental"))):
        message = "has a kvTransferPolicy with a clusterTopologyName, which needs Grove, and dynorig turns Grove off."
        yield Problem(KEY, message, "Use labelKey.")


def _unsupported(component: Component) -> Iterator[Problem]:
    name, fields = component.name, component.fields
    if component.nodes > 1 and not component.is_worker:
        yield Problem(KEY, f"{name} has `multinode`, but only a worker can span nodes.", "Remove it.")
    if component.type == "epp":
        yield Problem(KEY, f"{name} is an endpoint picker (EPP), which needs an inference gateway.", _NOT_YET)
    adapter = fields.get("scalingAdapter")
    if component.type == "planner" or (adapter is not None and (adapter.get("enabled") or not component.alpha)):
        message = (
            f"{name} lets a planner or autoscaler change the replicas, so tok/s/GPU would have no fixed GPU count."
        )
        yield Problem(KEY, message, "Remove the planner and scalingAdapter.")
    for feature, fault in _FEATURES.items():
        given = (fields if component.alpha else fields.get("experimental", {})).get(feature)
        if given is not None and given.get("enabled", not component.alpha and feature != "checkpoint"):
            yield Problem(KEY, f"{name} has {feature}, which {fault}.", "Remove it.")
    remedy = f"Use the type {'worker' if component.is_worker else 'frontend'}."
    if component.unknown_type:
        yield Problem(KEY, f"{name} has the type {component.unknown_type!r}, which the operator does not have.", remedy)
    elif component.unknown_type is not None:
        message = f"{name} has no type, so the operator gives it no ports and no probes."
        yield Problem(KEY, message, remedy, warning=component.is_worker)


def _wiring(component: Component, listens_on: int | None) -> Iterator[Problem]:
    """Finds what a server-side dry run of the graph accepts, and what then keeps the pods from ever being ready."""
    ports = {component.server_port[0], *(each.get("name") for each in component.ports)}
    # Another program in the pod may listen on any port that a container lists, or that a command or variable names.
    told = [component.ports, component.env, *(each.get(key) for each in component.containers for key in _NAMING_PORTS)]
    numbers = set(map(int, re.findall(r"\b\d{1,5}\b", str(told))))
    for port in dict.fromkeys(each["port"] for each in component.probe_actions):
        if isinstance(port, str) and not port.isdecimal() and port not in ports:
            message = f"{component.name} has a probe on the port {port!r}, which its container does not name."
            yield Problem(KEY, message, "Add it to the container's ports, or give the probe a number.")
        elif str(port).isdecimal() and int(port) not in {serves := listens_on or component.server_port[1], *numbers}:
            message = f"{component.name} has a probe on the port {port}, but it listens on {serves}."
            yield Problem(KEY, message, "Correct the probe, or list that port in the container's ports.")
    # The operator joins a v1alpha1 service's mounts with its container's, and keeps one of two that are equal.
    mounts = {(str(each.path), str(each.volume), each.sub_path) for each in component.mounts if each.path.is_absolute()}
    for path in _repeated(sorted(path for path, *_ in mounts)):
        yield Problem(KEY, f"{component.name} has two mounts at {path}.", "Remove one.")


def _placement(plan: Plan, component: Component) -> Iterator[Problem]:
    name, hardware, labels = component.name, plan.hardware, component.node_labels()
    if hardware.gpu_product and (products := labels.get(PRODUCT_LABEL)) and hardware.gpu_product not in products:
        message = f"is {hardware.gpu_product}, but the manifest is written for {' or '.join(products)}."
        remedy = "The pods are placed on this hardware, with settings that may not suit it."
        yield Problem("hardware.gpuProduct", message, remedy, warning=True)
    if not own_cluster(plan):
        return
    offered = {*_RESOURCES, "claims", *(["hugepages-2Mi"] if plan.needs_efa and kind_of(plan).rents_nodes else [])}
    for resource in sorted({*component.resources("limits"), *component.resources("requests")} - offered):
        if RDMA.search(resource):
            continue  # The transport's rules judge it.
        message = f"{name} requests {resource}, which the nodes that dynorig creates do not have."
        yield Problem(KEY, message, "Use an existing cluster that offers it, or remove it from the file.")
    labels_set = {"kubernetes.io/arch": hardware.arch, "node.kubernetes.io/instance-type": hardware.instance_type}
    for label, values in labels.items():
        if label not in (*_NODE_LABELS, *labels_set) or (values and labels_set.get(label, values[0]) not in values):
            message = f"{name} needs a node with the label {label}={' or '.join(values)}, and the stack creates none."
            yield Problem(KEY, message, "Choose other hardware or an existing cluster, or remove it from the file.")


def _references(plan: Plan, components: list[Component]) -> Iterator[Problem]:
    """The stack's own namespace holds only what the stack creates."""
    deployment = plan.deployment
    for kind, present in (("ConfigMap", deployment.config_maps), ("Secret", deployment.token_secrets)):
        for reference, key in references(dict(deployment.manifest), kind):
            is_the_stacks = reference[key] in present or (kind, reference[key]) == ("Secret", STACK_SECRET)
            if not is_the_stacks and not reference.get("optional"):
                message = f"uses the {kind} {reference[key]}, which a new namespace does not have."
                remedy = _OWN_NAMESPACE + f" The stack can fill the Secret {STACK_SECRET}." * (kind == "Secret")
                yield Problem(deployment.groups[-1].setting("secretEnv"), message, remedy)
    for component in components:
        if (account := component.pod.get("serviceAccountName", "default")) != "default":
            yield Problem(
                KEY, f"uses the service account {account}, which a new namespace does not have.", _OWN_NAMESPACE
            )
        for claim in sorted({mount.claim for mount in component.mounts if mount.claim} - deployment.claims):
            message = f"uses the PVC {claim}, which a new namespace does not have, so pods get an empty folder there."
            yield Problem(KEY, message, "If they need its files, set cluster.namespace.", warning=True)


def _foreign_folders(plan: Plan, components: list[Component]) -> Iterator[Problem]:
    for folder in plan.deployment.foreign_folders:
        mount = next(filter(None, (each.mount_of(folder) for each in components if each.is_worker)), None)
        claim = mount and mount.claim
        if claim and not plan.shared_namespace:
            message = f"loads the folder {folder} from the PVC {claim}, which a new namespace does not have."
            yield Problem(KEY, message, _OWN_NAMESPACE)
        elif mount and "hostPath" in mount.volume and own_cluster(plan):
            message = f"loads the folder {folder} from a hostPath, which new nodes do not have."
            yield Problem(KEY, message, "Use the existing cluster that has it, or load a repository.")


def _device_claims(plan: Plan, components: list[Component]) -> Iterator[Problem]:
    templates = {template_name(each) for each in plan.deployment.extra_objects}
    for component in components if not plan.shared_namespace else ():
        for claim in component.pod.get("resourceClaims", []):
            if (name := claim.get(TEMPLATE_KEY) or claim.get("resourceClaimName")) not in templates:
                yield Problem(
                    KEY,
                    f"{component.name} claims devices from {name}, which a new namespace does not have.",
                    f"Add its {DOMAIN} or {TEMPLATE} to the file, or set cluster.namespace to one that has it.",
                )


def _claim_sources(plan: Plan) -> Iterator[Problem]:
    on_eks = kind_of(plan).rents_nodes
    channels = {template_name(each) for each in plan.manifest_objects if each["kind"] == DOMAIN}
    for template in (each for each in plan.manifest_objects if each["kind"] == TEMPLATE):
        name = template_name(template)
        classes = [str(each["deviceClassName"]) for each in maps_in(template) if "deviceClassName" in each]
        if name in channels:
            message = f"holds the {TEMPLATE} {name}, which is left out, because its {DOMAIN} makes one of that name."
            yield Problem(KEY, message, "Remove it.", warning=True)
        elif any(re.match(r"(gpu|mig)\.", each) for each in classes):
            message = f"takes GPUs through the {TEMPLATE} {name}, where they are not counted."
            yield Problem(KEY, message, "Use an nvidia.com/gpu limit.")
        elif on_eks:
            message = f"holds the {TEMPLATE} {name}, but the nodes that dynorig creates offer no such devices."
            yield Problem(KEY, message, f"Use an existing cluster that offers them, or a {DOMAIN} for NVLink.")
