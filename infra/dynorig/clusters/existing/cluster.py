"""Release and status on a cluster that the stack does not own, through its Kubernetes API."""

import contextlib
from dataclasses import dataclass
from datetime import datetime

from dynorig.clusters.protocol import Price, StackState
from dynorig_components.kube.api import Connection, KubeApi, Object
from dynorig_components.kube.lease import read_lease
from dynorig_components.kube.release import release_workers, workers_of
from dynorig_perf.errors import InputError, RunError
from dynorig_perf.events import Printer
from dynorig_perf.job import guard
from dynorig_perf.job.readiness import gpus_of, is_follower

_PATIENCE_SECONDS = 20
_TIME = "%Y-%m-%dT%H:%M:%SZ"


@dataclass(frozen=True)
class ExistingCluster:
    stack: str
    deployed: StackState | None
    price: Price | None
    simulated: bool
    disposable: bool = False

    def check_owner(self, *, deploying: bool = False) -> None:
        """The stack changes only the objects in its own state."""

    def release(self, progress: Printer) -> datetime | None:
        if self.deployed and self.deployed.connection:
            api = KubeApi(self.deployed.connection, patience_seconds=_PATIENCE_SECONDS)
            release_workers(api, self.deployed.servers, progress=progress)
        return self._released_by_guard()[0]

    def wake(self, connection: Connection, progress: Printer) -> None:
        """The stack turns no node off."""

    def ask_price(self, progress: Printer) -> Price | None:
        return None

    def status(self) -> list[str]:
        if not self.deployed or not self.deployed.connection:
            return [f"{self.stack}: nothing is deployed, and no GPU is on."]
        down = f"dynorig down {self.stack}{' --sandbox' * self.simulated}"
        api = KubeApi(self.deployed.connection, patience_seconds=10)
        pods = workers_of(api, *self.deployed.servers.find(api))
        workers = [pod for pod in pods if pod["spec"].get("nodeName")]
        if not pods:
            idle = f"{self.stack}: no worker is running, so no GPU is held. The volume stays until `{down}`."
            return [idle, *filter(None, [self._released_by_guard()[1]])]
        if not workers:
            return [f"{self.stack}: the workers wait for a node, so no GPU is held yet. `{down}` removes them."]
        since = min(pod["status"].get("startTime") or pod["metadata"]["creationTimestamp"] for pod in workers)
        gpus = sum(map(gpus_of, workers))
        cost = "simulated, at no cost" if self.simulated else f"at {self.price or 'a price that is not known'}"
        created = self.deployed.server_created_at
        ends = created and guard.expiry(self._lease(), created)
        deadline = f"The deadline ends them at {ends:{_TIME}}." if ends else "No deadline is set."
        leaders = sum(not is_follower(pod) for pod in workers)
        holders = f"{leaders} workers hold" if leaders > 1 else "1 worker holds"
        return [
            f"{self.stack}: {holders} {gpus} GPU{'s' * (gpus != 1)} since {since}, {cost}.",
            f"{deadline} `{down}` releases them.",
        ]

    def leftovers(self) -> list[str]:
        return []

    def remove_orphans(self, progress: Printer) -> bool:
        return False

    def remove_without_state(self, progress: Printer) -> None:
        raise InputError("--without-state is for EKS. On this cluster, delete the stack's objects with kubectl.")

    def explain_failure(self, text: str) -> str | None:
        return self._released_by_guard()[1]

    def _released_by_guard(self) -> tuple[datetime | None, str | None]:
        """When the guard ended the deployed server's workers, and a sentence about it."""
        created = self.deployed.server_created_at if self.deployed else None
        lease = self._lease()
        if not created or not (at := guard.noted_time(lease, guard.RELEASED_AT, created)):
            return None, None
        cause = guard.annotation(lease, guard.RELEASED_BECAUSE)
        return at, f"The workers were ended from inside the cluster at {at:{_TIME}}, because {cause}."

    def _lease(self) -> Object:
        """Empty if it cannot be read, which must not fail a release."""
        if self.deployed and self.deployed.connection and self.deployed.lease:
            with contextlib.suppress(RunError):
                return read_lease(KubeApi(self.deployed.connection, patience_seconds=0), self.deployed.lease)
        return {}
