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
    """Pulls the image onto a CPU node, where the frontend will need it, and reads the cache as the image's user."""

    def __init__(
        self,
        name: str,
        *,
        target: KubeTarget,
        pods: PodSetup,
        image: str,
        checkpoints: Sequence[Checkpoint],
        job: str = "image-check",
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("ImageCheck", name, target, opts)
        uid = self._job(image_check_job(job, image, [checkpoint.repository for checkpoint in checkpoints], pods))
        self._wait(await_job, {"job": job, "uid": uid}, key=uid)
        self.register_outputs({})
