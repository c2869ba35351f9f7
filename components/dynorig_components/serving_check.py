"""Tries a deployment against the API server before any GPU starts."""

import json

import pulumi

from dynorig_components._component import KubeComponent
from dynorig_components.deployment.bind import bind
from dynorig_components.deployment.render import resolve_deployment
from dynorig_components.kube.admission import dry_run_serving
from dynorig_components.kube_target import KubeTarget
from dynorig_components.manifests.pods import PodSetup, digest
from dynorig_components.specs.deployment import ModelDeployment
from dynorig_components.specs.placement import WorkerPlacement
from dynorig_components.specs.serving import ServingSpec


class ServingCheck(KubeComponent):
    """Sends what a `ModelServer` would create as a server-side dry run, so the operator's webhook validates it.

    It also fails if the namespace has an object of the same name that this stack did not create.

    Args:
        name: The Pulumi resource name.
        target: The cluster and namespace.
        pods: The same as the `ModelServer`'s.
        spec: The same as the `ModelServer`'s.
        placement: The same as the `ModelServer`'s.
        opts: Pulumi resource options.
    """

    def __init__(
        self,
        name: str,
        *,
        target: KubeTarget,
        pods: PodSetup,
        spec: ServingSpec | ModelDeployment,
        placement: WorkerPlacement,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("ServingCheck", name, target, opts)
        deployment = resolve_deployment(spec)
        manifest = bind(deployment, pods, placement).manifest
        manifest["metadata"].pop("namespace", None)
        text = pulumi.Output.from_input(manifest).apply(json.dumps)
        config_maps = list(deployment.config_maps)
        args = {"manifest": text, "configMaps": config_maps, "stack": pulumi.get_stack()}
        extras = [json.dumps(each) for each in deployment.extra_objects]
        args |= {"extraObjects": extras} if extras else {}
        self._wait(dry_run_serving, args, key=[text.apply(digest), config_maps, *map(digest, extras)])
        self.register_outputs({})
