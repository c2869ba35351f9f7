"""The wait for GPU nodes and their release, against moto."""

import json
from contextlib import nullcontext
from datetime import UTC, datetime, timedelta
from functools import partial
from uuid import uuid4

import pytest

from dynorig.clusters.eks import capacity, names, steps, timers
from dynorig.clusters.eks.session import Aws
from dynorig.program.provenance import run_context
from dynorig_components.kube.waits import INTERRUPTED
from dynorig_perf import events
from dynorig_perf.errors import RunError
from tests.infra.aws.stacks import ROOT, live_cluster, plan_of


@pytest.fixture
def wait(cloud, stock, monkeypatch):
    monkeypatch.setattr(capacity, "_POLL_SECONDS", 0.01)
    cloud.cluster(pool_nodes=0)
    address = {"stack": "b200", "cluster": "dynorig-b200", "region": "us-east-2"}
    request = {"address": address, "instanceType": "p6-b200.48xlarge", "nodes": 1, "needsGpus": True}
    request |= {"zones": ["use2-az1"], "waitSeconds": 300, "standingUsdPerDay": 41.1}
    return lambda **changes: capacity.await_nodes(
        {"request": json.dumps(request | changes), "connection": stock.connection}
    )


def is_gone(cloud, stock):
    return cloud["eks"].list_nodegroups(clusterName="dynorig-b200")["nodegroups"] == [] == stock.running()


def test_each_refusal_is_shown_once_and_the_result_records_the_nodes_that_came(wait, stock, capsys):
    stock.refusals = 3

    nodes = wait()

    shown = [line for line in capsys.readouterr().out.splitlines() if "InsufficientInstanceCapacity" in line]
    assert [line.partition("requested (")[2][:10] for line in shown] == ["us-east-2a", "us-east-2b", "us-east-2c"]
    [instance] = stock.running()
    download = {"commits": {}, "startedAt": nodes["readyAt"], "finishedAt": nodes["readyAt"]}
    context = run_context(plan_of(), ROOT, download, nodes)
    assert (context.provenance.zones, context.provenance.ami) == (["us-east-2c"], instance["ImageId"])
    assert context.provenance.ami_release == nodes["amiRelease"] != ""
    assert [phase.started_at for phase in context.phases if phase.gpu_held] == [instance["LaunchTime"]]


def test_giving_up_ends_the_nodes_that_did_start_and_says_what_still_bills(wait, cloud, stock):
    stock.available = 1

    with pytest.raises(RunError) as failure:
        wait(nodes=2, waitSeconds=1, hasNatGateway=True)

    text = str(failure.value)
    assert events.parse(text).kind is events.EventKind.NO_CAPACITY
    for part in ("1 of 2 x p6-b200.48xlarge", "InsufficientInstanceCapacity", "$41 a day", "`dynorig run b200`"):
        assert part in text
    assert "NAT gateway adds $1.20 a day" in text
    assert "cannot change its region: to try another, run `dynorig down b200` first" in text
    assert is_gone(cloud, stock)
    assert names.GAVE_UP_TAG in cloud["eks"].describe_cluster(name="dynorig-b200")["cluster"]["tags"]


def test_a_quota_is_not_waited_for_as_a_shortage_is(wait, cloud, stock, monkeypatch):
    monkeypatch.setattr(capacity, "DEFAULT_WAIT", timedelta())
    stock.available, stock.message = 0, "VcpuLimitExceeded - You have requested more vCPU capacity"

    with pytest.raises(RunError, match="quota is too low"):
        wait(waitSeconds=3600)

    assert is_gone(cloud, stock)


@pytest.fixture
def wait_in_turn(wait, cloud, monkeypatch):
    """For two nodes, with a pool that starts in the first of three zones."""
    monkeypatch.setattr(capacity, "_ZONE_SECONDS", 1)
    subnets = {f"use2-az{number}": f"subnet-{number}" for number in (1, 2, 3)}
    return partial(wait, nodes=2, zones=list(subnets), subnets=subnets)


def gpu_pool(cloud):
    return cloud["eks"].describe_nodegroup(clusterName="dynorig-b200", nodegroupName="gpus")["nodegroup"]


def test_several_nodes_come_from_the_first_zone_that_has_them_all(wait_in_turn, cloud, stock):
    stock.by_subnet = {"subnet-1": 1, "subnet-2": 2}
    template = cloud["ec2"].create_launch_template(LaunchTemplateName=uuid4().hex, LaunchTemplateData={"KeyName": "k"})
    created = cloud.backend("eks").clusters["dynorig-b200"].nodegroups["gpus"]
    created.launch_template = {
        "id": template["LaunchTemplate"]["LaunchTemplateId"],
        "name": template["LaunchTemplate"]["LaunchTemplateName"],
        "version": "1",
    }
    created.labels, created.taints = {"a": "b"}, [{"key": "nvidia.com/gpu", "value": "true", "effect": "NO_SCHEDULE"}]
    before, deadline = gpu_pool(cloud), datetime.now(UTC).replace(microsecond=0) + timedelta(hours=3)
    timers.set_deadline(Aws(names.Address("b200", "dynorig-b200", "us-east-2")), deadline)

    wait_in_turn()

    after = gpu_pool(cloud)
    assert (stock.asked, after["subnets"], len(stock.running())) == (["subnet-1", "subnet-2"], ["subnet-2"], 2)
    assert len(cloud.backend("ec2").all_instances()) == 3, "the first zone's only node is given back"
    assert stock.off_at("gpus") == deadline
    changed = {key for key in before if before[key] != after[key]} - {"createdAt", "modifiedAt"}
    assert changed == {"nodegroupArn", "subnets", "scalingConfig", "resources"}
    moved = cloud["eks"].describe_cluster(name="dynorig-b200")["cluster"]["tags"][names.MOVED_TAG]
    assert moved.split() == [each["nodegroupArn"].rpartition("/")[2] for each in (before, after)]


def test_every_zone_gets_a_turn_before_the_wait_ends(wait_in_turn, cloud, stock):
    stock.by_subnet = {"subnet-1": 0, "subnet-2": 0, "subnet-3": 1}

    with pytest.raises(RunError, match="1 of 2 x p6-b200"):
        wait_in_turn(waitSeconds=0)

    assert stock.asked == ["subnet-1", "subnet-2", "subnet-3"]
    assert is_gone(cloud, stock)


def test_no_other_zone_is_tried_against_a_quota(wait_in_turn, stock):
    stock.by_subnet, stock.message = {"subnet-1": 0}, "VcpuLimitExceeded - You have requested more vCPU capacity"

    with pytest.raises(RunError, match="quota is too low"):
        wait_in_turn(waitSeconds=0)

    assert stock.asked == ["subnet-1"]


def test_a_node_whose_gpus_never_show_up_is_not_left_to_bill(wait, cloud, stock, monkeypatch):
    monkeypatch.setattr(capacity, "_JOIN_SECONDS", 0)
    stock.gpus = "0"

    with pytest.raises(RunError, match=r"(?s)no ready node with GPUs.*cluster.amiRelease.*pool is deleted"):
        wait()

    assert is_gone(cloud, stock)


def test_the_first_ctrl_c_ends_the_wait_and_the_pool(wait, cloud, stock):
    stock.available = 0
    INTERRUPTED.set()
    try:
        with pytest.raises(RunError, match="Interrupted"):
            wait(waitSeconds=3600)
    finally:
        INTERRUPTED.clear()

    assert is_gone(cloud, stock)


@pytest.mark.parametrize(
    ("refusal", "advice"),
    [
        ("Client.InvalidKMSKey.InvalidState: The KMS key provided is in an incorrect state", "RoleForAutoScaling"),
        ("You are not authorized to perform this operation. Launching EC2 instance failed.", "cluster.tags"),
        ("InsufficientInstanceCapacity - We currently do not have sufficient capacity", "cluster.systemInstanceType"),
    ],
)
def test_a_system_node_that_cannot_start_says_why_and_leaves_its_pool_empty(wait, cloud, stock, refusal, advice):
    cloud.pool("system", nodes=0)
    stock.system_refusal = refusal

    with pytest.raises(RunError) as failure:
        wait(pool="system", needsGpus=False, waitSeconds=0.1)

    assert refusal in str(failure.value)
    assert advice in str(failure.value)
    assert (cloud.pool_size(pool="system"), cloud.pool_size()) == (0, 0)


def test_a_system_node_that_was_on_stays_on_when_the_wait_for_it_fails(wait, cloud, stock):
    cloud.pool("system", nodes=1)
    cloud.node("m7i.8xlarge", pool="system")
    stock.api_errors = [403]

    with pytest.raises(RunError):
        wait(pool="system", needsGpus=False)

    assert cloud.pool_size(pool="system") == len(stock.running("system")) == 1


def test_a_release_terminates_the_nodes_at_once_and_gives_ec2s_own_time(cloud, stock):
    cloud.cluster()
    cloud.node()
    system = cloud.node("m7i.8xlarge", pool="system")
    cluster = live_cluster()

    ended = cluster.release(print)

    assert stock.resized == [(0, 2)], "the group must be at zero first, or it replaces the instance"
    assert [each["InstanceId"] for each in stock.running()] == [system]
    assert abs(ended - datetime.now(UTC)) < timedelta(minutes=1)
    for instance in cloud.backend("ec2").all_instances():
        instance._reason = "User initiated (2026-12-01 12:44:00 GMT)"
    assert cluster.release(print) == datetime(2026, 12, 1, 12, 44, tzinfo=UTC)


def test_kubernetes_is_waited_for_through_errors_until_it_admits_the_caller(stock, monkeypatch):
    monkeypatch.setattr(steps, "_API_POLL_SECONDS", 0)
    stock.api_errors = [503, 401, 403]

    steps.await_api({"connection": stock.connection})

    assert stock.api_errors == []
    monkeypatch.setattr(steps, "_API_SECONDS", 0)
    stock.api_errors = [503]
    with pytest.raises(RunError, match=r"cluster\.apiAllowList"):
        steps.await_api({"connection": stock.connection})


@pytest.mark.parametrize(
    ("efas", "labels", "lack"),
    [
        ("7", {"nvidia.com/gpu.clique": "a.1"}, "offers 7 of its 8 EFAs"),
        ("8", {}, "has no label nvidia.com/gpu.clique"),
        ("8", {"nvidia.com/gpu.clique": "a.1"}, None),
    ],
)
def test_a_node_counts_only_with_its_whole_fabric(wait, cloud, stock, monkeypatch, efas, labels, lack):
    monkeypatch.setattr(capacity, "_JOIN_SECONDS", 0)
    stock.efas, stock.labels = efas, labels

    with pytest.raises(RunError, match=lack) if lack else nullcontext():
        wait(efas=8, needsClique=True)

    assert is_gone(cloud, stock) == bool(lack)
