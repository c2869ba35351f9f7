"""Brings a workload's file to the shared volume."""

import hashlib
from pathlib import Path
from typing import Any

import pulumi

from dynorig_components._component import KubeComponent, as_order
from dynorig_components.kube.staging import await_staging
from dynorig_components.kube_target import KubeTarget
from dynorig_components.manifests.jobs import staging_job
from dynorig_components.manifests.pods import PodSetup
from dynorig_perf.job.inputs import StagedWorkload, StagingInput
from dynorig_perf.job.layout import UPLOADS
from dynorig_perf.specs import BenchmarkSpec


class WorkloadStaging(KubeComponent):
    """Fetches a URL or uploads a local file, checks its SHA-256 and every row, and tries the AIPerf image.

    It needs the folders that `ModelDownload` makes, so it `depends_on` that.
    """

    workload: pulumi.Output[StagedWorkload | None]
    """None for a `fixed` workload, which has no file."""

    def __init__(
        self,
        name: str,
        *,
        target: KubeTarget,
        pods: PodSetup,
        spec: BenchmarkSpec,
        context_length: int,
        access: pulumi.Input[str],
        job: str = "workload-staging",
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        """`access` is the Deployment of a `VolumeAccess`."""
        super().__init__("WorkloadStaging", name, target, opts)
        workload = spec.workload
        args: dict[str, Any] = {"job": job, "access": access}
        if workload.source and not workload.source.lower().startswith(("http://", "https://")):
            with Path(workload.source).open("rb") as file:
                sha256 = hashlib.file_digest(file, "sha256").hexdigest()
            # The name follows the content, so an edit is staged again and a moved checkout is not.
            args["upload"] = {"local": workload.source, "remote": str(UPLOADS / sha256)}
            workload = workload.model_copy(
                update={"source": str(UPLOADS / sha256), "sha256": workload.sha256 or sha256}
            )
        order = as_order(StagingInput(workload=workload, context_length=context_length).model_dump(mode="json"))
        uid = self._job(staging_job(job, spec.image, order, pods))
        summary = self._wait(await_staging, args | {"uid": uid}, key=uid)
        self.workload = summary.apply(lambda found: StagedWorkload.model_validate(found) if workload.source else None)
        self.register_outputs({})
