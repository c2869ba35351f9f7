"""How many old and new workers run during an update."""

import math
from collections.abc import Sequence

from dynorig.sandbox.cluster import Object


def available(deployment: Object | None) -> int:
    return int((deployment or {}).get("status", {}).get("availableReplicas", 0))


def is_settled(deployment: Object) -> bool:
    """Every pod is current and available, and there is none besides."""
    status, wanted = deployment.get("status", {}), deployment["spec"]["replicas"]
    counts = [status.get(key, 0) for key in ("replicas", "updatedReplicas", "availableReplicas")]
    return status.get("observedGeneration") == deployment["metadata"]["generation"] and counts == [wanted] * 3


def next_step(wanted: int, new: Object | None, old: Sequence[Object], *, recreate: bool) -> tuple[int, list[int]]:
    """The replicas for the new Deployment and for each old one."""
    if not old:
        return wanted, []
    if recreate:
        return 0, [0] * len(old)
    # A quarter may be missing, rounded down, and a quarter extra, rounded up.
    to_keep = max(0, wanted - wanted // 4 - available(new))
    kept = []
    for deployment in old:
        kept.append(min(to_keep, available(deployment), deployment["spec"]["replicas"]))
        to_keep -= kept[-1]
    return min(wanted, wanted + math.ceil(wanted / 4) - sum(kept)), kept
