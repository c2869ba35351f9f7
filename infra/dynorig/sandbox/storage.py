"""Provisions volumes as folders."""

import shutil
from collections.abc import Mapping

from dynorig.sandbox.cluster import Cluster, Object
from dynorig.sandbox.settings import VOLUMES

PROVISIONER = "dynorig.io/sandbox"
STORAGE_CLASS = "sandbox"


def serve_storage(cluster: Cluster, files: Mapping[str, bytes]) -> None:
    """Each new volume starts with `files`, by their paths in it."""
    metadata = {"name": STORAGE_CLASS, "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}}
    cluster.apply(
        {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": metadata, "provisioner": PROVISIONER}
    )
    cluster.control(["PersistentVolumeClaim", "PersistentVolume"], lambda: _reconcile(cluster, files))


def _reconcile(cluster: Cluster, files: Mapping[str, bytes]) -> None:
    volumes = {volume["metadata"]["name"]: volume for volume in cluster.all("PersistentVolume")}
    for claim in cluster.all("PersistentVolumeClaim"):
        name = f"pvc-{claim['metadata']['uid']}"
        ours = claim["spec"].get("storageClassName") == STORAGE_CLASS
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
        "metadata": {"name": name, "annotations": {"pv.kubernetes.io/provisioned-by": PROVISIONER}},
        "spec": {
            "accessModes": spec["accessModes"],
            "capacity": {"storage": size},
            "claimRef": {key: claim["metadata"][key] for key in ("namespace", "name", "uid")},
            "hostPath": {"path": str(folder), "type": "Directory"},
            "persistentVolumeReclaimPolicy": "Delete",
            "storageClassName": spec["storageClassName"],
        },
    }
