"""Rejects a cluster that cannot run the stack, before anything is created in it."""

import pulumi

from dynorig_components._component import KubeComponent
from dynorig_components.kube.fitness import check_cluster
from dynorig_components.kube_target import KubeTarget
from dynorig_components.specs.cluster import ExistingSpec


class ClusterCheck(KubeComponent):
    """Checks the namespace, the storage, the pull secret and the Dynamo platform.

    Args:
        name: The Pulumi resource name.
        target: The cluster and namespace.
        spec: What the stack expects of the cluster.
        graph: The name of the DynamoGraphDeployment to come. None skips the checks of the Dynamo platform.
        opts: Pulumi resource options.
    """

    def __init__(
        self,
        name: str,
        *,
        target: KubeTarget,
        spec: ExistingSpec,
        graph: str | None,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("ClusterCheck", name, target, opts)
        args = {"cluster": spec.model_dump(exclude_none=True), "graph": graph or "", "stack": pulumi.get_stack()}
        self._wait(check_cluster, args, key=[args["cluster"], args["graph"], target.context or ""])
        self.register_outputs({})
