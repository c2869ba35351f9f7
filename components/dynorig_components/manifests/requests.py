"""The CPU and memory that a container requests when no setting or manifest says."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Requests:
    cpus: float
    memory_gi: float


PREPARATION = Requests(cpus=0.25, memory_gi=1)
"""The download and the workload staging."""
FRONTEND = Requests(cpus=1, memory_gi=1)
HELPER = Requests(cpus=0.05, memory_gi=0.125)
"""Any other container, such as the image check, the volume access, a sidecar or an init container."""
