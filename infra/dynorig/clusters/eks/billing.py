"""Asks AWS for the nodes' price, and says what is billing in one stack or in a whole region."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from statistics import fmean
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError

from dynorig.clusters.eks import names, timers
from dynorig.clusters.eks.names import Address, stamp
from dynorig.clusters.eks.prices import ADDRESS_USD, NAT_GATEWAY_USD, Quote, known_hardware, pool_price, standing_usd
from dynorig.clusters.eks.session import Aws, connect, has_tag
from dynorig.clusters.protocol import Price
from dynorig.config.plan import Plan
from dynorig_components.specs.hardware import RESERVED_PURCHASES, HardwareSpec, Purchase
from dynorig_perf.events import Printer
from dynorig_perf.model import Spec

_EVERY_STATE = ("pending", "running", "stopping", "stopped", "shutting-down", "terminated")
_PURCHASES: dict[str, Purchase] = {"spot": "spot", "capacity-block": "capacity-block"}
_PRICE_LIST_REGION = "us-east-1"
"""One of the few regions with an endpoint of the Price List API. Each has the prices of all regions."""


class QuoteRequest(Spec):
    address: Address
    instance_type: str
    purchase: Purchase
    zones: list[str]
    launched_at: datetime


def describe_stack(address: Address, plan: Plan | None, now: datetime | None = None) -> list[str]:
    """Lines that say what is on, what it costs and until when."""
    with connect(address, "What is billing cannot be read") as aws:
        cluster = aws.own_cluster()
        group = (aws.pool() if cluster else None) or {}
        nodes = aws.instances(names.GPU_POOL)
        gpus = list(_gpu_lines(aws, group, nodes, plan, now or datetime.now(UTC)))
        nat = list(_nat_lines(aws))
        if not cluster and not gpus:
            return [f"There is no cluster {aws.cluster} in {aws.region}, and no GPU is on.", *nat]
        lines = [*(gpus or ["GPUs: off."]), *nat]
        if _purchase(nodes, group, plan) in RESERVED_PURCHASES:
            lines.append("A reservation or a Capacity Block costs the same whether or not its nodes run.")
        if cluster:
            lines.append(
                f"Cluster: {aws.cluster} in {aws.region}, since {stamp(cluster['createdAt'])}. {_standing(aws)}"
            )
        return lines


def describe_region(region: str | None, now: datetime | None = None) -> list[str]:
    """Lines that give each cluster's owner, age and cost. The clusters are found by their tags."""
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
            lines += _cluster_lines(aws, cluster, now or datetime.now(UTC))
    if not lines:
        return [f"There is no dynorig cluster in {region}. `--region` looks in another region."]
    return [
        f"dynorig clusters in {region}, oldest first:",
        *lines,
        "Costs are estimates. They leave out EFS and GPU nodes that no longer run.",
        "`dynorig down STACK` removes one. If its state is lost, add `--without-state`.",
    ]


def ended_by_deadline(aws: Aws) -> datetime | None:
    """The deadline, if it has passed and EC2 no longer knows a GPU node. EC2 forgets one an hour after its end."""
    try:
        if aws.instances(names.GPU_POOL, states=_EVERY_STATE):
            return None
        end = _deadline(aws)
    except (BotoCoreError, ClientError):  # The GPUs are released all the same.
        return None
    return end if end and end < datetime.now(UTC) else None


def quote_nodes(args: dict[str, Any]) -> dict[str, Any]:
    """The step that prices the nodes once they run. Its result is a `Quote`, or empty."""
    request = QuoteRequest.model_validate_json(args["request"])
    aws = Aws(request.address)
    found = quote(aws, request.instance_type, request.purchase, request.zones, request.launched_at, print)
    return found.model_dump() if found else {}


def quote(
    aws: Aws, instance_type: str, purchase: Purchase, zones: Sequence[str], at: datetime, progress: Printer
) -> Quote | None:
    """The price of one node that started at `at`. None if AWS does not tell, as for a Capacity Block.

    `zones` are the names of the nodes' Availability Zones, on which a spot price depends.
    """
    if purchase == "capacity-block":
        return None
    try:
        return _spot(aws, instance_type, zones, at) if purchase == "spot" else _on_demand(aws, instance_type)
    except (BotoCoreError, ClientError, LookupError, ValueError) as error:
        progress(f"AWS did not give the price of {instance_type} in {aws.region}, so a list price stands in. {error}")
        return None


def _nat_usd(aws: Aws) -> float:
    return NAT_GATEWAY_USD * len(aws.nat_gateways()) + ADDRESS_USD * len(aws.addresses())


def _nat_lines(aws: Aws) -> Iterator[str]:
    """Says what the gateway costs. Only Pulumi deletes it, so it outlasts the deadline and a release."""
    if usd := _nat_usd(aws):
        yield (
            f"NAT: the pool's gateway and address bill ${24 * usd:.2f} a day, with or without GPUs, "
            f"until `dynorig park {aws.address.stack}` or `down`."
        )


def _standing(aws: Aws) -> str:
    system = aws.instances(names.SYSTEM_POOL)
    rest = f"${24 * standing_usd(None):.2f} a day until `dynorig down {aws.address.stack}`"
    if not system:
        return f"Its system node is off, and its control plane bills {rest}."
    both = f"Its control plane and system node bill about ${24 * _standing_usd(system):,.0f} a day"
    with suppress(ClientError):  # An older IAM policy does not allow it.
        if off := timers.off_at(aws, names.SYSTEM_POOL):
            return f"{both} until the node turns off at {stamp(off)}, and then {rest}."
    return f"{both} until `dynorig down {aws.address.stack}`."


def _purchase(nodes: Sequence[dict[str, Any]], group: dict[str, Any], plan: Plan | None) -> Purchase:
    """How the nodes are bought. What runs decides, then the pool, and only then the config, which may have changed."""
    if nodes:
        default: Purchase = "reservation" if nodes[0].get("CapacityReservationId") else "on-demand"
        return _PURCHASES.get(nodes[0].get("InstanceLifecycle", ""), default)
    planned = names.purchase(plan) if plan else "on-demand"
    if not group:
        return planned
    kind = group.get("capacityType", "").lower().replace("_", "-")
    return _PURCHASES.get(kind, "reservation" if planned == "reservation" else "on-demand")


def _price(
    aws: Aws, hardware: HardwareSpec | None, purchase: Purchase, nodes: Sequence[dict[str, Any]], now: datetime
) -> Price | None:
    """The pool's price. If AWS gives none, the basis shows that a list price stands in."""
    if hardware is None:
        return None
    zones = sorted({node["Placement"]["AvailabilityZone"] for node in nodes})
    since = min((node["LaunchTime"] for node in nodes), default=now)
    return pool_price(
        hardware, purchase, quote(aws, hardware.instance_type or "", purchase, zones, since, lambda _: None)
    )


def _gpu_lines(
    aws: Aws, group: dict[str, Any], nodes: list[dict[str, Any]], plan: Plan | None, now: datetime
) -> Iterator[str]:
    """Describes the GPU nodes, if any runs or is asked for. `group` is empty if there is no pool."""
    wanted = group["scalingConfig"]["desiredSize"] if group and group["status"] != "DELETING" else 0
    if not nodes and not wanted:
        return
    planned = plan.hardware.instance_type if plan else None
    instance_type = nodes[0]["InstanceType"] if nodes else next(iter(group.get("instanceTypes") or []), planned)
    hardware = plan.hardware if plan and instance_type == planned else known_hardware(instance_type)
    hardware = hardware and hardware.model_copy(update={"nodes": max(len(nodes), wanted)})
    price = _price(aws, hardware, _purchase(nodes, group, plan), nodes, now)
    size = f"{len(nodes)} x {instance_type} running, {wanted} wanted"
    yield f"GPUs: ON, {size} (pool {group.get('status', 'gone')}), at {price or 'an unknown price'}."
    if nodes:
        since = min(node["LaunchTime"] for node in nodes)
        hours = _hours(since, now)
        so_far = f", about ${hours * price.usd:,.0f} so far" if price else ""
        yield f"Since: {stamp(since)} ({hours:.1f} h{so_far})."
    if wanted:
        yield f"Until: {_until(aws, now)}"
        yield f"Stop them with `dynorig park {aws.address.stack}`."
    else:
        yield "Until: the pool is at zero and its nodes are draining, which takes up to 15 minutes."


def _deadline(aws: Aws) -> datetime | None:
    """When AWS turns the GPUs off, or did."""
    schedule = aws.find("scheduler", "get_schedule", Name=names.schedules(aws.cluster)[0]) or {}
    return schedule.get("StartDate") if schedule.get("State") == "ENABLED" else None


def _until(aws: Aws, now: datetime) -> str:
    until = _deadline(aws)
    if until is None:
        return "someone stops them. There is no deadline."
    if until > now:
        return f"{stamp(until)}, in {(until - now).total_seconds() / 60:.0f} minutes."
    return f"the deadline passed at {stamp(until)}, and AWS tries again every five minutes."


def _cluster_lines(aws: Aws, cluster: dict[str, Any], now: datetime) -> Iterator[str]:
    instances = aws.instances(states=("pending", "running"))
    tags, hours = cluster["tags"], _hours(cluster["createdAt"], now)
    gpu_nodes = [each for each in instances if has_tag(each, names.POOL_TAG, names.GPU_POOL)]
    hourly = _standing_usd([each for each in instances if each not in gpu_nodes]) + _nat_usd(aws)
    age = f"{hours / 24:.1f} days" if hours >= 48 else f"{hours:.1f} hours"
    whose = f"stack {tags.get(names.STACK_TAG, 'unknown')}, owner {tags.get(names.OWNER_TAG, 'unknown')}"
    spent = f"about ${hourly * hours:,.0f} so far at ${hourly * 24:,.0f} a day"
    yield f"{cluster['name']}: {whose}, {age} old, {spent}. GPUs: {'ON' if gpu_nodes else 'off'}."
    for node in gpu_nodes:
        hardware, running = known_hardware(node["InstanceType"]), _hours(node["LaunchTime"], now)
        price = _price(aws, hardware, _purchase([node], {}, None), [node], now)
        cost = f"about ${price.usd * running:,.0f} more at {price}" if price else "at an unknown price"
        yield f"  {node['InstanceId']}, a {node['InstanceType']}, has run for {running:.1f} hours: {cost}."


def _standing_usd(system_nodes: Sequence[dict[str, Any]]) -> float:
    return standing_usd(system_nodes[0]["InstanceType"] if system_nodes else None)


def _hours(since: datetime, now: datetime) -> float:
    return max(0, (now - since).total_seconds() / 3600)


def _on_demand(aws: Aws, instance_type: str) -> Quote:
    # Without each of these, the list also has licensed images, dedicated hosts, and entries of $0 for reserved nodes.
    product = {
        "regionCode": aws.region,
        "instanceType": instance_type,
        "operatingSystem": "Linux",
        "preInstalledSw": "NA",
        "tenancy": "Shared",
        "capacitystatus": "Used",
        "marketoption": "OnDemand",
    }
    filters = [{"Type": "TERM_MATCH", "Field": field, "Value": value} for field, value in product.items()]
    reply = aws.impatient_client("pricing", _PRICE_LIST_REGION).get_products(ServiceCode="AmazonEC2", Filters=filters)
    prices = {
        float(dimension["pricePerUnit"]["USD"])
        for entry in reply["PriceList"]
        for term in json.loads(entry)["terms"].get("OnDemand", {}).values()
        for dimension in term["priceDimensions"].values()
    } - {0}
    if len(prices) != 1:
        raise LookupError(f"Its price list has {len(prices)} prices for it.")
    return Quote(usd=prices.pop(), as_of=f"{datetime.now(UTC):%Y-%m-%d}", basis=f"AWS's {aws.region} on-demand price")


def _spot(aws: Aws, instance_type: str, zones: Sequence[str], at: datetime) -> Quote:
    """The mean of the zones' prices at `at`. EC2 also returns the last change before the period asked for."""
    history = aws.impatient_client("ec2", aws.region).describe_spot_price_history(
        InstanceTypes=[instance_type], ProductDescriptions=["Linux/UNIX"], StartTime=at, EndTime=at
    )["SpotPriceHistory"]
    changes = sorted((each for each in history if each["Timestamp"] <= at), key=lambda each: each["Timestamp"])
    prices = {each["AvailabilityZone"]: float(each["SpotPrice"]) for each in changes}
    if not zones or not prices.keys() >= set(zones):
        raise LookupError("Its spot history has no price for the nodes' zone.")
    basis = f"AWS's {' and '.join(zones)} spot price"
    return Quote(usd=fmean(prices[zone] for zone in zones), as_of=stamp(at), basis=basis)
