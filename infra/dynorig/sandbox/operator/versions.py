"""Reads a DynamoGraphDeployment of either API version as v1beta1, and normalizes it as Go's types would."""

import re
from typing import Any

from dynorig.sandbox.cluster import Object

_SAME_IN_BOTH = (
    "replicas",
    "multinode",
    "runtimeVersionOverride",
    "minAvailable",
    "providerOverride",
    "topologyConstraint",
)
_FEATURES = ("gpuMemoryService", "failover", "checkpoint")
_BINARY_UNITS = ("Ki", "Mi", "Gi", "Ti", "Pi", "Ei")
_QUANTITY_KEYS = ("memory", "ephemeral-storage", "sizeLimit", "sharedMemorySize", "size")


def components(spec: Object) -> list[Object]:
    """Each with the graph's own env, labels and annotations merged in."""
    given = spec.get("components") or [_converted(name, spec["services"][name]) for name in sorted(spec["services"])]
    return [_with_shared_settings(spec, component) for component in normalized(given)]


def main_container(component: Object) -> Object:
    containers = component.get("podTemplate", {}).get("spec", {}).get("containers", [])
    return next((each for each in containers if each.get("name") == "main"), {})


def merged_env(*lists: list[Object]) -> list[Object]:
    """Later lists win. The real operator sorts by name too, which decides what `$(NAME)` can refer to."""
    by_name = {variable["name"]: variable for variables in lists for variable in variables}
    return [by_name[name] for name in sorted(by_name)]


def normalized(value: Any, key: str = "") -> Any:
    """`1024Gi` becomes `1Ti`, and an empty `value` is dropped."""
    if isinstance(value, dict):
        return {name: normalized(item, name) for name, item in value.items() if (name, item) != ("value", "")}
    if isinstance(value, list):
        return [normalized(item) for item in value]
    if key in _QUANTITY_KEYS and (found := re.fullmatch(r"([1-9]\d*)([KMGTP]i)", str(value))):
        number, unit = int(found[1]), _BINARY_UNITS.index(found[2])
        while number % 1024 == 0 and unit + 1 < len(_BINARY_UNITS):
            number, unit = number // 1024, unit + 1
        return f"{number}{_BINARY_UNITS[unit]}"
    return value


def _with_shared_settings(spec: Object, component: Object) -> Object:
    template = component.get("podTemplate", {})
    metadata = {key: spec.get(key, {}) | template.get("metadata", {}).get(key, {}) for key in ("labels", "annotations")}
    if "restart" in spec:
        metadata["annotations"]["nvidia.com/restartAt"] = spec["restart"].get("id", "")
    main = main_container(component)
    shared = normalized(spec.get("env") or spec.get("envs") or [])
    own = main.get("env", [])
    names = {variable["name"] for variable in own}
    env = [*(variable for variable in shared if variable["name"] not in names), *own]
    pod = template.get("spec", {})
    sidecars = [each for each in pod.get("containers", []) if each is not main]
    pod = pod | {"containers": [main | {"name": "main", "env": env}, *sidecars]}
    return {"replicas": 1, "type": ""} | component | {"podTemplate": {"metadata": metadata, "spec": pod}}


def _converted(name: str, service: Object) -> Object:
    kind = service.get("componentType", "")
    if kind == "worker" and service.get("subComponentType") in ("prefill", "decode"):
        kind = service["subComponentType"]
    pod = dict(service.get("extraPodSpec", {}))
    pod["containers"] = [_converted_main(service, pod.pop("mainContainer", {})), *pod.get("containers", [])]
    component: Object = {key: service[key] for key in _SAME_IN_BOTH if key in service}
    memory = service.get("sharedMemory", {})
    if size := "0" if memory.get("disabled") else memory.get("size"):
        component["sharedMemorySize"] = size
    if features := {key: service[key] for key in _FEATURES if service.get(key, {}).get("enabled")}:
        component["experimental"] = features
    extra = service.get("extraPodMetadata", {})
    metadata = {key: service.get(key, {}) | extra.get(key, {}) for key in ("labels", "annotations")}
    return component | {"name": name, "type": kind, "podTemplate": {"metadata": metadata, "spec": pod}}


def _converted_main(service: Object, overlay: Object) -> Object:
    main: Object = {key: service[key] for key in ("livenessProbe", "readinessProbe") if key in service}
    if secret := service.get("envFromSecret"):
        main["envFrom"] = [{"secretRef": {"name": secret}}]
    resources: Object = {}
    for side in ("requests", "limits"):
        given = service.get("resources", {}).get(side, {})
        amounts = {key: given[key] for key in ("cpu", "memory") if key in given} | given.get("custom", {})
        if "gpu" in given:
            amounts[given.get("gpuType") or "nvidia.com/gpu"] = given["gpu"]
        resources[side] = amounts | overlay.get("resources", {}).get(side, {})
    mounts = [
        {"name": mount["name"], "mountPath": mount.get("mountPoint") or "/root/.cache/vllm"}
        for mount in service.get("volumeMounts", [])
    ]
    return {
        **main,
        **overlay,
        "name": "main",
        "env": merged_env(service.get("envs", []), overlay.get("env", [])),
        "resources": resources,
        "volumeMounts": [*mounts, *(mount for mount in overlay.get("volumeMounts", []) if mount not in mounts)],
    }
