"""The cluster protocol for a kubeconfig context and for the sandbox."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dynorig.clusters.node_fit import overflows, side_by_side
from dynorig.clusters.protocol import (
    Cluster,
    ClusterResources,
    Price,
    Stack,
    StackState,
    WeightsCost,
    own_price,
    wait_problems,
)
from dynorig.config.errors import shown
from dynorig.config.plan import Plan
from dynorig_components.specs.cluster import ExistingSpec
from dynorig_perf.errors import Problem
from dynorig_perf.events import Printer


@dataclass
class ExistingKind:
    simulated: bool
    rents_nodes: bool = False

    def problems(self, plan: Plan) -> Iterator[Problem]:
        cluster = _spec(plan)
        yield from wait_problems(cluster.wait_for_capacity)
        for key, name in {"claim": cluster.claim, "pullSecret": cluster.pull_secret}.items():
            if name and not cluster.namespace:
                message = f"names {shown(name)}, but the stack makes a new namespace, which would not contain it."
                yield Problem(f"cluster.{key}", message, "Set cluster.namespace to the one that does.")
        if cluster.claim and cluster.storage_class:
            message = "is not used, because cluster.claim names a PVC that exists."
            yield Problem("cluster.storageClass", message, "Remove one of the two.", warning=True)
        several_nodes = not self.simulated and plan.hardware.nodes > 1
        if several_nodes and cluster.access_mode == "ReadWriteOnce" and not cluster.claim:
            message = f"is ReadWriteOnce, which one node can mount, but hardware.nodes is {plan.hardware.nodes}."
            yield Problem("cluster.accessMode", message, "Use ReadWriteMany, with a storage class that offers it.")

    def missing_for_a_run(self, plan: Plan) -> list[Problem]:
        return []

    def runs_on_one_node(self, plan: Plan) -> bool:
        return plan.hardware.nodes == 1 and (self.simulated or _spec(plan).access_mode == "ReadWriteOnce")

    def has_room(self, plans: Sequence[Plan]) -> bool:
        found = overflows(plans[0], side_by_side(plans), plans[0].hardware, name="the node", larger="")
        return not (self.runs_on_one_node(plans[0]) and any(found))

    def price(self, plan: Plan) -> Price | None:
        return None if self.simulated else own_price(plan.hardware)

    def weights_cost(self, plan: Plan) -> WeightsCost | None:
        return None

    def require_access(
        self, plan: Plan, gpu_minutes: float | None, warn: Printer, *, profile: str | None, from_scratch: bool
    ) -> None:
        """The stack rents no GPUs."""

    def create(self, plan: Plan) -> ClusterResources:
        from dynorig.clusters.existing.resources import ExistingResources

        return ExistingResources(plan, _spec(plan))

    def matches(self, deployed: StackState) -> bool:
        # Of the two, only the sandbox gives the provider a kubeconfig. The other uses KUBECONFIG.
        return deployed.connection is not None and bool(deployed.connection.kubeconfig) == self.simulated

    def open(self, stack: Stack, deployed: StackState | None) -> Cluster:
        from dynorig.clusters.existing.cluster import ExistingCluster

        return ExistingCluster(stack.name, deployed, self.price(stack.plan) if stack.plan else None, self.simulated)


def _spec(plan: Plan) -> ExistingSpec:
    assert isinstance(plan.cluster, ExistingSpec)
    return plan.cluster
