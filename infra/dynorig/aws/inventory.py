"""Every dynorig cluster in a region, found by its tags."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from typing import Any

from dynorig.aws import names
from dynorig.aws.address import Address
from dynorig.aws.prices import known_hardware, pool_price, standing_usd
from dynorig.aws.session import connect


def describe_region(region: str | None, now: datetime) -> list[str]:
    everything = Address(stack="", cluster="", region=region)
    with connect(everything, "The clusters cannot be listed") as aws:
        region = aws.region
        replies = [
            aws.find("eks", "describe_cluster", name=name) for name in aws.every("eks", "list_clusters", "clusters")
        ]
        found = [reply["cluster"] for reply in replies if reply]
        ours = [each for each in found if each.get("tags", {}).get(names.CLUSTER_TAG) == each["name"]]
        lines: list[str] = []
        for cluster in sorted(ours, key=lambda each: each["createdAt"]):
            aws.address = replace(everything, cluster=cluster["name"])
            lines += _describe(cluster, aws.instances(states=("pending", "running")), now)
    if not lines:
        return [f"There is no dynorig cluster in {region}. `--region` looks in another region."]
    return [
        f"dynorig clusters in {region}, oldest first:",
        *lines,
        "Costs are estimated from list prices. They leave out EFS and GPU nodes that no longer run.",
        "`dynorig down STACK` removes one. If its state is lost, add `--without-state`.",
    ]


def _describe(cluster: dict[str, Any], instances: list[dict[str, Any]], now: datetime) -> Iterator[str]:
    tags, hours = cluster["tags"], _hours(cluster["createdAt"], now)
    gpu_nodes = [each for each in instances if {"Key": "eks:nodegroup-name", "Value": names.GPU_POOL} in each["Tags"]]
    hourly = standing_usd(next((each["InstanceType"] for each in instances if each not in gpu_nodes), None))
    age = f"{hours / 24:.1f} days" if hours >= 48 else f"{hours:.1f} hours"
    whose = f"stack {tags.get(names.STACK_TAG, 'unknown')}, owner {tags.get(names.OWNER_TAG, 'unknown')}"
    spent = f"about ${hourly * hours:,.0f} so far at ${hourly * 24:,.0f} a day"
    yield f"{cluster['name']}: {whose}, {age} old, {spent}. GPUs: {'ON' if gpu_nodes else 'off'}."
    for node in gpu_nodes:
        hardware, running = known_hardware(node["InstanceType"]), _hours(node["LaunchTime"], now)
        price = hardware and pool_price(hardware, node.get("InstanceLifecycle") or "on-demand")
        cost = f"about ${price.usd * running:,.0f} more at {price}" if price else "at an unknown price"
        yield f"  {node['InstanceId']}, a {node['InstanceType']}, has run for {running:.1f} hours: {cost}."


def _hours(since: datetime, now: datetime) -> float:
    return max(0, (now - since).total_seconds() / 3600)
