"""The real engine on mock providers that keep their cluster in moto, with the real wait for nodes."""

from datetime import UTC, datetime, timedelta

from dynorig.clusters.eks import pool
from dynorig.clusters.eks.names import Address
from dynorig.clusters.eks.session import Aws
from tests.infra.aws.engine import POOL, OfflineStack
from tests.infra.aws.faults import Scenario
from tests.infra.aws.test_company import setting


def pools(cloud):
    return sorted(cloud["eks"].list_nodegroups(clusterName="dynorig-b200")["nodegroups"])


def deadline(cloud):
    return cloud["scheduler"].get_schedule(Name="dynorig-b200-deadline")["StartDate"]


def test_a_shortage_leaves_no_pool_and_a_retry_waits_runs_and_keeps_its_pool(tmp_path, cloud, stock):
    vpc, subnets = cloud.company_vpc()
    stack = OfflineStack(tmp_path, "b200", "cluster.waitForCapacity=2h", setting(vpc, subnets))
    stock.available = 0

    short = stack.up(connection=stock.connection, wait_seconds=1, seconds_ago=2 * 3600)

    assert not short.ok
    assert "InsufficientInstanceCapacity" in short.text
    assert "Traceback" not in short.text
    assert pools(cloud) == ["system"]
    assert abs(stock.off_at("system") - datetime.now(UTC) - timedelta(hours=24)) < timedelta(minutes=5)
    assert not [name for _, name in short.changed if name.startswith("server-")]
    assert short.done_before("namespace") >= {"eks-api-wait"}
    assert short.done_before("eks-coredns") >= {"eks-api-wait", "system-node-wait"}
    assert [urn for urn in stack.state()["eks"]["dependencies"] if urn.endswith("::eks-coredns")]
    [system] = stock.running("system")

    pool.stop(Aws(Address("b200", "dynorig-b200", "us-east-2")), print, "system")

    stock.available, stock.refusals = 1, 3
    retry = stack.up(connection=stock.connection, seconds_ago=600)

    assert retry.ok, retry.text
    assert not {name for _, name in retry.changed} & {"eks-system", "cache-files", "download-wait"}
    assert [each["InstanceId"] != system["InstanceId"] for each in stock.running("system")] == [True]
    assert retry.done_before(POOL) >= {"system-node-wait"}
    [node] = stock.running("gpus")
    expires_at = datetime.fromisoformat(stack.outputs()["expiresAt"])
    assert expires_at == deadline(cloud) == stock.off_at("gpus") == node["LaunchTime"] + timedelta(hours=3)
    assert expires_at > datetime.now(UTC) + timedelta(hours=2.8)

    # What `tune` and `ladder` do between two variants.
    filled = {POOL: {"scalingConfig": {"minSize": 0, "desiredSize": 1, "maxSize": 1}}}
    variant = stack.up("serving.router=round-robin", refresh=True, connection=stock.connection, drift=filled)

    assert variant.ok, variant.text
    assert ("update", "server-graph") in variant.changed
    assert not {name for _, name in variant.changed} & {POOL, "gpu-capacity-wait", "gpu-clock", "system-node-wait"}
    assert (stock.running("gpus"), deadline(cloud)) == ([node], expires_at)

    assert stack.destroy(connection=stock.connection).ok
    assert cloud["eks"].list_clusters()["clusters"] == []
    assert len(cloud["ec2"].describe_subnets(SubnetIds=subnets)["Subnets"]) == 2
    assert cloud["ec2"].describe_vpcs(VpcIds=[vpc])["Vpcs"][0].get("Tags", []) == []


def test_run_keeps_the_cluster_after_a_shortage_and_down_removes_a_pool_outside_the_state(
    cloud, stock, project_on_mocks
):
    project, stock.available = project_on_mocks, 0
    Scenario(connection=stock.connection, wait_seconds=1).save(project.folder.parent / "plugins")

    run = project.sh("dynorig run b200", code=1).stderr

    assert "InsufficientInstanceCapacity" in run
    assert "are kept, and bill about $41 a day" in run
    assert "[dynorig:" not in run
    assert pools(cloud) == ["system"]

    cloud.pool("stray")
    down = project.sh("dynorig down b200").stderr

    assert "Deleting EKS node group stray, which is not in the stack's state" in down
    assert cloud["eks"].list_clusters()["clusters"] == []
