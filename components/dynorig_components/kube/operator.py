"""Follows what the Dynamo operator and LeaderWorkerSet make of a graph, and unblocks a stuck rollout."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator, Sequence

from dynorig_components.kube.api import KubeApi, Object
from dynorig_components.kube.triage import GRACE_SECONDS, Timers, container_statuses, crash, failure
from dynorig_components.kube.waits import say
from dynorig_components.manifests.pods import GRAPH_LABEL, ROLE_LABEL, SPEC_LABEL
from dynorig_perf.endpoint import PodGroup, WatchedPods
from dynorig_perf.errors import RunError
from dynorig_perf.job.readiness import WORKER_INDEX_LABEL, group_of, is_follower

COMPONENTS = "dynamocomponentdeployments"

_SETTLE_SECONDS = 5
"""A healthy operator acts on a change within this time."""
_NO_ORCHESTRATOR = "no multinode orchestrator available"
_READ_LOG = "Read the operator's log."
_MOST_LOGS = 2
_FINAL_REJECTIONS = {
    r"no more than 63": "Shorten serving.name, or in a manifest the name of the graph or of the component.",
    r"violates PodSecurity": "Check the namespace's Pod Security level.",
    r" is invalid: ": "Correct the setting that it names.",
}
"""What waiting does not mend, unlike a full quota or a webhook that is starting."""


def component_deployments(api: KubeApi, graph: str) -> list[Object]:
    """The graph's DynamoComponentDeployments. Empty for a user who may not list them."""
    return list(api.list_if_allowed(api.path(COMPONENTS), labelSelector=f"{GRAPH_LABEL}={graph}") or [])


class GraphWatch:
    """Follows one graph through one wait."""

    def __init__(
        self, api: KubeApi, name: str, groups: Sequence[PodGroup], *, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._api, self._name, self._timers = api, name, Timers(clock)
        self._hashes = {group.spec_hash for group in groups}

    def pending(self, *, has_pods: bool, pods_ready: bool) -> str | None:
        """None once the operator reports the current spec as ready. Raises RunError if it never will."""
        graph = self._api.get("dynamographdeployments", self._name)
        if graph is None:
            raise RunError(f"The DynamoGraphDeployment {self._name} is gone. `pulumi up --refresh` creates it again.")
        status = graph.get("status", {})
        ready = _condition(graph, "Ready")
        # Before 1.5, the operator sets no observedGeneration on the condition.
        is_seen = status.get("observedGeneration") == graph["metadata"]["generation"]
        components = component_deployments(self._api, self._name)
        if is_seen and ready.get("status") == "True":
            # With enough free GPUs, a multi-node graph is ready while its old workers still take requests.
            return "old workers have yet to be removed" if self._remove_abandoned(components, idle_too=False) else None
        if _NO_ORCHESTRATOR in ready.get("message", ""):
            raise RunError(
                f"The Dynamo operator cannot create multi-node workers: {_NO_ORCHESTRATOR}.\n"
                "It looks for the LeaderWorkerSet and Volcano APIs only when it starts. Install both, then restart it."
            )
        rejected = next(filter(None, map(_reconcile_error, filter(self._is_current, components))), None)
        self._timers.fail_if_lasting("component", rejected, 2 * _SETTLE_SECONDS)
        if is_seen:
            self._remove_abandoned(components, idle_too=pods_ready)
        problem = None
        if status.get("state") == "failed":
            problem = f"The Dynamo operator cannot create the graph: {ready.get('message')}."
        elif not is_seen or not has_pods:
            problem = "The Dynamo operator has created no pods for the graph's current spec."
        elif pods_ready:
            problem = f"Every pod is ready, but the Dynamo operator reports: {ready.get('message')}."
        self._timers.fail_if_lasting("operator", problem and f"{problem}\n{_READ_LOG}", 2 * GRACE_SECONDS)
        return "waiting for the Dynamo operator"

    def _is_current(self, component: Object) -> bool:
        return _pod_labels(component).get(SPEC_LABEL) in self._hashes

    def _remove_abandoned(self, components: list[Object], *, idle_too: bool) -> bool:
        """Returns whether there was an old worker component, which `idle_too` counts even without replicas.

        The operator never removes the old workers of a multi-node graph. In other graphs it forgets those of spec B
        after spec A, an unfinished rollout to B and A again.
        """
        found = False
        for component in components:
            name = component["metadata"]["name"]
            is_old = _pod_labels(component).get(ROLE_LABEL) == "worker" and not self._is_current(component)
            in_the_way = is_old and (component["spec"].get("replicas") or idle_too)
            abandoned = bool(in_the_way) and "deletionTimestamp" not in component["metadata"]
            found |= abandoned
            if self._timers.has_lasted(name, abandoned, _SETTLE_SECONDS):
                # If this is not allowed, the wait fails on the old pods and names them.
                with contextlib.suppress(RunError):
                    self._api.delete(COMPONENTS, name)
                    say(f"Removed the DynamoComponentDeployment {name}, which an unfinished rollout left behind.")
        return found


class GroupWatch:
    """Follows the pods of a graph's multi-node workers through one wait.

    LeaderWorkerSet answers any restart by recreating the whole group under the same names, so no pod stays in
    CrashLoopBackOff, and a crashed container's log lasts only seconds.
    """

    def __init__(self, api: KubeApi, watched: WatchedPods, *, clock: Callable[[], float] = time.monotonic) -> None:
        self._api, self._watched, self._timers = api, watched, Timers(clock)
        self._uids: dict[str, str] = {}
        self._replaced: str | None = None

    def examine(self, pods: list[Object], events: list[Object], *, queued: bool = False) -> None:
        """Raises if a group cannot start. `pods` includes ending ones, and a queue may replace `queued` pods."""
        self._require_pods_to_be_admitted(events)
        if queued:
            self._uids, self._replaced = {}, None
        for pod in pods:
            name, uid = pod["metadata"]["name"], pod["metadata"]["uid"]
            if WORKER_INDEX_LABEL in pod["metadata"]["labels"] and group_of(pod, self._watched.groups):
                if self._uids.get(name, uid) != uid:
                    self._replaced = name
                self._uids[name] = uid
        self._require_no_crash([pod for pod in pods if pod["metadata"]["uid"] in self._uids.values()])
        # If a crash was missed, the next one shows its log within this time.
        if self._timers.has_lasted("replaced", bool(self._replaced), GRACE_SECONDS):
            raise RunError(
                f"The group of the pod {self._replaced} was recreated while it started, because one of its containers"
                f" ended or one of its pods was deleted.{self._culprit()}\n"
                "Read the pods' logs and check their nodes, then run again."
            )

    def _require_no_crash(self, pods: list[Object]) -> None:
        """Raises with the logs of the earliest crashes, because one takes the other pods' engines with it."""
        crashes = [(ended, pod, container) for pod in pods for container, ended in _endings(pod)]
        crashes.sort(key=lambda each: (each[0].get("finishedAt") or "", not is_follower(each[1])))
        if shown := [
            str(failure(self._api, pod["metadata"]["name"], crash(container, ended)))
            for ended, pod, container in crashes[:_MOST_LOGS]
        ]:
            raise RunError("\n".join(shown))

    def _culprit(self) -> str:
        events = self._api.list("events", fieldSelector="reason=RecreateGroup")
        own = [each for each in events if str(self._replaced).startswith(each["involvedObject"]["name"])]
        return f" LeaderWorkerSet reports: {own[-1].get('message')}." if own else ""

    def _require_pods_to_be_admitted(self, events: list[Object]) -> None:
        for event in events:
            owner, message = event["involvedObject"], event.get("message", "")
            if (event.get("reason"), owner.get("kind")) != ("FailedCreate", "StatefulSet"):
                continue
            remedy = next((text for cause, text in _FINAL_REJECTIONS.items() if re.search(cause, message)), None)
            if remedy and self._lacks_pods(owner["uid"]):
                raise RunError(f"The StatefulSet {owner['name']} cannot create its pods: {message}\n{remedy}")

    def _lacks_pods(self, uid: str) -> bool:
        """Whether this StatefulSet is of the current spec and lacks pods. Events outlive their cause."""
        hashes = {group.spec_hash for group in self._watched.groups}
        found = self._api.list_if_allowed(self._api.path("statefulsets"), labelSelector=self._watched.selector)
        return any(
            each["metadata"]["uid"] == uid
            and each["spec"]["template"]["metadata"]["labels"].get(SPEC_LABEL) in hashes
            and each.get("status", {}).get("replicas", 0) < each["spec"]["replicas"]
            for each in found or []
        )


def _pod_labels(component: Object) -> Object:
    return component["spec"].get("podTemplate", {}).get("metadata", {}).get("labels") or {}


def _condition(resource: Object, kind: str) -> Object:
    return next((each for each in resource.get("status", {}).get("conditions", []) if each["type"] == kind), {})


def _reconcile_error(component: Object) -> str | None:
    """Why the operator cannot create a component's Deployment. The graph itself only says "pending"."""
    available = _condition(component, "Available")
    if (available.get("status"), available.get("reason")) != ("False", "Reconciling"):
        return None
    return (
        f"The Dynamo operator cannot create {component['metadata']['name']}: {available.get('message')}\n"
        "Correct the setting that it names."
    )


def _endings(pod: Object) -> Iterator[tuple[str, Object]]:
    """Each container that ended by itself, and how. A follower has no probes, so it is ready again at once."""
    for container in container_statuses(pod):
        now = container.get("state", {}).get("terminated", {})
        if before := container.get("lastState", {}).get("terminated"):
            yield container["name"], before
        elif now.get("exitCode") and "deletionTimestamp" not in pod["metadata"]:
            yield container["name"], now
