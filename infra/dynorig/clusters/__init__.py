"""Each kind of cluster behind one protocol, so that no other package asks which kind it has."""

from collections.abc import Sequence

from dynorig.clusters.eks.kind import EksKind
from dynorig.clusters.existing.kind import ExistingKind
from dynorig.clusters.protocol import Cluster, ClusterKind, NotOwnerError, Stack, StackState
from dynorig.config.plan import Plan

__all__ = ["Cluster", "ClusterKind", "NotOwnerError", "cluster_of", "describe_clusters", "kind_of"]

# A state belongs to the first kind that matches it.
_KINDS: dict[str, ClusterKind] = {
    "eks": EksKind(),
    "sandbox": ExistingKind(simulated=True),
    "existing": ExistingKind(simulated=False),
}


def kind_of(plan: Plan) -> ClusterKind:
    return _KINDS[plan.cluster.kind]


def cluster_of(
    stack: str, deployed: StackState | None, plan: Plan | None, *, sets: Sequence[str] = (), profile: str | None = None
) -> Cluster | None:
    """The cluster that the state names or, if it names none, the one that the plan names. None if there is neither.

    It makes no request. Call it again whenever the state has been read again.
    """
    known = Stack(stack, plan, sets, profile)
    for kind in _KINDS.values():
        if deployed and kind.matches(deployed):
            return kind.open(known, deployed)
    return kind_of(plan).open(known, None) if plan else None


def describe_clusters(region: str | None) -> list[str]:
    """Lines that give the owner, age and cost of every cluster that a stack has created in an AWS region."""
    from dynorig.clusters.eks.billing import describe_region

    return describe_region(region)
