"""The GPU nodes."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from dynorig_perf.model import Spec

Purchase = Literal["on-demand", "spot", "reservation", "capacity-block"]
RESERVED_PURCHASES = ("reservation", "capacity-block")
"""These need a reservation's id, and cost the same whether or not the nodes run."""


class HardwareSpec(Spec):
    """The GPU node pool. A known `instanceType` supplies defaults for the other keys."""

    instance_type: str | None = None
    """The EC2 instance type."""
    nodes: PositiveInt = 1
    """Nodes in the pool."""
    gpu_product: str | None = None
    """The `nvidia.com/gpu.product` label that workers select. By default any GPU node matches."""
    gpus_per_node: int = Field(ge=0)
    """GPUs per node."""
    gpu_memory_gi: float = Field(default=0, ge=0)
    """Memory per GPU."""
    unified_memory: bool = False
    """The GPU shares the host's memory."""
    cpus: PositiveInt
    """vCPUs per node."""
    memory_gi: PositiveInt
    """Memory per node."""
    arch: Literal["amd64", "arm64"] = "amd64"
    """The nodes' architecture."""
    hourly_usd: PositiveFloat | None = None
    """Your price per node. EKS defaults to AWS's; other clusters have no default."""
    on_demand_usd: PositiveFloat | None = None
    """The on-demand list price per node-hour, for estimates and for when AWS gives no price."""
    block_usd: PositiveFloat | None = None
    """The Capacity Block list price per node-hour."""
    block_nodes: PositiveInt = 1
    """Capacity Blocks of the type are sold in multiples of this many nodes."""
    prices_as_of: str | None = None
    """The date of the two list prices, in quotes."""
    purchases: list[Purchase] = Field(default=["on-demand", "spot", "reservation", "capacity-block"], min_length=1)
    """The purchase options that EC2 offers for the type."""
    regions: list[str] = []
    """Regions known to offer the type. The preflight check asks AWS."""
    zone_group: str | None = None
    """The Local Zone group that the account must opt in to."""
    on_demand_quota: str | None = None
    """The code of the on-demand vCPU quota. Without it, the quota is not checked."""
    spot_quota: str | None = None
    """The code of the spot vCPU quota."""
    block_margin_minutes: PositiveInt = 45
    """How long before a Capacity Block's end the nodes are turned off."""
    local_nvme: bool = False
    """The nodes have NVMe disks, which are striped for images and scratch files."""
    efas: int = Field(default=0, ge=0, le=64)
    """Elastic Fabric Adapters per node. An EKS pool gets them only for `serving.transport: efa`."""
    efa_gbps: PositiveFloat | None = None
    """The Gbit/s of all of a node's EFAs, at which `predict` moves the KV cache."""
    efa_cards: list[NonNegativeInt] = []
    """The network cards that take the EFAs, if not the first ones."""
    experimental: bool = False
    """dynorig's setup for this type differs from the one that AWS documents."""

    @property
    def efa_interfaces(self) -> list[tuple[int, int]]:
        """Each EFA's network card and device index. The first device of card 0 is the node's IP interface."""
        return [(card, 0 if card else 1) for card in (self.efa_cards or range(self.efas))[: self.efas]]

    @property
    def allocatable_cpus(self) -> float:
        """What our pods can request, beside the kubelet and the cluster's own pods."""
        return self.cpus - min(1, self.cpus / 4)

    @property
    def allocatable_memory_gi(self) -> float:
        """What pods can request: the kernel sees less than the nominal size, and the kubelet reserves some."""
        return self.memory_gi * 0.925 - 3

    def worker_memory_gi(self, gpus: int) -> int:
        """A worker's share of the node, by its GPUs, with 5% left for the node's own pods."""
        share = self.allocatable_memory_gi * 0.95 * self._share(gpus)
        return int(share // 16 * 16) or max(1, int(share))

    def worker_cpus(self, gpus: int) -> float:
        """A CPU for each GPU's process and two for the engine's own, but at most half of the worker's share."""
        return round(min(gpus + 2, self.cpus * self._share(gpus) / 2), 3)

    def _share(self, gpus: int) -> float:
        return gpus / self.gpus_per_node if gpus and self.gpus_per_node else 0.25
