"""Read-only checks of the account. They let a running stack and a parked one pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pulumi
import pulumi_aws as aws

from dynorig.aws import account, names
from dynorig.aws.account import Live, Zones
from dynorig.aws.clock import SHORTEST_USEFUL_RUN, stamp
from dynorig.config.plan import Plan
from dynorig_perf.errors import Problem, RunError

_STANDARD_QUOTA = "L-1216C47A"


@dataclass(frozen=True)
class Placement:
    """Where the nodes go."""

    system_arch: str
    gpu_zones: list[str]
    latest_end: datetime | None
    """When the nodes must leave their Capacity Block."""


def preflight(plan: Plan, region: str, zones: Zones, live: Live) -> Placement:
    """Raises RunError with every refusal."""
    system_type = names.system_instance_type(plan)
    if not zones.system:
        raise RunError(f"No zone of {region} offers {system_type}. Set cluster.systemInstanceType to another type.")
    system = aws.ec2.get_instance_type(instance_type=system_type)
    problems: list[Problem] = []
    if live.owner is None:
        problems += _quota(plan, region, _STANDARD_QUOTA, system_type, int(system.default_vcpus), rivals=system_type)
    wanted = names.eks_spec(plan).zones or [zone for zone in zones.offered if zone in zones.regional + zones.local]
    latest_end = None
    if not plan.parked:
        if block := _find_block(plan, region, problems):
            wanted = [block.availability_zone_id]
            latest_end = datetime.fromisoformat(block.end_date) - timedelta(minutes=plan.hardware.block_margin_minutes)
            problems += _block(plan, block, latest_end, live)
        problems += _zones(plan, region, zones, wanted)
        if live.pool_nodes < plan.hardware.nodes:
            problems += _gpu_quota(plan, region)
    if problems:
        raise RunError("\n".join(["The AWS account is not ready, and nothing was changed:", *map(str, problems)]))
    return Placement("arm64" if "arm64" in system.supported_architectures else "amd64", wanted, latest_end)


def _zones(plan: Plan, region: str, zones: Zones, wanted: Sequence[str]) -> Iterator[Problem]:
    hardware = plan.hardware
    if zones.offered:
        if strays := [zone for zone in wanted if zone not in zones.offered]:
            message = f"{hardware.instance_type} is not offered in {', '.join(strays)}."
            yield Problem("cluster.zones", message, f"Choose from {', '.join(zones.offered)}.")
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


def _gpu_quota(plan: Plan, region: str) -> Iterator[Problem]:
    """A reservation or a block counted against its quota when it was bought."""
    hardware, purchase = plan.hardware, names.purchase(plan)
    code = {"on-demand": hardware.on_demand_quota, "spot": hardware.spot_quota}.get(purchase)
    if code and (kind := hardware.instance_type):
        vcpus = hardware.cpus * hardware.nodes
        yield from _quota(plan, region, code, kind, vcpus, rivals=f"{kind[0]}*", spot=purchase == "spot")


def _quota(
    plan: Plan, region: str, code: str, instance_type: str, vcpus: int, *, rivals: str, spot: bool = False
) -> Iterator[Problem]:
    try:
        limit = int(aws.servicequotas.get_service_quota(service_code="ec2", quota_code=code).value)
    except Exception as error:  # The SDK raises nothing narrower.
        pulumi.log.warn(f"The EC2 quota {code} cannot be read, so it is not checked: {account.reason(error)}")
        return
    used = _vcpus_of_others(plan, rivals, spot=spot)
    if used + vcpus > limit:
        yield Problem(
            f"EC2 quota {code}",
            f"allows {limit} vCPUs in {region}, other instances use {used}, and {instance_type} needs {vcpus}.",
            f"Ask for more: `aws service-quotas request-service-quota-increase --region {region} "
            f"--service-code ec2 --quota-code {code} --desired-value {used + vcpus}`.",
        )


def _vcpus_of_others(plan: Plan, pattern: str, *, spot: bool) -> int:
    counted = _instances({"instance-type": [pattern], **({"instance-lifecycle": ["spot"]} if spot else {})})
    if counted and not spot:
        counted -= _instances({"instance-type": [pattern], "instance-lifecycle": ["spot", "capacity-block"]})
    if counted:
        counted -= _instances({f"tag:{names.CLUSTER_TAG}": [names.cluster_name(plan)]})
    if not counted:
        return 0
    # The provider lists instances by id alone, so they are counted type by type.
    kinds = aws.ec2.get_instance_types(filters=[{"name": "instance-type", "values": [pattern]}]).instance_types
    counts = {kind: len(counted & _instances({"instance-type": [kind]})) for kind in kinds}
    return sum(n * int(aws.ec2.get_instance_type(instance_type=kind).default_vcpus) for kind, n in counts.items() if n)


def _own_nodes(plan: Plan) -> set[str]:
    ours = {f"tag:{names.CLUSTER_TAG}": [names.cluster_name(plan)]}
    return _instances({**ours, "instance-type": [plan.hardware.instance_type or ""]})


def _instances(filters: dict[str, list[str]]) -> set[str]:
    found = aws.ec2.get_instances(
        instance_state_names=["pending", "running"],
        filters=[aws.ec2.GetInstancesFilterArgs(name=name, values=values) for name, values in filters.items()],
    )
    return set(found.ids or ())
