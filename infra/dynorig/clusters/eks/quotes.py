"""Asks AWS what a node costs where it runs."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from statistics import fmean
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError

from dynorig.clusters.eks.names import Address, stamp
from dynorig.clusters.eks.prices import Quote
from dynorig.clusters.eks.session import Aws
from dynorig.clusters.protocol import Progress
from dynorig_components.specs.hardware import Purchase
from dynorig_perf.model import Spec

_PRICE_LIST_REGION = "us-east-1"
"""One of the few regions with an endpoint of the Price List API. Each has the prices of all regions."""


class QuoteRequest(Spec):
    address: Address
    instance_type: str
    purchase: Purchase
    zones: list[str]
    launched_at: datetime


def quote_nodes(args: dict[str, Any]) -> dict[str, Any]:
    """The step that prices the nodes once they run. Its result is a `Quote`, or empty."""
    request = QuoteRequest.model_validate_json(args["request"])
    aws = Aws(request.address)
    found = quote(aws, request.instance_type, request.purchase, request.zones, request.launched_at, print)
    return found.model_dump() if found else {}


def quote(
    aws: Aws, instance_type: str, purchase: Purchase, zones: Sequence[str], at: datetime, progress: Progress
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
    """EC2 also returns the last change before the start of the period, which is the price in force."""
    history = aws.impatient_client("ec2", aws.region).describe_spot_price_history(
        InstanceTypes=[instance_type], ProductDescriptions=["Linux/UNIX"], StartTime=at, EndTime=at
    )["SpotPriceHistory"]
    changes = sorted((each for each in history if each["Timestamp"] <= at), key=lambda each: each["Timestamp"])
    prices = {each["AvailabilityZone"]: float(each["SpotPrice"]) for each in changes}
    if not zones or not prices.keys() >= set(zones):
        raise LookupError("Its spot history has no price for the nodes' zone.")
    basis = f"AWS's {' and '.join(zones)} spot price"
    return Quote(usd=fmean(prices[zone] for zone in zones), as_of=stamp(at), basis=basis)
