"""The cluster protocol for EKS."""

from typing import TYPE_CHECKING

from dynorig.aws.address import Address
from dynorig.aws.prices import Price, hourly_cost
from dynorig.clusters.eks import rules, state
from dynorig.clusters.protocol import Cluster, Deployed, Stack
from dynorig.config.plan import Plan
from dynorig_perf.errors import Problem

if TYPE_CHECKING:
    from dynorig.clusters.site import Site


class EksKind:
    simulated = False
    rents_nodes = True

    def problems(self, plan: Plan) -> list[Problem]:
        return rules.problems(plan)

    def missing_for_a_run(self, plan: Plan) -> list[Problem]:
        return rules.missing_for_a_run(plan)

    def runs_on_one_node(self, plan: Plan) -> bool:
        return False

    def price(self, plan: Plan) -> Price | None:
        return hourly_cost(plan)

    def create(self, plan: Plan) -> "Site":
        from dynorig.clusters.eks.site import EksSite

        return EksSite(plan)

    def matches(self, deployed: Deployed) -> bool:
        return state.cluster_name(deployed.resources) is not None

    def open(self, stack: Stack, deployed: Deployed | None) -> Cluster:
        from dynorig.clusters.eks.cluster import LiveEksCluster

        plan = stack.plan if stack.plan and stack.plan.cluster.kind == "eks" else None
        if deployed:
            return LiveEksCluster(state.address(stack, deployed.resources, plan), plan, deployed.resources)
        assert plan
        return LiveEksCluster(Address.of(plan, stack.profile), plan)
