"""Starts and stops a pool's nodes through AWS's own APIs."""

import re
import time
from datetime import UTC, datetime
from typing import Any

from botocore.exceptions import ClientError

from dynorig.clusters.eks import names
from dynorig.clusters.eks.session import Aws, error_code, wait_until
from dynorig_perf.errors import RunError
from dynorig_perf.events import Printer

SHORTAGE = re.compile(
    "InsufficientInstanceCapacity|UnfulfillableCapacity|ReservationCapacityExceeded|InsufficientCapacity"
    "|do not have sufficient|no Spot capacity"
)
"""How EC2 says that it has no such instance to give."""

TITLES = {names.GPU_POOL: "GPU pool", names.SYSTEM_POOL: "system pool"}

_PAUSE_SECONDS = 5
_SCALE_ATTEMPTS = 12
_DELETE_ATTEMPTS = 120
_SETTINGS = (
    *("clusterName", "nodegroupName", "nodeRole", "version", "releaseVersion", "amiType", "capacityType"),
    *("instanceTypes", "labels", "taints", "tags"),
)
_TRANSIENT_ERRORS = {"ResourceInUse", "Throttling", "TooManyRequests", "ServiceUnavailable", "Server"}


def scale(aws: Aws, nodes: int, name: str = names.GPU_POOL) -> ClientError | None:
    """Sets the pool's size. Returns EKS's error if it does not accept it."""
    size = {"minSize": 0, "desiredSize": nodes} | ({"maxSize": nodes} if nodes else {})
    return _request(aws, name, "update_nodegroup_config", _SCALE_ATTEMPTS, scalingConfig=size)


def stop(aws: Aws, progress: Printer, name: str = names.GPU_POOL, *, delete: bool = False) -> datetime | None:
    """Scales the pool to zero or deletes it, then terminates its instances. Returns when EC2 ended the last one."""
    pool = aws.pool(name)
    if pool and pool["status"] != "DELETING" and (delete or not _emptied(aws, name, pool, progress)):
        progress(f"Deleting the {TITLES[name]} of {aws.cluster}")
        if error := _request(aws, name, "delete_nodegroup", _DELETE_ATTEMPTS):
            raise RunError(
                f"The {'GPUs' if name == names.GPU_POOL else 'nodes'} may still be on: "
                f"EKS would not release the pool. {error}\n"
                f"Try again, or run `aws eks delete-nodegroup --cluster-name {aws.cluster} "
                f"--nodegroup-name {name} --region {aws.region}`."
            )
    try:
        return _terminate(aws, name, pool or {}, progress)
    except ClientError as error:
        progress(f"The nodes cannot be terminated at once, so they bill for up to 15 minutes as they drain. {error}")
        return None


def move(aws: Aws, pool: dict[str, Any], subnet_id: str, progress: Printer) -> dict[str, Any]:
    """Deletes the GPU pool with its nodes, and returns an empty one like it in another subnet.

    EKS cannot change a pool's subnets, and marks a pool as degraded if those of its Auto Scaling group change.
    """
    request = {key: pool[key] for key in _SETTINGS if pool.get(key)}
    if template := pool.get("launchTemplate"):
        request["launchTemplate"] = {key: template[key] for key in ("id", "version")}  # EKS rejects the name beside it.
    stop(aws, progress, delete=True)
    wait_until(lambda: aws.pool() is None, "the GPU pool")
    size = pool["scalingConfig"] | {"minSize": 0, "desiredSize": 0}
    aws.client("eks").create_nodegroup(**request, subnets=[subnet_id], scalingConfig=size)
    wait_until(lambda: (aws.pool() or {}).get("status") not in (None, "CREATING"), "the GPU pool")
    moved = aws.pool()
    assert moved
    return moved


def scaling_groups(pool: dict[str, Any]) -> list[str]:
    return [group["name"] for group in pool.get("resources", {}).get("autoScalingGroups", [])]


def _emptied(aws: Aws, name: str, pool: dict[str, Any], progress: Printer) -> bool:
    """Scales the pool to zero, and returns whether it is. EKS does not scale one that is half made or has failed."""
    if pool["scalingConfig"]["desiredSize"] == 0:
        return True
    if pool["status"] in ("CREATING", "CREATE_FAILED", "DELETE_FAILED"):
        return False
    progress(f"Scaling the {TITLES[name]} of {aws.cluster} to zero")
    return scale(aws, 0, name) is None


def _terminate(aws: Aws, name: str, pool: dict[str, Any], progress: Printer) -> datetime | None:
    """Terminates the pool's instances. EKS would drain them first, and they would bill meanwhile."""
    for group in scaling_groups(pool):
        try:
            # EKS passes the new size on only later, and until then the group would replace a terminated instance.
            aws.client("autoscaling").update_auto_scaling_group(
                AutoScalingGroupName=group, MinSize=0, DesiredCapacity=0
            )
        except ClientError as error:
            if error_code(error) != "ValidationError":  # That is the code for a group that is gone.
                raise
    if ids := [node["InstanceId"] for node in aws.instances(name)]:
        progress(f"Terminating {', '.join(ids)}")
        aws.client("ec2").terminate_instances(InstanceIds=ids)
    ended = aws.instances(name, states=("shutting-down", "terminated"))
    times = {node["InstanceId"]: time for node in ended if (time := _ended_at(node))}
    # EC2's replies are eventually consistent, and may not show the termination yet.
    return max(times.values(), default=None) if times.keys() >= set(ids) else None


def _ended_at(instance: dict[str, Any]) -> datetime | None:
    """When the instance began to shut down, which stops its billing. EC2 gives that time only in this text."""
    found = re.search(r"\((\d{4}-\d\d-\d\d \d\d:\d\d:\d\d) (?:GMT|UTC)\)", instance.get("StateTransitionReason", ""))
    return datetime.fromisoformat(found[1]).replace(tzinfo=UTC) if found else None


def _request(aws: Aws, name: str, call: str, attempts: int, **request: object) -> ClientError | None:
    """Repeats a call while EKS is busy. Returns None once it is accepted or the pool is gone."""
    for remaining in reversed(range(attempts)):
        try:
            getattr(aws.client("eks"), call)(clusterName=aws.cluster, nodegroupName=name, **request)
        except ClientError as error:
            if error_code(error) == "ResourceNotFound":
                break
            if error_code(error) not in _TRANSIENT_ERRORS or not remaining:
                return error
            time.sleep(_PAUSE_SECONDS)
        else:
            break
    return None
