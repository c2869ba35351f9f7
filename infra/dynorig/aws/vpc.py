"""Read-only checks of the VPC that a cluster is to use."""

from collections.abc import Iterator
from dataclasses import dataclass

import pulumi_aws as aws

from dynorig.aws import account, names
from dynorig.config.plan import Plan
from dynorig_components.aws.network import Network
from dynorig_components.specs.eks import VpcSpec
from dynorig_perf.errors import Problem

_KEY = "cluster.vpc.subnets"
_FEWEST_FREE_ADDRESSES = 16


@dataclass(frozen=True)
class ExistingVpc:
    id: str
    subnet_ids: dict[str, str]
    """By zone id."""
    address_ranges: list[str]
    """The subnets' CIDR ranges."""


def examine(spec: VpcSpec, region: str, *, is_new: bool) -> tuple[ExistingVpc | None, list[Problem]]:
    """`is_new` means that no cluster runs in the VPC yet. One that does must stay updatable whatever has changed."""
    try:
        vpc = aws.ec2.get_vpc(id=spec.id)
        subnets = [aws.ec2.get_subnet(id=subnet, vpc_id=spec.id) for subnet in spec.subnets]
    except Exception as error:  # The SDK raises nothing narrower.
        message = f"{region} has no {spec.id}, or one of the subnets is not in it ({account.reason(error)})."
        return None, [Problem("cluster.vpc", message, "Check the ids, aws:region and aws:profile.")]
    problems, by_zone = [], dict[str, str]()
    for subnet in subnets:
        zone = subnet.availability_zone_id
        if by_zone.setdefault(zone, subnet.id) != subnet.id:
            message = f"{by_zone[zone]} and {subnet.id} are both in {zone}."
            problems.append(Problem(_KEY, message, "Give one subnet for each zone."))
        elif is_new:
            problems += _usable(vpc, subnet)
    if is_new and not (vpc.enable_dns_support and vpc.enable_dns_hostnames):
        message = f"{spec.id} needs both DNS resolution and DNS hostnames, or nodes find neither EKS nor EFS."
        problems.append(Problem("cluster.vpc.id", message, "Ask its owner to turn both on, or use another VPC."))
    return ExistingVpc(spec.id, by_zone, sorted(subnet.cidr_block for subnet in subnets)), problems


def moved(plan: Plan, live_vpc_id: str) -> Iterator[Problem]:
    """EKS cannot move a cluster, and an update that tried would first replace the network under it."""
    spec, remedy = names.eks_spec(plan), f"Change it back, or run `dynorig down {plan.stack}` first."
    if spec.vpc:
        if spec.vpc.id != live_vpc_id:
            yield Problem("cluster.vpc.id", f"is {spec.vpc.id}, but the cluster runs in {live_vpc_id}.", remedy)
        return
    vpc, wanted = aws.ec2.get_vpc(id=live_vpc_id), spec.vpc_cidr or Network.address_range
    if (vpc.tags or {}).get(names.CLUSTER_TAG) != names.cluster_name(plan):
        yield Problem("cluster.vpc", f"is not set, but the cluster runs in the existing {live_vpc_id}.", remedy)
    elif vpc.cidr_block != wanted:
        yield Problem("cluster.vpcCidr", f"is {wanted}, but the cluster's VPC has {vpc.cidr_block}.", remedy)


def _usable(vpc: aws.ec2.GetVpcResult, subnet: aws.ec2.GetSubnetResult) -> Iterator[Problem]:
    own = aws.ec2.get_route_tables(filters=[{"name": "association.subnet-id", "values": [subnet.id]}]).ids
    routes = aws.ec2.get_route_table(route_table_id=own[0] if own else vpc.main_route_table_id).routes
    default = next((route for route in routes or () if route.cidr_block == "0.0.0.0/0"), None)
    if default is None:
        message = f"{subnet.id} has no route to 0.0.0.0/0, so its nodes could fetch neither images nor the model."
        yield Problem(_KEY, message, "Give a subnet that reaches the internet, such as through a NAT gateway.")
    elif (default.gateway_id or "").startswith("igw-") and not subnet.map_public_ip_on_launch:
        message = f"{subnet.id} routes to an internet gateway but gives nodes no public address."
        yield Problem(_KEY, message, "Give a private subnet with a NAT gateway.")
    if (free := int(subnet.available_ip_address_count)) < _FEWEST_FREE_ADDRESSES:
        message = f"{subnet.id} has {free} free addresses, and each pod takes one."
        yield Problem(_KEY, message, f"Give a subnet with at least {_FEWEST_FREE_ADDRESSES}, and better 128.")
