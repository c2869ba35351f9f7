from datetime import UTC, datetime, timedelta

from dynorig.clusters.eks.names import MOVED_TAG
from tests.infra.aws.engine import POOL, OfflineStack
from tests.infra.aws.stacks import PURCHASES, plan_of

SCHEDULES = {"gpus-off-deadline", "gpus-off-backstop"}
PREPARATION = {"download-wait", "staging-wait", "image-check-wait", "platform-dynamo", "platform-device-plugin"}
AT_ZERO = {"minSize": 0, "desiredSize": 0, "maxSize": 1}


def needs_gpus(name):
    return name.startswith(("server-", "benchmark-", "gpu-capacity-", "gpu-price", "gpu-timer"))


def names(run):
    return {name for _, name in run.changed}


def expiry(stack):
    return datetime.fromisoformat(stack.outputs()["expiresAt"])


def assert_gpus_came_last(stack, up, name, usd):
    assert up.ok, up.text
    assert up.done_before(POOL) == {each for each in names(up) if each != POOL and not needs_gpus(each)}
    assert up.done_before(POOL) >= SCHEDULES | PREPARATION
    assert up.done_before("gpu-clock") >= PREPARATION
    assert up.begun_after(POOL) == set(filter(needs_gpus, names(up))) >= {"server-graph", "benchmark-job"}
    assert "gpu-timer" in up.done_before("gpu-capacity-wait")
    outputs = stack.outputs()
    assert outputs["hourlyCostUsd"] == usd
    assert stack.state()["gpus-off-deadline"]["outputs"]["startDate"] == outputs["expiresAt"]
    assert "ciphertext" in outputs["kubeconfig"]
    for part in ("GPUs are on", f"${usd:.2f}/h", outputs["expiresAt"], f"dynorig park {name}"):
        assert part in up.text


def assert_gpus_went_first(stack, up, park):
    assert park.ok, park.text
    assert {op for op, name in park.changed if name != "system-timer"} == {"delete"}, park.text
    assert park.done_before(POOL) == {"system-timer", *filter(needs_gpus, names(up))}
    assert park.begun_after(POOL) >= SCHEDULES | {"gpu-clock"}
    assert stack.state().keys() >= PREPARATION | {"cache-files", "eks-system"}
    assert stack.outputs()["hourlyCostUsd"] == 0
    assert "expiresAt" not in stack.outputs()


def test_a_capacity_blocks_gpus_come_last_under_a_fixed_deadline_and_go_first(tmp_path):
    stack = OfflineStack(tmp_path, "gb200", *PURCHASES["capacity-block"])
    preview = stack.pulumi("preview")
    assert preview.ok, preview.text

    up = stack.up()
    assert_gpus_came_last(stack, up, "gb200", 380.952)
    first = expiry(stack)
    assert abs(first - datetime.now(UTC) - plan_of("gb200").deadline) < timedelta(minutes=5)

    again = stack.up(invokes=stack.live())
    assert (again.ok, again.changed, expiry(stack)) == (True, set(), first), again.text

    assert_gpus_went_first(stack, up, stack.up("parked=true", invokes=stack.live()))

    assert stack.destroy().ok
    assert stack.state() == {}


def test_on_demand_gpus_come_last_go_first_and_restart_after_the_deadline_only_if_it_is_raised_or_parked(tmp_path):
    stack = OfflineStack(tmp_path, "b200")
    up = stack.up("deadline=5h", seconds_ago=4 * 3600)
    assert_gpus_came_last(stack, up, "b200", 113.9328)
    first, pool = expiry(stack), stack.state()[POOL]["id"]

    extended = stack.up("deadline=6h", invokes=stack.live())
    assert names(extended) == {"gpu-timer", *SCHEDULES}
    assert extended.changed >= {("update", each) for each in SCHEDULES}
    assert expiry(stack) == first + timedelta(hours=1)

    emptied = stack.live(scalingConfigs=[AT_ZERO])
    late = stack.up("deadline=3h", refresh=True, invokes=emptied, drift={POOL: {"scalingConfig": AT_ZERO}})
    assert not late.ok
    assert "The deadline passed" in late.text
    assert "Traceback" not in late.text
    assert not names(late) & {POOL, "gpu-capacity-wait", *SCHEDULES}

    raised = stack.up("deadline=8h", invokes=emptied)
    assert raised.ok, raised.text
    assert raised.done_before(POOL) >= SCHEDULES
    assert stack.state()[POOL]["id"] != pool
    assert "gpu-capacity-wait" in names(raised)
    assert expiry(stack) == first + timedelta(hours=3)

    assert_gpus_went_first(stack, up, stack.up("deadline=8h", "parked=true", invokes=stack.live()))
    resumed = stack.up("deadline=3h", invokes=stack.live())
    assert resumed.ok, resumed.text
    assert not names(resumed) & PREPARATION
    assert expiry(stack) > datetime.now(UTC) + timedelta(hours=2.9)


def test_a_pool_that_moved_is_kept_and_one_that_replaces_it_starts_empty_and_is_waited_for(tmp_path):
    stack = OfflineStack(tmp_path, "b200")
    assert stack.up("hardware.nodes=2").ok
    full = {"minSize": 0, "desiredSize": 2, "maxSize": 2}
    state = stack.state()
    assert state[POOL]["inputs"]["subnetIds"] == [state["network-use2-az1"]["id"]]
    start, _, created = state[POOL]["outputs"]["arn"].rpartition("/")
    moved = {"scalingConfig": full, "subnetIds": [state["network-use2-az2"]["id"]], "arn": f"{start}/moved"}
    drift = {POOL: moved, "eks-system": {"scalingConfig": AT_ZERO | {"desiredSize": 1}}}
    live = stack.live()
    live["getCluster"]["tags"][MOVED_TAG] = f"{created} moved"

    again = stack.up("hardware.nodes=2", refresh=True, invokes=live, drift=drift)

    assert again.ok, again.text
    assert not names(again) & {POOL, "gpu-capacity-wait", "system-node-wait"}

    smaller = stack.up("cluster.systemInstanceType=m7i.12xlarge", refresh=True, invokes=stack.live(), drift=drift)

    assert smaller.ok, smaller.text
    assert [stack.state()[pool]["inputs"]["scalingConfig"] for pool in drift] == [AT_ZERO, AT_ZERO]
    assert len(stack.state()[POOL]["inputs"]["subnetIds"]) == 3
    assert names(smaller) >= {"gpu-capacity-wait", "system-node-wait"}


def test_a_stack_survives_a_failed_pool_and_destroy_needs_no_kubernetes(tmp_path):
    stack = OfflineStack(tmp_path, "b200")

    short = stack.up(failures={POOL: "Ec2LaunchTemplateInvalidConfiguration"})
    assert not short.ok
    assert not any(map(needs_gpus, names(short)))
    assert stack.state().keys() >= SCHEDULES
    failed = stack.state()[POOL]["id"]

    retry = stack.up(invokes=stack.live(status="CREATE_FAILED"))
    assert retry.ok, retry.text
    assert stack.state()[POOL]["id"] != failed
    assert not names(retry) & (PREPARATION | SCHEDULES)
    created = {name for name, resource in stack.state().items() if not resource["type"].startswith("pulumi:")}

    in_cluster = [name for name, resource in stack.state().items() if resource["type"].startswith("kubernetes:")]
    assert {"server-graph", "namespace", "platform-dynamo"} <= set(in_cluster)

    down = stack.destroy(stuck=dict.fromkeys(in_cluster, "the API is unreachable, or the operator has no node"))
    assert down.ok, down.text
    assert all(map(needs_gpus, down.done_before(POOL)))
    assert down.begun_after(POOL) == {name for name in created if name != POOL and not needs_gpus(name)}
    assert down.done_before("eks-system") >= {"namespace", "eks-coredns"}
    assert down.begun_after("eks-system") >= {"cache-use2-az1", "network-use2-az1-routes", "eks-vpc-cni"}
    assert stack.state() == {}


def test_in_an_existing_vpc_only_the_clusters_nodes_can_mount_the_file_system(tmp_path):
    vpc = "cluster.vpc={id: vpc-0123abcd, subnets: [subnet-0123abcd, subnet-4567abcd]}"
    stack = OfflineStack(tmp_path, "b200", vpc, "parked=true")

    up = stack.up()

    assert up.ok, up.text
    cluster, group = (stack.state()[name] for name in ("eks-control-plane", "dynorig-cache"))
    nodes = cluster["outputs"]["vpcConfig"]["clusterSecurityGroupId"]
    assert group["inputs"]["ingress"] == [
        {"protocol": "tcp", "fromPort": 2049, "toPort": 2049, "securityGroups": [nodes]}
    ]
    # EKS can delete its own group only once no rule refers to it.
    assert cluster["urn"] in group["dependencies"]
    assert "dynorig-cache" in up.done_before("eks-system")
