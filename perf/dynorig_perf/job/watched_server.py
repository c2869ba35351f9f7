"""A Kubernetes deployment as the point runner's `Server`."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from dynorig_perf.client import HEALTH, MODELS, Json, ServerClient, concurrently, listed_models, objects
from dynorig_perf.endpoint import Endpoint
from dynorig_perf.errors import RunError
from dynorig_perf.events import Event, EventKind
from dynorig_perf.job import readiness
from dynorig_perf.job.efa_proof import EfaProof
from dynorig_perf.job.pods import (
    REMOVED,
    Pods,
    frontend_client,
    image_digests,
    named_ports,
    passes_readiness_probe,
    pod_change,
    pod_url,
)
from dynorig_perf.job.readiness import Pending, Serving, group_of, is_follower, worker_instances
from dynorig_perf.job.runtime import TransientError, say
from dynorig_perf.runner.server import ServerStart
from dynorig_perf.specs import Traffic
from dynorig_perf.telemetry import nvidia_smi
from dynorig_perf.telemetry.gpus import PodGpus
from dynorig_perf.telemetry.poller import MetricsUrl, Sampler


class WatchedServer:
    restart_lag_seconds = 2.0
    """The kubelet checks its containers once a second, and then reports."""
    _serving: Serving

    def __init__(
        self,
        endpoint: Endpoint,
        pods: Pods,
        markers: Path,
        timeout_minutes: int,
        capacity_wait_seconds: float = 0,
        efa_traffic: Mapping[str, Sequence[Traffic]] | None = None,
    ) -> None:
        """Files in `markers` tell later Jobs which worker pods have been used."""
        assert endpoint.pods
        self._endpoint, self._watched, self._pods = endpoint, endpoint.pods, pods
        self._client = ServerClient.of(endpoint, get_seconds=1)
        self._markers, self._timeout_minutes = markers, timeout_minutes
        self._capacity_wait_seconds, self._has_gpus = capacity_wait_seconds, False
        self._api_error = ""
        self._efa = EfaProof(pods, endpoint.pods.groups, efa_traffic or {})

    def wait_until_serving(self, tick: Callable[[], None]) -> ServerStart:
        began, checked_at, shown = time.time(), 0.0, ""
        starting_since = began
        while True:
            tick()
            if self._may_serve() or time.time() > checked_at + 2:
                checked_at, found = time.time(), self._check_readiness()
                if isinstance(found, Serving):
                    break
                if not self._has_gpus:
                    starting_since = min(time.time(), began + self._capacity_wait_seconds)
                if time.time() > starting_since + self._timeout_minutes * 60:
                    raise RunError(
                        f"The deployment did not serve within {self._timeout_minutes} minutes: "
                        f"{found.reason.rstrip('.')}. See its logs."
                    )
                if found.reason != shown:
                    shown = found.reason
                    say(str(Event(EventKind.WAITING, f"Waiting: {shown}")))
            time.sleep(0.1)
        self._serving, pods = found, [*found.pods]
        arrival = readiness.gpu_arrival(pods, self._watched.groups)
        # The start of workers that an earlier run used is not this run's cost.
        markers = [self._markers / f"worker-{pod['metadata']['uid']}.used" for pod in self._workers]
        since = arrival.mean.timestamp() if arrival else began
        if any(marker.exists() for marker in markers):
            since = max(since, began)
        for marker in markers:
            marker.touch()
        with suppress(TransientError):
            pods.append(self._pods.own())
        samplers = pod_samplers(self._endpoint, found.pods)
        simulated = readiness.is_simulated(found.health)
        require_fabric = None if simulated else partial(self._efa.require, found.pods)
        return ServerStart(since, simulated, image_digests(pods), samplers, require_fabric)

    def verify(self) -> bool:
        try:
            disturbance = self._disturbance()
        except TransientError as error:
            if str(error) != self._api_error:
                self._api_error = str(error)
                say(self._api_error)
            return False
        if disturbance:
            raise RunError(f"{disturbance} during the benchmark. See its logs, and run again.")
        return True

    def is_alive(self) -> bool:
        """A container that died cannot answer, and its replacement takes longer to be ready than to be reported.

        A follower has no such probe, so the end of a multi-node worker's point waits for the kubelet's report.
        """
        containers = [(pod, each) for pod in self._serving.pods for each in pod["spec"]["containers"]]
        return all(concurrently(lambda pair: passes_readiness_probe(*pair), containers))

    @property
    def _workers(self) -> list[Json]:
        return [pod for pod in self._serving.pods if readiness.role_of(pod) == "worker"]

    def _may_serve(self) -> bool:
        """A cheap sign that the pods are worth a call to the API server."""
        # Without the pods, a neighbour's workers cannot be told from ours, so only too few count.
        listed = len(worker_instances(self._client.read(HEALTH)))
        if self._watched.dynamo and listed < self._watched.workers:
            return False
        return self._endpoint.model in listed_models(self._client.read(MODELS))

    def _check_readiness(self) -> Serving | Pending:
        try:
            pods = self._pods.list()
            self._efa.watch(pods)
            self._has_gpus = readiness.gpu_arrival(pods, self._watched.groups) is not None
            return readiness.check_readiness(self._client, self._endpoint, pods, frontend_client)
        except TransientError as error:
            return Pending(str(error))

    def _disturbance(self) -> str | None:
        """What has restarted or left since the deployment served. Raises TransientError if the cluster cannot say."""
        pods, workers = self._serving.pods, worker_instances(self._serving.health)
        # A frontend under load may be slow to answer, which is no fault; one that died shows in its pod.
        health = self._client.read(HEALTH) if self._watched.dynamo else None
        now = {pod["metadata"]["uid"]: pod for pod in readiness.live_pods(self._pods.list())}
        if changes := [(pod, how) for pod in pods if (how := pod_change(pod, now.get(pod["metadata"]["uid"])))]:
            # A restart in a multi-node worker removes all its pods, so the restart is the cause to name.
            pod, how = min(changes, key=lambda change: change[1] == REMOVED)
            group = readiness.group_of(pod, self._watched.groups)
            return f"The {group.name if group else readiness.role_of(pod)} pod {pod['metadata']['name']} {how}"
        if health and worker_instances(readiness.own_health(health, pods)) != workers:
            return "A worker left or joined the frontend's list"
        return None


def pod_samplers(endpoint: Endpoint, pods: list[Json]) -> list[Sampler]:
    assert endpoint.pods
    samplers: list[Sampler] = []
    for pod in pods:
        if not (group := group_of(pod, endpoint.pods.groups)) or not pod.get("status", {}).get("podIP"):
            continue
        containers = objects(pod.get("spec"), "containers")
        # The operator's Service and probes use these names, and `bind` gives a plain server the second.
        name = "system" if endpoint.pods.dynamo and group.role != "frontend" else "http"
        port = next(filter(None, (named_ports(each).get(name) for each in containers)), None)
        if port and not is_follower(pod):  # It takes no request, and so would look like an idle worker.
            url = f"{pod_url(pod, port)}/metrics"
            samplers.append(MetricsUrl(url, pod["metadata"]["name"], group.role, endpoint.model))
        samplers += [PodGpus(pod_url(pod, each)) for each in map(_gpu_readings_port, containers) if each]
    return samplers


def _gpu_readings_port(container: Json) -> int | None:
    """None unless the container's hook is ours, which ends in the reader's source and its port."""
    command = container.get("lifecycle", {}).get("postStart", {}).get("exec", {}).get("command", [])
    return int(command[-1]) if any(nvidia_smi.FIELDS in word for word in command[-2:-1]) else None
