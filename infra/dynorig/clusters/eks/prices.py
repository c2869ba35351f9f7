"""What the nodes, the control plane and the checkpoints on EFS cost. This module makes no request."""

import math
from dataclasses import replace
from datetime import timedelta

from dynorig.clusters.eks import names
from dynorig.clusters.eks.sizing import node_size, system_instance_type
from dynorig.clusters.protocol import Price, WeightsCost, own_price
from dynorig.config.facts import instances
from dynorig.config.plan import Plan
from dynorig_components.specs.hardware import RESERVED_PURCHASES, HardwareSpec, Purchase
from dynorig_perf.model import Spec

IDLE_LIMIT = timedelta(hours=24)
"""How long the system node stays on with no GPU node."""

NAT_GATEWAY_USD = 0.045
ADDRESS_USD = 0.005
NAT_USD = NAT_GATEWAY_USD + ADDRESS_USD
"""An hour at the us-east-1 list price, without the traffic."""

_LIST_PRICE_REGION = "us-east-1"
_CONTROL_PLANE_USD = 0.10
_M7I_USD_PER_VCPU = 0.0504

_DOWNLOAD_BYTES_PER_SECOND = 200e6
"""Assumed, for fetching and verifying together."""
_READ_BYTES_PER_SECOND = 1500 * 2**20
"""The most that EFS gives one client."""

# The us-east-1 list prices of elastic throughput, by the GB.
_WRITE_USD, _READ_USD, _MONTH_USD = 0.06, 0.03, 0.30


class Quote(Spec):
    """What AWS says that one node costs an hour."""

    usd: float
    as_of: str
    basis: str


def hourly_cost(plan: Plan, quote: Quote | None = None) -> Price | None:
    """The price of an EKS pool while it runs, whether or not the stack is parked. None if no price is known."""
    price = pool_price(plan.hardware, names.purchase(plan), quote)
    if price and names.needs_nat_gateway(plan):
        basis = f"${NAT_USD:.2f} for a NAT gateway, plus {price.basis}"
        return replace(price, usd=round(price.usd + NAT_USD, 4), basis=basis)
    return price


def pool_price(hardware: HardwareSpec, purchase: Purchase, quote: Quote | None = None) -> Price | None:
    """The user's own price, or else AWS's quote, or else the list price."""
    quoted = quote and Price(round(quote.usd * hardware.nodes, 4), quote.as_of, quote.basis)
    own, paid = own_price(hardware), nodes_in_block(hardware)
    if own and purchase == "capacity-block" and paid > hardware.nodes:
        own = replace(own, basis=f"{own.basis}, for only {hardware.nodes} of the block's {paid} nodes")
    price = own or quoted or _list_price(hardware, purchase)
    return price and replace(price, prepaid=purchase in RESERVED_PURCHASES)


def nodes_in_block(hardware: HardwareSpec) -> int:
    """The size of the smallest Capacity Block that holds the pool."""
    return math.ceil(hardware.nodes / hardware.block_nodes) * hardware.block_nodes


def standing_usd(system_type: str | None) -> float:
    """What a cluster costs an hour with no GPU node: the control plane and the system node, priced as an m7i."""
    if system_type is None:
        return _CONTROL_PLANE_USD
    node = node_size(system_type)
    return _CONTROL_PLANE_USD + _M7I_USD_PER_VCPU * (node.cpus if node else 32)


def after_idle_limit() -> str:
    return (
        f"After {IDLE_LIMIT / timedelta(hours=1):.0f} hours with no GPU the system node turns off, "
        f"which leaves ${24 * standing_usd(None):.2f} a day."
    )


def known_hardware(instance_type: str | None) -> HardwareSpec | None:
    """One node of a bundled instance type."""
    facts = instances().get(instance_type or "")
    return HardwareSpec.model_validate({**facts, "instanceType": instance_type}) if facts else None


def weights_cost(plan: Plan) -> WeightsCost:
    """Estimates the download and the nodes' reads for a new stack. A parked one downloads, and no node reads."""
    sizes, hardware = plan.weight_bytes(), plan.hardware
    unknown = [name for name, size in sizes.items() if size is None]
    lines = [
        f"The size of {name} is not known offline, so its download, EFS's charges and the nodes' wait come on top."
        for name in unknown
    ]
    if not (size := sum(filter(None, sizes.values()))):
        return WeightsCost(unknown_sizes=unknown, arithmetic=lines)
    gb, minutes = size / 1e9, size / _DOWNLOAD_BYTES_PER_SECOND / 60
    hourly = standing_usd(system_instance_type(plan))
    workers = sum(group.replicas for group in plan.deployment.groups)
    reads = 0 if plan.parked else hardware.nodes if hardware.local_nvme else max(hardware.nodes, workers)
    cluster, write, read = minutes / 60 * hourly, gb * _WRITE_USD, gb * _READ_USD
    per_day = gb * _MONTH_USD / 30
    lines[:0] = [
        f"{minutes:,.1f} min with no GPU on: {gb:,.1f} GB download at {_DOWNLOAD_BYTES_PER_SECOND / 1e6:.0f} MB/s "
        f"(assumed), while the cluster bills ${hourly:.2f}/h = ${cluster:,.2f}.",
        f"EFS bills ${write:,.2f} to write them, ${read:,.2f} to verify them, "
        + f"{reads} x ${read:,.2f} for the GPU nodes to read them, " * bool(reads)
        + f"and ${per_day:,.2f} a day to keep them.",
    ]
    return WeightsCost(
        known_bytes=size,
        unknown_sizes=unknown,
        download_minutes=round(minutes, 1),
        read_minutes=round(size / _READ_BYTES_PER_SECOND / 60, 1) if reads else 0,
        nodes_keep_a_copy=hardware.local_nvme,
        usd=round(cluster + write + (1 + reads) * read, 2),
        usd_per_day=round(per_day, 2),
        arithmetic=lines,
    )


def _list_price(hardware: HardwareSpec, purchase: Purchase) -> Price | None:
    is_block, nodes = purchase == "capacity-block", hardware.nodes
    key, usd = ("blockUsd", hardware.block_usd) if is_block else ("onDemandUsd", hardware.on_demand_usd)
    if not usd:
        return None
    is_bundled = usd == instances().get(hardware.instance_type or "", {}).get(key)
    listed = f"{_LIST_PRICE_REGION} {'Capacity Block' if is_block else 'on-demand'} list price"
    basis = listed if is_bundled else f"hardware.{key}"
    if purchase == "spot":
        basis = f"not the spot price, but the {basis}"
    elif is_block:
        basis = f"prepaid, by the {basis}"
        if nodes % hardware.block_nodes:
            nodes = nodes_in_block(hardware)
            basis = f"the whole block of {nodes} nodes with {hardware.nodes} in use, {basis}"
    return Price(round(usd * nodes, 4), hardware.prices_as_of if is_bundled else None, basis)
