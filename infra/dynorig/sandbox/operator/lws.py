"""LeaderWorkerSet's controller. It is a process of its own, so it keeps groups running while Dynamo's operator is down.

A LeaderWorkerSet owns a headless Service and the StatefulSet of its leaders. Each leader owns that of its followers.
"""

import base64
import hashlib
import json
import threading
import time

from lightkube import ApiError

from dynorig.sandbox.cluster import ControllerClient, Object, owned_by, owner_reference
from dynorig.sandbox.node.credentials import KUBECONFIG
from dynorig.sandbox.operator import webhook

LWS = "LeaderWorkerSet"
NAME, GROUP_INDEX, GROUP_KEY, WORKER_INDEX, SIZE = (
    f"leaderworkerset.sigs.k8s.io/{key}" for key in ("name", "group-index", "group-key", "worker-index", "size")
)


class GroupController:
    def __init__(self, cluster: ControllerClient) -> None:
        self._cluster = cluster
        self._applied: dict[str, int] = {}
        """By uid, the generation of each LeaderWorkerSet whose objects were last applied."""
        self._followers: dict[str, dict[str, str]] = {}
        """By their StatefulSet's uid, the name of each follower that was seen, by its own uid."""

    def reconcile(self) -> None:
        sets, pods = self._cluster.all("StatefulSet", NAME), self._cluster.all("Pod", NAME)
        # A group ends within one grace period, not the leader's and then the followers'.
        for leader in filter(_is_leaving, pods):
            for followers in owned_by(leader, sets):
                if not _is_leaving(followers):
                    self._cluster.delete("StatefulSet", followers["metadata"])
        for lws in self._cluster.all(LWS):
            try:
                if not _is_leaving(lws):
                    self._reconcile_set(lws, sets, pods)
            except ApiError as error:
                if error.status.code != 404:
                    self._cluster.event(lws, "Warning", "FailedCreate", str(error))

    def _reconcile_set(self, lws: Object, sets: list[Object], pods: list[Object]) -> None:
        metadata = lws["metadata"]
        leaders = next(iter(owned_by(lws, sets)), None)
        if leaders is None or self._applied.get(metadata["uid"]) != metadata["generation"]:
            self._cluster.apply(headless_service(lws))
            leaders = self._cluster.apply(leader_set(lws))
            self._applied[metadata["uid"]] = metadata["generation"]
        groups = owned_by(leaders, pods)
        ready = sum(self._reconcile_group(lws, leader, sets, pods) for leader in groups)
        available = {"type": "Available", "status": str(ready == lws["spec"]["replicas"])}
        status = {"replicas": len(groups), "updatedReplicas": len(groups), "readyReplicas": ready}
        self._cluster.set_status(lws, status | {"conditions": [available]})

    def _reconcile_group(self, lws: Object, leader: Object, sets: list[Object], pods: list[Object]) -> bool:
        """Returns whether the group is ready."""
        if _is_leaving(leader):
            return False
        own = next(iter(owned_by(leader, sets)), None)
        if own is None:
            # The last leader of this name may still have its StatefulSet. The garbage collector removes it.
            if _place(leader) not in map(_place, sets):
                self._cluster.apply(follower_set(lws, leader))
            return False
        followers = owned_by(own, pods)
        if failed := self._failed(leader, own, followers):
            name, group = leader["metadata"]["name"], leader["metadata"]["labels"][GROUP_INDEX]
            self._cluster.delete("Pod", leader["metadata"])
            message = f"Worker pod {failed} failed, deleted leader pod {name} to recreate group {group}"
            self._cluster.event(lws, "Normal", "RecreateGroup", message)
            return False
        return len(followers) == own["spec"]["replicas"] and all(map(_is_ready, [leader, *followers]))

    def _failed(self, leader: Object, own: Object, followers: list[Object]) -> str | None:
        """The name of a pod that has restarted a container or was deleted."""
        present = {pod["metadata"]["uid"]: pod["metadata"]["name"] for pod in followers}
        seen = self._followers.setdefault(own["metadata"]["uid"], {})
        seen |= present
        failed = [pod["metadata"]["name"] for pod in [leader, *followers] if _is_leaving(pod) or _has_restarted(pod)]
        return next(iter([*failed, *(name for uid, name in seen.items() if uid not in present)]), None)


def _place(resource: Object) -> tuple[str, str]:
    return resource["metadata"]["namespace"], resource["metadata"]["name"]


def _is_leaving(resource: Object) -> bool:
    return "deletionTimestamp" in resource["metadata"]


def _is_ready(pod: Object) -> bool:
    return any((each["type"], each["status"]) == ("Ready", "True") for each in pod["status"].get("conditions", []))


def _has_restarted(pod: Object) -> bool:
    status = pod["status"]
    containers = [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]
    return any(each["restartCount"] for each in containers)


def headless_service(lws: Object) -> Object:
    spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {NAME: lws["metadata"]["name"]}}
    return {"apiVersion": "v1", "kind": "Service", "metadata": _named_after(lws), "spec": spec}


def leader_set(lws: Object) -> Object:
    return _stateful_set(lws, lws, "leaderTemplate", {WORKER_INDEX: "0"}, range(lws["spec"]["replicas"]))


def follower_set(lws: Object, leader: Object) -> Object:
    group = {GROUP_INDEX: leader["metadata"]["labels"][GROUP_INDEX]}
    followers = _stateful_set(lws, leader, "workerTemplate", group, range(1, _size(lws)))
    # The leader has the group's labels too.
    followers["spec"]["selector"]["matchExpressions"] = [{"key": WORKER_INDEX, "operator": "NotIn", "values": ["0"]}]
    return followers


def _size(lws: Object) -> int:
    return int(lws["spec"]["leaderWorkerTemplate"]["size"])


def _stateful_set(lws: Object, owner: Object, template: str, labels: dict[str, str], ordinals: range) -> Object:
    name, given = lws["metadata"]["name"], lws["spec"]["leaderWorkerTemplate"][template]
    selector = {NAME: name} | labels
    pod = {
        "labels": given["metadata"]["labels"] | selector,
        "annotations": given["metadata"].get("annotations", {}) | {SIZE: str(_size(lws))},
    }
    spec = {
        "serviceName": name,
        "replicas": len(ordinals),
        "ordinals": {"start": ordinals.start},
        "podManagementPolicy": "Parallel",
        "selector": {"matchLabels": selector},
        "template": {"metadata": pod, "spec": given["spec"]},
    }
    metadata = _named_after(owner) | {"labels": lws["metadata"]["labels"] | {NAME: name}}
    return {"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": metadata, "spec": spec}


def _named_after(owner: Object) -> Object:
    namespace, name = _place(owner)
    return {"namespace": namespace, "name": name, "ownerReferences": [owner_reference(owner)]}


def placed(pod: Object, namespace: str) -> Object:
    """The pod with the labels and variables that give its place in its group."""
    metadata, spec = pod["metadata"], dict(pod["spec"])
    ordinal = metadata["name"].rpartition("-")[2]
    # A leader's template has its worker index, and a follower's has its group's index.
    labels = {GROUP_INDEX: ordinal, WORKER_INDEX: ordinal} | metadata["labels"]
    leader = f"{labels[NAME]}-{labels[GROUP_INDEX]}"
    labels[GROUP_KEY] = hashlib.sha1(f"{namespace}/{leader}".encode()).hexdigest()
    variables = {
        "LWS_LEADER_ADDRESS": f"{leader}.{labels[NAME]}.{namespace}",
        "LWS_GROUP_SIZE": metadata["annotations"][SIZE],
        "LWS_WORKER_INDEX": labels[WORKER_INDEX],
    }
    env = [{"name": name, "value": value} for name, value in variables.items()]
    for key in spec.keys() & {"initContainers", "containers"}:
        spec[key] = [container | {"env": [*env, *container.get("env", [])]} for container in spec[key]]
    return pod | {"metadata": metadata | {"labels": labels}, "spec": spec}


class _PodWebhook(webhook.Reviewer):
    def review(self, request: Object) -> Object:
        pod = placed(request["object"], request["namespace"])
        patch = [{"op": "replace", "path": f"/{key}", "value": pod[key]} for key in ("metadata", "spec")]
        encoded = base64.b64encode(json.dumps(patch).encode()).decode()
        return {"allowed": True, "patchType": "JSONPatch", "patch": encoded}


def main() -> None:
    cluster = ControllerClient(KUBECONFIG)
    pods = {
        "name": "mpod.kb.io",
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}],
        "objectSelector": {"matchExpressions": [{"key": NAME, "operator": "Exists"}]},
    }
    cluster.apply(webhook.serve(_PodWebhook, "MutatingWebhookConfiguration", "lws-mutating", pods))
    # The API server takes a moment to learn of a webhook, and a pod made before that would lack its variables.
    time.sleep(1)
    cluster.control([LWS, "StatefulSet", "Pod"], GroupController(cluster).reconcile)
    threading.Event().wait()


if __name__ == "__main__":
    main()
