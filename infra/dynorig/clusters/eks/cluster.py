"""Release, status and leftovers on EKS, through AWS's own APIs."""

from dataclasses import dataclass

from dynorig.aws import operations
from dynorig.aws.address import Address
from dynorig.clusters.protocol import Progress
from dynorig.config.plan import Plan


@dataclass(frozen=True)
class LiveEksCluster:
    address: Address
    plan: Plan | None
    disposable: bool = True

    def check_owner(self) -> None:
        operations.check_owner(self.address)

    def release(self, progress: Progress) -> None:
        operations.release_gpus(self.address, progress)

    def status(self) -> list[str]:
        return operations.status(self.address, self.plan).lines()

    def leftovers(self) -> list[str]:
        return operations.leftovers(self.address)

    def explain_failure(self, text: str) -> str | None:
        return operations.explain_failure(self.address, self.plan, text)
