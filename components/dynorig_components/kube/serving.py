"""Waits until a deployment really serves."""

import io
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import httpx2

from dynorig_components.kube.api import KubeApi, Object
from dynorig_components.kube.failures import step_api
from dynorig_components.kube.lease import note_gpus
from dynorig_components.kube.operator import GraphWatch, GroupWatch
from dynorig_components.kube.pod_logs import follow_in_step
from dynorig_components.kube.triage import GRACE_SECONDS, PROVISIONING_SECONDS, Timers, Triage, unready_container
from dynorig_components.kube.waits import pause, say
from dynorig_components.manifests.pods import GPU, GRAPH_LABEL, HTTP_PORT, ROLE_LABEL
from dynorig_perf.client import Json, NoReplyError, Reply, ServerClient
from dynorig_perf.endpoint import Endpoint
from dynorig_perf.errors import RunError
from dynorig_perf.events import Event, EventKind
from dynorig_perf.job import readiness
from dynorig_perf.model import Spec
from dynorig_perf.text import printable

_TIMES = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+Z")
_REMINDER_SECONDS = 15
_QUEUE_POLL_SECONDS = 2
_QUEUE_REMINDER_SECONDS = 60
_FAILING_COMPLETION_SECONDS = 20
_READ_LOGS = "Read the logs of the frontend and the workers."


class ServingWait(Spec):
    """What `await_serving` waits for."""

    name: str
    service: str
    endpoint: Endpoint
    timeout_minutes: int
    nodes_are_joining: bool = False
    capacity_wait_seconds: float = 0
    lease: str | None = None


def await_serving(args: dict[str, Any]) -> dict[str, Any]:
    deployment = ServingWait.model_validate_json(args["deployment"])
    follow_in_step(args)  # From the start, because a multi-node worker that crashes gets new pods.
    with step_api(args) as api:
        _Wait(api, deployment).run()
    return {}


@dataclass(frozen=True)
class ProxyTransport:
    """Reaches a Service from outside the cluster, through the API server. Replies arrive whole."""

    api: KubeApi
    service: str

    @contextmanager
    def open(self, method: str, path: str, body: Json | None, seconds: float) -> Iterator[tuple[Reply, Iterable[str]]]:
        proxied = self.api.path("services", f"{self.service}:{HTTP_PORT}/proxy{path}")
        try:
            response = self.api.send(method, proxied, body=body, timeout=seconds)
        except httpx2.RequestError as error:
            raise NoReplyError(self.service, str(error) or type(error).__name__, "Check the cluster.") from None
        reply = Reply(self.service + path, response.status_code, response.headers.get("content-type", ""))
        yield reply, io.StringIO(response.text)


class _Wait:
    def __init__(self, api: KubeApi, deployment: ServingWait) -> None:
        assert deployment.endpoint.pods
        self._api, self._wanted = api, deployment
        self._model, self._watched = deployment.endpoint.model, deployment.endpoint.pods
        self._client = ServerClient(ProxyTransport(api, deployment.service))
        waits = bool(deployment.capacity_wait_seconds)
        self._triage = Triage(api, deployment.name, gpus=deployment.endpoint.gpus or 0, waits_for_capacity=waits)
        self._queued_seconds, self._gpus_noted = 0.0, False
        self._started = time.monotonic()
        self._graph = GraphWatch(api, deployment.name, self._watched.groups) if self._watched.dynamo else None
        self._groups = GroupWatch(api, self._watched) if self._watched.spans_nodes else None
        self._timers = Timers()

    def run(self) -> None:
        printed, printed_at = "", 0.0
        while True:
            pods, pending = self._poll()
            if self._triage.queued:
                self._await_capacity()
                continue
            elapsed = time.monotonic() - self._started - self._queued_seconds
            if pending is None:
                self._require_own_workers_only()
                say(Event(EventKind.SERVING, f"{self._model} answered a chat completion after {elapsed:.0f} s"))
                return
            if elapsed > 60 * self._wanted.timeout_minutes:
                raise RunError(
                    f"{self._wanted.name} did not serve within {self._wanted.timeout_minutes} minutes: {pending}."
                    " Read the workers' logs; if they are only slow, raise serving.startTimeoutMinutes."
                )
            if (pending != printed and elapsed - printed_at > 2) or elapsed - printed_at > _REMINDER_SECONDS:
                say(f"{self._wanted.name}, {elapsed:.0f} s: {pending}{self._activity(pods)}")
                printed, printed_at = pending, elapsed
            pause(0.5)

    def _poll(self) -> tuple[list[Object], str | None]:
        pods = self._api.list("pods", labelSelector=self._watched.selector)
        lease, arrival = self._wanted.lease, readiness.gpu_arrival(pods, self._watched.groups)
        if lease and arrival and not self._gpus_noted:
            note_gpus(self._api, lease, self._wanted.name, arrival)
            self._gpus_noted = True
        return pods, self._pending(pods)

    def _await_capacity(self) -> None:
        """Returns once no pod is queued. The start timeout stands still meanwhile."""
        name, limit = self._wanted.name, self._wanted.capacity_wait_seconds
        began, remind_at = time.monotonic() - self._queued_seconds, 0.0
        while cause := self._triage.queued:
            waited = self._queued_seconds
            if waited > limit:
                raise RunError(
                    f"{name} got no capacity within {limit / 60:g} min: {cause}.\n"
                    "Raise cluster.waitForCapacity, or try again later."
                )
            if waited >= remind_at:
                text = f"{name} waits for capacity, {waited / 60:.0f} of {limit / 60:g} min: {cause}"
                say(Event(EventKind.QUEUED, text))
                remind_at = waited + _QUEUE_REMINDER_SECONDS
            pause(_QUEUE_POLL_SECONDS)
            self._poll()
            self._queued_seconds = time.monotonic() - began
        say(Event(EventKind.WAITING, f"{name} has capacity after {self._queued_seconds:.0f} s"))

    def _pending(self, listed: list[Object]) -> str | None:
        wanted, watched = self._wanted, self._watched
        if self._groups:
            self._groups.examine(listed, self._triage.events, queued=bool(self._triage.queued))
        pods = readiness.live_pods(listed)
        current = [pod for pod in pods if readiness.group_of(pod, watched.groups)]
        self._triage.examine(
            current,
            expected=sum(group.pods for group in watched.groups),
            room_is_coming=len(current) < len(pods) or self._nodes_are_joining(current),
        )
        pending = readiness.pods_pending(pods, watched.groups)
        has_pods = bool(pods or self._triage.queued)  # A full quota is not the operator's fault.
        graph_pending = self._graph.pending(has_pods=has_pods, pods_ready=not pending) if self._graph else None
        self._require_old_workers_to_end([pod for pod in pods if pod not in current])
        if pending or graph_pending:
            return pending or graph_pending
        found = readiness.check_readiness(self._client, wanted.endpoint, pods)
        if isinstance(found, readiness.Serving):
            return None
        unlisted = None if found.listed else f"Every pod is ready, but {found.reason}.\n{_READ_LOGS}"
        self._timers.fail_if_lasting("unlisted", unlisted, 2 * GRACE_SECONDS)
        if found.listed:
            failing = f"{self._model} is listed but does not serve. {found.reason}\n{_READ_LOGS}"
            self._timers.fail_if_lasting("completion", failing, _FAILING_COMPLETION_SECONDS)
        return found.reason

    def _require_own_workers_only(self) -> None:
        """Raises if the frontend would take other workers, as of a killed round, which bare Pulumi removes last."""
        name = self._wanted.name
        workers = self._api.list("pods", labelSelector=f"{GRAPH_LABEL},{ROLE_LABEL}=worker") if self._graph else []
        for pod in readiness.live_pods(workers):
            other = pod["metadata"]["labels"][GRAPH_LABEL]
            if other != name and other.startswith(name) and "deletionTimestamp" not in pod["metadata"]:
                raise RunError(
                    f"The frontend of {name} would also send requests to the workers of {other}, whose name starts"
                    " with its own. If they are this stack's, run `dynorig park` and start again."
                )

    def _require_old_workers_to_end(self, old: list[Object]) -> None:
        """Raises if an earlier spec's worker stays, because the new ones would wait for its GPUs until the timeout."""
        for pod in old:
            name, grace = pod["metadata"]["name"], pod["metadata"].get("deletionGracePeriodSeconds", 0)
            problem = (
                f"The worker pod {name} of an earlier spec does not end, and holds its GPUs.\n"
                "Check its node and the Dynamo operator, or run `dynorig park` and start again."
            )
            if readiness.role_of(pod) == "worker":
                self._timers.fail_if_lasting(name, problem, 2 * GRACE_SECONDS + grace)

    def _nodes_are_joining(self, pods: list[Object]) -> bool:
        if not self._wanted.nodes_are_joining or time.monotonic() - self._started > PROVISIONING_SECONDS:
            return False
        if all(pod["spec"].get("nodeName") for pod in pods):
            return False
        nodes = (self._api.read("/api/v1/nodes") or {}).get("items", [])
        return sum(int(node["status"].get("allocatable", {}).get(GPU, 0)) for node in nodes) < (
            self._wanted.endpoint.gpus or 0
        )

    def _activity(self, pods: list[Object]) -> str:
        """What one unready worker is doing."""
        for pod in pods:
            container = unready_container(pod)
            is_current = readiness.group_of(pod, self._watched.groups)
            if is_current and readiness.role_of(pod) == "worker" and not readiness.is_ready(pod):
                log = self._api.log(pod["metadata"]["name"], container=container.get("name", "main"), tailLines="1")
                line = _TIMES.sub("", printable(log)).strip()
                state = container.get("state", {}).get("waiting", {}).get("reason") or pod["status"].get("phase")
                return f" (a worker: {line[:120] or state})"
        return ""
