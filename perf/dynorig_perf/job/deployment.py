"""The deployment as the benchmark Job sees it: whether it serves, and whether it is still the one that did."""

import json
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from http.client import HTTPException
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from dynorig_perf.endpoint import Endpoint
from dynorig_perf.job.pods import Pods, url_host
from dynorig_perf.job.readiness import (
    Json,
    completion_request,
    completion_text,
    group_of,
    is_simulated,
    lists_model,
    live_pods,
    own_health,
    pods_pending,
    role_of,
    route_pending,
    serving_pending,
    worker_instances,
)
from dynorig_perf.job.runtime import TransientError, with_retries
from dynorig_perf.probes.client import concurrently

_DIRECT = build_opener(ProxyHandler({}))
_PROBE_SECONDS = 1


@dataclass(frozen=True)
class Serving:
    """The deployment at the moment when it was found to serve."""

    pods: list[Json]
    health: Json

    @property
    def workers(self) -> list[Json]:
        return [pod for pod in self.pods if role_of(pod) == "worker"]

    @property
    def simulated(self) -> bool:
        return is_simulated(self.health)

    @property
    def created_at(self) -> float:
        """Of the first worker pod."""
        return min(datetime.fromisoformat(pod["metadata"]["creationTimestamp"]).timestamp() for pod in self.workers)


class Deployment:
    def __init__(self, endpoint: Endpoint, pods: Pods) -> None:
        assert endpoint.pods
        self._endpoint, self._watched = endpoint, endpoint.pods
        self._pods = pods
        self._retired: frozenset[str] = frozenset()

    def answers(self) -> bool:
        """A cheap sign that `look` is worth a call to the API server."""
        # Without the pods, a neighbour's workers cannot be told from ours, so only too few count.
        listed = len(worker_instances(self._get("/health") or {}) - self._retired)
        if self._watched.dynamo and listed < self._watched.workers:
            return False
        return lists_model(self._get("/v1/models") or {}, self._endpoint.model)

    def look(self) -> Serving | str:
        """What serves, or what is still awaited."""
        try:
            pods = self._pods.list()
        except TransientError as error:
            return str(error)
        if pending := pods_pending(pods, self._watched.groups):
            return pending
        health = own_health(self._get("/health") or {}, live_pods(pods))
        return self._listing_pending(health) or self._completion_pending() or Serving(live_pods(pods), health)

    def disturbance(self, serving: Serving) -> str | None:
        """What has restarted or left since then. Raises TransientError if the cluster cannot say."""
        # A frontend under load may be slow to answer, which is no fault; one that died shows in its pod.
        health = self._get("/health") if self._watched.dynamo else None
        now = {pod["metadata"]["uid"]: pod for pod in live_pods(self._pods.list())}
        for before in serving.pods:
            if change := _change(before, now.get(before["metadata"]["uid"])):
                group = group_of(before, self._watched.groups)
                return f"The {group.name if group else role_of(before)} pod {before['metadata']['name']} {change}"
        if health and worker_instances(own_health(health, serving.pods)) != worker_instances(serving.health):
            return "A worker left or joined the frontend's list"
        return None

    def restart_workers(self, serving: Serving) -> None:
        self._retired = worker_instances(serving.health)
        for pod in serving.workers:
            with_retries(partial(self._pods.delete, pod["metadata"]["name"]))

    def images(self, serving: Serving) -> dict[str, str]:
        """From each image's name to the digest that runs, the Job's own included."""
        pods, images = [*serving.pods], {}
        with suppress(TransientError):
            pods.append(self._pods.own())
        for pod in pods:
            names = {each["name"]: each["image"] for each in pod.get("spec", {}).get("containers", [])}
            for status in _containers(pod):
                if status.get("imageID") and status["name"] in names:
                    images[names[status["name"]]] = status["imageID"].rpartition("@")[2]
        return images

    def _listing_pending(self, health: Json) -> str | None:
        if worker_instances(health) & self._retired:
            return "the frontend still lists a worker that was stopped"
        return serving_pending(health, self._get("/v1/models") or {}, self._endpoint.model, self._watched)

    def _completion_pending(self) -> str | None:
        body = json.dumps(completion_request(self._endpoint.model, self._watched.groups)).encode()
        request = Request(f"{self._endpoint.url}/v1/chat/completions", body, {"Content-Type": "application/json"})
        try:
            with _DIRECT.open(request, timeout=60) as response:
                answer = json.load(response)
        except HTTPError as error:
            return f"a chat completion fails with HTTP {error.code}"
        except (OSError, HTTPException, ValueError) as error:
            return f"a chat completion fails with {type(error).__name__}"
        if not completion_text(answer):
            return "a chat completion comes back empty"
        return route_pending(answer, self._watched.groups)

    def _get(self, path: str) -> Json | None:
        try:
            with _DIRECT.open(self._endpoint.url + path, timeout=1) as response:
                body = json.load(response)
        except (OSError, HTTPException, ValueError):
            return None
        return body if isinstance(body, dict) else None


def passes_readiness_probes(pods: list[Json]) -> bool:
    """Sends each container's readiness probe now. False also if one has no HTTP probe, or cannot be reached."""

    def passes(url: str) -> bool:
        try:
            with _DIRECT.open(url, timeout=_PROBE_SECONDS):
                return True
        except (OSError, HTTPException, ValueError):
            return False

    urls = [_readiness_url(pod, container) for pod in pods for container in pod["spec"]["containers"]]
    return all(urls) and all(concurrently(passes, filter(None, urls)))


def _readiness_url(pod: Json, container: Json) -> str | None:
    probe, address = container.get("readinessProbe", {}).get("httpGet"), pod["status"].get("podIP")
    if not probe or not address or probe.get("host") or probe.get("scheme", "HTTP") != "HTTP":
        return None
    named_ports = {port.get("name"): port["containerPort"] for port in container.get("ports", [])}
    port = named_ports.get(probe["port"], probe["port"])
    return f"http://{url_host(address)}:{port}/{probe.get('path', '').lstrip('/')}"


def _change(before: Json, now: Json | None) -> str | None:
    if now is None or now["metadata"].get("deletionTimestamp"):
        return "was removed"
    restarts = {status["name"]: status.get("restartCount") for status in _containers(before)}
    for status in _containers(now):
        state = status.get("state", {})
        if status.get("restartCount") != restarts.get(status["name"]) or "running" not in state:
            ending = state.get("terminated") or status.get("lastState", {}).get("terminated")
            return f"restarted ({ending.get('reason')}, exit code {ending.get('exitCode')})" if ending else "restarted"
    return None


def _containers(pod: Json) -> list[Json]:
    return pod.get("status", {}).get("containerStatuses") or []
