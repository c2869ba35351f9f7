"""The bundled facts that let the checks work offline."""

import functools
from pathlib import Path
from typing import Any

import yaml

_DATA = Path(__file__).parents[1] / "data"


def instances() -> dict[str, dict[str, Any]]:
    """Returns the `hardware` keys of each known EC2 instance type."""
    return _table("instances")


def checkpoint_bytes(repository: str, file: str | None = None) -> int | None:
    known = {name.lower(): entry for name, entry in _table("checkpoints").items()}.get(repository.lower(), {})
    gigabytes = known.get("files", {}).get(file) if file else known.get("gb")
    return None if gigabytes is None else round(gigabytes * 1e9)


def published_workload(source: str, sha256: str | None) -> dict[str, Any] | None:
    """Finds a known workload by its URL or its hash."""
    entries = _table("workloads").values()
    return next((entry for entry in entries if source == entry["url"] or sha256 == entry["sha256"]), None)


@functools.cache
def _table(name: str) -> dict[str, dict[str, Any]]:
    return dict(yaml.load((_DATA / f"{name}.yaml").read_bytes(), yaml.CSafeLoader))
