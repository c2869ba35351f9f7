"""The volume that every pod shares."""

from typing import Any, cast

import pulumi
import pulumi_kubernetes as k8s

from dynorig_components._component import KubeComponent
from dynorig_components.kube_target import SKIP_AWAIT, KubeTarget
from dynorig_components.manifests.jobs import volume_access_deployment
from dynorig_components.manifests.pods import PodSetup
from dynorig_components.specs.download import StorageSpec


class SharedStorage(KubeComponent):
    """The PVC that holds checkpoints, workloads and results.

    Args:
        name: The Pulumi resource name.
        target: The cluster and namespace.
        spec: The size of a new PVC.
        claim: The PVC's name.
        existing: The PVC already exists. It is used, and never changed or deleted.
        storage_class: The storage class of a new PVC. None uses the cluster's default.
        access_mode: `ReadWriteMany`, or `ReadWriteOnce` on a cluster of one node.
        volume: Binds the PVC to this PersistentVolume, which must have no storage class.
        opts: Pulumi resource options.
    """

    claim: pulumi.Output[str]

    def __init__(
        self,
        name: str,
        *,
        target: KubeTarget,
        spec: StorageSpec,
        claim: str = "shared-model-cache",
        existing: bool = False,
        storage_class: str | None = None,
        access_mode: str = "ReadWriteMany",
        volume: pulumi.Input[str] | None = None,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("SharedStorage", name, target, opts)
        self.claim = pulumi.Output.from_input(claim)
        if not existing:
            created = k8s.core.v1.PersistentVolumeClaim(
                f"{name}-claim",
                metadata=target.metadata(claim, annotations=SKIP_AWAIT),
                spec={
                    "access_modes": [access_mode],
                    "resources": {"requests": {"storage": f"{spec.size_gi}Gi"}},
                    "storage_class_name": cast(Any, storage_class if volume is None else ""),
                    "volume_name": cast(Any, volume),
                },
                opts=self._child(),
            )
            self.claim = cast(pulumi.Output[str], created.metadata.name)
        self.register_outputs({"claim": self.claim})


class VolumeAccess(KubeComponent):
    """An idle pod through which workloads are uploaded and results are fetched, even after a Job has ended.

    Args:
        name: The Pulumi resource name.
        target: The cluster and namespace.
        pods: The PVC, Secrets and tolerations that the pods get.
        image: Any image that has `python3` and runs as root.
        deployment: The Deployment's name.
        opts: Pulumi resource options.
    """

    deployment: pulumi.Output[str]

    def __init__(
        self,
        name: str,
        *,
        target: KubeTarget,
        pods: PodSetup,
        image: str,
        deployment: str = "volume-access",
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("VolumeAccess", name, target, opts)
        created = k8s.apps.v1.Deployment(
            f"{name}-deployment",
            metadata=target.metadata(deployment, annotations=SKIP_AWAIT),
            spec=cast(Any, volume_access_deployment(deployment, image, pods)),
            opts=self._child(),
        )
        self.deployment = cast(pulumi.Output[str], created.metadata.name)
        self.register_outputs({"deployment": self.deployment})
