"""A model that is being served: by a Dynamo graph, or by a plain Deployment."""

from collections.abc import Mapping
from typing import Any, cast

import pulumi
import pulumi_kubernetes as k8s

from dynorig_components._component import KubeComponent, assigned
from dynorig_components.engines import engine_for
from dynorig_components.kube.serving import await_serving
from dynorig_components.kube_target import SKIP_AWAIT, KubeTarget
from dynorig_components.manifests import serving as manifests
from dynorig_components.manifests.pods import HTTP_PORT, STACK_LABEL, Manifest, PodSetup, digest
from dynorig_components.specs.placement import WorkerPlacement
from dynorig_components.specs.serving import ServingSpec
from dynorig_components.steps import FAILURE

Hashes = Mapping[str, pulumi.Output[str]]


class ModelServer(KubeComponent):
    """Ready when every worker runs the current spec and a real chat completion has succeeded."""

    spec: ServingSpec
    service: str
    endpoint: pulumi.Output[str]
    """The URL inside the cluster. Resolves once the model is ready."""
    spec_hashes: Hashes
    """By role, the label of the current pods."""
    uid: pulumi.Output[str]
    """Of the graph or the Deployment. Resolves as soon as that is accepted."""

    def __init__(
        self,
        name: str,
        *,
        target: KubeTarget,
        pods: PodSetup,
        spec: ServingSpec,
        placement: WorkerPlacement,
        commits: pulumi.Input[Mapping[str, str]],
        defer_failure: bool = False,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        """`commits` come from a `ModelDownload`; new ones restart the pods.

        With `defer_failure`, a model that does not serve has an empty endpoint, and fails the update at its end.
        """
        super().__init__("ModelServer", name, target, opts)
        self.spec, self.service = spec, manifests.service_name(spec)
        files = dict(engine_for(spec).launch(spec).files)
        pod_specs = manifests.pod_specs(spec, placement, pods)
        # Kubernetes restarts nothing for an edited ConfigMap, so the engine file is part of the workers' label.
        inputs = {"worker": [files, spec.shared_memory_gi], "frontend": []}
        self.spec_hashes = {
            role: pulumi.Output.all(pod, commits, inputs[role]).apply(digest) for role, pod in pod_specs.items()
        }
        needs: list[pulumi.Resource] = []
        if files:
            metadata = target.metadata(manifests.config_map_name(spec))
            needs.append(k8s.core.v1.ConfigMap(f"{name}-config", metadata=metadata, data=files, opts=self._child()))
        created = (self._graph if spec.dynamo else self._deployment)(pod_specs, needs)
        self.uid = assigned(created, "uid")
        deployment = {
            "name": spec.name,
            "service": self.service,
            "model": spec.model,
            "workers": spec.workers,
            "gpus": spec.workers * spec.gpus_per_worker,
            "dynamo": spec.dynamo,
            "specHashes": self.spec_hashes,
            "timeoutMinutes": spec.start_timeout_minutes,
            "nodesAreJoining": placement.nodes_are_joining,
        }
        # The generation tells a return to an earlier spec from never having left it.
        ready = self._wait(
            await_serving,
            {"deployment": deployment},
            key=[self.uid, assigned(created, "generation")],
            defer_failure=defer_failure,
        )
        self.endpoint = pulumi.Output.all(target.namespace, ready).apply(
            lambda known: (
                "" if FAILURE in known[1] else f"http://{self.service}.{known[0]}.svc.cluster.local:{HTTP_PORT}"
            )
        )
        self.register_outputs({"endpoint": self.endpoint})

    def _graph(self, pod_specs: Mapping[str, Manifest], needs: list[pulumi.Resource]) -> pulumi.CustomResource:
        labels = manifests.graph_labels(self.spec) | {STACK_LABEL: pulumi.get_stack()}
        return k8s.apiextensions.CustomResource(
            f"{self._prefix}-graph",
            api_version="nvidia.com/v1beta1",
            kind="DynamoGraphDeployment",
            metadata=self._target.metadata(self.spec.name, labels=labels, annotations=SKIP_AWAIT),
            spec=manifests.graph_spec(self.spec, pod_specs, self.spec_hashes),
            opts=self._child(
                *needs,
                delete_before_replace=True,
                replace_on_changes=["spec.backendFramework"],
                delete_within="45s",  # Only the operator's finalizer is awaited, and the GPU pool waits in turn.
            ),
        )

    def _deployment(self, pod_specs: Mapping[str, Manifest], needs: list[pulumi.Resource]) -> pulumi.CustomResource:
        metadata = self._target.metadata(self.spec.name, annotations=SKIP_AWAIT)
        service = k8s.core.v1.Service(
            f"{self._prefix}-service",
            metadata=metadata,
            spec=cast(Any, manifests.service_spec(self.spec)),
            opts=self._child(),
        )
        return k8s.apps.v1.Deployment(
            f"{self._prefix}-deployment",
            metadata=metadata,
            spec=cast(Any, manifests.deployment_spec(self.spec, pod_specs, self.spec_hashes)),
            opts=self._child(*needs, service, delete_before_replace=True),
        )
