"""Read-only checks of the account. They let a running stack and a parked one pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pulumi
import pulumi_aws as aws

from dynorig.aws import account, names, quotas, vpc
from dynorig.aws.account import Live, Zones
from dynorig.aws.clock import SHORTEST_USEFUL_RUN, stamp
from dynorig.config.plan import Plan
from dynorig_perf.errors import Problem, RunError

# Only the AWS provider would follow these. The kubeconfig and boto3 would act as someone else.
_OTHER_IDENTITY = (
    *("accessKey", "secretKey", "token", "assumeRole", "assumeRoles", "assumeRoleWithWebIdentity"),
    *("sharedConfigFiles", "sharedCredentialsFiles"),
)


@dataclass(frozen=True)
class Placement:
    """Where the nodes go."""

    zones: Zones
    vpc: vpc.ExistingVpc | None
    system_arch: str
    system_zones: list[str]
    gpu_zones: list[str]
    latest_end: datetime | None
    """When the nodes must leave their Capacity Block."""


def require_one_identity(plan: Plan) -> None:
    """A parked stack passes, because parking is how a stack with these settings turns its GPUs off."""
    config = pulumi.Config("aws")
    given = [key for key in _OTHER_IDENTITY if config.get_secret(key) is not None]
    message = "is followed by Pulumi alone. Kubernetes and the release of the GPUs would use another identity."
    remedy = "Put it in a profile in ~/.aws/config (`role_arn` and `source_profile` for a role), and set aws:profile."
    _reject([Problem(f"aws:{key}", message, remedy) for key in given if not plan.parked])


def preflight(plan: Plan, region: str, live: Live) -> Placement:
    """Raises RunError with every problem that it finds."""
    spec, system_type = names.eks_spec(plan), names.system_instance_type(plan)
    existing, problems = vpc.examine(spec.vpc, region, is_new=live.owner is None) if spec.vpc else (None, [])
    problems += vpc.moved(plan, live.vpc_id) if live.vpc_id else []
    zones = account.zones(plan, existing.subnet_ids if existing else None)
    if existing and len(zones.regional) < 2:
        message = f"EKS needs subnets in two Availability Zones that it supports, and these have {len(zones.regional)}."
        problems.append(Problem("cluster.vpc.subnets", message, "Add a subnet in another zone."))
    elif len(zones.regional) < 2:
        message = f"{region} has fewer than two Availability Zones that EKS supports."
        problems.append(Problem("aws:region", message, "Use another region."))
    if zones.regional and not zones.system:
        message = f"no usable zone of {region} offers {system_type}."
        problems.append(Problem("cluster.systemInstanceType", message, "Set it to another type."))
    system = aws.ec2.get_instance_type(instance_type=system_type) if zones.system else None
    if live.owner is None:
        problems += _version(spec.version)
        if system:
            problems += quotas.quota(plan, region, quotas.STANDARD_QUOTA, system_type, int(system.default_vcpus))
    wanted = spec.zones or [zone for zone in zones.offered if zone in zones.regional + zones.local]
    # A parked stack looks its block up too, so that its system node stays in the block's zone.
    block = _find_block(plan, region, [] if plan.parked else problems)
    wanted = [block.availability_zone_id] if block else wanted
    latest_end = None
    if not plan.parked:
        if block:
            latest_end = datetime.fromisoformat(block.end_date) - timedelta(minutes=plan.hardware.block_margin_minutes)
            problems += _block(plan, block, latest_end, live)
        problems += _zones(plan, region, zones, wanted)
        if live.pool_nodes < plan.hardware.nodes:
            problems += quotas.gpu_quota(plan, region)
    _reject(problems)
    # Every token passes from a worker through the system node, so another zone would add to each latency.
    beside_gpus = [zone for zone in zones.system if zone in wanted] if block or spec.zones else []
    arch = "arm64" if system and "arm64" in system.supported_architectures else "amd64"
    return Placement(zones, existing, arch, (beside_gpus or zones.system)[:2], wanted, latest_end)


def _reject(problems: Sequence[Problem]) -> None:
    if problems:
        raise RunError("\n".join(["The AWS account is not ready, and nothing was changed:", *map(str, problems)]))


def _version(version: str) -> Iterator[Problem]:
    try:
        found = aws.eks.get_cluster_versions(version_status="STANDARD_SUPPORT").cluster_versions
    except Exception as error:  # The SDK raises nothing narrower.
        pulumi.log.warn(f"EKS's versions cannot be read, so cluster.version is not checked: {account.reason(error)}")
        return
    if version not in (supported := sorted(each.cluster_version for each in found)):
        yield Problem("cluster.version", f"{version} is not in standard support.", f"Use {' or '.join(supported)}.")


def _zones(plan: Plan, region: str, zones: Zones, wanted: Sequence[str]) -> Iterator[Problem]:
    hardware = plan.hardware
    if zones.offered:
        offered = ", ".join(zones.offered)
        if strays := [zone for zone in wanted if zone not in zones.offered]:
            message = f"{hardware.instance_type} is not offered in {', '.join(strays)}."
            yield Problem("cluster.zones", message, f"Choose from {offered}.")
        elif not wanted or not set(wanted) <= {*zones.regional, *zones.local}:
            message = f"the {hardware.instance_type} nodes would start in {', '.join(wanted) or offered}."
            yield Problem("cluster.vpc.subnets", message, "Add a subnet there, or change cluster.zones.")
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
    elif (free := int(block.available_instance_count) + len(_own_nodes(plan))) < plan.hardware.nodes:
        message = f"{block_id} has {free} of its nodes free, and the pool needs {plan.hardware.nodes}."
        yield Problem(key, message, "Stop what else runs in it, or lower hardware.nodes.")


def _own_nodes(plan: Plan) -> set[str]:
    ours = {f"tag:{names.CLUSTER_TAG}": [names.cluster_name(plan)]}
    return account.instances({**ours, "instance-type": [plan.hardware.instance_type or ""]})
