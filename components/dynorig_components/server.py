"""Serves a model as a DynamoGraphDeployment, or as a plain Deployment and Service."""

from collections.abc import Mapping
from typing import Any, cast

import pulumi
import pulumi_kubernetes as k8s

from dynorig_components._component import KubeComponent, assigned
from dynorig_components.deployment.bind import GROVE, Bound, bind, service_spec
from dynorig_components.deployment.render import resolve_deployment
from dynorig_components.deployment.rollout import restart_causes
from dynorig_components.kube.admission import mark_replacement
from dynorig_components.kube.serving import ServingWait, await_serving
from dynorig_components.kube_target import SKIP_AWAIT, KubeTarget
from dynorig_components.manifests.pods import HTTP_PORT, SERVING_LABEL, STACK_LABEL, PodSetup, digest
from dynorig_components.specs.deployment import ModelDeployment
from dynorig_components.specs.placement import WorkerPlacement
from dynorig_components.specs.serving import ServingSpec
from dynorig_components.steps import FAILURE, Step
from dynorig_perf.endpoint import Endpoint, PodGroup, WatchedPods

_API_VERSIONS = {"nvidia.com/v1alpha1", "nvidia.com/v1beta1"}
_FORCE = {"pulumi.com/patchForce": "true"}
"""The operator rewrites some values, such as 1024Gi as 1Ti, and then owns them. The next apply would conflict."""
_SHAPE = "dynorig.io/components"
"""A change to this replaces the graph. The operator rejects adding, removing or renaming a component, and its change
from one node to several."""
_READ = ["get", "list", "watch"]
_DISCOVERY_RIGHTS = [
    {"apiGroups": [""], "resources": ["endpoints", "pods"], "verbs": _READ},
    {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": _READ},
    {
        "apiGroups": ["nvidia.com"],
        "resources": ["dynamoworkermetadatas"],
        "verbs": [*_READ, "create", "update", "patch", "delete"],
    },
]
"""Dynamo's pods find each other with these. The operator grants them only to the account that it creates."""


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
        labels: More labels for the DynamoGraphDeployment or the Deployment.
        opts: Pulumi resource options.
    """

    spec: ServingSpec | ModelDeployment
    deployment: ModelDeployment
    placement: WorkerPlacement
    service: str
    endpoint: pulumi.Output[str]
    """The URL inside the cluster. Resolves once the model is ready."""
    benchmark_endpoint: pulumi.Output[Endpoint]
    """What a benchmark needs to know. Resolves before the model is ready."""
    spec_hashes: Mapping[str, pulumi.Output[str]]
    """The label of each component's up-to-date pods, by component name."""
    manifest: pulumi.Output[dict[str, Any]]
    """The DynamoGraphDeployment or Deployment as it is applied. Resolves before the model is ready."""
    uid: pulumi.Output[str]
    """Of the DynamoGraphDeployment or the Deployment. Resolves as soon as that is accepted."""
    log_source: dict[str, Any]
    """Tells a step whose logs to save, and which Secrets to hide in them."""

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
        labels: Mapping[str, str] | None = None,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("ModelServer", name, target, opts)
        deployment = resolve_deployment(spec)
        self.spec, self.deployment, self.service = spec, deployment, deployment.service
        self.placement, self._labels = placement, dict(labels or {})
        bound = bind(deployment, pods, placement)
        self.spec_hashes = _spec_hashes(deployment, bound, commits, pods.patch.get("metadata"))
        bound.label(self.spec_hashes)
        needs = [self._config_map(key, data) for key, data in deployment.config_maps.items()]
        needs += map(self._extra_object, deployment.extra_objects)
        if deployment.dynamo and pods.service_account:
            needs.append(self._grant(f"{deployment.name}-discovery", _DISCOVERY_RIGHTS, pods.service_account))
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
                capacity_wait_seconds=placement.capacity_wait_seconds,
                lease=placement.lease,
            ).model_dump_json()
        )
        secrets = [name for name in (pods.token_secret, pods.worker_secret) if name is not None]
        self.log_source = {"server": deployment.name, "secrets": secrets}
        # With the generation in the key, a return to an earlier spec is awaited again.
        ready = self._wait(
            await_serving,
            {"deployment": wait, "logs": self.log_source},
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

    def _extra_object(self, manifest: Mapping[str, Any]) -> pulumi.Resource:
        given, kind = manifest["metadata"], manifest["kind"]
        labels = given.get("labels", {}) | {STACK_LABEL: pulumi.get_stack()}
        annotations = given.get("annotations", {}) | SKIP_AWAIT
        return k8s.apiextensions.CustomResource(
            f"{self._prefix}-{kind.lower()}-{given['name']}",
            api_version=manifest["apiVersion"],
            kind=kind,
            metadata=self._target.metadata(given["name"], labels=labels, annotations=annotations),
            spec=manifest["spec"],
            # Neither kind's spec can change. The GPU pool waits for the deletion, and so for the driver's finalizer.
            opts=self._child(delete_before_replace=True, replace_on_changes=["spec"], delete_within="45s"),
        )

    def _metadata(self, bound: Bound, annotations: Mapping[str, pulumi.Input[str]]) -> k8s.meta.v1.ObjectMetaArgs:
        """Returns the served object's metadata, and sets `manifest`."""
        given = bound.manifest["metadata"]
        labels = given.get("labels", {}) | self._labels | {STACK_LABEL: pulumi.get_stack()}
        annotations = given["annotations"] | SKIP_AWAIT | annotations
        metadata = self._target.metadata(self.deployment.name, labels=labels, annotations=annotations)
        self.manifest = pulumi.Output.from_input(bound.manifest | {"metadata": vars(metadata)})
        return metadata

    def _graph(self, bound: Bound, needs: list[pulumi.Resource]) -> pulumi.CustomResource:
        graph = bound.manifest
        shape = [graph["apiVersion"], *sorted(bound.components)]
        shape += sorted(f"{group.name} spans nodes" for group in self.deployment.groups if group.nodes > 1)
        # The provider previews a replacement as a change to the live graph, which the operator rejects. It skips
        # that dry run if an input is unknown.
        key = digest([shape, graph["spec"].get("backendFramework")])
        replacing = Step(
            f"{self._prefix}-shape", mark_replacement, {}, key=key, opts=pulumi.ResourceOptions(parent=self)
        )
        grove = replacing.result.apply(lambda _: graph["metadata"]["annotations"][GROVE])
        metadata = self._metadata(bound, {**_FORCE, _SHAPE: digest(shape), GROVE: grove})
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
        metadata = self._metadata(bound, {})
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
    deployment: ModelDeployment, bound: Bound, commits: pulumi.Input[Mapping[str, str]], patched_metadata: object
) -> dict[str, pulumi.Output[str]]:
    """Hashes all that should restart each component's pods. A new replica count restarts nothing."""
    return {
        name: pulumi.Output.all(bound.components[name].pod, commits, [*causes, patched_metadata]).apply(digest)
        for name, causes in restart_causes(deployment).items()
    }


def _endpoint(deployment: ModelDeployment, hashes: Mapping[str, str]) -> Endpoint:
    groups = [
        PodGroup(
            name=group.name, role=group.role, replicas=group.replicas, nodes=group.nodes, spec_hash=hashes[group.name]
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
        trust_tokenizer_code=deployment.trusts_tokenizer_code,
        context_length=deployment.context_length,
        gpus=deployment.gpus,
        prefix_caching=deployment.prefix_caching,
        pods=WatchedPods(selector=f"{SERVING_LABEL}={deployment.name}", groups=groups, dynamo=deployment.dynamo),
    )
