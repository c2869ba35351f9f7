"""The guard's Lease from outside the cluster: renewing it, and the times that are noted on it."""

import contextlib
import threading
from datetime import UTC, datetime
from typing import Any

from dynorig_components.kube.api import Connection, KubeApi, Object
from dynorig_components.kube.failures import step_api
from dynorig_components.kube.triage import GRACE_SECONDS, Timers, Triage
from dynorig_components.kube.waits import pause
from dynorig_components.manifests.pods import NAME_LABEL
from dynorig_perf.errors import RunError
from dynorig_perf.job import guard
from dynorig_perf.job.api import MERGE_PATCH
from dynorig_perf.job.readiness import GpuArrival, is_ready, live_pods

_RENEWAL_SECONDS = guard.LEASE_SECONDS / 6


def read_lease(api: KubeApi, name: str | None) -> Object:
    """Returns the Lease, or an empty object if there is none."""
    return (api.get("leases", name) if name else None) or {}


def keep_renewing(connection: Connection, name: str) -> threading.Event:
    """Renews the Lease until the returned event is set, or this process ends."""
    done = threading.Event()

    def renew() -> None:
        api = None
        while not done.is_set():
            with contextlib.suppress(RunError):  # The waits report a cluster that cannot be reached.
                api = api or KubeApi(connection, patience_seconds=0)
                _patch(api, name, {"spec": {"renewTime": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"}})
            done.wait(_RENEWAL_SECONDS)

    threading.Thread(target=renew, daemon=True).start()
    return done


def note_gpus(api: KubeApi, name: str, server_name: str, arrival: GpuArrival) -> None:
    """Notes when the workers got their GPUs. A server keeps its first note, so no update moves its deadline."""
    lease = read_lease(api, name)
    orders = guard.orders_in(lease)
    plurals = {each.server: each.plural for each in orders.for_each_server()} if orders else {}
    if server_name in plurals and (server := api.get(plurals[server_name], server_name)):
        created = guard.parse_time(server["metadata"]["creationTimestamp"])
        if not guard.noted_time(lease, guard.GPUS_SINCE, created):
            times = {guard.GPUS_SINCE: arrival.last, guard.HELD_SINCE: arrival.mean}
            notes = {key: max(time, created).isoformat() for key, time in times.items()}
            _patch(api, name, {"metadata": {"annotations": notes}})


def await_guard(args: dict[str, Any]) -> dict[str, Any]:
    name = args["deployment"]
    with step_api(args) as api:
        triage, timers = Triage(api, name), Timers()
        while not any(map(is_ready, pods := live_pods(api.list("pods", labelSelector=f"{NAME_LABEL}={name}")))):
            triage.examine(pods)
            missing = f"The Deployment {name} has no pod. Read its events, then run `pulumi up --refresh`."
            timers.fail_if_lasting("pod", None if pods else missing, 2 * GRACE_SECONDS)
            pause(0.3)
    return {}


def _patch(api: KubeApi, name: str, change: Object) -> None:
    response = api.request("PATCH", api.path("leases", name), body=change, content_type=MERGE_PATCH)
    if not response.is_success:
        raise RunError(f"The Lease {name} cannot be patched (HTTP {response.status_code}). Check your rights to it.")
