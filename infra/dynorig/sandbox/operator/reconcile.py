"""Keeps each graph's objects and status up to date."""

import threading
from datetime import UTC, datetime
from pathlib import Path

import yaml

from dynorig.sandbox.cluster import Cluster, Object, RefusedError
from dynorig.sandbox.operator import objects, rollout

GRAPH = "DynamoGraphDeployment"
FINALIZER = "nvidia.com/finalizer"


def definitions() -> list[Object]:
    return list(yaml.safe_load_all((Path(__file__).parent / "crds.yaml").read_text()))


class Operator:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._paused = False
        self._busy = threading.Lock()
        self._applied: dict[str, int] = {}
        """The generation of each graph whose objects are all in place."""
        self._nudge = cluster.control([GRAPH, "Deployment"], self._reconcile_all)

    def pause(self) -> None:
        with self._busy:
            self._paused = True

    def resume(self) -> None:
        self._paused = False
        self._nudge()

    def _reconcile_all(self) -> None:
        with self._busy:
            if self._paused:
                return
            deployments = self._cluster.all("Deployment", objects.GRAPH_LABEL)
            for graph in self._cluster.all(GRAPH):
                uid = graph["metadata"]["uid"]
                owned = [
                    deployment
                    for deployment in deployments
                    if any(owner["uid"] == uid for owner in deployment["metadata"].get("ownerReferences", []))
                ]
                self._reconcile(graph, owned)

    def _reconcile(self, graph: Object, deployments: list[Object]) -> None:
        metadata = graph["metadata"]
        finalizers = metadata.get("finalizers", [])
        if "deletionTimestamp" in metadata:
            # The garbage collector removes what the graph owns.
            if FINALIZER in finalizers:
                self._edit(graph, finalizers=[name for name in finalizers if name != FINALIZER])
            return
        annotations = {"nvidia.com/current-worker-hash-v2": objects.worker_hash(graph)}
        if FINALIZER not in finalizers or not annotations.items() <= metadata.get("annotations", {}).items():
            self._edit(graph, finalizers=sorted({*finalizers, FINALIZER}), annotations=annotations)
        try:
            status = self._converge(graph, deployments)
        except (RefusedError, ValueError, KeyError) as error:
            status = {"state": "failed", "conditions": [_ready(graph, False, "failed_to_reconcile", str(error))]}
            threading.Timer(2, self._nudge).start()
        if any(graph.get("status", {}).get(key) != value for key, value in status.items()):
            self._cluster.patch(GRAPH, metadata, {"status": status})

    def _edit(self, graph: Object, **changes: object) -> None:
        unchanged_since = {"resourceVersion": graph["metadata"]["resourceVersion"]}
        self._cluster.patch(GRAPH, graph["metadata"], {"metadata": changes | unchanged_since})

    def _converge(self, graph: Object, deployments: list[Object]) -> Object:
        uid, generation = graph["metadata"]["uid"], graph["metadata"]["generation"]
        changed = self._applied.get(uid) != generation
        for manifest in objects.discovery_access(graph) if changed else []:
            self._cluster.apply(manifest)
        components, waiting, rolling = {}, [], False
        for component in graph["spec"]["components"]:
            name = component["name"]
            own = [found for found in deployments if found["metadata"]["labels"][objects.COMPONENT_LABEL] == name]
            current, old = self._converge_component(graph, component, own, changed=changed)
            components[name] = _component_status(graph, component, current, old)
            rolling |= bool(old)
            if not rollout.is_settled(current):
                waiting.append(name)
        self._applied[uid] = generation

        status: Object = {"observedGeneration": generation, "components": components, "state": "pending"}
        was_rolling = graph.get("status", {}).get("rollingUpdate", {}).get("phase") == "InProgress"
        if rolling or (was_rolling and waiting):
            status["rollingUpdate"] = {"phase": "InProgress"}
            return status | {"conditions": [_ready(graph, False, "rolling_update_in_progress", "Workers are changing")]}
        if was_rolling:
            status["rollingUpdate"] = {"phase": "Completed"}
        if waiting:
            message = f"Not ready: {', '.join(waiting)}"
            return status | {"conditions": [_ready(graph, False, "some_resources_are_not_ready", message)]}
        ready = _ready(graph, True, "all_resources_are_ready", "All resources are ready")
        return status | {"state": "successful", "conditions": [ready]}

    def _converge_component(
        self, graph: Object, component: Object, deployments: list[Object], *, changed: bool
    ) -> tuple[Object, list[Object]]:
        name = objects.child_name(graph, component)
        current = next((found for found in deployments if found["metadata"]["name"] == name), None)
        old = [found for found in deployments if found is not current]
        recreate = objects.recreates(graph, component)
        replicas, kept = rollout.next_step(component.get("replicas", 1), current, old, recreate=recreate)
        if changed or not current or current["spec"]["replicas"] != replicas:
            self._cluster.apply(objects.service(graph, component))
            current = self._cluster.apply(objects.deployment(graph, component, replicas))
        for deployment, keep in zip(old, kept, strict=True):
            metadata = deployment["metadata"]
            if "deletionTimestamp" in metadata:
                continue
            if not keep:
                self._cluster.delete("Service", metadata)
                self._cluster.delete("Deployment", metadata)
            elif keep != deployment["spec"]["replicas"]:
                self._cluster.patch("Deployment", metadata, {"spec": {"replicas": keep}})
        return current, old


def _component_status(graph: Object, component: Object, current: Object, old: list[Object]) -> Object:
    every = [current, *old]
    return {
        "componentKind": "Deployment",
        "componentNames": [deployment["metadata"]["name"] for deployment in every],
        "runtimeNamespace": objects.runtime_namespace(graph, component),
        "updatedReplicas": current.get("status", {}).get("updatedReplicas", 0),
        **{
            key: sum(deployment.get("status", {}).get(key, 0) for deployment in every)
            for key in ("replicas", "readyReplicas", "availableReplicas")
        },
    }


def _ready(graph: Object, ready: bool, reason: str, message: str) -> Object:
    before = graph.get("status", {}).get("conditions", [{}])[0]
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return {
        "type": "Ready",
        "status": str(ready),
        "reason": reason,
        "message": message,
        "observedGeneration": graph["metadata"]["generation"],
        "lastTransitionTime": before["lastTransitionTime"] if before.get("status") == str(ready) else now,
    }
