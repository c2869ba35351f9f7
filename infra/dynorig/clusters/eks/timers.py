"""The scheduled actions by which the pools' Auto Scaling groups scale themselves to zero.

They need no role of the stack's, so no permissions boundary can disarm them. They are set through boto3 and go with
their group: as Pulumi resources they would be deleted before the nodes that they bound.
"""

from datetime import UTC, datetime, timedelta
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError

from dynorig.clusters.eks import names
from dynorig.clusters.eks.names import Address, stamp
from dynorig.clusters.eks.pool import scaling_groups
from dynorig.clusters.eks.prices import IDLE_LIMIT
from dynorig.clusters.eks.session import Aws, connect, error_code
from dynorig_perf.errors import RunError
from dynorig_perf.events import Printer
from dynorig_perf.model import Spec

_ACTION = "dynorig-off"


class TimerRequest(Spec):
    address: Address
    gpus_off_at: datetime | None = None
    """None if the GPUs have no deadline."""


def arm_deadline(args: dict[str, Any]) -> dict[str, Any]:
    """The step that sets the deadline on the GPU pool, before the pool gets its nodes."""
    request = TimerRequest.model_validate_json(args["request"])
    with connect(request.address, "The deadline could not be set on the GPU pool") as aws:
        set_deadline(aws, request.gpus_off_at)
    return {}


def arm_idle_timer(args: dict[str, Any]) -> dict[str, Any]:
    """The step that bounds the system node's time, in case no GPU follows. With GPUs on, their deadline does that."""
    request, now = TimerRequest.model_validate_json(args["request"]), datetime.now(UTC)
    if not args["gpusOn"]:
        with connect(request.address, "The system node's idle timer could not be set") as aws:
            _set_action(aws, names.SYSTEM_POOL, now + IDLE_LIMIT)
    return {"since": stamp(now)}


def set_deadline(aws: Aws, end: datetime | None) -> None:
    """Turns the GPUs off at `end`, and the system node a day later. With no `end`, both stay on."""
    if not _set_action(aws, names.GPU_POOL, end) and end:
        raise RunError("The GPU pool has no Auto Scaling group to hold its deadline. Run the update again.")
    _set_action(aws, names.SYSTEM_POOL, end and end + IDLE_LIMIT)


def restart_idle_timer(aws: Aws, progress: Printer) -> None:
    """Turns the system node off a day from now. It never raises, so that it cannot fail the GPUs' release."""
    try:
        _set_action(aws, names.SYSTEM_POOL, datetime.now(UTC) + IDLE_LIMIT)
    except (BotoCoreError, ClientError) as error:
        progress(f"The system node's idle timer could not be set, so it may bill until `dynorig down`. {error}")


def off_at(aws: Aws, pool: str) -> datetime | None:
    """When the pool will scale itself to zero, if it will."""
    describe = aws.client("autoscaling").describe_scheduled_actions
    groups = scaling_groups(aws.pool(pool) or {})
    replies = (describe(AutoScalingGroupName=group, ScheduledActionNames=[_ACTION]) for group in groups)
    return next((action["StartTime"] for reply in replies for action in reply["ScheduledUpdateGroupActions"]), None)


def _set_action(aws: Aws, pool: str, due: datetime | None) -> bool:
    """Replaces the pool's action or, with no `due`, removes it. Returns whether the pool has a group."""
    client, groups = aws.client("autoscaling"), scaling_groups(aws.pool(pool) or {})
    for group in groups:
        action = {"AutoScalingGroupName": group, "ScheduledActionName": _ACTION}
        if due:
            start = max(due, datetime.now(UTC) + timedelta(minutes=1))  # Auto Scaling rejects a time in the past.
            client.put_scheduled_update_group_action(
                **action, StartTime=start.replace(microsecond=0), MinSize=0, DesiredCapacity=0
            )
            continue
        try:
            client.delete_scheduled_action(**action)
        except ClientError as error:
            if error_code(error) != "ValidationError":  # That is the code for an action that does not exist.
                raise
    return bool(groups)
