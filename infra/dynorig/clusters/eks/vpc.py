"""The pre-flight's checks of the VPC: whether nodes can run in the user's own, and that the cluster keeps its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Network

import pulumi
import pulumi_aws as aws

from dynorig.clusters.eks import account, names
from dynorig.config.plan import Plan
from dynorig_components.aws.network import Network
from dynorig_components.specs.eks import ADDRESSES_PER_NODE, VpcSpec
from dynorig_perf.errors import Problem

SUBNETS_KEY = "cluster.vpc.subnets"

_FEWEST_FREE_ADDRESSES = 64
_Route = aws.ec2.outputs.GetRouteTableRouteResult


@dataclass(frozen=True)
class ExistingVpc:
    id: str
    subnet_ids: dict[str, str]
    """By zone id."""


def read_existing_vpc(
    spec: VpcSpec, region: str, nodes: int, *, is_new: bool
) -> tuple[ExistingVpc | None, list[Problem]]:
    """Returns the user's VPC, if it exists, and its problems.

    `is_new` means that no cluster runs in the VPC yet. One that does must stay updatable whatever has changed.
    """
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
            problems.append(Problem(SUBNETS_KEY, message, "Give one subnet for each zone."))
        elif is_new:
            problems += _subnet(vpc, subnet, nodes)
    problems += _dns(spec.id, vpc) if is_new else []
    return ExistingVpc(spec.id, by_zone), problems


def moved_vpc_problems(plan: Plan, live_vpc_id: str) -> Iterator[Problem]:
    """Reports a change of VPC or range. EKS cannot move a cluster, and an update would replace the network first."""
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


def public_subnet_problems(existing: ExistingVpc, gpu_zones: Sequence[str]) -> Iterator[Problem]:
    """Reports the GPUs' public subnets, in which a node with EFAs would bill and never join."""
    vpc = aws.ec2.get_vpc(id=existing.id)
    for subnet in (subnet for zone, subnet in existing.subnet_ids.items() if zone in gpu_zones):
        _, routes = _routes(vpc, subnet)
        if any(each.cidr_block == "0.0.0.0/0" and (each.gateway_id or "").startswith("igw-") for each in routes):
            message = f"{subnet} routes to an internet gateway, and EC2 gives a node with EFAs no public address."
            remedy = "Give a private subnet with a NAT gateway, or set serving.transport to tcp."
            yield Problem(SUBNETS_KEY, message, remedy)


def _dns(vpc_id: str, vpc: aws.ec2.GetVpcResult) -> Iterator[Problem]:
    """Checks for the VPC's own resolver, which alone knows the cluster's private endpoint and the file system."""
    key, harm = "cluster.vpc.id", "or nodes find neither EKS nor EFS"
    if not (vpc.enable_dns_support and vpc.enable_dns_hostnames):
        message = f"{vpc_id} needs both DNS resolution and DNS hostnames, {harm}."
        yield Problem(key, message, "Ask its owner to turn both on, or use another VPC.")
    if not (vpc.dhcp_options_id or "").startswith("dopt-"):
        return
    try:
        servers = aws.ec2.get_vpc_dhcp_options(dhcp_options_id=vpc.dhcp_options_id).domain_name_servers
    except Exception as error:  # The SDK raises nothing narrower.
        pulumi.log.warn(f"The DNS servers of {vpc_id} cannot be read, so they are not checked: {account.reason(error)}")
        return
    if servers and not {"AmazonProvidedDNS", "169.254.169.253", str(IPv4Network(vpc.cidr_block)[2])} & set(servers):
        message = f"{vpc_id} uses the DNS servers {', '.join(servers)}. It needs AmazonProvidedDNS, {harm}."
        yield Problem(key, message, f"Ask its owner to add that to {vpc.dhcp_options_id}, or use another VPC.")


def _routes(vpc: aws.ec2.GetVpcResult, subnet_id: str) -> tuple[str, Sequence[_Route]]:
    """The id of the subnet's route table, and its routes."""
    own = aws.ec2.get_route_tables(filters=[{"name": "association.subnet-id", "values": [subnet_id]}]).ids
    table = own[0] if own else vpc.main_route_table_id
    return table, aws.ec2.get_route_table(route_table_id=table).routes or []


def _subnet(vpc: aws.ec2.GetVpcResult, subnet: aws.ec2.GetSubnetResult, nodes: int) -> Iterator[Problem]:
    table, routes = _routes(vpc, subnet.id)
    default = next((route for route in routes if route.cidr_block == "0.0.0.0/0"), None)
    if default is None:
        message = f"{subnet.id} has no route to 0.0.0.0/0, so its nodes could fetch neither images nor the model."
        yield Problem(SUBNETS_KEY, message, "Give a subnet that reaches the internet, such as through a NAT gateway.")
    elif _is_blackhole(table, default, alone=len(routes) == 1):
        message = f"{subnet.id} routes 0.0.0.0/0 to something that is gone: the route in {table} is a blackhole."
        yield Problem(SUBNETS_KEY, message, "Ask the VPC's owner to repair it, or give another subnet.")
    elif (default.gateway_id or "").startswith("igw-") and not subnet.map_public_ip_on_launch:
        message = f"{subnet.id} routes to an internet gateway but gives nodes no public address."
        yield Problem(SUBNETS_KEY, message, "Give a private subnet with a NAT gateway.")
    needed = max(_FEWEST_FREE_ADDRESSES, ADDRESSES_PER_NODE * (nodes + 2))
    if (free := int(subnet.available_ip_address_count)) < needed:
        message = f"{subnet.id} has {free} free addresses, and each node takes about {ADDRESSES_PER_NODE}."
        yield Problem(SUBNETS_KEY, message, f"Give a subnet with at least {needed}.")


def _is_blackhole(table: str, route: _Route, *, alone: bool) -> bool:
    """The provider shows no route's state, and EC2's filter tells only that some route of the table is a blackhole."""
    if table not in aws.ec2.get_route_tables(filters=[{"name": "route.state", "values": ["blackhole"]}]).ids:
        return False
    if alone:
        return True
    if route.nat_gateway_id:
        usable: list[aws.ec2.GetNatGatewaysFilterArgsDict] = [{"name": "state", "values": ["available"]}]
        return route.nat_gateway_id not in aws.ec2.get_nat_gateways(filters=usable).ids
    pulumi.log.warn(f"A route in {table} is a blackhole. If it is the one to 0.0.0.0/0, no node will join.")
    return False
