"""Brings a workload's file to the shared volume."""

import hashlib
from pathlib import Path
from typing import Any

import pulumi

from dynorig_components._component import KubeComponent, as_job_input
from dynorig_components.kube.staging import await_staging
from dynorig_components.kube_target import KubeTarget
from dynorig_components.manifests.jobs import staging_job
from dynorig_components.manifests.pods import PodSetup
from dynorig_perf.job.inputs import StagedWorkload, StagingInput
from dynorig_perf.job.layout import UPLOADS
from dynorig_perf.specs import BenchmarkSpec


class WorkloadStaging(KubeComponent):
    """Fetches a URL or uploads a local file, checks its SHA-256 and every row, and tries the AIPerf image.

    It needs the folders that `ModelDownload` creates, so give it `depends_on` that component.

    Args:
        name: The Pulumi resource name.
        target: The cluster and namespace.
        pods: The PVC, Secrets and tolerations that the pods get.
        spec: The benchmark whose workload is staged.
        context_length: The server's context in tokens. Staging fails if no request fits.
        access: The Deployment of a `VolumeAccess`, through which a local file is uploaded.
        job: The Job's name.
        opts: Pulumi resource options.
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
        job_input = as_job_input(StagingInput(workload=workload, context_length=context_length).model_dump(mode="json"))
        uid = self._job(staging_job(job, spec.image, job_input, pods))
        summary = self._wait(await_staging, args | {"uid": uid}, key=uid)
        self.workload = summary.apply(lambda found: StagedWorkload.model_validate(found) if workload.source else None)
        self.register_outputs({})
