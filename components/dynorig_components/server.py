"""Serves a model as a DynamoGraphDeployment, or as a plain Deployment and Service."""

import copy
from collections.abc import Mapping
from typing import Any, cast

import pulumi
import pulumi_kubernetes as k8s

from dynorig_components._component import KubeComponent, assigned
from dynorig_components.deployment import resolve_deployment
from dynorig_components.graphs.components import components_of, references
from dynorig_components.kube.dry_run import mark_replacement
from dynorig_components.kube.serving import ServingWait, await_serving
from dynorig_components.kube_target import SKIP_AWAIT, KubeTarget
from dynorig_components.manifests.binding import Bound, bind, service_spec
from dynorig_components.manifests.pods import HTTP_PORT, SERVING_LABEL, STACK_LABEL, PodSetup, digest
from dynorig_components.specs.deployment import ModelDeployment
from dynorig_components.specs.placement import WorkerPlacement
from dynorig_components.specs.serving import ServingSpec
from dynorig_components.steps import FAILURE, Step
from dynorig_perf.endpoint import Endpoint, PodGroup, WatchedPods

_API_VERSIONS = {"nvidia.com/v1alpha1", "nvidia.com/v1beta1"}
_GROVE = "nvidia.com/enable-grove"
_GRAPH_ANNOTATIONS = {
    # On a cluster with Grove, the operator would create PodCliques, which the waits and the release do not know.
    _GROVE: "false",
    # The operator rewrites some values, such as 1024Gi as 1Ti, and then owns them. The next apply would conflict.
    "pulumi.com/patchForce": "true",
}
_SHAPE = "dynorig.io/components"
"""The operator rejects adding, removing or renaming a component, so a change to this replaces the graph."""


class ModelServer(KubeComponent):
    """Ready when every worker runs the current spec and a real chat completion has succeeded.

    Args:
        name: The Pulumi resource name.
        target: The cluster and namespace.
        pods: The PVC, Secrets and tolerations that the pods get.
        spec: What to serve: a recipe's `serving` keys, or a deployment that is already resolved.
        placement: The workers' memory request and nodes.
        commits: The commit of each repository, from a `ModelDownload`. New commits restart the pods.
        defer_failure: If the model does not serve, `endpoint` is empty and the update fails only at its end,
            after the stack's outputs are written.
        opts: Pulumi resource options.
    """

    spec: ServingSpec | ModelDeployment
    deployment: ModelDeployment
    service: str
    endpoint: pulumi.Output[str]
    """The URL inside the cluster. Resolves once the model is ready."""
    benchmark_endpoint: pulumi.Output[Endpoint]
    """What a benchmark needs to know. Resolves before the model is ready."""
    spec_hashes: Mapping[str, pulumi.Output[str]]
    """The label of each component's up-to-date pods, by component name."""
    graph: pulumi.Output[dict[str, Any]] | None = None
    """The DynamoGraphDeployment as it is applied. Resolves before the model is ready."""
    uid: pulumi.Output[str]
    """Of the DynamoGraphDeployment or the Deployment. Resolves as soon as that is accepted."""

    def __init__(
        self,
        name: str,
        *,
        target: KubeTarget,
        pods: PodSetup,
        spec: ServingSpec | ModelDeployment,
        placement: WorkerPlacement,
        commits: pulumi.Input[Mapping[str, str]],
        defer_failure: bool = False,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("ModelServer", name, target, opts)
        deployment = resolve_deployment(spec) if isinstance(spec, ServingSpec) else spec
        self.spec, self.deployment, self.service = spec, deployment, deployment.service
        bound = bind(deployment, pods, placement)
        self.spec_hashes = _spec_hashes(deployment, bound, commits)
        bound.label(self.spec_hashes)
        needs = [self._config_map(key, data) for key, data in deployment.config_maps.items()]
        created = (self._graph if deployment.dynamo else self._deployment)(bound, needs)
        self.uid = assigned(created, "uid")
        self.benchmark_endpoint = pulumi.Output.all(**self.spec_hashes).apply(
            lambda hashes: _endpoint(deployment, hashes)
        )
        wait = self.benchmark_endpoint.apply(
            lambda endpoint: ServingWait(
                name=deployment.name,
                service=self.service,
                endpoint=endpoint,
                timeout_minutes=deployment.start_timeout_minutes,
                nodes_are_joining=placement.nodes_are_joining,
            ).model_dump_json()
        )
        # With the generation in the key, a return to an earlier spec is awaited again.
        ready = self._wait(
            await_serving,
            {"deployment": wait},
            key=[self.uid, assigned(created, "generation")],
            defer_failure=defer_failure,
        )
        self.endpoint = pulumi.Output.all(target.namespace, ready).apply(
            lambda known: (
                "" if FAILURE in known[1] else f"http://{self.service}.{known[0]}.svc.cluster.local:{HTTP_PORT}"
            )
        )
        self.register_outputs({"endpoint": self.endpoint})

    def _config_map(self, name: str, data: Mapping[str, str]) -> pulumi.Resource:
        suffix = "config" if name == f"{self.deployment.name}-config" else f"config-{name}"
        metadata = self._target.metadata(name, labels={STACK_LABEL: pulumi.get_stack()})
        return k8s.core.v1.ConfigMap(f"{self._prefix}-{suffix}", metadata=metadata, data=data, opts=self._child())

    def _graph(self, bound: Bound, needs: list[pulumi.Resource]) -> pulumi.CustomResource:
        graph = bound.manifest
        labels = graph["metadata"].get("labels", {}) | {STACK_LABEL: pulumi.get_stack()}
        shape = [graph["apiVersion"], *sorted(bound.templates)]
        annotations = graph["metadata"].get("annotations", {}) | SKIP_AWAIT | _GRAPH_ANNOTATIONS
        annotations[_SHAPE] = digest(shape)
        # The provider previews a replacement as a change to the live graph, which the operator rejects. It skips
        # that dry run if an input is unknown.
        key = digest([shape, graph["spec"].get("backendFramework")])
        replacing = Step(
            f"{self._prefix}-shape", mark_replacement, {}, key=key, opts=pulumi.ResourceOptions(parent=self)
        )
        annotations[_GROVE] = replacing.result.apply(lambda _: _GRAPH_ANNOTATIONS[_GROVE])
        metadata = self._target.metadata(self.deployment.name, labels=labels, annotations=annotations)
        self.graph = pulumi.Output.from_input(graph | {"metadata": vars(metadata)})
        other_versions = sorted(_API_VERSIONS - {graph["apiVersion"]})
        return k8s.apiextensions.CustomResource(
            f"{self._prefix}-graph",
            api_version=graph["apiVersion"],
            kind=graph["kind"],
            metadata=metadata,
            spec=graph["spec"],
            opts=self._child(
                *needs,
                delete_before_replace=True,
                replace_on_changes=["spec.backendFramework", f'metadata.annotations["{_SHAPE}"]'],
                aliases=[pulumi.Alias(type_=f"kubernetes:{version}:{graph['kind']}") for version in other_versions],
                delete_within="45s",  # Only the operator's finalizer is awaited, and the GPU pool is waiting too.
            ),
        )

    def _deployment(self, bound: Bound, needs: list[pulumi.Resource]) -> pulumi.CustomResource:
        labels = {STACK_LABEL: pulumi.get_stack()}
        metadata = self._target.metadata(self.deployment.name, labels=labels, annotations=SKIP_AWAIT)
        service = k8s.core.v1.Service(
            f"{self._prefix}-service",
            metadata=metadata,
            spec=cast(Any, service_spec(self.deployment)),
            opts=self._child(),
        )
        return k8s.apps.v1.Deployment(
            f"{self._prefix}-deployment",
            metadata=metadata,
            spec=bound.manifest["spec"],
            opts=self._child(*needs, service, delete_before_replace=True),
        )


def _spec_hashes(
    deployment: ModelDeployment, bound: Bound, commits: pulumi.Input[Mapping[str, str]]
) -> dict[str, pulumi.Output[str]]:
    # Kubernetes restarts nothing when a ConfigMap changes, so the engine files are part of the workers' hash.
    files = {file: text for data in deployment.config_maps.values() for file, text in data.items()}
    pods = {name: template["spec"] for name, template in bound.templates.items()}
    extras: dict[str, Any] = {name: [] for name in pods}
    extras |= {group.name: [files, group.shared_memory_gi] for group in deployment.groups}
    if deployment.manifest:
        # A manifest also sets variables and resources outside the pod spec. A new replica count restarts nothing.
        written = copy.deepcopy(dict(deployment.graph or {}))
        components = components_of(written)
        for component in components:
            component.fields.pop("replicas", None)
        shared = {key: value for key, value in written["spec"].items() if key not in ("services", "components")}
        for component in components:
            # The operator replaces every worker when any group changes.
            fields = [each.fields for each in components if each.is_worker == component.is_worker]
            used = [deployment.config_maps.get(each[key]) for each, key in references([shared, fields], "ConfigMap")]
            extras[component.name] = [component.name, shared, fields, used]
    elif len(deployment.groups) > 1:
        # The operator replaces every worker when any group changes.
        every = [dict(deployment.config_maps), [[pods[g.name], g.shared_memory_gi] for g in deployment.groups]]
        extras |= {group.name: [group.name, every] for group in deployment.groups}
    return {name: pulumi.Output.all(pod, commits, extras[name]).apply(digest) for name, pod in pods.items()}


def _endpoint(deployment: ModelDeployment, hashes: Mapping[str, str]) -> Endpoint:
    groups = [
        PodGroup(
            name=group.name if len(deployment.groups) > 1 else "worker",
            role=group.role,
            replicas=group.replicas,
            spec_hash=hashes[group.name],
        )
        for group in deployment.groups
    ]
    if deployment.frontend:
        groups.append(
            PodGroup(
                name="frontend",
                role="frontend",
                replicas=deployment.frontend_replicas,
                spec_hash=hashes[deployment.frontend],
            )
        )
    return Endpoint(
        url=f"http://{deployment.service}:{HTTP_PORT}",
        model=deployment.model,
        tokenizer=deployment.tokenizer,
        tokenizer_revision=deployment.tokenizer_revision,
        context_length=deployment.context_length,
        gpus=deployment.gpus,
        prefix_caching=deployment.prefix_caching,
        pods=WatchedPods(selector=f"{SERVING_LABEL}={deployment.name}", groups=groups, dynamo=deployment.dynamo),
    )
