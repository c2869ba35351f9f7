"""The GPU nodes."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from dynorig_perf.model import Spec

Purchase = Literal["on-demand", "spot", "reservation", "capacity-block"]


class HardwareSpec(Spec):
    """A pool of like nodes. A known `instanceType` fills in the rest, and any key can be overridden."""

    instance_type: str | None = None
    """The EC2 instance type."""
    nodes: PositiveInt = 1
    """Nodes in the pool."""
    gpu_product: str | None = None
    """The label `nvidia.com/gpu.product` that workers select. Unset, any node with GPUs will do."""
    gpus_per_node: int = Field(ge=0)
    """GPUs in each node."""
    gpu_memory_gi: float = Field(default=0, ge=0)
    """Memory of one GPU."""
    unified_memory: bool = False
    """The GPU shares the host's memory."""
    cpus: PositiveInt
    """vCPUs in each node."""
    memory_gi: PositiveInt
    """Memory of each node."""
    arch: Literal["amd64", "arm64"] = "amd64"
    """The nodes' architecture."""
    hourly_usd: PositiveFloat | None = None
    """The price of one node. Unset, EKS uses its dated list price and other clusters have none."""
    on_demand_usd: PositiveFloat | None = None
    """EC2's list price for one node and hour. It also stands for reservations, and as the ceiling for spot."""
    block_usd: PositiveFloat | None = None
    """The list price for one node and hour of a Capacity Block."""
    prices_as_of: str | None = None
    """The date of the two list prices, in quotes."""
    purchases: list[Purchase] = Field(default=["on-demand", "spot", "reservation", "capacity-block"], min_length=1)
    """The ways in which EC2 sells the type."""
    regions: list[str] = []
    """Regions known to offer the type. The pre-flight asks AWS."""
    zone_group: str | None = None
    """The Local Zone group that the account must opt in to."""
    on_demand_quota: str | None = None
    """The code of the EC2 vCPU quota for on-demand nodes. Unset, the pre-flight does not check it."""
    spot_quota: str | None = None
    """The same for spot nodes."""
    block_margin_minutes: PositiveInt = 45
    """How long before a Capacity Block's end the nodes are turned off."""
    local_nvme: bool = False
    """The nodes have local disks, which are striped to hold images and scratch files."""
    experimental: bool = False
    """AWS documents another set-up for this type than the one that dynorig creates."""

    @property
    def allocatable_memory_gi(self) -> float:
        """What pods can request: the kernel sees less than the nominal size, and the kubelet reserves some."""
        return self.memory_gi * 0.925 - 3

    def worker_memory_gi(self, gpus: int) -> int:
        """A worker's share of the node, by its GPUs, with 5% left for the node's own pods."""
        share = self.allocatable_memory_gi * 0.95 * (gpus / self.gpus_per_node if gpus and self.gpus_per_node else 0.25)
        return int(share // 16 * 16) or max(1, int(share))
