"""What the commands do through AWS's own APIs. None needs the stack's state or the Kubernetes API."""

import re
import time
from collections.abc import Callable

from botocore.exceptions import ClientError

from dynorig.aws import names
from dynorig.aws.address import Address
from dynorig.aws.billing import Billing
from dynorig.aws.leaks import find_leaks
from dynorig.aws.prices import known_hardware, pool_price
from dynorig.aws.session import Aws, connect, error_code
from dynorig.config.plan import Plan
from dynorig_components.specs.hardware import Purchase
from dynorig_perf.errors import RunError

_PURCHASES: dict[str, Purchase] = {"SPOT": "spot", "CAPACITY_BLOCK": "capacity-block"}
_PAUSE_SECONDS = 5
_SCALE_ATTEMPTS = 12
_DELETE_ATTEMPTS = 120
_PASSING_ERRORS = {"ResourceInUse", "Throttling", "TooManyRequests", "ServiceUnavailable", "Server"}
_SHORTAGE = re.compile(
    "InsufficientInstanceCapacity|UnfulfillableCapacity|ReservationCapacityExceeded|InsufficientCapacity"
    "|do not have sufficient|no Spot capacity"
)
_QUOTA = re.compile("VcpuLimitExceeded|InstanceLimitExceeded|MaxSpotInstanceCountExceeded")


def check_owner(address: Address) -> None:
    with connect(address, "The cluster's owner cannot be checked") as aws:
        aws.own_cluster()


def release_gpus(address: Address, progress: Callable[[str], None]) -> bool:
    """Scales the pool to zero, or deletes it if EKS will not scale it. False if there is no pool.

    It returns once EKS has accepted the request. The nodes then drain.
    """
    with connect(address, "The GPUs may still be on, as the pool could not be released") as aws:
        if aws.own_cluster() is None or (pool := aws.pool()) is None:
            return False
        target = {"clusterName": aws.cluster, "nodegroupName": names.GPU_POOL}
        if pool["status"] == "DELETING" or pool["scalingConfig"]["desiredSize"] == 0:
            return True
        eks, zero = aws.client("eks"), {"minSize": 0, "desiredSize": 0}
        if pool["status"] not in ("CREATING", "CREATE_FAILED", "DELETE_FAILED"):
            progress(f"Scaling the GPU pool of {aws.cluster} to zero")
            if not _refusal(lambda: eks.update_nodegroup_config(**target, scalingConfig=zero), _SCALE_ATTEMPTS):
                return True
        progress(f"EKS does not scale the GPU pool of {aws.cluster} in its present state. Deleting it")
        if refusal := _refusal(lambda: eks.delete_nodegroup(**target), _DELETE_ATTEMPTS):
            raise RunError(
                f"The GPUs may still be on: EKS would not release the pool. {refusal}\n"
                f"Try again, or run `{_delete_command(aws.cluster, aws.region)}`."
            )
        return True


def _refusal(call: Callable[[], object], attempts: int) -> ClientError | None:
    """Repeats a call while EKS is busy. None once it is accepted, or the pool is gone."""
    for remaining in reversed(range(attempts)):
        try:
            call()
        except ClientError as error:
            if error_code(error) == "ResourceNotFound":
                break
            if error_code(error) not in _PASSING_ERRORS or not remaining:
                return error
            time.sleep(_PAUSE_SECONDS)
        else:
            break
    return None


def status(address: Address, plan: Plan | None) -> Billing:
    with connect(address, "What is billing cannot be read") as aws:
        cluster = aws.own_cluster()
        pool = (aws.pool() if cluster else None) or {}
        nodes = aws.instances(names.GPU_POOL)
        wanted = pool["scalingConfig"]["desiredSize"] if pool and pool["status"] != "DELETING" else 0
        schedule = aws.find("scheduler", "get_schedule", Name=f"{aws.cluster}-deadline") or {}
        planned = plan.hardware.instance_type if plan else None
        instance_type = nodes[0]["InstanceType"] if nodes else next(iter(pool.get("instanceTypes") or []), planned)
        hardware = plan.hardware if plan and instance_type == planned else known_hardware(instance_type)
        purchase = names.purchase(plan) if plan else _PURCHASES.get(pool.get("capacityType", ""), "on-demand")
        price = (
            pool_price(hardware.model_copy(update={"nodes": max(len(nodes), wanted)}), purchase) if hardware else None
        )
        return Billing(
            stack=address.stack,
            cluster=aws.cluster,
            region=aws.region,
            cluster_since=cluster["createdAt"] if cluster else None,
            pool_status=pool.get("status"),
            nodes_wanted=wanted,
            nodes_running=len(nodes),
            instance_type=instance_type,
            since=min((node["LaunchTime"] for node in nodes), default=None),
            until=schedule.get("StartDate") if schedule.get("State") == "ENABLED" else None,
            price=price,
            prepaid=purchase in ("reservation", "capacity-block"),
        )


def leftovers(address: Address) -> list[str]:
    """What still carries the stack's tag or is in its VPC, one line each."""
    with connect(address, "The check for leftovers failed") as aws:
        aws.own_cluster()
        return list(dict.fromkeys(find_leaks(aws)))


def explain_failure(address: Address, plan: Plan | None, text: str) -> str | None:
    """The cause and the next step for a failure that AWS reported in `text`. Call it before the pool is released."""
    cluster = address.cluster
    if plan and _SHORTAGE.search(text):
        return _shortage(address, plan, text)
    if plan and _QUOTA.search(text):
        return (
            f"An EC2 vCPU quota is too low for {plan.hardware.nodes} x {plan.hardware.instance_type} "
            f"({plan.hardware.nodes * plan.hardware.cpus} vCPUs) beside what else runs. "
            f"Raise it in the Service Quotas console. {_started_nodes(address, plan)}"
        )
    if "NodeGroup already exists" in text or "Cluster has nodegroups attached" in text:
        return (
            "An interrupted run left a node group that the stack's state does not hold. "
            f"`aws eks list-nodegroups --cluster-name {cluster}` names it. "
            f"Delete it, as with `{_delete_command(cluster, address.region)}`, and try again."
        )
    if "Cluster already exists" in text:
        return (
            f"The cluster {cluster} is not in the stack's state. If a run of yours left it, delete it with "
            f"`aws eks delete-cluster --name {cluster}`. If it is someone else's, set cluster.name."
        )
    if "DependencyViolation" in text:
        return "Something that Kubernetes made is still in the VPC. Delete it, and try again."
    return None


def _shortage(address: Address, plan: Plan, text: str) -> str:
    # EC2's message goes on to name the zones that might have capacity.
    named = re.search(r"Availability Zone you requested \(([\w-]+)\)", text)
    elsewhere = re.search(r"choosing ((?:[a-z]+-[a-z]+-\d[a-z](?:, )?)+)", text)
    zones = named[1] if named else ", ".join(names.eks_spec(plan).zones) or f"any zone of {plan.region or 'the region'}"
    system_type = names.system_instance_type(plan)
    if system_type in text:
        return f"AWS has no {system_type} free in {zones}. Try again, or set cluster.systemInstanceType."
    return (
        f"AWS has no {plan.hardware.instance_type} free in {zones}. {_started_nodes(address, plan)}\n"
        f"The cluster and the downloaded model are unharmed. Try again later, set cluster.zones to other zone ids"
        f"{f' (EC2 suggests {elsewhere[1]})' if elsewhere else ''}, or get a Capacity Block and set "
        "cluster.purchase and cluster.reservationId."
    )


def _started_nodes(address: Address, plan: Plan) -> str:
    try:
        with connect(address, "Whether a node started is not known") as aws:
            return _describe_started(aws, plan)
    except RunError as error:
        return str(error)


def _describe_started(aws: Aws, plan: Plan) -> str:
    nodes = [
        f"{node['InstanceId']} in {node['Placement']['AvailabilityZone']}" for node in aws.instances(names.GPU_POOL)
    ]
    if not nodes:
        return "No GPU node is running."
    return (
        f"{len(nodes)} of {plan.hardware.nodes} nodes did start and are billing: {', '.join(nodes)}. "
        f"`dynorig park {plan.stack}` stops them."
    )


def _delete_command(cluster: str, region: str | None) -> str:
    where = f" --region {region}" if region else ""
    return f"aws eks delete-nodegroup --cluster-name {cluster} --nodegroup-name {names.GPU_POOL}{where}"
