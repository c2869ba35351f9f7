"""Decides where the nodes go, with read-only checks of the account that let a running or parked stack pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pulumi
import pulumi_aws as aws

from dynorig.clusters.eks import account, names
from dynorig.clusters.eks.account import ClusterSnapshot, Zones
from dynorig.clusters.eks.names import stamp
from dynorig.clusters.eks.prices import nodes_in_block
from dynorig.clusters.eks.sizing import local_zone_types, system_instance_type
from dynorig.clusters.eks.vpc import (
    SUBNETS_KEY,
    ExistingVpc,
    moved_vpc_problems,
    public_subnet_problems,
    read_existing_vpc,
)
from dynorig.config.plan import Plan
from dynorig_components.specs.eks import OLDEST_VERSION, EksSpec
from dynorig_perf.errors import Problem, RunError

SHORTEST_USEFUL_RUN = timedelta(minutes=20)
"""Nodes take about this long to boot and load a model, so none is started with less time left."""

_SHORTEST_SUPPORT = timedelta(days=30)

# Only the AWS provider would follow these. The kubeconfig and boto3 would act as someone else.
_OTHER_IDENTITY = (
    *("accessKey", "secretKey", "token", "assumeRole", "assumeRoles", "assumeRoleWithWebIdentity"),
    *("sharedConfigFiles", "sharedCredentialsFiles"),
)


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
    """Rejects credentials that only Pulumi would use. A parked stack passes, so that it can turn its GPUs off."""
    config = pulumi.Config("aws")
    given = [key for key in _OTHER_IDENTITY if config.get_secret(key) is not None]
    message = "is followed by Pulumi alone. Kubernetes and the release of the GPUs would use another identity."
    remedy = "Put it in a profile in ~/.aws/config (`role_arn` and `source_profile` for a role), and set aws:profile."
    _reject([Problem(f"aws:{key}", message, remedy) for key in given if not plan.parked])


def preflight(plan: Plan, region: str, live: ClusterSnapshot) -> Placement:
    """Returns where the nodes go, or raises RunError with every problem that it finds."""
    spec = names.eks_spec(plan)
    existing, problems = (
        read_existing_vpc(spec.vpc, region, plan.hardware.nodes, is_new=live.owner is None) if spec.vpc else (None, [])
    )
    problems += moved_vpc_problems(plan, live.vpc_id) if live.vpc_id else []
    zones = account.zones(plan, existing.subnet_ids if existing else None)
    if existing and len(zones.regional) < 2:
        message = f"EKS needs subnets in two Availability Zones that it supports, and these have {len(zones.regional)}."
        problems.append(Problem(SUBNETS_KEY, message, "Add a subnet in another zone."))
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
        problems += account.system_quota_problems(plan, region, system_type, int(system.default_vcpus))
    latest_end = None
    if not plan.parked:
        if block:
            latest_end = datetime.fromisoformat(block.end_date) - timedelta(minutes=plan.hardware.block_margin_minutes)
            problems += _block(plan, block, latest_end, live)
        problems += _ami(spec, version)
        problems += _zones(plan, region, zones, wanted)
        if live.pool_nodes < plan.hardware.nodes:
            problems += account.gpu_quota_problems(plan, region)
        if plan.needs_efa and existing:
            problems += public_subnet_problems(existing, wanted)
        elif names.needs_nat_gateway(plan):
            problems += account.address_quota_problems(plan, region)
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


def _version(spec: EksSpec, live: ClusterSnapshot, problems: list[Problem]) -> str | None:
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
            yield Problem(SUBNETS_KEY, message, "Add a subnet there, or change cluster.zones.")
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
    plan: Plan, block: aws.ec2.GetCapacityBlockReservationResult, latest_end: datetime, live: ClusterSnapshot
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
    """Reports a block that is larger than its price assumes. An UltraServer is paid for whole."""
    hardware = plan.hardware
    if hardware.block_nodes > 1 and not hardware.hourly_usd and bought > (priced := nodes_in_block(hardware)):
        message = f"the block has {bought} nodes, and results would state the price of {priced}."
        yield Problem("hardware.blockNodes", message, f"Set it to {bought}.")


def _free_nodes(plan: Plan, block: aws.ec2.GetCapacityBlockReservationResult) -> int:
    """Counts the block's free nodes, and the stack's own among them."""
    ours = account.own_instances(plan, {"instance-type": [plan.hardware.instance_type or ""]})
    return int(block.available_instance_count) + len(ours)
