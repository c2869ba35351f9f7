"""Release and status on a cluster that the stack does not own, through its Kubernetes API."""

from dataclasses import dataclass

from dynorig.clusters.protocol import Deployed, Price, Progress
from dynorig_components.kube.api import Connection, KubeApi
from dynorig_components.kube.release import release_workers, workers_of
from dynorig_components.manifests.pods import GPU
from dynorig_perf.errors import InputError

_PATIENCE_SECONDS = 20


@dataclass(frozen=True)
class ExistingCluster:
    stack: str
    deployed: Deployed | None
    price: Price | None
    simulated: bool
    disposable: bool = False

    def check_owner(self, *, deploying: bool = False) -> None:
        """The stack changes only the objects in its own state."""

    def release(self, progress: Progress) -> None:
        if self.deployed and self.deployed.connection and self.deployed.server:
            api = KubeApi(self.deployed.connection, patience_seconds=_PATIENCE_SECONDS)
            release_workers(api, self.deployed.server, dynamo=self.deployed.dynamo, progress=progress)

    def wake(self, connection: Connection, progress: Progress) -> None:
        """The stack turns no node off."""

    def ask_price(self, progress: Progress) -> Price | None:
        return None

    def status(self) -> list[str]:
        if not self.deployed or not self.deployed.connection:
            return [f"{self.stack}: nothing is deployed, and no GPU is on."]
        down = f"dynorig down {self.stack}{' --sandbox' * self.simulated}"
        workers = workers_of(KubeApi(self.deployed.connection, patience_seconds=10), self.deployed.server)
        if not workers:
            return [f"{self.stack}: no worker is running, so no GPU is held. The volume stays until `{down}`."]
        since = min(pod["metadata"]["creationTimestamp"] for pod in workers)
        containers = [container for pod in workers for container in pod["spec"]["containers"]]
        gpus = sum(int(each["resources"].get("limits", {}).get(GPU, 0)) for each in containers)
        cost = "simulated, at no cost" if self.simulated else f"at {self.price or 'a price that is not known'}"
        holders = "1 worker holds" if len(workers) == 1 else f"{len(workers)} workers hold"
        return [
            f"{self.stack}: {holders} {gpus} GPU{'s' * (gpus != 1)} since {since}, {cost}.",
            f"There is no deadline on this cluster. `{down}` releases them.",
        ]

    def leftovers(self) -> list[str]:
        return []

    def remove_orphans(self, progress: Progress) -> bool:
        return False

    def remove_without_state(self, progress: Progress) -> None:
        raise InputError("--without-state is for EKS. On this cluster, delete the stack's objects with kubectl.")

    def explain_failure(self, text: str) -> str | None:
        return None
