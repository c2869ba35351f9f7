"""What has to be on the volume, and tried, before a GPU starts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import pulumi

from dynorig.checks.rules.model import download_limits
from dynorig.config.invocation import Graph
from dynorig.config.plan import Plan
from dynorig_components.admission_check import TrialPod
from dynorig_components.deployment.bind import bind
from dynorig_components.image_check import ImageCheck
from dynorig_components.kube_target import KubeTarget
from dynorig_components.manifests import jobs
from dynorig_components.manifests.pods import PodSetup
from dynorig_components.model_download import ModelDownload
from dynorig_components.specs.placement import WorkerPlacement
from dynorig_components.storage import VolumeAccess
from dynorig_components.workload_staging import WorkloadStaging
from dynorig_perf.job.runtime import pinned_path

_Component = TypeVar("_Component", bound=pulumi.Resource)


@dataclass(frozen=True)
class Prepared:
    download: ModelDownload
    access: VolumeAccess | None = None
    staging: WorkloadStaging | None = None
    """Both are None without a benchmark."""


class Preparation:
    """Declares the Jobs that come before the GPUs. Graphs that need the same thing share its Job.

    The first graph's Jobs are named as if it were alone, so a change to a round or back does not run them again.
    """

    def __init__(self, host: Plan, target: KubeTarget, pods: PodSetup, after: Sequence[pulumi.Resource]) -> None:
        self.resources: list[pulumi.Resource] = []
        self._host, self._after = host, list(after)
        self._where: dict[str, Any] = {"target": target, "pods": pods}
        self._made: dict[str, list[tuple[object, Any]]] = {}

    def prepare(self, graph: Graph) -> Prepared:
        plan, deployment, benchmark = graph.plan, graph.plan.deployment, graph.plan.benchmark
        checkpoints, context = deployment.checkpoints, deployment.max_request_tokens
        model = {
            "spec": plan.download,
            "checkpoints": checkpoints,
            "folders": deployment.model_folders,
            "limits": download_limits(plan),
        }
        # Two downloads of one repository would remove each other's unfinished files.
        earlier = [each for _, each in self._made.get("download", [])]
        download = self._once(graph, ModelDownload, "download", "model-download", [*self._after, *earlier], model)
        images = {"image": deployment.images, "checkpoints": checkpoints}
        self._once(graph, ImageCheck, "image-check", "image-check", [download], images)
        if not benchmark.enabled:
            return Prepared(download)
        access = self._access()
        checked = {"context_length": context, "untrusted_tokenizer": _untrusted_tokenizer(plan)}
        workload = {"spec": benchmark, "access": access.deployment, **checked}
        key = [benchmark.workload, benchmark.accuracy, benchmark.image, checked]
        staging = self._once(graph, WorkloadStaging, "staging", "workload-staging", [download], workload, key)
        return Prepared(download, access, staging)

    def _once(
        self,
        graph: Graph,
        component: Callable[..., _Component],
        name: str,
        job: str,
        after: list[pulumi.Resource],
        arguments: dict[str, Any],
        key: object = None,
    ) -> _Component:
        """Declares the component, unless there is one with the same `key`, which defaults to its arguments."""
        made, key = self._made.setdefault(name, []), key or arguments
        found: _Component | None = next((each for known, each in made if known == key), None)
        if found is None:
            name, job = (
                (graph.resource_name(name), graph.object_name(job)) if made else (name, self._host.object_name(job))
            )
            found = component(name, job=job, opts=pulumi.ResourceOptions(depends_on=after), **self._where, **arguments)
            made.append((key, found))
            self.resources.append(found)
        return found

    def _access(self) -> VolumeAccess:
        access = next((each for each in self.resources if isinstance(each, VolumeAccess)), None)
        if access is None:
            access = VolumeAccess(
                "volume-access",
                image=self._host.download.image,
                deployment=self._host.object_name("volume-access"),
                opts=pulumi.ResourceOptions(depends_on=self._after),
                **self._where,
            )
            self.resources.append(access)
        return access


def trial_pods(plan: Plan, setup: PodSetup, placement: WorkerPlacement, *, guard: bool = False) -> list[TrialPod]:
    """Returns the pods for the admission check. The Jobs get no input, which is not known yet and not judged."""
    deployment, image = plan.deployment, plan.download.image
    preparation = [
        jobs.download_job("model-download", plan.download, "", setup),
        *(jobs.image_check_job("image-check", each, [], setup) for each in deployment.images),
    ]
    pods = [
        TrialPod(name, component.as_template(), component.pods)
        for name, component in bind(deployment, setup, placement).components.items()
    ]
    if plan.benchmark.enabled:
        preparation.append(jobs.staging_job("workload-staging", plan.benchmark.image, "", setup))
        benchmark = jobs.benchmark_job("benchmark", plan.benchmark, deployment, setup)
        access = jobs.volume_access_deployment("volume-access", image, setup)["template"]
        pods += [TrialPod("volume-access", access), _without_own_account(benchmark, setup)]
    if guard:
        pods.append(_without_own_account(jobs.guard_deployment("guard", image, setup), setup))
    return [*(TrialPod(job.name, job.spec["template"], ends_early=True) for job in preparation), *pods]


def _untrusted_tokenizer(plan: Plan) -> str | None:
    """The folder of the benchmark's tokenizer, unless its code may run."""
    deployment, name = plan.deployment, plan.deployment.tokenizer
    if deployment.trusts_tokenizer_code or plan.benchmark.trust_tokenizer_code:
        return None
    return name if name.startswith("/") else str(pinned_path(name, deployment.tokenizer_revision))


def _without_own_account(manifest: jobs.JobManifest, setup: PodSetup) -> TrialPod:
    """Leaves out the pod's own service account, which is not created yet."""
    template = manifest.spec["template"]
    if not setup.service_account:
        del template["spec"]["serviceAccountName"]
    return TrialPod(manifest.name, template)
