"""The bundled facts that let the checks work offline."""

import functools
from pathlib import Path
from typing import Any

import yaml

from dynorig_components.specs.model import ModelFacts

_DATA = Path(__file__).parents[1] / "data"


def instances() -> dict[str, dict[str, Any]]:
    """Returns the `hardware` keys of each known EC2 instance type."""
    return _table("instances")


def bundled_model(repository: str) -> ModelFacts | None:
    for name, entry in _table("checkpoints").items():
        if name.lower() == repository.lower():
            return ModelFacts.model_validate(entry | {"repository": name})
    return None


def published_workload(source: str, sha256: str | None) -> dict[str, Any] | None:
    """Finds a known workload by its URL or its hash."""
    entries = _table("workloads").values()
    return next((entry for entry in entries if source == entry["url"] or sha256 == entry["sha256"]), None)


def gpu_rates(product: str) -> dict[str, Any] | None:
    """Returns the peak rates of the GPU that a `nvidia.com/gpu.product` label names."""
    return next((rates for name, rates in _table("gpus").items() if f"-{name}-" in f"-{product}-"), None)


@functools.cache
def _table(name: str) -> dict[str, dict[str, Any]]:
    return dict(yaml.load((_DATA / f"{name}.yaml").read_bytes(), yaml.CSafeLoader))
