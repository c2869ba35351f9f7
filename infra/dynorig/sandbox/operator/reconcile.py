"""Keeps each graph's objects and status up to date, with the real operator's faults."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import yaml
from lightkube import ApiError

from dynorig.sandbox.cluster import ControllerClient, Object, log, owned_by
from dynorig.sandbox.operator import objects, versions
from dynorig.sandbox.operator.lws import LWS
from dynorig.sandbox.operator.objects import DCD, FINALIZER, GRAPH

_COMPLETED_HASH = "nvidia.com/current-worker-hash-v2"
"""Of the last workers whose rollout completed."""
_GROUP_COUNTS = ("replicas", "updatedReplicas", "readyReplicas")
_COUNTS = (*_GROUP_COUNTS, "availableReplicas")
_ORCHESTRATOR_APIS = {"leaderworkerset.x-k8s.io", "scheduling.volcano.sh"}


def definitions() -> list[Object]:
    return list(yaml.safe_load_all((Path(__file__).parent / "crds.yaml").read_text()))


class Operator:
    def __init__(self, cluster: ControllerClient) -> None:
        self._cluster = cluster
        self._applied: dict[str, int] = {}
        """By uid, the generation of each graph and DCD whose objects were last applied."""
        self._timer = threading.Timer(0, lambda: None)
        self._nudge = cluster.control([GRAPH, DCD, "Deployment", LWS], self._reconcile_all)

    def _reconcile_all(self) -> None:
        workloads = self._cluster.all("Deployment", objects.GRAPH_LABEL)
        dcds = self._cluster.all(DCD)
        if any(objects.spans_nodes(dcd["spec"]) for dcd in dcds):
            workloads += self._cluster.all(LWS)
        for dcd in dcds:
            with self._retried_alone(dcd):
                if not self._finalize(dcd):
                    self._reconcile_component(dcd, next(iter(owned_by(dcd, workloads)), None))
        for graph in self._cluster.all(GRAPH):
            with self._retried_alone(graph):
                if not self._finalize(graph):
                    self._reconcile_graph(graph, owned_by(graph, dcds))

    @contextmanager
    def _retried_alone(self, resource: Object) -> Iterator[None]:
        """A resource that fails, as in a conflict with another writer, must not keep those after it from their pods."""
        try:
            yield
        except Exception:
            log.exception("Reconciling %s failed, and is tried again", resource["metadata"]["name"])
            self._reconcile_in(1)

    def _reconcile_in(self, seconds: float) -> None:
        """Keeps one timer. With one for each failure, every event would start another endless chain of retries."""
        self._timer.cancel()
        self._timer = threading.Timer(seconds, self._nudge)
        self._timer.start()

    def _finalize(self, resource: Object) -> bool:
        """Returns whether it is being deleted. The garbage collector then removes what it owns."""
        metadata = resource["metadata"]
        if "deletionTimestamp" in metadata and FINALIZER in metadata.get("finalizers", []):
            self._update(resource, {"finalizers": [name for name in metadata["finalizers"] if name != FINALIZER]})
        return "deletionTimestamp" in metadata

    def _update(self, resource: Object, changes: Object) -> Object:
        """The real operator writes the whole object back from its Go types, and so takes over what they rewrite."""
        metadata = changes | {"resourceVersion": resource["metadata"]["resourceVersion"]}
        body = {"metadata": metadata, "spec": versions.normalized(resource["spec"])}
        return self._cluster.patch(resource["kind"], resource["metadata"], body)

    def _is_new(self, resource: Object) -> bool:
        return bool(self._applied.get(resource["metadata"]["uid"]) != resource["metadata"]["generation"])

    def _reconcile_component(self, dcd: Object, workload: Object | None) -> None:
        """`workload` is its Deployment or LeaderWorkerSet."""
        metadata, grouped = dcd["metadata"], objects.spans_nodes(dcd["spec"])
        try:
            if workload is None or self._is_new(dcd):
                workload = self._cluster.apply(objects.leader_worker_set(dcd) if grouped else objects.deployment(dcd))
                self._cluster.apply(objects.service(dcd))
                self._applied[metadata["uid"]] = metadata["generation"]
        except (ApiError, ValueError) as error:
            message = f"Failed to reconcile {DCD}: failed to reconcile the resources: {error}"
            self._cluster.set_status(dcd, {"conditions": [_condition(dcd, "Available", False, "Reconciling", message)]})
            self._reconcile_in(2)
            return
        kind = workload["kind"]
        settled = groups_are_ready(workload) if grouped else is_settled(workload)
        reason, message = ("Ready", "is ready") if settled else ("NotReady", "is not ready")
        counts = {key: workload.get("status", {}).get(key, 0) for key in (_GROUP_COUNTS if grouped else _COUNTS)}
        status = {
            "observedGeneration": metadata["generation"],
            "component": {"componentKind": kind, "componentNames": [workload["metadata"]["name"]]} | counts,
            "conditions": [_condition(dcd, "Available", settled, kind + reason, f"{kind} {message}")],
        }
        self._cluster.set_status(dcd, status)

    def _reconcile_graph(self, graph: Object, dcds: list[Object]) -> None:
        components = versions.components(graph["spec"])
        workers = objects.worker_hash(components)
        if FINALIZER not in (finalizers := graph["metadata"].get("finalizers", [])):
            graph = self._update(
                graph, {"finalizers": [*finalizers, FINALIZER], "annotations": {_COMPLETED_HASH: workers}}
            )
        grouped = any(map(objects.spans_nodes, components))
        if grouped and _is_rolling(graph, workers):
            graph = self._update(graph, {"annotations": {_COMPLETED_HASH: workers}})
            note = "Worker spec changed but custom rolling updates are not supported for Grove/multinode deployments"
            self._cluster.event(graph, "Warning", "RollingUpdateNotSupported", note)
        if grouped:
            # The real operator's fault: it never looks at such a graph's old workers again, so they keep running.
            dcds = [dcd for dcd in dcds if dcd["metadata"]["labels"].get(objects.HASH_LABEL, workers) == workers]
        try:
            if self._is_new(graph):
                self._prepare(graph, components)
            current, old = self._converge(graph, components, workers, dcds)
        except (ApiError, ValueError) as error:
            failed = _condition(graph, "Ready", False, "failed_to_reconcile", str(error))
            self._cluster.set_status(graph, {"state": "failed", "conditions": [failed]})
            self._reconcile_in(2)
            return
        self._applied[graph["metadata"]["uid"]] = graph["metadata"]["generation"]
        rolling = _is_rolling(graph, workers)
        workers_ready = not any(_awaited(dcd) for dcd in current if objects.is_worker(dcd["spec"]))
        wanted = sum(each["replicas"] for each in components)
        if rolling and workers_ready and sum(dcd["spec"]["replicas"] for dcd in current) == wanted:
            for dcd in old:
                self._cluster.delete(DCD, dcd["metadata"])
            self._update(graph, {"annotations": {_COMPLETED_HASH: workers}})
            return
        self._cluster.set_status(graph, _status(graph, current, rolling=rolling or bool(old)))

    def _prepare(self, graph: Object, components: list[Object]) -> None:
        if any(map(objects.spans_nodes, components)):
            if _ORCHESTRATOR_APIS - {crd["spec"]["group"] for crd in self._cluster.all("CustomResourceDefinition")}:
                raise ValueError("no multinode orchestrator available")
            for manifest in objects.group_files(graph):
                self._cluster.apply(manifest)
        if any("gpuMemoryService" in component.get("experimental", {}) for component in components):
            raise ValueError("gpuMemoryService requires Dynamic Resource Allocation")
        for claim in graph["spec"].get("pvcs", []):
            self._cluster.get("PersistentVolumeClaim", name=claim["name"], namespace=graph["metadata"]["namespace"])
        for manifest in [*objects.discovery_access(graph), *objects.planner_access(graph)]:
            self._cluster.apply(manifest)

    def _converge(
        self, graph: Object, components: list[Object], workers: str, dcds: list[Object]
    ) -> tuple[list[Object], list[Object]]:
        """Returns the DCDs of the current spec, and the others."""
        every_current, every_old = [], []
        for component in components:
            wanted = objects.component_deployment(graph, component, workers)
            own = [dcd for dcd in dcds if dcd["spec"]["name"] == component["name"]]
            current = next((dcd for dcd in own if dcd["metadata"]["name"] == wanted["metadata"]["name"]), None)
            old = [dcd for dcd in own if dcd is not current]
            replicas, recreate = component["replicas"], objects.recreates(component)
            # The real operator's fault: back at the last completed spec it sees no rollout, so the workers of an
            # unfinished one keep their replicas for good.
            if old and (_is_rolling(graph, workers) or not recreate):
                replicas, kept = next_step(replicas, current, old, recreate=recreate, drained=self._are_drained(old))
                for dcd, keep in zip(old, kept, strict=True):
                    if keep != dcd["spec"]["replicas"]:
                        self._cluster.patch(DCD, dcd["metadata"], {"spec": {"replicas": keep}})
                    elif not keep and not _is_rolling(graph, workers):
                        self._cluster.delete(DCD, dcd["metadata"])
            if self._is_new(graph) or not current or current["spec"]["replicas"] != replicas:
                current = self._cluster.apply(wanted | {"spec": wanted["spec"] | {"replicas": replicas}})
            every_current.append(current)
            every_old += old
        return every_current, every_old

    def _are_drained(self, dcds: list[Object]) -> bool:
        names = {(dcd["metadata"]["namespace"], dcd["metadata"]["name"]) for dcd in dcds}
        pods = [pod["metadata"] for pod in self._cluster.all("Pod", objects.HASH_LABEL)]
        if any((pod["namespace"], pod["labels"].get("nvidia.com/selector")) in names for pod in pods):
            self._reconcile_in(0.5)  # Pods are not watched.
            return False
        return not any(dcd["spec"]["replicas"] for dcd in dcds)


def _is_rolling(graph: Object, workers: str) -> bool:
    return bool(graph["metadata"].get("annotations", {}).get(_COMPLETED_HASH) != workers)


def _awaited(dcd: Object) -> str | None:
    status = dcd.get("status", {})
    if status.get("observedGeneration") != dcd["metadata"]["generation"]:
        return "spec not yet processed"
    return None if status["conditions"][0]["status"] == "True" else "not ready"


def _status(graph: Object, current: list[Object], *, rolling: bool) -> Object:
    components = {dcd["spec"]["name"]: dcd.get("status", {}).get("component", {}) for dcd in current}
    status: Object = {"observedGeneration": graph["metadata"]["generation"], "components": components}
    if rolling or "rollingUpdate" in graph.get("status", {}):
        status["rollingUpdate"] = {"phase": "InProgress" if rolling else "Completed"}
    waiting = [f"{dcd['metadata']['name']}: {why}" for dcd in current if (why := _awaited(dcd))]
    if rolling:
        ready = _condition(graph, "Ready", False, "rolling_update_in_progress", "Rolling update in progress")
    elif waiting:
        ready = _condition(graph, "Ready", False, "some_resources_are_not_ready", f"Not ready: {'; '.join(waiting)}")
    else:
        ready = _condition(graph, "Ready", True, "all_resources_are_ready", "All resources are ready")
    return status | {"state": "pending" if rolling or waiting else "successful", "conditions": [ready]}


def _condition(resource: Object, kind: str, holds: bool, reason: str, message: str) -> Object:
    before = resource.get("status", {}).get("conditions", [{}])[0]
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return {
        "type": kind,
        "status": str(holds),
        "reason": reason,
        "message": message,
        "observedGeneration": resource["metadata"]["generation"],
        "lastTransitionTime": before["lastTransitionTime"] if before.get("status") == str(holds) else now,
    }


def available(dcd: Object | None) -> int:
    return int((dcd or {}).get("status", {}).get("component", {}).get("availableReplicas", 0))


def is_settled(deployment: Object) -> bool:
    """Every pod is up to date and available, and there are no others."""
    status, wanted = deployment.get("status", {}), deployment["spec"]["replicas"]
    counts = [status.get(key, 0) for key in ("replicas", "updatedReplicas", "availableReplicas")]
    return status.get("observedGeneration") == deployment["metadata"]["generation"] and counts == [wanted] * 3


def groups_are_ready(lws: Object) -> bool:
    return bool(lws.get("status", {}).get("readyReplicas", 0) >= lws["spec"]["replicas"])


def next_step(
    wanted: int, new: Object | None, old: Sequence[Object], *, recreate: bool, drained: bool
) -> tuple[int, list[int]]:
    """The replicas for the new DynamoComponentDeployment and for each old one. `drained`: no old pod is left."""
    if not old:
        return wanted, []
    if recreate:
        return wanted if drained else 0, [0] * len(old)
    # A quarter may be missing, rounded down, and a quarter extra, rounded up.
    to_keep = max(0, wanted - wanted // 4 - available(new))
    kept = []
    for dcd in old:
        kept.append(min(to_keep, available(dcd), dcd["spec"]["replicas"]))
        to_keep -= kept[-1]
    return min(wanted, wanted + math.ceil(wanted / 4) - sum(kept)), kept
