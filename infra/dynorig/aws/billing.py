"""What a stack is being charged for."""

from dataclasses import dataclass
from datetime import UTC, datetime

from dynorig.aws.clock import stamp
from dynorig.aws.prices import Price


@dataclass(frozen=True)
class Billing:
    stack: str
    cluster: str
    region: str
    cluster_since: datetime | None = None
    """None if there is no cluster."""
    pool_status: str | None = None
    """As EKS names it; None if there is no pool."""
    nodes_wanted: int = 0
    nodes_running: int = 0
    instance_type: str | None = None
    since: datetime | None = None
    """When the pool's nodes started."""
    until: datetime | None = None
    """The deadline that AWS holds."""
    price: Price | None = None
    """Of the nodes that run or are starting."""
    standing_usd: float = 0
    """The hourly price of the control plane and the system node."""
    prepaid: bool = False
    """The nodes come from a reservation or a Capacity Block."""

    @property
    def gpus_on(self) -> bool:
        return self.nodes_wanted > 0 or self.nodes_running > 0

    def lines(self, now: datetime | None = None) -> list[str]:
        if self.cluster_since is None and not self.gpus_on:
            return [f"There is no cluster {self.cluster} in {self.region}, and no GPU is on."]
        lines = self._gpu_lines(now or datetime.now(UTC)) if self.gpus_on else ["GPUs: off."]
        if self.prepaid:
            lines.append("A reservation or a Capacity Block costs the same whether or not its nodes run.")
        if self.cluster_since:
            lines.append(
                f"Cluster: {self.cluster} in {self.region}, since {stamp(self.cluster_since)}. Its control plane and "
                f"system node bill about ${self.standing_usd * 24:,.0f} a day until `dynorig down {self.stack}`."
            )
        return lines

    def _gpu_lines(self, now: datetime) -> list[str]:
        nodes = f"{self.nodes_running} x {self.instance_type} running, {self.nodes_wanted} wanted"
        lines = [f"GPUs: ON, {nodes} (pool {self.pool_status or 'gone'}), at {self.price or 'an unknown price'}."]
        if self.since:
            hours = max(0, (now - self.since).total_seconds() / 3600)
            so_far = f", about ${hours * self.price.usd:,.0f} so far" if self.price else ""
            lines.append(f"Since: {stamp(self.since)} ({hours:.1f} h{so_far}).")
        if not self.nodes_wanted:
            lines.append("Until: the pool is at zero and its nodes are draining, which takes up to 15 minutes.")
            return lines
        if self.until is None:
            lines.append("Until: someone stops them. There is no deadline.")
        elif self.until > now:
            lines.append(f"Until: {stamp(self.until)}, in {(self.until - now).total_seconds() / 60:.0f} minutes.")
        else:
            lines.append(f"Until: the deadline passed at {stamp(self.until)}, and AWS tries again every five minutes.")
        return [*lines, f"Stop them with `dynorig park {self.stack}`."]
