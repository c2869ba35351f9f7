"""What a pod requests, in Kubernetes' quantities, and what a shared cluster asks of it: limits and the user's patch."""

import copy
import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dynorig_components.manifests.pods import Manifest, PodSetup

_UNITS = {
    **{unit: 1000.0**power for power, unit in enumerate(["n", "u", "m", "", "k", "M", "G", "T", "P", "E"], start=-3)},
    **{f"{unit}i": 1024.0**power for power, unit in enumerate("KMGTPE", start=1)},
}


@dataclass(frozen=True)
class Requests:
    cpus: float
    memory_gi: float

    @property
    def amounts(self) -> dict[str, float]:
        """By Kubernetes' names and in its units."""
        return {"cpu": self.cpus, "memory": self.memory_gi * 2**30}


PREPARATION = Requests(cpus=0.25, memory_gi=1)
"""The download and the workload staging."""
FRONTEND = Requests(cpus=1, memory_gi=1)
HELPER = Requests(cpus=0.05, memory_gi=0.125)
"""Any other container, such as the image check, the volume access, a sidecar or an init container."""
_LEAST_LIMITS = Requests(cpus=2, memory_gi=4).amounts
"""A small request says little about the peak: staging a dataset or packing results reads whole files."""


def quantity(value: Any) -> float | None:
    """Parses a Kubernetes quantity such as `64Gi`."""
    match = re.fullmatch(r"(\+?(?:\d{1,18}(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d{1,2})?)([A-Za-z]*)", str(value), re.ASCII)
    return float(match[1]) * _UNITS[match[2]] if match and match[2] in _UNITS else None


def as_quantity(resource: str, amount: float) -> str:
    """Writes an amount as Kubernetes stores it, so that the stored object does not differ from the applied one."""
    if resource.endswith(("memory", "storage")):
        mebibytes = math.ceil(amount / 2**20)
        return f"{mebibytes}Mi" if mebibytes % 1024 else f"{mebibytes // 1024}Gi"
    thousandths = round(amount * 1000)
    return f"{thousandths}m" if thousandths % 1000 else str(thousandths // 1000)


def pod_amounts(pod: Manifest) -> Counter[str]:
    """What the scheduler and a quota count for a pod, by keys such as `requests.cpu` and `limits.memory`."""
    running: Counter[str] = Counter()
    starting: Counter[str] = Counter()
    for container in pod.get("initContainers", []):
        if container.get("restartPolicy") == "Always":
            running += _amounts(container)
        else:
            starting |= running + _amounts(container)
    return starting | sum(map(_amounts, pod["containers"]), running)


def pod_template(setup: PodSetup, pod: Manifest, requests: Requests, metadata: Manifest | None = None) -> Manifest:
    """Returns the template of a Job or a Deployment. `requests` are those of the pod's first container."""
    metadata = metadata or {}
    finish_pod(setup, metadata, pod, pod["containers"][0], requests)
    return {"spec": pod} | ({"metadata": metadata} if metadata else {})


def finish_pod(
    setup: PodSetup,
    metadata: Manifest,
    pod: Manifest,
    main: Manifest,
    requests: Requests,
    stated: Manifest | None = None,
) -> None:
    """Fills in the resources that are missing, and merges the patch. Every pod passes through here last.

    `requests` are the default for `main`. `stated` are its resources, if they are not all in the container.
    """
    _fill_resources(main, stated or main.get("resources", {}), requests, setup.limit_ratio)
    for container in [*pod.get("initContainers", []), *pod.get("containers", [])]:
        if container is not main:
            _fill_resources(container, container.get("resources", {}), HELPER, setup.limit_ratio)
    _merge(metadata, setup.patch.get("metadata", {}))
    _merge(pod, setup.patch.get("spec", {}))


def _amounts(container: Manifest) -> Counter[str]:
    resources = container.get("resources", {})
    limits = resources.get("limits", {})
    sides = {"requests": limits | resources.get("requests", {}), "limits": limits}
    amounts: dict[str, Any] = {
        f"{side}.{name}": quantity(value) or 0 for side, stated in sides.items() for name, value in stated.items()
    }
    return Counter(amounts)


def _fill_resources(container: Manifest, stated: Manifest, default: Requests, limit_ratio: float | None) -> None:
    for name, amount in default.amounts.items():
        if name in stated.get("limits", {}):
            continue  # Kubernetes takes the limit for a missing request.
        resources, request = container.setdefault("resources", {}), stated.get("requests", {}).get(name)
        if request is None:
            request = resources.setdefault("requests", {})[name] = as_quantity(name, amount)
        if limit_ratio:
            limit = max(limit_ratio * (quantity(request) or 0), _LEAST_LIMITS[name])
            resources.setdefault("limits", {})[name] = as_quantity(name, limit)


def _merge(target: Manifest, patch: Mapping[str, Any]) -> None:
    """Maps merge, lists gain the entries that they lack, and other values are replaced."""
    for key, new in copy.deepcopy(dict(patch)).items():
        old = target.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            target[key] = dict(old)  # It may be a constant that other pods share.
            _merge(target[key], new)
        elif key == "nodeSelectorTerms" and old and new:
            # A node needs to match only one term, so an added term would lift the pod's own requirement.
            target[key] = [_both(own, added) for own in old for added in new]
        elif isinstance(old, list) and isinstance(new, list):
            target[key] = [*old, *(entry for entry in new if entry not in old)]
        else:
            target[key] = new


def _both(own: Manifest, added: Manifest) -> Manifest:
    term = dict(own)
    _merge(term, added)
    return term
