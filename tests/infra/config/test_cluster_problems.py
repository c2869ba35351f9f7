import pytest

from dynorig.checks.review import review
from tests.infra.aws.stacks import BLOCK_ID, ROOT


@pytest.mark.parametrize(
    "mistake", ["cluster.vpc={id: x, subnets: [a]}", "cluster.vpc={id: vpc-01234567}", "serving.engine=tgi"]
)
def test_one_mistake_does_not_hide_a_problem_of_the_cluster(mistake):
    problems = review("b200", sets=[mistake, "cluster.apiAllowList=[10.0.0.0/8]"], cwd=ROOT).findings.problems

    assert "cluster.apiAllowList" in [problem.key for problem in problems]


def test_both_faults_of_an_address_range_are_reported():
    size, public = review("b200", sets=["cluster.vpcCidr=8.0.0.0/8"], cwd=ROOT).findings.problems

    assert "is a /8" in size.message
    assert "not a private range" in public.message


@pytest.mark.parametrize(
    ("sets", "ending"),
    [
        ([], ", but cannot run until you set cluster.reservationId."),
        ([f"cluster.reservationId={BLOCK_ID}"], "."),
        (["parked=true"], "."),
    ],
)
def test_the_verdict_says_that_a_stack_lacks_its_reservation(sets, ending):
    assert review("gb200", sets=sets, cwd=ROOT).as_text().splitlines()[0] == f"gb200 passes the offline checks{ending}"
