"""Measures a served model with AIPerf."""

from pathlib import Path
from typing import Any

import pulumi

from dynorig_components._component import KubeComponent
from dynorig_components.deployment.telemetry import settings_of
from dynorig_components.deployment.transport import efa_traffic
from dynorig_components.kube.results import ResultLocation, await_benchmark
from dynorig_components.kube_target import KubeTarget
from dynorig_components.manifests.jobs import BENCHMARK_RIGHTS, benchmark_job
from dynorig_components.manifests.pods import PodSetup
from dynorig_components.server import ModelServer
from dynorig_components.steps import FAILURE
from dynorig_perf import events
from dynorig_perf.endpoint import Abilities, Endpoint
from dynorig_perf.errors import InputError
from dynorig_perf.job.inputs import BenchmarkInput, Context, StagedQuestions, StagedWorkload, as_annotations
from dynorig_perf.repeats import mean, stored_name
from dynorig_perf.report.runs import HEADLINE_METRICS
from dynorig_perf.result import Result
from dynorig_perf.search import best_load
from dynorig_perf.specs import BenchmarkSpec, SloSpec

_HEADLINE = (*HEADLINE_METRICS, "output_tokens_per_second")  # A server without GPUs has no rate per GPU.
NO_HEADLINE = dict.fromkeys([*map(stored_name, _HEADLINE), "bestLoad"], "")
"""Empty, not null: Pulumi drops a null, and a failed update would then keep the figure of the run before."""
_READ_LOGS = {"apiGroups": [""], "resources": ["pods/log"], "verbs": ["get"]}
"""The workers' logs prove that EFA is in use."""


class Benchmark(KubeComponent):
    """One Job for all points. It starts while the workers load, and sends nothing until they serve.

    A result that is not valid fails the update. Its records are still saved, and `metrics` says why.

    Args:
        name: The Pulumi resource name.
        target: The cluster and namespace.
        pods: The PVC, Secrets and tolerations that the pods get.
        spec: The workload, the load and the limits.
        server: The server to measure.
        workload: From a `WorkloadStaging`, or None for a `fixed` workload.
        questions: From a `WorkloadStaging`. Required if `spec.accuracy` is set.
        access: The Deployment of a `VolumeAccess`, through which the results are fetched.
        results: The local folder for the results.
        run_folders: Save to `results/<run id>`. If false, save to `results` itself.
        title: The run's name in reports. Defaults to the stack's name.
        context: Published metrics and provenance to add to the result.
        gpus_since: When the GPUs began to bill, in ISO 8601, if that was before the first worker started.
        job: The Job's name. Defaults to `spec.name`.
        opts: Pulumi resource options.
    """

    metrics: pulumi.Output[dict[str, Any]]
    """The result, without its config, phases and published metrics."""
    headline: dict[str, pulumi.Output[float | str]]
    """By their keys in the result, the headline metrics at the best load, and `bestLoad`, which names that load."""

    def __init__(
        self,
        name: str,
        *,
        target: KubeTarget,
        pods: PodSetup,
        spec: BenchmarkSpec,
        server: ModelServer,
        workload: pulumi.Input[StagedWorkload | None],
        questions: pulumi.Input[StagedQuestions | None] = None,
        access: pulumi.Input[str],
        results: Path,
        run_folders: bool = True,
        title: str | None = None,
        context: pulumi.Input[Context] | None = None,
        gpus_since: pulumi.Input[str] | None = None,
        job: str | None = None,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        if spec.accuracy and questions is None:
            raise InputError("spec.accuracy is set, so Benchmark needs the `questions` of a WorkloadStaging.")
        super().__init__("Benchmark", name, target, opts)
        job = job or spec.name
        job_input = pulumi.Output.all(server.benchmark_endpoint, server.uid, workload, questions).apply(
            lambda known: as_annotations(
                _job_input(title or pulumi.get_stack(), spec, server, *known).model_dump(mode="json")
            )
        )
        rules = [*BENCHMARK_RIGHTS, *([_READ_LOGS] if efa_traffic(server.deployment) else [])]
        rights = self._grant(job, rules, pods.service_account)
        manifest = benchmark_job(job, spec, server.deployment, pods, server.placement.capacity_wait_seconds)
        metadata = manifest.spec["template"]["metadata"]
        metadata["annotations"] = pulumi.Output.all(metadata["annotations"], job_input).apply(
            lambda known: known[0] | known[1]
        )
        uid = self._job(manifest, depends_on=[rights])
        collection = pulumi.Output.all(uid, access, context or Context(), gpus_since).apply(
            lambda known: ResultLocation(
                job=job,
                uid=known[0],
                access=known[1],
                folder=results.absolute(),
                run_folders=run_folders,
                context=known[2],
                gpus_since=known[3],
            ).model_dump_json()
        )
        args = {"collection": collection, "endpoint": server.endpoint, "logs": server.log_source}
        self.metrics = self._wait(await_benchmark, args, key=uid, defer_failure=True).apply(_as_metrics)
        headline = self.metrics.apply(lambda metrics: headline_of(metrics, spec.slo))
        self.headline = {key: headline[key] for key in NO_HEADLINE}
        # Known long before the metrics, so that `dynorig down` can save what an interrupted run measured.
        self.register_outputs({"collection": collection})


def _as_metrics(outcome: dict[str, Any]) -> dict[str, Any]:
    if FAILURE not in outcome:
        return outcome
    return {"valid": False, "problems": [events.plain(outcome[FAILURE]) or "The model did not serve."], "points": []}


def headline_of(metrics: dict[str, Any], slo: SloSpec | None) -> dict[str, float | str]:
    """The means over the repeats of the best load. What the run does not show is empty."""
    if not metrics["valid"]:
        return {**NO_HEADLINE}
    result = Result.model_validate(metrics)
    if not (best := best_load(result.points, slo)):
        return {**NO_HEADLINE}
    cautions = ["misses the SLO"] * any(not point.qualifies for point in best) + ["simulated"] * result.simulated
    means = {stored_name(name): value for name in _HEADLINE if (value := mean(best, name)) is not None}
    return {**NO_HEADLINE, **means, "bestLoad": ", ".join([str(best[0].load), *cautions])}


def _job_input(
    title: str,
    spec: BenchmarkSpec,
    server: ModelServer,
    endpoint: Endpoint,
    deployment_id: str,
    workload: StagedWorkload | None,
    questions: StagedQuestions | None,
) -> BenchmarkInput:
    # A staged file replaces its source, whose path differs from one checkout to the next.
    sections = {"workload": spec.workload, "accuracy": spec.accuracy}
    unsourced = spec.model_copy(
        update={key: section.model_copy(update={"source": None}) for key, section in sections.items() if section}
    )
    if not server.deployment.dynamo:  # llama.cpp closes the connection after each stream without saying so.
        endpoint = endpoint.model_copy(update={"abilities": Abilities(keep_alive=False)})
    if spec.trust_tokenizer_code:
        endpoint = endpoint.model_copy(update={"trust_tokenizer_code": True})
    return BenchmarkInput(
        stack=title,
        benchmark=unsourced,
        endpoint=endpoint,
        workload=workload,
        questions=questions,
        settings=settings_of(server.deployment),
        deployment_id=deployment_id,
        start_timeout_minutes=server.deployment.start_timeout_minutes,
        capacity_wait_seconds=server.placement.capacity_wait_seconds,
        efa_traffic=efa_traffic(server.deployment),
    )
