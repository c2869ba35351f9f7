"""The few Kubernetes calls that the mock controllers make, on plain dictionaries, and the provisioner of volumes."""

import functools
import logging
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import httpx2
import lightkube
from lightkube.generic_resource import create_global_resource, create_namespaced_resource
from lightkube.types import CascadeType, PatchType

from dynorig.sandbox.settings import VOLUMES

Object = dict[str, Any]
log = logging.getLogger(__name__)

CONNECTION_ERRORS = (httpx2.TransportError,)

_PROVISIONER = "dynorig.io/sandbox"
_STORAGE_CLASS = "sandbox"
_RESYNC_SECONDS = 10
"""A controller also runs this often, in case a watch has missed a change."""
_API_VERSIONS = {
    "ComputeDomain": "resource.nvidia.com/v1beta1",
    "CustomResourceDefinition": "apiextensions.k8s.io/v1",
    "Deployment": "apps/v1",
    "DynamoComponentDeployment": "nvidia.com/v1beta1",
    "DynamoGraphDeployment": "nvidia.com/v1beta1",
    "EndpointSlice": "discovery.k8s.io/v1",
    "Event": "events.k8s.io/v1",
    "LeaderWorkerSet": "leaderworkerset.x-k8s.io/v1",
    "MutatingWebhookConfiguration": "admissionregistration.k8s.io/v1",
    "ResourceClaimTemplate": "resource.k8s.io/v1",
    "Role": "rbac.authorization.k8s.io/v1",
    "RoleBinding": "rbac.authorization.k8s.io/v1",
    "RuntimeClass": "node.k8s.io/v1",
    "StatefulSet": "apps/v1",
    "StorageClass": "storage.k8s.io/v1",
    "ValidatingWebhookConfiguration": "admissionregistration.k8s.io/v1",
}
_CLUSTER_SCOPED = (
    "CustomResourceDefinition",
    "MutatingWebhookConfiguration",
    "Namespace",
    "Node",
    "PersistentVolume",
    "RuntimeClass",
    "StorageClass",
    "ValidatingWebhookConfiguration",
)


def owner_reference(owner: Object) -> Object:
    return _reference(owner) | {"controller": True, "blockOwnerDeletion": True}


def owned_by(owner: Object, resources: list[Object]) -> list[Object]:
    uid = owner["metadata"]["uid"]
    return [each for each in resources if any(ref["uid"] == uid for ref in each["metadata"].get("ownerReferences", []))]


class ControllerClient:
    def __init__(self, kubeconfig: Path) -> None:
        config = lightkube.KubeConfig.from_file(kubeconfig)
        self._client: Any = lightkube.Client(
            config, field_manager="sandbox", trust_env=False, timeout=httpx2.Timeout(30)
        )
        # lightkube rejects a second definition of a kind, which two threads could otherwise race to make.
        self._kinds_lock = threading.Lock()

    def _kind(self, kind: str) -> Any:
        with self._kinds_lock:
            return _resource(kind)

    def get(self, kind: str, *, name: str, namespace: str | None = None) -> Object:
        return dict(self._client.get(self._kind(kind), name, namespace=namespace))

    def all(self, kind: str, label: str = "") -> list[Object]:
        """Lists objects in every namespace: those that have `label`, if one is given."""
        found = self._client.list(
            self._kind(kind), namespace=_everywhere(kind), labels={label: None} if label else None
        )
        # The items of a built-in kind's list do not say their kind.
        return [{"apiVersion": _API_VERSIONS.get(kind, "v1"), "kind": kind} | dict(item) for item in found]

    def apply(self, manifest: Object) -> Object:
        return self._patch(self._kind(manifest["kind"]), manifest["metadata"], manifest, PatchType.APPLY)

    def patch(self, kind: str, metadata: Object, changes: Object) -> Object:
        resource = self._kind(kind)
        return self._patch(resource.Status if "status" in changes else resource, metadata, changes, PatchType.MERGE)

    def set_status(self, resource: Object, status: Object) -> None:
        if any(resource.get("status", {}).get(key) != value for key, value in status.items()):
            self.patch(resource["kind"], resource["metadata"], {"status": status})

    def event(self, about: Object, severity: str, reason: str, note: str) -> None:
        """Made through `events.k8s.io`, so it has an `eventTime` and no `lastTimestamp`."""
        name, namespace = about["metadata"]["name"], about["metadata"]["namespace"]
        event = {
            "apiVersion": _API_VERSIONS["Event"],
            "kind": "Event",
            "metadata": {"name": f"{name}.{uuid.uuid4().hex[:16]}", "namespace": namespace},
            "regarding": _reference(about) | {"namespace": namespace},
            "eventTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            "reportingController": "dynorig.io/sandbox",
            "reportingInstance": "sandbox",
        }
        self.apply(event | {"type": severity, "reason": reason, "action": "Reconcile", "note": note[:1000]})

    def _patch(self, resource: Any, metadata: Object, body: Object, how: PatchType) -> Object:
        options = {"namespace": metadata.get("namespace"), "patch_type": how, "force": how is PatchType.APPLY}
        return dict(self._client.patch(resource, metadata["name"], body, **options))

    def delete(self, kind: str, metadata: Object) -> None:
        """Deletes in the foreground: the object stays until its pods are gone."""
        try:
            self._client.delete(
                self._kind(kind), metadata["name"], namespace=metadata.get("namespace"), cascade=CascadeType.FOREGROUND
            )
        except lightkube.ApiError as error:
            if error.status.code != 404:
                raise

    def control(self, kinds: Sequence[str], reconcile: Callable[[], None]) -> Callable[[], None]:
        """Calls `reconcile` in the background whenever an object of these kinds changes. Returns a manual trigger."""
        changed = threading.Event()

        def watch(kind: str) -> None:
            while True:
                try:
                    for _ in self._client.watch(self._kind(kind), namespace=_everywhere(kind)):
                        changed.set()
                except Exception as error:
                    log.warning("Watching %s failed, and is tried again: %r", kind, error)
                time.sleep(0.5)

        def work() -> None:
            while True:
                changed.wait(_RESYNC_SECONDS)
                changed.clear()
                try:
                    reconcile()
                except Exception:
                    log.exception("Reconciling %s failed, and is tried again", kinds[0])
                    threading.Timer(1, changed.set).start()
                time.sleep(0.05)  # Changes come in bursts.

        for kind in kinds:
            threading.Thread(target=watch, args=[kind], daemon=True).start()
        threading.Thread(target=work, daemon=True).start()
        return changed.set


def serve_storage(cluster: ControllerClient, files: Mapping[str, bytes]) -> None:
    """Provisions the default StorageClass. Each new volume starts with `files`, by their paths in it."""
    metadata = {"name": _STORAGE_CLASS, "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}}
    cluster.apply(
        {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": metadata, "provisioner": _PROVISIONER}
    )
    cluster.control(["PersistentVolumeClaim", "PersistentVolume"], lambda: _reconcile(cluster, files))


@functools.cache
def _resource(kind: str) -> Any:
    """lightkube's generic resources are dictionaries, unlike its typed models."""
    group, _, version = _API_VERSIONS.get(kind, "v1").rpartition("/")
    create = create_global_resource if kind in _CLUSTER_SCOPED else create_namespaced_resource
    return create(group, version, kind, kind.lower() + ("es" if kind.endswith("s") else "s"))


def _everywhere(kind: str) -> str | None:
    return None if kind in _CLUSTER_SCOPED else lightkube.ALL_NS


def _reference(resource: Object) -> Object:
    metadata = resource["metadata"]
    return {key: resource[key] for key in ("apiVersion", "kind")} | {key: metadata[key] for key in ("name", "uid")}


def _reconcile(cluster: ControllerClient, files: Mapping[str, bytes]) -> None:
    volumes = {volume["metadata"]["name"]: volume for volume in cluster.all("PersistentVolume")}
    for claim in cluster.all("PersistentVolumeClaim"):
        name = f"pvc-{claim['metadata']['uid']}"
        ours = claim["spec"].get("storageClassName") == _STORAGE_CLASS
        if ours and name not in volumes and not claim["spec"].get("volumeName"):
            cluster.apply(_provision(name, claim, files))
    for name, volume in volumes.items():
        released = volume["status"].get("phase") == "Released" and "deletionTimestamp" not in volume["metadata"]
        if released and volume["spec"]["persistentVolumeReclaimPolicy"] == "Delete" and (VOLUMES / name).exists():
            cluster.delete("PersistentVolume", volume["metadata"])
            shutil.rmtree(VOLUMES / name)


def _provision(name: str, claim: Object, files: Mapping[str, bytes]) -> Object:
    spec, folder = claim["spec"], VOLUMES / name
    size = spec["resources"]["requests"]["storage"]
    folder.mkdir(exist_ok=True)
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": name, "annotations": {"pv.kubernetes.io/provisioned-by": _PROVISIONER}},
        "spec": {
            "accessModes": spec["accessModes"],
            "capacity": {"storage": size},
            "claimRef": {key: claim["metadata"][key] for key in ("namespace", "name", "uid")},
            "hostPath": {"path": str(folder), "type": "Directory"},
            "persistentVolumeReclaimPolicy": "Delete",
            "storageClassName": spec["storageClassName"],
        },
    }
