"""What the account holds now, read through the AWS provider before anything is created."""

import re
from dataclasses import dataclass

import pulumi
import pulumi_aws as aws

from dynorig.aws import names
from dynorig.config.plan import Plan
from dynorig_components.aws.cluster import Account
from dynorig_perf.errors import RunError

_ZONES_WITHOUT_EKS = {"use1-az3", "usw1-az2", "cac1-az3"}
_DEAD_STATES = {"CREATE_FAILED", "DELETING", "DELETE_FAILED"}


@dataclass(frozen=True)
class Zones:
    """Zone ids. None of these depends on whether the stack is parked, so parking never changes the network."""

    regional: list[str]
    system: list[str]
    """Regional zones that offer the system node."""
    offered: list[str]
    """Zones of any kind that offer the GPU nodes."""
    local: list[str]
    """Local Zones that need a subnet."""


@dataclass(frozen=True)
class Live:
    """The cluster of the stack's name, if there is one."""

    owner: str | None = None
    """Who created it; None if there is no such cluster."""
    pool_nodes: int = 0
    """Nodes that a working pool asks for."""
    pool_generation: str | None = None


def caller() -> tuple[Account, str]:
    """The account, and who is calling."""
    try:
        identity = aws.get_caller_identity()
        region = aws.get_region().region
    except Exception as error:  # The SDK raises nothing narrower.
        raise RunError(
            f"AWS cannot be used: {reason(error)}\n"
            "Log in (`aws sso login`) or set aws:profile, set aws:region, and check with `aws sts get-caller-identity`."
        ) from None
    profile = pulumi.Config("aws").get("profile")
    return Account(identity.account_id, identity.arn.split(":")[1], region, profile), names.owner(identity.arn)


def zones(plan: Plan) -> Zones:
    found = aws.get_availability_zones(filters=[{"name": "zone-type", "values": ["availability-zone"]}]).zone_ids
    regional = sorted(set(found) - _ZONES_WITHOUT_EKS)
    offered = sorted(_offering(plan.hardware.instance_type or "") - _ZONES_WITHOUT_EKS)
    wanted = names.eks_spec(plan).zones or ([] if set(offered) & set(regional) else offered)
    return Zones(
        regional=regional,
        system=sorted(_offering(names.system_instance_type(plan)) & set(regional)),
        offered=offered,
        local=[zone for zone in offered if zone in wanted and zone not in regional],
    )


def live(plan: Plan) -> Live:
    name = names.cluster_name(plan)
    if name not in (aws.eks.get_clusters().names or ()):
        return Live()
    owner = (aws.eks.get_cluster(name=name).tags or {}).get(names.OWNER_TAG, "someone else")
    if names.GPU_POOL not in (aws.eks.get_node_groups(cluster_name=name).names or ()):
        return Live(owner)
    pool = aws.eks.get_node_group(cluster_name=name, node_group_name=names.GPU_POOL)
    nodes = 0 if pool.status in _DEAD_STATES else int(pool.scaling_configs[0].desired_size)
    return Live(owner, nodes, (pool.tags or {}).get(names.GENERATION_TAG))


def reason(error: Exception) -> str:
    """A failed invoke's cause, on one line."""
    return " ".join(re.sub(r"^invo\w+ of \S+ (failed|returned an error): ", "", str(error)).split())[:600]


def _offering(instance_type: str) -> set[str]:
    offerings = aws.ec2.get_instance_type_offerings(
        location_type="availability-zone-id", filters=[{"name": "instance-type", "values": [instance_type]}]
    )
    return set(offerings.locations or ())
