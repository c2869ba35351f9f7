"""The fixed names and tags by which a stack's resources are found without its state."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime

from dynorig.clusters.protocol import StateResources, provider_settings
from dynorig.config.plan import Plan
from dynorig_components.specs.eks import EksSpec
from dynorig_components.specs.hardware import Purchase

GPU_POOL = "gpus"
SYSTEM_POOL = "system"
CLUSTER_TAG = "dynorig:cluster"
OWNER_TAG = "dynorig:owner"
STACK_TAG = "dynorig:stack"
CREATOR_TAG = "dynorig:creator"
GAVE_UP_TAG = "dynorig:gave-up"
"""When a wait for nodes last failed. A new value on the cluster starts the deadline's clock again."""
STARTED_TAG = "dynorig:started"
"""When a wait for nodes last ended with all of them. The deadline counts from then."""
MOVED_TAG = "dynorig:moved"
"""The ends of the GPU pool's ARN as Pulumi created it, and after a wait for nodes moved it to another zone."""
ZONES_TAG = "dynorig:zones"
GENERATION_TAG = "dynorig:generation"
POOL_TAG = "eks:nodegroup-name"
"""EKS puts it on each instance."""


@dataclass(frozen=True)
class Address:
    """Where a stack's cluster is in AWS."""

    stack: str
    cluster: str
    region: str | None
    profile: str | None = None
    owner: str | None = None
    """The value of `cluster.owner`. The caller may act on a cluster with this owner, as on their own."""
    deployed_as: tuple[str, str] | None = None
    """The `cluster.owner` of the last update, and the caller who ran it. That caller need not give it again."""


def eks_spec(plan: Plan) -> EksSpec:
    if not isinstance(plan.cluster, EksSpec):
        raise TypeError(f"The stack {plan.stack} is not on EKS.")
    return plan.cluster


def cluster_name(plan: Plan) -> str:
    return eks_spec(plan).name or f"dynorig-{plan.stack.lower().replace('.', '-')}"


def deployed_cluster_name(resources: StateResources) -> str | None:
    """The cluster's name from the tags of any AWS resource, so that a half-made stack has one too."""
    tags = (each.get("inputs", {}).get("tags") or {} for each in resources if each["type"].startswith("aws:"))
    return next((each[CLUSTER_TAG] for each in tags if CLUSTER_TAG in each), None)


def deployed_region(resources: StateResources) -> str | None:
    """The region of the GPU pool, or else of the cluster or any other resource."""
    own = sorted(
        (each for each in resources if each["type"].startswith("aws:")),
        key=lambda each: (
            each.get("inputs", {}).get("nodeGroupName") != GPU_POOL,
            each["type"] != "aws:eks/cluster:Cluster",
            bool(each.get("delete")),
        ),
    )
    regions = (
        each.get("outputs", {}).get("region") or provider_settings(resources, each).get("region") for each in own
    )
    return next(filter(None, regions), None)


def purchase(plan: Plan) -> Purchase:
    return eks_spec(plan).purchase or plan.hardware.purchases[0]


def needs_nat_gateway(plan: Plan) -> bool:
    """Nodes with EFAs get no public address. An existing VPC has its own way out."""
    return plan.needs_efa and not eks_spec(plan).vpc


def tags(plan: Plan) -> dict[str, str]:
    return {**eks_spec(plan).tags, CLUSTER_TAG: cluster_name(plan), STACK_TAG: plan.stack}


def stamp(time: datetime) -> str:
    """A time as it is written in tags, schedules and messages."""
    return f"{time.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"


def zone_prefix(region: str) -> str:
    """From `ap-southeast-3` to `apse3`."""
    area, *directions, number = region.split("-")
    compass = re.findall("north|south|east|west|central|gov", "".join(directions))
    return area + "".join(word[0] for word in compass) + number


def schedules(cluster: str) -> tuple[str, str]:
    """The schedule that scales the pool to zero, and the one that deletes it."""
    return f"{cluster}-deadline", f"{cluster}-backstop"


def is_principal(caller: str, principal_arn: str, account_id: str) -> bool:
    """Whether an IAM user's or role's ARN names a caller, as `owner` writes one. A session's ARN has no role path."""
    kind, *_, name = owner(principal_arn).split("/")
    caller_kind, *parts = caller.split("/")
    found = ("role", parts[0]) if caller_kind == "assumed-role" and parts else (caller_kind, *parts[-1:])
    return principal_arn.split(":")[4] == account_id and found == (kind, name)


def owner(caller_arn: str) -> str:
    """Who a caller is from one day to the next. Only single sign-on names its role sessions after the person."""
    name = caller_arn.split(":", 5)[-1]
    if name.startswith("assumed-role/") and not name.startswith("assumed-role/AWSReservedSSO_"):
        name = name.rpartition("/")[0]
    return re.sub(r"[^\w.:/=+@-]", "_", name)[:256]
