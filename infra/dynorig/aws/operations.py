"""What the commands do through AWS's own APIs. None needs the stack's state or the Kubernetes API."""

from collections.abc import Collection
from datetime import datetime

from dynorig.aws import names, pool
from dynorig.aws.address import Address
from dynorig.aws.billing import Billing
from dynorig.aws.leftovers import find_leftovers, remove_leftovers
from dynorig.aws.ownership import NotOwnerError
from dynorig.aws.pool import Progress
from dynorig.aws.prices import known_hardware, pool_price, standing_usd
from dynorig.aws.session import connect
from dynorig.config.plan import Plan
from dynorig_components.specs.hardware import RESERVED_PURCHASES, Purchase

_PURCHASES: dict[str, Purchase] = {"SPOT": "spot", "CAPACITY_BLOCK": "capacity-block"}


def check_owner(address: Address, *, must_be_new: bool = False) -> None:
    with connect(address, "The cluster's owner cannot be checked") as aws:
        if aws.own_cluster() and must_be_new:
            raise NotOwnerError(
                f"The cluster {address.cluster} exists and is not in this stack's state, so it is left alone. "
                "Log in to the Pulumi backend that has it, or set cluster.name to another name. "
                f"If its state is lost, `dynorig down {address.stack} --without-state` removes it."
            )


def release_gpus(address: Address, progress: Progress) -> datetime | None:
    """Returns when EC2 stopped billing for the last GPU node, if it still says so."""
    with connect(address, "The GPUs may still be on, as the pool could not be released") as aws:
        return pool.stop(aws, progress) if aws.own_cluster() else None


def remove_orphans(address: Address, known: Collection[str] | None, progress: Progress) -> bool:
    """Deletes what has the cluster's tag and is not in `known`, the state's ids, names and ARNs. None is no state."""
    with connect(address, "What the stack's state lacks could not be removed") as aws:
        cluster = aws.own_cluster()
        # A cluster that a killed update left uses the state's role. Any other is another stack's, as is what it uses.
        if cluster and known is not None and address.cluster not in known and cluster["roleArn"] not in known:
            return False
        return remove_leftovers(aws, known or (), progress)


def status(address: Address, plan: Plan | None) -> Billing:
    with connect(address, "What is billing cannot be read") as aws:
        cluster = aws.own_cluster()
        group = (aws.pool() if cluster else None) or {}
        nodes = aws.instances(names.GPU_POOL)
        wanted = group["scalingConfig"]["desiredSize"] if group and group["status"] != "DELETING" else 0
        schedule = aws.find("scheduler", "get_schedule", Name=names.schedules(aws.cluster)[0]) or {}
        planned = plan.hardware.instance_type if plan else None
        instance_type = nodes[0]["InstanceType"] if nodes else next(iter(group.get("instanceTypes") or []), planned)
        hardware = plan.hardware if plan and instance_type == planned else known_hardware(instance_type)
        purchase = names.purchase(plan) if plan else _PURCHASES.get(group.get("capacityType", ""), "on-demand")
        price = (
            pool_price(hardware.model_copy(update={"nodes": max(len(nodes), wanted)}), purchase) if hardware else None
        )
        return Billing(
            stack=address.stack,
            cluster=aws.cluster,
            region=aws.region,
            cluster_since=cluster["createdAt"] if cluster else None,
            pool_status=group.get("status"),
            nodes_wanted=wanted,
            nodes_running=len(nodes),
            instance_type=instance_type,
            since=min((node["LaunchTime"] for node in nodes), default=None),
            until=schedule.get("StartDate") if schedule.get("State") == "ENABLED" else None,
            price=price,
            standing_usd=standing_usd(next((each["InstanceType"] for each in aws.instances(names.SYSTEM_POOL)), None)),
            prepaid=purchase in RESERVED_PURCHASES,
        )


def leftovers(address: Address) -> list[str]:
    """What still carries the stack's tag or is in its VPC, one line each."""
    with connect(address, "The check for leftovers failed") as aws:
        aws.own_cluster()
        return [str(leftover) for leftover in find_leftovers(aws)]
