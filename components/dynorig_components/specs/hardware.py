"""The GPU nodes."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from dynorig_perf.model import Spec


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

    @property
    def allocatable_memory_gi(self) -> float:
        """What pods can request: the kernel sees less than the nominal size, and the kubelet reserves some."""
        return self.memory_gi * 0.925 - 3

    def worker_memory_gi(self, gpus: int) -> int:
        """A worker's share of the node, by its GPUs, with 5% left for the node's own pods."""
        share = self.allocatable_memory_gi * 0.95 * (gpus / self.gpus_per_node if gpus and self.gpus_per_node else 0.25)
        return int(share // 16 * 16) or max(1, int(share))
