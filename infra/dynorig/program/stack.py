"""Wires the components together for one plan, or for a round of several."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pulumi
import pulumi_kubernetes as k8s

from dynorig.clusters import kind_of
from dynorig.clusters.protocol import ClusterResources, Gpus
from dynorig.config.invocation import Graph
from dynorig.config.plan import Plan, parse_deadline
from dynorig.program.placement import worker_placement
from dynorig.program.preparation import Preparation, Prepared, trial_pods
from dynorig.program.provenance import run_context
from dynorig_components.admission_check import AdmissionCheck
from dynorig_components.benchmark import Benchmark
from dynorig_components.credentials import Credentials
from dynorig_components.guard import Guard
from dynorig_components.kube_target import KubeTarget
from dynorig_components.manifests.pods import HTTP_PORT, ROUND_LABEL, PodSetup
from dynorig_components.server import ModelServer
from dynorig_components.serving_check import ServingCheck
from dynorig_components.specs.cluster import ExistingSpec
from dynorig_components.specs.placement import WorkerPlacement
from dynorig_components.specs.serving import STACK_SECRET
from dynorig_components.storage import SharedStorage
from dynorig_perf.job.guard import Orders


def deploy(
    plan: Plan,
    *,
    token: pulumi.Input[str] | None = None,
    pull_credentials: pulumi.Input[str] | None = None,
    worker_values: Mapping[str, pulumi.Input[str]] | None = None,
    results: Path,
    run_folders: bool = True,
    root: Path = Path(),
    title: str | None = None,
    released_by_caller: bool = False,
    cluster_stays: bool = True,
) -> dict[str, Any]:
    """Declares every resource, and returns the stack's outputs.

    Args:
        plan: The resolved settings, as `load_plan` returns them.
        token: The Hugging Face token.
        pull_credentials: The text of a Docker `config.json`, for private images.
        worker_values: By key, the credentials that the server reads from the Secret `dynorig-secrets`.
        results: The local folder for the results.
        run_folders: Save to `results/<run id>`. If false, save to `results` itself.
        root: The project's folder, whose git commit the result records.
        title: The run's name in reports. Defaults to the stack's name.
        released_by_caller: The caller releases the GPUs after the benchmark. On an existing cluster, a pod then does
            that in its place if this program is gone.
        cluster_stays: False if the cluster ends with the caller, so that it needs no such pod.
    """
    return deploy_graphs(
        [Graph(plan=plan, results=results, run_folders=run_folders, title=title)],
        token=token,
        pull_credentials=pull_credentials,
        worker_values=worker_values,
        root=root,
        released_by_caller=released_by_caller,
        cluster_stays=cluster_stays,
    )


def host_plan(graphs: Sequence[Graph]) -> Plan:
    """The plan that decides what the graphs share: the cluster, the volume and the GPU pool."""
    return next((graph.plan for graph in graphs if graph.plan.deployment.dynamo), graphs[0].plan)


def deploy_graphs(
    graphs: Sequence[Graph],
    *,
    token: pulumi.Input[str] | None,
    pull_credentials: pulumi.Input[str] | None,
    worker_values: Mapping[str, pulumi.Input[str]] | None,
    root: Path,
    released_by_caller: bool,
    cluster_stays: bool,
) -> dict[str, Any]:
    """Like `deploy`, for graphs side by side. Only one that is alone has an endpoint and metrics among the outputs."""
    plan = host_plan(graphs)
    kind = kind_of(plan)
    site = kind.create(plan)
    cluster = site.conventions
    target = KubeTarget(site.provider, plan.namespace, site.kubeconfig, site.context, deleted_with=site.control_plane)
    base = [*site.ready] if plan.shared_namespace else [*site.ready, _namespace(plan, site)]
    storage = SharedStorage(
        "storage",
        target=target,
        spec=plan.storage,
        claim=cluster.claim or plan.object_name("shared-model-cache"),
        existing=cluster.claim is not None,
        storage_class=cluster.storage_class,
        access_mode=cluster.access_mode,
        volume=site.volume,
        opts=_after(*base),
    )
    credentials = Credentials(
        "credentials",
        target=target,
        token=token,
        pull_credentials=pull_credentials,
        token_secret=plan.object_name("hf-token-secret"),
        pull_secret=plan.object_name("image-pull-secret"),
        worker_values=worker_values,
        worker_secret=plan.object_name(STACK_SECRET),
        opts=_after(*base),
    )
    pods = PodSetup(
        claim=storage.claim,
        token_secret=credentials.token_secret,
        pull_secret=credentials.pull_secret or cluster.pull_secret,
        worker_secret=credentials.worker_secret,
        hub_endpoint=plan.download.endpoint,
        tolerations=cluster.tolerations,
        patch=plan.cluster.pod_patch.model_dump(exclude_defaults=True),
        limit_ratio=cluster.limit_ratio,
    )
    base += [storage, credentials]
    ends_with_benchmark = released_by_caller and cluster_stays
    orders = None if kind.rents_nodes else _guard_orders(graphs, cluster, ends_with_benchmark=ends_with_benchmark)
    placements = [worker_placement(graph.plan) for graph in graphs]
    trials = trial_pods(graphs[0].served, pods, placements[0], guard=bool(orders and orders.needs_pod))
    for graph, placement in zip(graphs[1:], placements[1:], strict=True):
        trials += [pod for pod in trial_pods(graph.served, pods, placement) if pod.name != "volume-access"]
    admission = AdmissionCheck(
        "admission-check",
        target=target,
        pods=trials,
        warn_only=plan.parked,  # A failure would keep the update from removing the workers.
        opts=_after(*base),
    )
    base.append(admission)
    preparation = Preparation(plan, target, pods, base)
    inputs = [preparation.prepare(graph) for graph in graphs]
    prepared = [*base, *preparation.resources]
    outputs: dict[str, Any] = {"model": plan.deployment.model, **site.outputs}
    if plan.parked:
        return outputs

    if orders:
        lease, image = plan.object_name("guard"), plan.download.image
        guarded = {"capacity_wait_seconds": orders.wait_seconds, "lease": lease}
        placements = [each.model_copy(update=guarded) for each in placements]
        prepared.append(
            Guard("guard", target=target, pods=pods, orders=orders, image=image, lease=lease, opts=_after(*base))
        )
    for graph, placement in zip(graphs, placements, strict=True):
        name, spec = graph.resource_name("serving-check"), graph.served.deployment
        prepared.append(
            ServingCheck(name, target=target, pods=pods, spec=spec, placement=placement, opts=_after(*base))
        )
    gpus = site.start_gpus(prepared)
    outputs |= gpus.outputs
    pool = _Pool(graphs, gpus, replace(target, notice=gpus.notice), pods, _after(*prepared, *gpus.resources), root)
    served = [pool.serve(*each) for each in zip(graphs, inputs, placements, strict=True)]
    if graphs[0].position:
        return outputs

    [(server, benchmark)] = served
    forward = f" -n {plan.namespace} port-forward service/{server.service} {HTTP_PORT}:{HTTP_PORT}"
    outputs |= {"endpoint": server.endpoint, "portForward": pulumi.Output.concat(site.port_forward_prefix(), forward)}
    if benchmark:
        outputs |= {"metrics": benchmark.metrics, **benchmark.headline}
    if plan.gpus and not kind.simulated and not released_by_caller and not pulumi.runtime.is_dry_run():
        held = f"GPUs are on: {plan.gpus}, held by the workers. `dynorig down {plan.stack}` releases them."

        def warn(notice: str, endpoint: str) -> None:
            if notice or endpoint:  # A server that failed has said whether its workers hold GPUs.
                pulumi.log.warn(notice or held)

        pulumi.Output.all(gpus.notice, server.endpoint, outputs.get("metrics")).apply(lambda known: warn(*known[:2]))
    return outputs


@dataclass(frozen=True)
class _Pool:
    """The GPUs, and what else the graphs on them have in common."""

    graphs: Sequence[Graph]
    gpus: Gpus
    target: KubeTarget
    pods: PodSetup
    opts: pulumi.ResourceOptions
    root: Path

    def serve(self, graph: Graph, inputs: Prepared, placement: WorkerPlacement) -> tuple[ModelServer, Benchmark | None]:
        plan, gpus, target = graph.plan, self.gpus, replace(self.target, position=graph.position)
        server = ModelServer(
            graph.resource_name("server"),
            target=target,
            pods=self.pods,
            spec=graph.served.deployment,
            placement=placement.model_copy(update={"nodes_are_joining": bool(gpus.resources)}),
            commits=inputs.download.commits,
            defer_failure=True,
            labels={ROUND_LABEL: plan.serving.name} if graph.position else None,
            opts=self.opts,
        )
        if not inputs.staging or not inputs.access:
            return server, None
        return server, Benchmark(
            graph.resource_name("benchmark"),
            target=target,
            pods=self.pods,
            spec=plan.benchmark,
            server=server,
            workload=inputs.staging.workload,
            questions=inputs.staging.questions,
            access=inputs.access.deployment,
            results=graph.results,
            run_folders=graph.run_folders,
            title=graph.title,
            context=pulumi.Output.all(inputs.download.summary, gpus.nodes, server.manifest, gpus.price).apply(
                lambda found: run_context(plan, self.root, *found, pool_share=self._share(graph))
            ),
            gpus_since=gpus.since,
            job=graph.benchmark_job,
            opts=self.opts,
        )

    def _share(self, graph: Graph) -> float | None:
        """Returns a graph's share of a round's GPUs. A server on CPUs counts as one GPU."""
        return (graph.plan.gpus or 1) / sum(each.plan.gpus or 1 for each in self.graphs) if graph.position else None


def _guard_orders(graphs: Sequence[Graph], cluster: ExistingSpec, *, ends_with_benchmark: bool) -> Orders:
    deadline, wait = host_plan(graphs).enforced_deadline, parse_deadline(cluster.wait_for_capacity)
    servers: list[dict[str, Any]] = [
        {
            "plural": "dynamographdeployments" if graph.plan.deployment.dynamo else "deployments",
            "server": graph.name,
            "job": graph.benchmark_job if ends_with_benchmark else None,
        }
        for graph in graphs
    ]
    return Orders(
        **servers[0],
        deadline_seconds=deadline.total_seconds() if deadline else None,
        wait_seconds=wait.total_seconds() if wait else 0,
        others=servers[1:],
        spans_nodes=any(graph.plan.deployment.spans_nodes for graph in graphs),
    )


def _namespace(plan: Plan, site: ClusterResources) -> pulumi.Resource:
    # The stricter levels reject a recipe's capabilities and the hostPath of a local copy.
    labels = {"pod-security.kubernetes.io/enforce": "privileged"}
    return k8s.core.v1.Namespace(
        "namespace",
        metadata={"name": plan.namespace, "labels": labels},
        opts=pulumi.ResourceOptions(
            provider=site.provider, depends_on=list(site.ready), deleted_with=site.control_plane
        ),
    )


def _after(*resources: pulumi.Resource) -> pulumi.ResourceOptions:
    return pulumi.ResourceOptions(depends_on=list(resources))
