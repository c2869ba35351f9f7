"""Where a stack's cluster is in AWS."""

from dataclasses import dataclass

from dynorig.aws import names
from dynorig.config.plan import Plan


@dataclass(frozen=True)
class Address:
    stack: str
    cluster: str
    region: str | None
    profile: str | None = None
    owner: str | None = None
    """The value of `cluster.owner`. The caller may act on a cluster with this owner, as on their own."""

    @classmethod
    def of(cls, plan: Plan, profile: str | None = None) -> "Address":
        return cls(plan.stack, names.cluster_name(plan), plan.region, profile, names.eks_spec(plan).owner)
