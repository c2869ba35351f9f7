"""Provisions volumes as folders."""

import re
import shutil
import subprocess

from dynorig.sandbox.cluster import Cluster, Object
from dynorig.sandbox.orders import VOLUMES

PROVISIONER = "dynorig.io/sandbox"
ON_DISK, SMALL = "sandbox", "sandbox-small"


def serve_storage(cluster: Cluster) -> None:
    for name in (ON_DISK, SMALL):
        default = {"storageclass.kubernetes.io/is-default-class": str(name == ON_DISK).lower()}
        cluster.apply(
            {
                "apiVersion": "storage.k8s.io/v1",
                "kind": "StorageClass",
                "metadata": {"name": name, "annotations": default},
                "provisioner": PROVISIONER,
            }
        )
    cluster.control(["PersistentVolumeClaim", "PersistentVolume"], lambda: _reconcile(cluster))


def _reconcile(cluster: Cluster) -> None:
    volumes = {volume["metadata"]["name"]: volume for volume in cluster.all("PersistentVolume")}
    for claim in cluster.all("PersistentVolumeClaim"):
        name = f"pvc-{claim['metadata']['uid']}"
        ours = claim["spec"].get("storageClassName") in (ON_DISK, SMALL)
        if ours and name not in volumes and not claim["spec"].get("volumeName"):
            cluster.apply(_provision(name, claim))
    for name, volume in volumes.items():
        released = volume["status"].get("phase") == "Released" and "deletionTimestamp" not in volume["metadata"]
        if released and volume["spec"]["persistentVolumeReclaimPolicy"] == "Delete" and (VOLUMES / name).exists():
            if (VOLUMES / name).is_mount():
                subprocess.run(["umount", "--lazy", VOLUMES / name], check=True)
            cluster.delete("PersistentVolume", volume["metadata"])
            shutil.rmtree(VOLUMES / name)


def _provision(name: str, claim: Object) -> Object:
    spec, folder = claim["spec"], VOLUMES / name
    size = spec["resources"]["requests"]["storage"]
    folder.mkdir(exist_ok=True)
    if spec["storageClassName"] == SMALL and not folder.is_mount():
        # A claim sized in Gi gets 1 MiB: the spec of a new claim cannot ask for less.
        limit = size.removesuffix("i") if re.fullmatch(r"\d+([KM]i|[kM])?", size) else "1M"
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={limit},mode=755", "none", folder], check=True)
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
