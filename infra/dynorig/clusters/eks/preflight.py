"""Read-only checks of the account. They let a running stack and a parked one pass."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from ipaddress import IPv4Network

import pulumi
import pulumi_aws as aws

from dynorig.clusters.eks import account, names
from dynorig.clusters.eks.account import Live, Zones
from dynorig.clusters.eks.names import stamp
from dynorig.clusters.eks.prices import nodes_in_block
from dynorig.clusters.eks.sizing import local_zone_types, system_instance_type
from dynorig.config.plan import Plan
from dynorig_components.aws.network import Network
from dynorig_components.specs.eks import ADDRESSES_PER_NODE, OLDEST_VERSION, EksSpec, VpcSpec
from dynorig_perf.errors import Problem, RunError

SHORTEST_USEFUL_RUN = timedelta(minutes=20)
"""Nodes take about this long to boot and load a model, so none is started with less time left."""

_SUBNETS_KEY = "cluster.vpc.subnets"
_FEWEST_FREE_ADDRESSES = 64
_SHORTEST_SUPPORT = timedelta(days=30)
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

# Only the AWS provider would follow these. The kubeconfig and boto3 would act as someone else.
_OTHER_IDENTITY = (
    *("accessKey", "secretKey", "token", "assumeRole", "assumeRoles", "assumeRoleWithWebIdentity"),
    *("sharedConfigFiles", "sharedCredentialsFiles"),
)

_Route = aws.ec2.outputs.GetRouteTableRouteResult


@dataclass(frozen=True)
class ExistingVpc:
    id: str
    subnet_ids: dict[str, str]
    """By zone id."""
    address_ranges: list[str]
    """The subnets' CIDR ranges."""


@dataclass(frozen=True)
class Placement:
    """Where the nodes go, and which Kubernetes they run."""

    zones: Zones
    vpc: ExistingVpc | None
    system_type: str
    system_arch: str
    system_zones: list[str]
    gpu_zones: list[str]
    latest_end: datetime | None
    """When the nodes must leave their Capacity Block."""
    version: str | None
    """None leaves the choice to EKS."""

    @property
    def in_local_zone(self) -> bool:
        """Whether the system node is in one, as the GPU nodes then are."""
        return bool(set(self.system_zones) & set(self.zones.local))


def require_one_identity(plan: Plan) -> None:
    """A parked stack passes, because parking is how a stack with these settings turns its GPUs off."""
    config = pulumi.Config("aws")
    given = [key for key in _OTHER_IDENTITY if config.get_secret(key) is not None]
    message = "is followed by Pulumi alone. Kubernetes and the release of the GPUs would use another identity."
    remedy = "Put it in a profile in ~/.aws/config (`role_arn` and `source_profile` for a role), and set aws:profile."
    _reject([Problem(f"aws:{key}", message, remedy) for key in given if not plan.parked])


def preflight(plan: Plan, region: str, live: Live) -> Placement:
    """Raises RunError with every problem that it finds."""
    spec = names.eks_spec(plan)
    existing, problems = (
        _existing_vpc(spec.vpc, region, plan.hardware.nodes, is_new=live.owner is None) if spec.vpc else (None, [])
    )
    problems += _moved_vpc(plan, live.vpc_id) if live.vpc_id else []
    zones = account.zones(plan, existing.subnet_ids if existing else None)
    if existing and len(zones.regional) < 2:
        message = f"EKS needs subnets in two Availability Zones that it supports, and these have {len(zones.regional)}."
        problems.append(Problem(_SUBNETS_KEY, message, "Add a subnet in another zone."))
    elif len(zones.regional) < 2:
        message = f"{region} has fewer than two Availability Zones that EKS supports."
        problems.append(Problem("aws:region", message, "Use another region."))
    version = _version(spec, live, problems)
    wanted = spec.zones or [zone for zone in zones.offered if zone in zones.regional + zones.local]
    # A parked stack looks its block up too, so that its system node stays in the block's zone.
    block = _find_block(plan, region, [] if plan.parked else problems)
    wanted = [block.availability_zone_id] if block else wanted
    # Nothing may keep a stack from parking, so its system node then falls back to the region.
    is_parking = plan.parked and live.owner is not None
    local = _system_node_in_local_zone(plan, region, zones, wanted, [] if is_parking else problems)
    system_type, system_zones = local or _system_node_in_region(plan, zones, wanted if block or spec.zones else [])
    if zones.regional and not system_zones:
        message = f"no usable zone of {region} offers {system_type}."
        problems.append(Problem("cluster.systemInstanceType", message, "Set it to another type."))
    system = aws.ec2.get_instance_type(instance_type=system_type) if system_zones else None
    if live.owner is None and system:
        problems += _quota(plan, region, _STANDARD_QUOTA, system_type, int(system.default_vcpus))
    latest_end = None
    if not plan.parked:
        if block:
            latest_end = datetime.fromisoformat(block.end_date) - timedelta(minutes=plan.hardware.block_margin_minutes)
            problems += _block(plan, block, latest_end, live)
        problems += _ami(spec, version)
        problems += _zones(plan, region, zones, wanted)
        if live.pool_nodes < plan.hardware.nodes:
            problems += _gpu_quota(plan, region)
        if plan.needs_efa and existing:
            problems += _public_subnets(existing, wanted)
        elif names.needs_nat_gateway(plan):
            problems += _address_quota(plan, region)
    _reject(problems)
    arch = "arm64" if system and "arm64" in system.supported_architectures else "amd64"
    return Placement(zones, existing, system_type, arch, system_zones, wanted, latest_end, version)


def _system_node_in_region(plan: Plan, zones: Zones, gpu_zones: Sequence[str]) -> tuple[str, list[str]]:
    """Its type and zones. Every token passes through it, so it joins the GPUs if their zones have been chosen."""
    kind = system_instance_type(plan)
    usable = sorted(account.offering(kind) & set(zones.regional))
    return kind, ([zone for zone in usable if zone in gpu_zones] or usable)[:2]


def _system_node_in_local_zone(
    plan: Plan, region: str, zones: Zones, gpu_zones: Sequence[str], problems: list[Problem]
) -> tuple[str, list[str]] | None:
    """Its type and zone, if the GPUs are in a Local Zone. That can be tens of milliseconds from any other zone."""
    zone = next((each for each in gpu_zones if each in zones.local), None)
    if zone is None:
        return None
    harm = "From another zone, the frontend and AIPerf would add the distance to every latency."
    if len(set(gpu_zones)) > 1:
        message = f"the GPU nodes could start in {' or '.join(gpu_zones)}, and {zone} is a Local Zone. {harm}"
        problems.append(Problem("cluster.zones", message, "Name that zone alone, or only Availability Zones."))
        return None
    kinds = local_zone_types(plan)
    if kind := next((each for each in kinds if zone in account.offering(each)), None):
        return kind, [zone]
    problems.append(
        Problem(
            "cluster.systemInstanceType",
            f"the GPUs' Local Zone {zone} does not offer {' or '.join(kinds)} for the system node. {harm}",
            f"Set it to an {plan.hardware.arch} type from `aws ec2 describe-instance-type-offerings --region {region} "
            f"--location-type availability-zone-id --filters Name=location,Values={zone}`.",
        )
    )
    return None


def _reject(problems: Sequence[Problem]) -> None:
    if problems:
        raise RunError("\n".join(["The AWS account is not ready, and nothing was changed:", *map(str, problems)]))


def _version(spec: EksSpec, live: Live, problems: list[Problem]) -> str | None:
    """The cluster's Kubernetes version. Only `cluster.version` changes that of a running cluster."""
    if live.owner is not None:
        return spec.version or live.version
    given = spec.version or spec.ami_version
    try:
        found = aws.eks.get_cluster_versions(version_status="STANDARD_SUPPORT").cluster_versions
    except Exception as error:  # The SDK raises nothing narrower.
        pulumi.log.warn(f"EKS's versions cannot be read, so cluster.version is not checked: {account.reason(error)}")
        return given
    ends = {each.cluster_version: each.end_of_standard_support_date for each in found}
    if given and given not in ends:
        key = "cluster.version" if spec.version else "cluster.amiRelease"
        problems.append(Problem(key, f"{given} is not in standard support.", f"Use {' or '.join(sorted(ends))}."))
    # The oldest is the likeliest to suit the charts. EKS upgrades a cluster by itself when its support ends.
    needed_until = datetime.now(UTC) + _SHORTEST_SUPPORT
    lasting = [version for version, end in ends.items() if not end or datetime.fromisoformat(end) > needed_until]
    return given or min((version for version in lasting if version >= OLDEST_VERSION), default=None)


def _ami(spec: EksSpec, version: str | None) -> Iterator[Problem]:
    if version and spec.ami_version not in (None, version):
        message = f"{spec.ami_release} is not a release for the cluster's Kubernetes {version}."
        yield Problem("cluster.amiRelease", message, "Pick one at github.com/awslabs/amazon-eks-ami/releases.")


def _zones(plan: Plan, region: str, zones: Zones, wanted: Sequence[str]) -> Iterator[Problem]:
    hardware = plan.hardware
    if zones.offered:
        offered = ", ".join(zones.offered)
        if strays := [zone for zone in wanted if zone not in zones.offered]:
            message = f"{hardware.instance_type} is not offered in {', '.join(strays)}."
            yield Problem("cluster.zones", message, f"Choose from {offered}.")
        elif not wanted or not set(wanted) <= {*zones.regional, *zones.local}:
            message = f"the {hardware.instance_type} nodes would start in {', '.join(wanted) or offered}."
            yield Problem(_SUBNETS_KEY, message, "Add a subnet there, or change cluster.zones.")
        return
    others = ", ".join(name for name in hardware.regions if name != region)
    remedy = f"Use another region{f': {others}' if others else ''}."
    if hardware.zone_group and hardware.zone_group.startswith(region):
        remedy = (
            f"Opt in to its Local Zone: `aws ec2 modify-availability-zone-group --region {region} "
            f"--group-name {hardware.zone_group} --opt-in-status opted-in`."
        )
    yield Problem("aws:region", f"no zone of {region} offers {hardware.instance_type} to this account.", remedy)


def _find_block(plan: Plan, region: str, problems: list[Problem]) -> aws.ec2.GetCapacityBlockReservationResult | None:
    block_id, instance_type = names.eks_spec(plan).reservation_id, plan.hardware.instance_type or ""
    if names.purchase(plan) != "capacity-block" or not block_id:
        return None
    try:
        return aws.ec2.get_capacity_block_reservation(
            id=block_id, filters=[{"name": "instance-type", "values": [instance_type]}]
        )
    except Exception as error:  # The SDK raises nothing narrower.
        message = f"{block_id} is not a Capacity Block of {instance_type} in {region} ({account.reason(error)})."
        remedy = f"Find its id with `aws ec2 describe-capacity-reservations --region {region}`."
        problems.append(Problem("cluster.reservationId", message, remedy))
        return None


def _block(
    plan: Plan, block: aws.ec2.GetCapacityBlockReservationResult, latest_end: datetime, live: Live
) -> Iterator[Problem]:
    key, block_id = "cluster.reservationId", names.eks_spec(plan).reservation_id
    needed = timedelta() if live.pool_nodes else SHORTEST_USEFUL_RUN
    if block.state in ("scheduled", "payment-pending"):
        remedy = "Run again then. With `parked: true` the cluster and the model can be made ready before."
        yield Problem(key, f"{block_id} is {block.state} and starts at {block.start_date}.", remedy)
    elif block.state != "active":
        message = f"{block_id} is {block.state}; its end is {block.end_date}."
        yield Problem(key, message, "Set the id of an active block.")
    elif latest_end <= datetime.now(UTC) + needed:
        message = f"{block_id} ends at {block.end_date}, and its nodes must be off by {stamp(latest_end)}."
        yield Problem(key, message, "Extend the block, or set the id of another.")
    elif (free := _free_nodes(plan, block)) < plan.hardware.nodes:
        message = f"{block_id} has {free} of its nodes free, and the pool needs {plan.hardware.nodes}."
        yield Problem(key, message, "Stop what else runs in it, or lower hardware.nodes.")
    elif not live.pool_nodes:
        yield from _block_size(plan, int(block.instance_count or 0))


def _block_size(plan: Plan, bought: int) -> Iterator[Problem]:
    """An UltraServer is paid for whole, so its size sets the price of every result."""
    hardware = plan.hardware
    if hardware.block_nodes > 1 and not hardware.hourly_usd and bought > (priced := nodes_in_block(hardware)):
        message = f"the block has {bought} nodes, and results would state the price of {priced}."
        yield Problem("hardware.blockNodes", message, f"Set it to {bought}.")


def _free_nodes(plan: Plan, block: aws.ec2.GetCapacityBlockReservationResult) -> int:
    """The stack's own nodes count as free."""
    ours = account.own_instances(plan, {"instance-type": [plan.hardware.instance_type or ""]})
    return int(block.available_instance_count) + len(ours)


def _gpu_quota(plan: Plan, region: str) -> Iterator[Problem]:
    """A reservation or a block counted against its quota when it was bought."""
    hardware, purchase = plan.hardware, names.purchase(plan)
    code = {"on-demand": hardware.on_demand_quota, "spot": hardware.spot_quota}.get(purchase)
    if code and (kind := hardware.instance_type):
        yield from _quota(plan, region, code, kind, hardware.cpus * hardware.nodes, spot=purchase == "spot")


def _quota(
    plan: Plan, region: str, code: str, instance_type: str, vcpus: int, *, spot: bool = False
) -> Iterator[Problem]:
    if (limit := _limit(code)) is None:
        return
    used = account.vcpus_of_others(plan, _QUOTA_FAMILIES.get(code, re.escape(instance_type[0])), spot=spot)
    if used + vcpus > limit:
        yield Problem(
            f"EC2 quota {code}",
            f"allows {limit} vCPUs in {region}, other instances use {used}, and {instance_type} needs {vcpus}.",
            _ask_for_more(region, code, used + vcpus),
        )


def _address_quota(plan: Plan, region: str) -> Iterator[Problem]:
    """The NAT gateway is created only after the cluster and the download, which is late to learn of this."""
    if aws.ec2.get_eips(tags={names.CLUSTER_TAG: names.cluster_name(plan)}).allocation_ids:
        return
    used = len(aws.ec2.get_eips().allocation_ids or ())
    if (limit := _limit(_ADDRESS_QUOTA)) is not None and used >= limit:
        message = (
            f"allows {limit} Elastic IP addresses in {region}, {used} are in use, and EFA's NAT gateway needs one."
        )
        yield Problem(f"EC2 quota {_ADDRESS_QUOTA}", message, _ask_for_more(region, _ADDRESS_QUOTA, used + 1))


def _limit(code: str) -> int | None:
    try:
        return int(aws.servicequotas.get_service_quota(service_code="ec2", quota_code=code).value)
    except Exception as error:  # The SDK raises nothing narrower.
        pulumi.log.warn(f"The EC2 quota {code} cannot be read, so it is not checked: {account.reason(error)}")
        return None


def _ask_for_more(region: str, code: str, value: int) -> str:
    return (
        f"Ask for more: `aws service-quotas request-service-quota-increase --region {region} "
        f"--service-code ec2 --quota-code {code} --desired-value {value}`."
    )


def _existing_vpc(spec: VpcSpec, region: str, nodes: int, *, is_new: bool) -> tuple[ExistingVpc | None, list[Problem]]:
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
            problems.append(Problem(_SUBNETS_KEY, message, "Give one subnet for each zone."))
        elif is_new:
            problems += _subnet(vpc, subnet, nodes)
    problems += _dns(spec.id, vpc) if is_new else []
    return ExistingVpc(spec.id, by_zone, sorted(subnet.cidr_block for subnet in subnets)), problems


def _dns(vpc_id: str, vpc: aws.ec2.GetVpcResult) -> Iterator[Problem]:
    """The names of the cluster's private endpoint and of the file system exist only in the VPC's own resolver."""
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


def _moved_vpc(plan: Plan, live_vpc_id: str) -> Iterator[Problem]:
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


def _routes(vpc: aws.ec2.GetVpcResult, subnet_id: str) -> tuple[str, Sequence[_Route]]:
    """The id of the subnet's route table, and its routes."""
    own = aws.ec2.get_route_tables(filters=[{"name": "association.subnet-id", "values": [subnet_id]}]).ids
    table = own[0] if own else vpc.main_route_table_id
    return table, aws.ec2.get_route_table(route_table_id=table).routes or []


def _public_subnets(existing: ExistingVpc, gpu_zones: Sequence[str]) -> Iterator[Problem]:
    """A node with EFAs would bill there, and never join."""
    vpc = aws.ec2.get_vpc(id=existing.id)
    for subnet in (subnet for zone, subnet in existing.subnet_ids.items() if zone in gpu_zones):
        _, routes = _routes(vpc, subnet)
        if any(each.cidr_block == "0.0.0.0/0" and (each.gateway_id or "").startswith("igw-") for each in routes):
            message = f"{subnet} routes to an internet gateway, and EC2 gives a node with EFAs no public address."
            remedy = "Give a private subnet with a NAT gateway, or set serving.transport to tcp."
            yield Problem(_SUBNETS_KEY, message, remedy)


def _subnet(vpc: aws.ec2.GetVpcResult, subnet: aws.ec2.GetSubnetResult, nodes: int) -> Iterator[Problem]:
    table, routes = _routes(vpc, subnet.id)
    default = next((route for route in routes if route.cidr_block == "0.0.0.0/0"), None)
    if default is None:
        message = f"{subnet.id} has no route to 0.0.0.0/0, so its nodes could fetch neither images nor the model."
        yield Problem(_SUBNETS_KEY, message, "Give a subnet that reaches the internet, such as through a NAT gateway.")
    elif _is_blackhole(table, default, alone=len(routes) == 1):
        message = f"{subnet.id} routes 0.0.0.0/0 to something that is gone: the route in {table} is a blackhole."
        yield Problem(_SUBNETS_KEY, message, "Ask the VPC's owner to repair it, or give another subnet.")
    elif (default.gateway_id or "").startswith("igw-") and not subnet.map_public_ip_on_launch:
        message = f"{subnet.id} routes to an internet gateway but gives nodes no public address."
        yield Problem(_SUBNETS_KEY, message, "Give a private subnet with a NAT gateway.")
    needed = max(_FEWEST_FREE_ADDRESSES, ADDRESSES_PER_NODE * (nodes + 2))
    if (free := int(subnet.available_ip_address_count)) < needed:
        message = f"{subnet.id} has {free} free addresses, and each node takes about {ADDRESSES_PER_NODE}."
        yield Problem(_SUBNETS_KEY, message, f"Give a subnet with at least {needed}.")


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
