"""Release, status and leftovers on EKS, through AWS's own APIs."""

from dataclasses import dataclass
from datetime import datetime

from dynorig.aws import failures, operations
from dynorig.aws.address import Address
from dynorig.clusters.eks import state
from dynorig.clusters.protocol import Progress
from dynorig.config.plan import Plan


@dataclass(frozen=True)
class LiveEksCluster:
    address: Address
    plan: Plan | None
    resources: state.Resources = ()
    """Empty if only the plan names the cluster."""
    disposable: bool = True

    def check_owner(self, *, deploying: bool = False) -> None:
        operations.check_owner(self.address, must_be_new=deploying and not self.resources)

    def release(self, progress: Progress) -> datetime | None:
        return operations.release_gpus(self.address, progress)

    def status(self) -> list[str]:
        return operations.status(self.address, self.plan).lines()

    def leftovers(self) -> list[str]:
        return operations.leftovers(self.address)

    def remove_orphans(self, progress: Progress) -> bool:
        return bool(self.resources) and operations.remove_orphans(self.address, state.known(self.resources), progress)

    def remove_without_state(self, progress: Progress) -> None:
        operations.remove_orphans(self.address, None, progress)

    def explain_failure(self, text: str) -> str | None:
        return failures.explain_failure(self.address, text)
