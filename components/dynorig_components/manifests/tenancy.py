"""What a shared cluster asks of every pod: requests, perhaps limits, and the user's patch."""

import copy
from collections.abc import Mapping
from typing import Any

from dynorig_components.manifests.pods import Manifest, PodSetup
from dynorig_components.manifests.requests import HELPER, Requests, as_quantity, quantity

_LEAST_LIMITS = Requests(cpus=2, memory_gi=4).amounts
"""A small request says little about the peak: staging a dataset or packing results reads whole files."""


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
