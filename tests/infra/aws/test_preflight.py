from datetime import UTC, datetime, timedelta

import pytest

from dynorig.clusters.eks import steps
from dynorig.clusters.eks.names import stamp
from dynorig_perf.errors import RunError
from tests.infra.aws.faults import Scenario
from tests.infra.aws.stacks import (
    BLOCK_ID,
    P_QUOTA,
    PURCHASES,
    STANDARD_QUOTA,
    ScenarioMocks,
    ThroughBoto,
    declare_site,
    plan_of,
    rejection,
)


def block(hours_left=24, **changes):
    end = datetime.now(UTC) + timedelta(hours=hours_left)
    usual = {"State": "active", "AvailabilityZoneId": "use2-az3", "AvailableInstanceCount": 1}
    return {**usual, "StartDate": end - timedelta(days=1), "EndDate": end, **changes}


def test_a_new_account_is_told_both_quotas_and_the_numbers_to_ask_for(cloud):
    text = rejection(plan_of(), ThroughBoto(cloud, {P_QUOTA: 0, STANDARD_QUOTA: 5}))

    assert f"--region us-east-2 --service-code ec2 --quota-code {P_QUOTA} --desired-value 192" in text
    assert f"--quota-code {STANDARD_QUOTA} --desired-value 32" in text


def test_another_stacks_nodes_count_against_the_quota(cloud):
    cloud.node("p5en.48xlarge", cluster="dynorig-h200")

    assert "other instances use 192" in rejection(plan_of(), ThroughBoto(cloud))
    assert declare_site(plan_of(), mocks=ThroughBoto(cloud, {P_QUOTA: 384})).named("gpus-nodes")


def test_every_standard_family_counts_against_the_system_nodes_quota(cloud):
    for kind in ("c5.xlarge", "c5.xlarge", "t3.large", "i3.large", "inf1.xlarge", "g5.xlarge"):
        cloud.node(kind, cluster="other")

    assert "allows 32 vCPUs in us-east-2, other instances use 12" in rejection(plan_of(), ThroughBoto(cloud))


def test_a_new_cluster_needs_a_version_that_eks_now_supports():
    versions = {"clusterVersions": [{"clusterVersion": "1.37"}, {"clusterVersion": "1.36"}]}

    mocks = ScenarioMocks("us-east-2", Scenario(invokes={"getClusterVersions": versions}))

    text = rejection(plan_of("b200", "cluster.version='1.35'"), mocks)

    assert "cluster.version: 1.35 is not in standard support. Use 1.36 or 1.37." in text


@pytest.mark.parametrize(
    ("days_left", "sets", "version"),
    [
        ({"1.34": 40, "1.35": 90, "1.36": 200}, [], "1.35"),
        ({"1.35": 10, "1.36": 120, "1.37": 240}, [], "1.36"),
        ({"1.38": 200, "1.37": 100}, [], "1.37"),
        ({"1.35": 90, "1.36": 200}, ["cluster.amiRelease=1.36.1-20260704"], "1.36"),
    ],
)
def test_a_new_cluster_gets_a_version_whose_support_lasts(days_left, sets, version):
    listed = [
        {"clusterVersion": each, "endOfStandardSupportDate": stamp(datetime.now(UTC) + timedelta(days=days))}
        for each, days in days_left.items()
    ]

    resources = declare_site(
        plan_of("b200", *sets), Scenario(invokes={"getClusterVersions": {"clusterVersions": listed}})
    )

    assert {each["version"] for each in resources.of("Cluster") + resources.of("NodeGroup")} == {version}


def test_an_ami_for_another_version_than_the_running_clusters_is_rejected(cloud):
    cloud.cluster()
    cloud.backend("eks").clusters["dynorig-b200"].version = "1.36"

    text = rejection(plan_of("b200", "cluster.amiRelease=1.35.2-20260304"), ThroughBoto(cloud))

    assert "not a release for the cluster's Kubernetes 1.36" in text


@pytest.mark.parametrize("pool_nodes", [1, 0])
def test_the_stacks_own_nodes_do_not_count_against_it(cloud, pool_nodes):
    cloud.cluster(pool_nodes=pool_nodes)
    cloud.node()
    mocks = ThroughBoto(cloud)

    # The mocks hold no state, so the run ends where a first `up` claims the name, after the pre-flight.
    with pytest.raises(RunError, match="is not in this stack's state"):
        declare_site(plan_of(), mocks=mocks)

    assert not [each for each in mocks.declared if each.type.startswith("aws:")]


def test_a_quota_that_cannot_be_read_is_a_warning(cloud, caplog):
    assert declare_site(plan_of(), mocks=ThroughBoto(cloud, {P_QUOTA: None})).named("gpus-nodes")
    assert f"{P_QUOTA} cannot be read" in caplog.text


def test_neither_quota_nor_block_stops_a_stack_from_parking(cloud):
    plan = plan_of("b200", "parked=true", *PURCHASES["capacity-block"])

    resources = declare_site(plan, mocks=ThroughBoto(cloud, {P_QUOTA: 0}, block(-5, State="expired")))

    assert [pool["nodeGroupName"] for pool in resources.of("NodeGroup")] == ["system"]


def test_a_zone_without_the_type_is_refused_with_those_that_have_it(cloud):
    text = rejection(plan_of("b200", "cluster.zones=[usw2-az1]"), ThroughBoto(cloud))

    assert "not offered in usw2-az1. Choose from use2-az1, use2-az2, use2-az3." in text


def test_a_local_zone_that_is_not_enabled_is_refused_with_the_command_that_enables_it(cloud):
    plan = plan_of("gb200")

    with pytest.raises(RunError, match="--group-name us-east-1-dfw-2 --opt-in-status opted-in"):
        declare_site(plan.model_copy(update={"region": "us-east-1"}), mocks=ThroughBoto(cloud, region="us-east-1"))


@pytest.mark.parametrize(
    ("found", "message"),
    [
        (None, "is not a Capacity Block of p6-b200.48xlarge in us-east-2"),
        (block(-5, State="expired"), "is expired"),
        (block(48, State="scheduled"), "is scheduled and starts at"),
        (block(0.9), "its nodes must be off by"),
        (block(AvailableInstanceCount=0), "has 0 of its nodes free, and the pool needs 1"),
    ],
)
def test_an_unusable_block_is_refused(cloud, found, message):
    text = rejection(plan_of("b200", *PURCHASES["capacity-block"]), ThroughBoto(cloud, block=found))

    assert f"cluster.reservationId: {BLOCK_ID}" in text
    assert message in text


def test_a_block_sets_the_zone_and_caps_the_deadline(cloud):
    found = block(2)

    resources = declare_site(plan_of("b200", *PURCHASES["capacity-block"]), mocks=ThroughBoto(cloud, block=found))

    assert resources.named("gpus-nodes")["subnetIds"] == [resources.named("network-use2-az3-routes")["subnetId"]]
    assert resources.named("gpus-off-deadline")["startDate"] == stamp(found["EndDate"] - timedelta(minutes=45))


def test_bad_credentials_give_the_next_step():
    mocks = ScenarioMocks("us-east-2", Scenario(invokes={"getCallerIdentity": "No valid credential sources found"}))

    assert "aws sso login" in rejection(plan_of(), mocks)


def test_a_real_run_refuses_a_missing_block_id_and_a_missing_aws_command(monkeypatch, tmp_path):
    args = declare_site(plan_of("gb200")).named("prerequisites")["args"]
    monkeypatch.setenv("PATH", str(tmp_path))

    with pytest.raises(RunError, match=r"(?s)cluster.reservationId: is not set.*Install the AWS CLI"):
        steps.require_prerequisites(args)

    (tmp_path / "aws").touch(mode=0o755)
    assert steps.require_prerequisites({"missing": []}) == {}
