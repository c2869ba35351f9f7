"""Ends a stack's workers from inside the cluster, at the deadline or when nobody is left to do it.

Its orders are in a Lease, so an update changes them at once and without a new pod. Runs on Python 3.10, without
pydantic.
"""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from typing import NoReturn
from urllib.parse import urlencode

from dynorig_perf.job.api import InClusterApi, Object
from dynorig_perf.job.runtime import GRAPH_LABEL, TransientError, run_job, say

LEASE_SECONDS = 30
"""A command that has not renewed the Lease for this long is gone."""
ORDERS = "dynorig.io/orders"
GPUS_SINCE = "dynorig.io/gpus-since"
"""When all workers first had a node."""
HELD_SINCE = "dynorig.io/held-since"
"""When their GPU time began, which is earlier if some had a node before the others."""
RELEASED_AT = "dynorig.io/released-at"
RELEASED_BECAUSE = "dynorig.io/released-because"
GROUPS = {
    "leases": "apis/coordination.k8s.io/v1",
    "jobs": "apis/batch/v1",
    "deployments": "apis/apps/v1",
    "dynamographdeployments": "apis/nvidia.com/v1beta1",
    "dynamocomponentdeployments": "apis/nvidia.com/v1beta1",
    "leaderworkersets": "apis/leaderworkerset.x-k8s.io/v1",
}
GRAPH_PARTS = ("dynamocomponentdeployments", "leaderworkersets", "deployments")
"""What the operator makes of a graph, owners first."""

_POLL_SECONDS = 2
_UTC = timezone.utc  # noqa: UP017


@dataclass(frozen=True)
class Orders:
    plural: str
    """The kind of the server: `dynamographdeployments` or `deployments`."""
    server: str
    job: str | None = None
    """The benchmark Job, if the workers must end with it once the command is gone."""
    deadline_seconds: float | None = None
    wait_seconds: float = 0
    """How long the workers may wait for capacity."""
    others: Sequence[Object] = ()
    """The `plural`, `server` and `job` of each further server under the same orders."""
    spans_nodes: bool = False
    """Whether a server has multi-node workers. The guard then ends them even while the operator is down."""

    def for_each_server(self) -> list["Orders"]:
        return [replace(self, others=(), **each) for each in ({}, *self.others)]

    @property
    def needs_pod(self) -> bool:
        return bool(self.job or self.deadline_seconds)


def orders_in(lease: Object) -> Orders | None:
    text = annotation(lease, ORDERS)
    return Orders(**json.loads(text)) if text else None


def annotation(lease: Object, name: str) -> str:
    return str(lease.get("metadata", {}).get("annotations", {}).get(name, ""))


def parse_time(text: str) -> datetime:
    return datetime.fromisoformat(text.replace("Z", "+00:00"))


def noted_time(lease: Object, name: str, server_created_at: datetime) -> datetime | None:
    """A time in the Lease's annotations, unless it is about an earlier server."""
    text = annotation(lease, name)
    return parse_time(text) if text and parse_time(text) >= server_created_at else None


def expiry(lease: Object, server_created_at: datetime) -> datetime | None:
    """When the deadline passes. It counts from the GPUs' arrival or, if nobody noted that, from the end of the wait."""
    orders = orders_in(lease)
    if not orders or not orders.deadline_seconds:
        return None
    since = noted_time(lease, GPUS_SINCE, server_created_at)
    start = since.timestamp() if since else server_created_at.timestamp() + orders.wait_seconds
    return datetime.fromtimestamp(start + orders.deadline_seconds, _UTC)


class WorkerGuard:
    def __init__(self, api: InClusterApi, lease: str, clock: Callable[[], float] = time.time) -> None:
        self._api, self._lease, self._clock = api, lease, clock
        self._last_sign: object = None
        self._silent_since = clock()
        self._seen: set[str] = set()

    def check(self) -> None:
        """Deletes each server for which that is due."""
        try:
            self._check()
        except TransientError as error:
            if self._last_sign != str(error):
                say(str(error))
            self._last_sign = str(error)  # The command cannot renew the Lease during an outage either.

    def _check(self) -> None:
        lease = self._call("GET", "leases", self._lease)
        orders = orders_in(lease)
        servers = [
            (each, server)
            for each in (orders.for_each_server() if orders else [])
            if (server := self._call("GET", each.plural, each.server).get("metadata"))
        ]
        self._seen.update(server["uid"] for _, server in servers)
        # Only changes are timed, so the command's clock need not agree with this one.
        sign = (orders, len(self._seen), lease.get("spec", {}).get("renewTime"))
        if sign != self._last_sign:
            self._last_sign, self._silent_since = sign, self._clock()
        for each, server in servers:
            if "deletionTimestamp" not in server:
                self._release_if_due(lease, each, server)
        for each, server in servers:
            if "deletionTimestamp" in server and each.spans_nodes:
                self._delete_parts(each.server)

    def _release_if_due(self, lease: Object, orders: Orders, server: Object) -> None:
        ends = expiry(lease, parse_time(server["creationTimestamp"]))
        if ends and self._clock() >= ends.timestamp():
            self._release(orders, server["uid"], "the deadline had passed")
        elif orders.job and self._clock() - self._silent_since > LEASE_SECONDS and self._is_over(orders.job):
            self._release(orders, server["uid"], "the command was gone and the benchmark was over")

    def _is_over(self, name: str) -> bool:
        job = self._call("GET", "jobs", name)
        conditions = job.get("status", {}).get("conditions", [])
        return not job or any(c["type"] in ("Complete", "Failed") and c["status"] == "True" for c in conditions)

    def _release(self, orders: Orders, uid: str, cause: str) -> None:
        options = {"propagationPolicy": "Background", "preconditions": {"uid": uid}}
        self._call("DELETE", orders.plural, orders.server, options)
        say(f"Ended the workers of {orders.server}, because {cause}.")
        notes = {RELEASED_AT: datetime.fromtimestamp(self._clock(), _UTC).isoformat(), RELEASED_BECAUSE: cause}
        self._call("PATCH", "leases", self._lease, {"metadata": {"annotations": notes}})

    def _delete_parts(self, graph: str) -> None:
        """A deleted graph waits for the operator to clear its finalizer, and keeps its pods until then."""
        query = urlencode({"labelSelector": f"{GRAPH_LABEL}={graph}"})
        for plural in GRAPH_PARTS:
            for part in self._api.call("GET", GROUPS[plural], f"{plural}?{query}").get("items", []):
                if "deletionTimestamp" not in part["metadata"]:
                    self._call("DELETE", plural, part["metadata"]["name"], {"propagationPolicy": "Background"})

    def _call(self, method: str, plural: str, name: str, body: Object | None = None) -> Object:
        return self._api.call(method, GROUPS[plural], f"{plural}/{name}", body)


def guard(lease: str) -> NoReturn:
    worker_guard = WorkerGuard(InClusterApi(), lease)
    while True:
        worker_guard.check()
        time.sleep(_POLL_SECONDS)


if __name__ == "__main__":
    run_job(guard)
