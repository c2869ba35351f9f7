"""The bundled cloud stacks, resolved and declared in this process."""

from pathlib import Path

from dynorig.clusters.eks.site import EksSite
from dynorig.config.load import load_plan
from dynorig.offline.mocks import Mocks, declare
from tests.infra.aws.faults import Scenario

ROOT = Path(__file__).parents[3]
BLOCK_ID = "cr-0123456789abcdef0"
PURCHASES = {
    "on-demand": [],
    "spot": ["cluster.purchase=spot"],
    "reservation": ["cluster.purchase=reservation", f"cluster.reservationId={BLOCK_ID}", "cluster.zones=[use2-az2]"],
    "capacity-block": ["cluster.purchase=capacity-block", f"cluster.reservationId={BLOCK_ID}"],
}


class ScenarioMocks(Mocks):
    def __init__(self, region, scenario):
        super().__init__(region)
        self.scenario = scenario

    def invoke(self, token, args):
        return self.scenario.invoke(token, args, self.region)


def plan_of(stack="b200", *sets):
    return load_plan(stack, sets=sets, cwd=ROOT)


def declare_site(plan, scenario=None, *, mocks=None, config=None):
    """The inputs of the site's resources, by name."""

    def program():
        site = EksSite(plan)
        if not plan.parked:
            site.start_gpus([])

    mocks = mocks or ScenarioMocks(plan.region, scenario or Scenario())
    return Resources(declare(program, plan.stack, config or {}, mocks))


class Resources(list):
    def of(self, kind):
        return [each.inputs for each in self if each.type.endswith(f":{kind}")]

    def named(self, name, kind=""):
        [inputs] = [each.inputs for each in self if each.name == name and each.type.endswith(kind)]
        return inputs
