"""Tries the serving image before any GPU starts."""

from collections.abc import Sequence

import pulumi

from dynorig_components._component import KubeComponent
from dynorig_components.kube.jobs import await_job
from dynorig_components.kube_target import KubeTarget
from dynorig_components.manifests.jobs import image_check_job
from dynorig_components.manifests.pods import PodSetup
from dynorig_components.specs.download import Checkpoint


class ImageCheck(KubeComponent):
    """Pulls the images onto a CPU node, where the frontend needs them, and reads the cache as each image's user.

    Args:
        name: The Pulumi resource name.
        target: The cluster and namespace.
        pods: The PVC, Secrets and tolerations that the pods get.
        image: The serving image, or several. Each gets a Job of its own.
        checkpoints: The checkpoints that must be readable.
        job: The name of the first image's Job.
        opts: Pulumi resource options.
    """

    def __init__(
        self,
        name: str,
        *,
        target: KubeTarget,
        pods: PodSetup,
        image: str | Sequence[str],
        checkpoints: Sequence[Checkpoint],
        job: str = "image-check",
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("ImageCheck", name, target, opts)
        repositories = [checkpoint.repository for checkpoint in checkpoints]
        for index, each in enumerate([image] if isinstance(image, str) else image):
            suffix = f"-{index + 1}" if index else ""
            self._prefix = name + suffix
            uid = self._job(image_check_job(job + suffix, each, repositories, pods))
            self._wait(await_job, {"job": job + suffix, "uid": uid}, key=uid)
        self.register_outputs({})
