"""What the account holds and what its quotas allow, read through the AWS provider before anything is created."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

import pulumi
import pulumi_aws as aws

from dynorig.clusters.eks import names
from dynorig.config.plan import Plan
from dynorig_components.aws.cluster import Account
from dynorig_perf.errors import Problem, RunError

_ZONES_WITHOUT_EKS = {"use1-az3", "usw1-az2", "cac1-az3"}
_DEAD_STATES = {"CREATE_FAILED", "DELETING", "DELETE_FAILED"}
_STANDARD_QUOTA = "L-1216C47A"
_ADDRESS_QUOTA = "L-0263D0A3"

# The instance families that share each quota. Any other quota is taken to cover the types with the same first letter.
_QUOTA_FAMILIES = {
    _STANDARD_QUOTA: r"([acdhimrtz]|im|is)\d",
    "L-417A185B": r"p\d",
    "L-7212CCBC": r"p[234]",
    "L-C4BD4855": r"p5",
    "L-DB2E81BA": r"(g|gr|vt)\d",
    "L-3819A6DF": r"(g|gr|vt)\d",
}


@dataclass(frozen=True)
class Zones:
    """Zone ids. None of these depends on whether the stack is parked, so parking never changes the network."""

    regional: list[str]
    offered: list[str]
    """Zones of any kind that offer the GPU nodes."""
    local: list[str]
    """Local Zones that need a subnet."""


@dataclass(frozen=True)
class ClusterSnapshot:
    """The cluster of the stack's name, if there is one."""

    owner: str | None = None
    """Who created it; None if there is no such cluster."""
    tags: Mapping[str, str] = field(default_factory=dict)
    vpc_id: str | None = None
    version: str | None = None
    pool_nodes: int = 0
    """Nodes that a working pool asks for."""
    pool_generation: str | None = None
    system_nodes: int = 0
    """Nodes that a working system pool asks for."""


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


def zones(plan: Plan, existing: Collection[str] | None = None) -> Zones:
    """Finds the usable zones. `existing` are those in which an existing VPC has subnets."""
    found = aws.get_availability_zones(filters=[{"name": "zone-type", "values": ["availability-zone"]}]).zone_ids
    regional = sorted(zone for zone in set(found) - _ZONES_WITHOUT_EKS if existing is None or zone in existing)
    offered = sorted(offering(plan.hardware.instance_type or "") - _ZONES_WITHOUT_EKS)
    wanted = names.eks_spec(plan).zones or ([] if set(offered) & set(regional) else offered)
    return Zones(
        regional=regional,
        offered=offered,
        local=[
            zone for zone in offered if zone in wanted and zone not in found and (existing is None or zone in existing)
        ],
    )


def offering(instance_type: str) -> set[str]:
    """The ids of the zones that offer the type to this account."""
    offerings = aws.ec2.get_instance_type_offerings(
        location_type="availability-zone-id", filters=[{"name": "instance-type", "values": [instance_type]}]
    )
    return set(offerings.locations or ())


def live(plan: Plan) -> ClusterSnapshot:
    name = names.cluster_name(plan)
    if name not in (aws.eks.get_clusters().names or ()):
        return ClusterSnapshot()
    found = aws.eks.get_cluster(name=name)
    tags = found.tags or {}
    vpc_id = found.vpc_config.vpc_id if found.vpc_config else None
    cluster = ClusterSnapshot(tags.get(names.OWNER_TAG, "someone else"), tags, vpc_id, found.version)
    pools = aws.eks.get_node_groups(cluster_name=name).names or ()
    if names.SYSTEM_POOL in pools:
        system = aws.eks.get_node_group(cluster_name=name, node_group_name=names.SYSTEM_POOL)
        cluster = replace(cluster, system_nodes=_wanted_nodes(system))
    if names.GPU_POOL not in pools:
        return cluster
    pool = aws.eks.get_node_group(cluster_name=name, node_group_name=names.GPU_POOL)
    return replace(cluster, pool_nodes=_wanted_nodes(pool), pool_generation=(pool.tags or {}).get(names.GENERATION_TAG))


def own_instances(plan: Plan, filters: dict[str, list[str]]) -> set[str]:
    """The ids of the stack's running instances that match EC2's filters."""
    return _instances({f"tag:{names.CLUSTER_TAG}": [names.cluster_name(plan)], **filters})


def system_quota_problems(plan: Plan, region: str, instance_type: str, vcpus: int) -> Iterator[Problem]:
    return _vcpu_quota(plan, region, _STANDARD_QUOTA, instance_type, vcpus)


def gpu_quota_problems(plan: Plan, region: str) -> Iterator[Problem]:
    """Reports too few vCPUs for the pool. A reservation or a block counted against its quota when it was bought."""
    hardware, purchase = plan.hardware, names.purchase(plan)
    code = {"on-demand": hardware.on_demand_quota, "spot": hardware.spot_quota}.get(purchase)
    if code and (kind := hardware.instance_type):
        yield from _vcpu_quota(plan, region, code, kind, hardware.cpus * hardware.nodes, spot=purchase == "spot")


def address_quota_problems(plan: Plan, region: str) -> Iterator[Problem]:
    """Reports that the NAT gateway would get no address. It is created only after the cluster and the download."""
    if aws.ec2.get_eips(tags={names.CLUSTER_TAG: names.cluster_name(plan)}).allocation_ids:
        return
    used = len(aws.ec2.get_eips().allocation_ids or ())
    if (limit := _limit(_ADDRESS_QUOTA)) is not None and used >= limit:
        message = (
            f"allows {limit} Elastic IP addresses in {region}, {used} are in use, and EFA's NAT gateway needs one."
        )
        yield Problem(f"EC2 quota {_ADDRESS_QUOTA}", message, _ask_for_more(region, _ADDRESS_QUOTA, used + 1))


def reason(error: Exception) -> str:
    """A failed invoke's cause, on one line."""
    return " ".join(re.sub(r"^invo\w+ of \S+ (failed|returned an error): ", "", str(error)).split())[:600]


def _wanted_nodes(pool: aws.eks.GetNodeGroupResult) -> int:
    return 0 if pool.status in _DEAD_STATES else int(pool.scaling_configs[0].desired_size)


def _instances(filters: dict[str, list[str]]) -> set[str]:
    every = {"instance-state-name": ["pending", "running"], **filters}
    found = aws.ec2.get_instances(
        instance_state_names=["pending", "running"],
        filters=[aws.ec2.GetInstancesFilterArgs(name=name, values=values) for name, values in every.items()],
    )
    return set(found.ids or ())


def _vcpu_quota(
    plan: Plan, region: str, code: str, instance_type: str, vcpus: int, *, spot: bool = False
) -> Iterator[Problem]:
    if (limit := _limit(code)) is None:
        return
    used = _vcpus_of_others(plan, _QUOTA_FAMILIES.get(code, re.escape(instance_type[0])), spot=spot)
    if used + vcpus > limit:
        yield Problem(
            f"EC2 quota {code}",
            f"allows {limit} vCPUs in {region}, other instances use {used}, and {instance_type} needs {vcpus}.",
            _ask_for_more(region, code, used + vcpus),
        )


def _vcpus_of_others(plan: Plan, families: str, *, spot: bool) -> int:
    """The vCPUs in use outside the stack, by instances whose type matches the pattern `families`."""
    rest = _instances({"instance-lifecycle": ["spot"]} if spot else {})
    if rest and not spot:
        rest -= _instances({"instance-lifecycle": ["spot", "capacity-block"]})
    if rest:
        rest -= own_instances(plan, {})
    used = 0
    # The provider lists instances by id alone, so each round asks for one instance's type and counts all of that type.
    while rest:
        sample = min(rest)
        try:
            kind = aws.ec2.get_instance(instance_id=sample).instance_type
        except Exception:  # It has been terminated meanwhile. The SDK raises nothing narrower.
            rest.remove(sample)
            continue
        alike = {sample} | (rest & _instances({"instance-type": [kind]}))
        rest -= alike
        if re.match(families, kind):
            used += len(alike) * int(aws.ec2.get_instance_type(instance_type=kind).default_vcpus)
    return used


def _limit(code: str) -> int | None:
    try:
        return int(aws.servicequotas.get_service_quota(service_code="ec2", quota_code=code).value)
    except Exception as error:  # The SDK raises nothing narrower.
        pulumi.log.warn(f"The EC2 quota {code} cannot be read, so it is not checked: {reason(error)}")
        return None


def _ask_for_more(region: str, code: str, value: int) -> str:
    return (
        f"Ask for more: `aws service-quotas request-service-quota-increase --region {region} "
        f"--service-code ec2 --quota-code {code} --desired-value {value}`."
    )
