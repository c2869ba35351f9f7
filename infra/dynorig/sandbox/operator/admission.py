"""The operator's validating webhook. While it is down, the API server rejects every create and update."""

import json
import re
from collections import Counter
from collections.abc import Iterator

from lightkube.models.core_v1 import PodTemplateSpec
from msgspec import inspect

from dynorig.sandbox.cluster import Object
from dynorig.sandbox.operator import objects, versions, webhook

_POD_TEMPLATE = inspect.type_info(PodTemplateSpec)
_NEEDS_GROVE = "requires the Grove pathway"
_ANNOTATION_VALUES = {
    "nvidia.com/vllm-distributed-executor-backend": "(?i)mp|ray",
    "nvidia.com/grove-update-strategy": "RollingRecreate|OnDelete",
    "nvidia.com/dynamo-kube-discovery-mode": "pod|container",
    "nvidia.com/workload-provider": "component|grove",
    "nvidia.com/dynamo-operator-origin-version": r"v?\d+(\.\d+){0,2}([-+].+)?",
}
_POWER_LIMIT = "dynamo.nvidia.com/gpu-power-limit"


def serve_webhook() -> Object:
    """Returns the configuration that points the API server at it."""
    rule = {
        "apiGroups": ["nvidia.com"],
        "apiVersions": ["*"],
        "operations": ["CREATE", "UPDATE"],
        "resources": ["dynamographdeployments", "dynamocomponentdeployments"],
    }
    graphs = {"name": "vdynamographdeployment.kb.io", "rules": [rule]}
    return webhook.serve(_GraphWebhook, "ValidatingWebhookConfiguration", "dynamo-operator-validating", graphs)


class _GraphWebhook(webhook.Reviewer):
    def review(self, request: Object) -> Object:
        found = list(errors(request["object"], request.get("oldObject")))
        return {"allowed": not found, "status": {"message": "; ".join(found)}}


def errors(graph: Object, old: Object | None) -> Iterator[str]:
    spec = graph["spec"]
    if graph["kind"] != objects.GRAPH or (old and versions.normalized(old["spec"]) == versions.normalized(spec)):
        return
    # Both versions share one schema here, so that no conversion webhook is needed.
    own, other = ("services", "envs", "pvcs"), ("components", "env")
    if graph["apiVersion"].endswith("v1beta1"):
        own, other = other, own  # type: ignore[assignment]
    yield from (f"spec.{key}: field not declared in schema" for key in other if key in spec)
    if not spec.get(own[0]):
        yield f"spec.{own[0]}: must have at least one entry"
        return
    if "restart" in spec and not old:
        yield "spec.restart: must not be set at creation"
    components = versions.components(spec)
    yield from _graph_errors(graph, components)
    if old:
        yield from _update_errors(graph, old)
    for component in components:
        service = spec.get("services", {}).get(component["name"], {})
        found = [*_component_errors(component), *_feature_errors(component, graph), *_service_errors(service)]
        yield from (f"spec.{own[0]}[{component['name']}].{error}" for error in found)


def _graph_errors(graph: Object, components: list[Object]) -> Iterator[str]:
    spec, annotations = graph["spec"], graph["metadata"].get("annotations", {})
    for name, pattern in _ANNOTATION_VALUES.items():
        if name in annotations and not re.fullmatch(pattern, annotations[name]):
            yield f"metadata.annotations[{name}]: unsupported value"
    yield from (f"spec.{key}: {_NEEDS_GROVE}" for key in ("priorityClassName", "providerOverride") if spec.get(key))
    if spec.get("experimental", {}).get("kvTransferPolicy", {}).get("clusterTopologyName"):
        yield f"spec.experimental.kvTransferPolicy.clusterTopologyName: {_NEEDS_GROVE}"
    if "components" in spec and len({each["name"].lower() for each in components}) < len(components):
        yield "spec.components: names must be unique, whatever their case"
    constrained = any("topologyConstraint" in each for each in components)
    if constrained and "topologyConstraint" not in spec:
        yield "spec.topologyConstraint: is required when any component has one"
    elif "topologyConstraint" in spec and not (constrained or spec["topologyConstraint"].get("packDomain")):
        yield "spec.topologyConstraint.packDomain: is required when no component has a constraint"
    for claim in spec.get("pvcs", []):
        if claim.get("create") and not {"size", "storageClass", "volumeAccessMode"} <= claim.keys():
            yield "spec.pvcs: create needs size, storageClass and volumeAccessMode"


def _update_errors(graph: Object, old: Object) -> Iterator[str]:
    now, before = ({each["name"]: each for each in versions.components(one["spec"])} for one in (graph, old))
    if now.keys() != before.keys():
        yield "components cannot be added, removed or renamed"
        return
    if graph["spec"].get("topologyConstraint") != old["spec"].get("topologyConstraint"):
        yield "spec.topologyConstraint: is immutable"
    if len({json.dumps(one["spec"].get("experimental", {}).get("kvTransferPolicy")) for one in (graph, old)}) > 1:
        yield "spec.experimental.kvTransferPolicy: is immutable"
    for name, component in now.items():
        if ("multinode" in component) != ("multinode" in before[name]):
            yield f"{name}.multinode: cannot change between single-node and multi-node"
        if component.get("topologyConstraint") != before[name].get("topologyConstraint"):
            yield f"{name}.topologyConstraint: is immutable"
        if _power_limit(component) != _power_limit(before[name]):
            yield f"{name}: the annotation {_POWER_LIMIT} is immutable"


def _power_limit(component: Object) -> str | None:
    return component["podTemplate"]["metadata"]["annotations"].get(_POWER_LIMIT)  # type: ignore[no-any-return]


def _service_errors(service: Object) -> Iterator[str]:
    """For the fields that only v1alpha1 has."""
    if not all(each.get("mountPoint") or each.get("useAsCompilationCache") for each in service.get("volumeMounts", [])):
        yield "volumeMounts.mountPoint: is required when useAsCompilationCache is false"
    if service.get("ingress", {}).get("enabled") and not service["ingress"].get("host"):
        yield "ingress.host: is required when ingress is enabled"
    memory = service.get("sharedMemory")
    if memory is not None and not (memory.get("disabled") or re.match(r"[\d.]*[1-9]", str(memory.get("size")))):
        yield "sharedMemory: needs a size above 0 unless it is disabled"


def _feature_errors(component: Object, graph: Object) -> Iterator[str]:
    features = component.get("experimental", {})
    yield from (f"{key}: {_NEEDS_GROVE}" for key in ("minAvailable", "providerOverride") if key in component)
    for role in ("leader", "worker"):
        if "providerOverride" in component.get("multinode", {}).get(role, {}):
            yield f"multinode.{role}.providerOverride: {_NEEDS_GROVE}"
    if features.get("grove", {}).get("forceScalingGroup"):
        yield f"experimental.grove.forceScalingGroup: {_NEEDS_GROVE}"
    if features.get("checkpoint", {}).get("enabled"):
        yield "experimental.checkpoint: is disabled in the operator configuration"
    service, failover = (
        features[key].get("mode", "IntraPod").lower() if key in features else None
        for key in ("gpuMemoryService", "failover")
    )
    gpus = versions.main_container(component).get("resources", {}).get("limits", {}).get("nvidia.com/gpu", 0)
    if service == "interpod":
        yield f"experimental.gpuMemoryService.mode: {_NEEDS_GROVE}"
    if service and not (objects.is_worker(component) and str(gpus) != "0"):
        yield "experimental.gpuMemoryService: needs a worker with a GPU"
    words = " ".join(versions.main_container(component).get("args", []))
    is_elastic = "--enable-elastic-ep" in words and re.search(r"(--data-parallel-backend|-dpb)[ =]ray\b", words)
    is_vllm = graph["spec"].get("backendFramework") == "vllm"
    if is_vllm and is_elastic and not versions.main_container(component).get("command"):
        yield "podTemplate: elastic expert parallelism requires an explicit container command"
    if failover and failover != service:
        yield "experimental.failover: needs a gpuMemoryService of the same mode"
    discovery = graph["metadata"].get("annotations", {}).get("nvidia.com/dynamo-kube-discovery-mode")
    if failover == "intrapod" and discovery != "container":
        yield "experimental.failover: needs the discovery mode container"


def _component_errors(component: Object) -> Iterator[str]:
    main = versions.main_container(component)
    if "image" not in main:
        yield "podTemplate: the container main needs an image"
    elif objects.runtime_version(component) is None:
        yield "runtimeVersionOverride: is required when the image tag is not a semantic version"
    if not re.fullmatch(objects.VERSION, component.get("runtimeVersionOverride", "1.0.0")):
        yield "runtimeVersionOverride: must be MAJOR.MINOR.PATCH, with no leading zeros"
    if str(component.get("sharedMemorySize", "")).startswith("-"):
        yield "sharedMemorySize: must be non-negative"
    names = [each.get("name") for each in component["podTemplate"]["spec"]["containers"]]
    if component.get("frontendSidecar", "main") not in names:
        yield "frontendSidecar: must match the name of a container"
    if (watts := _power_limit(component)) is not None and not re.fullmatch(r"\+?0*[1-9]\d*", watts):
        yield f"podTemplate: the annotation {_POWER_LIMIT} must be a positive integer"
    for name, count in Counter(variable["name"] for variable in main["env"]).items():
        if count > 1:
            yield f'podTemplate: duplicate entries for key [name="{name}"]'
    for path in _unknown_fields(component["podTemplate"], _POD_TEMPLATE, "podTemplate"):
        yield f"{path}: field not declared in schema"


def _unknown_fields(value: object, kind: inspect.Type, path: str) -> Iterator[str]:
    if isinstance(kind, inspect.UnionType):
        for each in kind.types:
            yield from _unknown_fields(value, each, path)
    elif isinstance(kind, inspect.ListType) and isinstance(value, list):
        for index, item in enumerate(value):
            yield from _unknown_fields(item, kind.item_type, f"{path}[{index}]")
    elif isinstance(kind, inspect.StructType) and isinstance(value, dict):
        fields = {field.encode_name: field.type for field in kind.fields}
        for name, item in value.items():
            yield from _unknown_fields(item, fields[name], f"{path}.{name}") if name in fields else [f"{path}.{name}"]
