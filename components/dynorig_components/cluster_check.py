"""Rejects a cluster that cannot run the stack, before anything is created in it."""

import pulumi

from dynorig_components._component import KubeComponent
from dynorig_components.deployment.components import worker_components
from dynorig_components.deployment.multinode import has_compute_domain
from dynorig_components.deployment.rdma import EFA
from dynorig_components.kube.fitness import check_cluster
from dynorig_components.kube_target import KubeTarget
from dynorig_components.specs.cluster import ExistingSpec
from dynorig_components.specs.deployment import ModelDeployment


class ClusterCheck(KubeComponent):
    """Checks the namespace, the storage, the pull secret and the Dynamo platform.

    Args:
        name: The Pulumi resource name.
        target: The cluster and namespace.
        spec: What the stack expects of the cluster.
        graph: The name of the DynamoGraphDeployment to come. None skips the checks of the Dynamo platform.
        deployment: What will be served. If its workers span nodes or use a fabric, the cluster must offer that.
        opts: Pulumi resource options.
    """

    def __init__(
        self,
        name: str,
        *,
        target: KubeTarget,
        spec: ExistingSpec,
        graph: str | None,
        deployment: ModelDeployment | None = None,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("ClusterCheck", name, target, opts)
        args = {"cluster": spec.model_dump(exclude_none=True), "graph": graph or "", "stack": pulumi.get_stack()}
        needs = _needs(deployment) if deployment else {}
        key = [args["cluster"], args["graph"], target.context or "", *([needs] if needs else [])]
        self._wait(check_cluster, args | needs, key=key)
        self.register_outputs({})


def _needs(deployment: ModelDeployment) -> dict[str, int]:
    """What the cluster must offer for several nodes or a fabric. `efas` is the most that one pod needs."""
    efas = [int(each.amount(EFA)) for each in worker_components(deployment)]
    needs = {
        "spansNodes": deployment.spans_nodes,
        "computeDomain": has_compute_domain(deployment),
        "efas": max(*efas, int(deployment.transport == "efa")),
    }
    return {key: value for key, value in needs.items() if value}
