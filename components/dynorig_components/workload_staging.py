"""Brings a workload's file to the shared volume."""

from pathlib import Path
from typing import TypeVar

import pulumi

from dynorig_components._component import KubeComponent, as_job_input
from dynorig_components.kube.jobs import await_staging
from dynorig_components.kube_target import KubeTarget
from dynorig_components.manifests.jobs import staging_job
from dynorig_components.manifests.pods import PodSetup
from dynorig_perf.job.inputs import StagedQuestions, StagedWorkload, StagingInput
from dynorig_perf.job.runtime import UPLOADS
from dynorig_perf.job.stage import is_url
from dynorig_perf.specs import AccuracySpec, BenchmarkSpec, WorkloadSpec
from dynorig_perf.workloads import sha256_of

_Sourced = TypeVar("_Sourced", WorkloadSpec, AccuracySpec)


class WorkloadStaging(KubeComponent):
    """Fetches a URL or uploads a local file, checks its SHA-256 and every row, and tries the AIPerf image.

    It needs the folders that `ModelDownload` creates, so give it `depends_on` that component.

    Args:
        name: The Pulumi resource name.
        target: The cluster and namespace.
        pods: The PVC, Secrets and tolerations that the pods get.
        spec: The benchmark whose workload and accuracy questions are staged.
        context_length: The server's context in tokens. Staging fails if no request fits.
        access: The Deployment of a `VolumeAccess`, through which a local file is uploaded.
        untrusted_tokenizer: A tokenizer's folder on the volume. Staging fails if it needs its own code.
        job: The Job's name.
        opts: Pulumi resource options.
    """

    workload: pulumi.Output[StagedWorkload | None]
    """None for a `fixed` workload, which has no file."""
    questions: pulumi.Output[StagedQuestions | None]
    """None without `spec.accuracy`."""

    def __init__(
        self,
        name: str,
        *,
        target: KubeTarget,
        pods: PodSetup,
        spec: BenchmarkSpec,
        context_length: int,
        access: pulumi.Input[str],
        untrusted_tokenizer: str | None = None,
        job: str = "workload-staging",
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("WorkloadStaging", name, target, opts)
        uploads: list[dict[str, str]] = []
        staged = StagingInput(
            workload=_uploaded(spec.workload, uploads),
            context_length=context_length,
            accuracy=_uploaded(spec.accuracy, uploads) if spec.accuracy else None,
            untrusted_tokenizer=untrusted_tokenizer,
        )
        uid = self._job(staging_job(job, spec.image, as_job_input(staged.model_dump(mode="json")), pods))
        summary = self._wait(await_staging, {"job": job, "access": access, "uploads": uploads, "uid": uid}, key=uid)
        self.workload = summary.apply(
            lambda found: StagedWorkload.model_validate(found) if spec.workload.source else None
        )
        self.questions = summary.apply(
            lambda found: StagedQuestions.model_validate(found["questions"]) if spec.accuracy else None
        )
        self.register_outputs({})


def _uploaded(spec: _Sourced, uploads: list[dict[str, str]]) -> _Sourced:
    """Adds a local `source` to `uploads`, and returns the spec with its place on the volume."""
    if not spec.source or is_url(spec.source):
        return spec
    sha256 = sha256_of(Path(spec.source))
    # The name follows the content, so an edit is staged again and a moved checkout is not.
    uploads.append({"local": spec.source, "remote": str(UPLOADS / sha256)})
    return spec.model_copy(update={"source": str(UPLOADS / sha256), "sha256": spec.sha256 or sha256})
