"""What the nodes and the control plane cost, by list prices."""

import math
from dataclasses import replace

from dynorig.clusters.eks import names
from dynorig.clusters.protocol import Price, own_price
from dynorig.config.facts import instances
from dynorig.config.plan import Plan
from dynorig_components.specs.hardware import RESERVED_PURCHASES, HardwareSpec, Purchase

_CONTROL_PLANE_USD = 0.10
_M7I_USD_PER_VCPU = 0.0504


def hourly_cost(plan: Plan) -> Price | None:
    """The price of an EKS pool while it runs, whether or not the stack is parked. None if no price is known."""
    return pool_price(plan.hardware, names.purchase(plan))


def pool_price(hardware: HardwareSpec, purchase: Purchase) -> Price | None:
    usd, basis = {
        "on-demand": (hardware.on_demand_usd, "on-demand list price"),
        "reservation": (hardware.on_demand_usd, "on-demand list price"),
        "spot": (hardware.on_demand_usd, "at most, by the on-demand list price"),
        "capacity-block": (hardware.block_usd, "prepaid, by the Capacity Block list price"),
    }[purchase]
    nodes = hardware.nodes
    if purchase == "capacity-block" and nodes % hardware.block_nodes:
        nodes = math.ceil(nodes / hardware.block_nodes) * hardware.block_nodes
        basis = f"the whole block of {nodes} nodes, {basis}"
    listed = Price(round(usd * nodes, 4), hardware.prices_as_of, basis) if usd else None
    price = own_price(hardware) or listed
    return price and replace(price, prepaid=purchase in RESERVED_PURCHASES)


def standing_usd(system_instance_type: str | None) -> float:
    """What a cluster costs an hour with no GPU node: the control plane and the system node, priced as an m7i."""
    if system_instance_type is None:
        return _CONTROL_PLANE_USD
    return _CONTROL_PLANE_USD + _M7I_USD_PER_VCPU * (names.general_purpose_vcpus(system_instance_type) or 32)


def known_hardware(instance_type: str | None) -> HardwareSpec | None:
    """One node of a bundled instance type."""
    facts = instances().get(instance_type or "")
    return HardwareSpec.model_validate({**facts, "instanceType": instance_type}) if facts else None
