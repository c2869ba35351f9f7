"""Fills the shared volume with checkpoints."""

from collections.abc import Sequence
from typing import Any

import pulumi

from dynorig_components._component import KubeComponent, as_order
from dynorig_components.kube.jobs import await_job
from dynorig_components.kube_target import KubeTarget
from dynorig_components.manifests.jobs import download_job
from dynorig_components.manifests.pods import PodSetup
from dynorig_components.specs.download import Checkpoint, DownloadSpec


class ModelDownload(KubeComponent):
    """Probes access to every checkpoint, downloads what is missing, and verifies it against the hub's hashes."""

    commits: pulumi.Output[dict[str, str]]
    """By repository. Resolves once the weights are on the volume, so whatever uses it waits for them."""
    summary: pulumi.Output[dict[str, Any]]
    """Also holds `startedAt` and `finishedAt`."""

    def __init__(
        self,
        name: str,
        *,
        target: KubeTarget,
        pods: PodSetup,
        spec: DownloadSpec,
        checkpoints: Sequence[Checkpoint],
        job: str = "model-download",
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("ModelDownload", name, target, opts)
        order = as_order({"checkpoints": [checkpoint.model_dump() for checkpoint in checkpoints]})
        uid = self._job(download_job(job, spec, order, pods))
        self.summary = self._wait(await_job, {"job": job, "uid": uid}, key=uid)
        self.commits = self.summary["commits"]
        self.register_outputs({"commits": self.commits})
