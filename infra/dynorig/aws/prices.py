"""What the GPU nodes cost."""

from dataclasses import dataclass

from dynorig.aws.names import purchase
from dynorig.config.plan import Plan
from dynorig_components.specs.eks import EksSpec


@dataclass(frozen=True)
class Price:
    usd: float
    """For all GPU nodes, an hour."""
    as_of: str | None
    """The date of a list price; None for the user's own."""
    basis: str
    """Where the figure comes from, in a few words."""

    def __str__(self) -> str:
        return f"${self.usd:,.2f}/h ({self.basis}{f' of {self.as_of}' if self.as_of else ''})"


def hourly_cost(plan: Plan) -> Price | None:
    """The pool's price while it runs, whether or not the stack is parked. None if no price is known."""
    hardware = plan.hardware
    if hardware.hourly_usd:
        return Price(round(hardware.hourly_usd * hardware.nodes, 4), None, "hardware.hourlyUsd")
    if not isinstance(plan.cluster, EksSpec):
        return None
    usd, basis = {
        "on-demand": (hardware.on_demand_usd, "on-demand list price"),
        "reservation": (hardware.on_demand_usd, "on-demand list price"),
        "spot": (hardware.on_demand_usd, "at most, by the on-demand list price"),
        "capacity-block": (hardware.block_usd, "prepaid, by the Capacity Block list price"),
    }[purchase(plan)]
    return Price(round(usd * hardware.nodes, 4), hardware.prices_as_of, basis) if usd else None
