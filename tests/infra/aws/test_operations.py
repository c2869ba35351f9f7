import hashlib
import json
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import boto3
import pytest
from botocore import xform_name
from botocore.stub import Stubber
from botocore.validate import validate_parameters
from typer.testing import CliRunner

from dynorig.cli.main import app
from dynorig.clusters import NotOwnerError, cluster_of
from dynorig.clusters.eks import leftovers, names
from dynorig.clusters.eks.billing import describe_region, describe_stack
from dynorig.clusters.eks.session import Aws
from dynorig.lifecycle.down import down_without_state
from dynorig_components.aws.roles import allow_policy
from dynorig_perf.errors import RunError
from tests.infra.aws.conftest import ROLE
from tests.infra.aws.stacks import ROOT, declare_site, live_cluster, plan_of

TARGET = {"clusterName": "dynorig-b200", "nodegroupName": "gpus"}
OURS = [{"Key": names.CLUSTER_TAG, "Value": "dynorig-b200"}]


@pytest.fixture
def stub(cloud, monkeypatch):
    """Scripts one service's replies. The others stay with moto."""
    stubbers, real_client = {}, Aws.client

    def script(service):
        stubbers[service] = Stubber(cloud.session.client(service))
        stubbers[service].activate()
        return stubbers[service]

    monkeypatch.setattr(
        Aws, "client", lambda aws, name: stubbers[name].client if name in stubbers else real_client(aws, name)
    )
    yield script
    for stubber in stubbers.values():
        stubber.assert_no_pending_responses()


def eks_with_pool(stub, state):
    eks = stub("eks")
    eks.add_response(
        "describe_cluster", {"cluster": {"tags": {names.CLUSTER_TAG: "dynorig-b200", names.OWNER_TAG: "team"}}}
    )
    eks.add_response("describe_nodegroup", {"nodegroup": {"status": state, "scalingConfig": {"desiredSize": 1}}})
    return eks


def test_gpus_are_released_with_no_kubernetes_api_and_no_state(cloud):
    cloud.cluster()
    cloud.cluster("dynorig-h200")

    live_cluster().release(print)

    assert (cloud.pool_size(), cloud.pool_size("dynorig-h200")) == (0, 1)


def test_there_is_nothing_to_release_without_a_cluster_or_a_pool(cloud):
    assert live_cluster().release(print) is None
    cloud.cluster(pool_nodes=None)
    assert live_cluster().release(print) is None


def test_a_colleagues_pool_of_the_same_name_is_released_only_on_request(cloud):
    cloud.cluster(owner="user/alice")

    with pytest.raises(RunError, match=r"belongs to user/alice.*--set cluster.owner=user/alice.*cluster.name"):
        live_cluster().release(print)
    assert cloud.pool_size() == 1

    live_cluster("cluster.owner=user/alice").release(print)
    assert cloud.pool_size() == 0


def test_a_cluster_that_dynorig_did_not_create_is_left_alone(cloud):
    cloud["eks"].create_cluster(name="prod", roleArn="arn:aws:iam::123456789012:role/any", resourcesVpcConfig={})

    with pytest.raises(RunError, match="did not create the cluster prod"):
        live_cluster("cluster.name=prod").release(print)


def test_a_busy_or_throttled_eks_is_asked_again(stub):
    eks = eks_with_pool(stub, "UPDATING")
    for code in ("ResourceInUseException", "ThrottlingException", "TooManyRequestsException"):
        eks.add_client_error("update_nodegroup_config", code)
    eks.add_response("update_nodegroup_config", {}, {**TARGET, "scalingConfig": {"minSize": 0, "desiredSize": 0}})

    live_cluster("cluster.owner=team").release(print)


@pytest.mark.parametrize(("state", "refusals"), [("CREATE_FAILED", 0), ("CREATING", 0), ("UPDATING", 12)])
def test_a_pool_that_eks_will_not_scale_is_deleted(stub, state, refusals):
    eks = eks_with_pool(stub, state)
    for _ in range(refusals):
        eks.add_client_error("update_nodegroup_config", "ResourceInUseException")
    eks.add_response("delete_nodegroup", {}, TARGET)

    live_cluster("cluster.owner=team").release(print)


def test_a_release_that_fails_says_that_gpus_may_be_on(stub):
    eks = eks_with_pool(stub, "ACTIVE")
    eks.add_client_error("update_nodegroup_config", "AccessDeniedException")
    eks.add_client_error("delete_nodegroup", "AccessDeniedException")

    with pytest.raises(
        RunError, match=r"(?s)may still be on.*AccessDenied.*aws eks delete-nodegroup --cluster-name dyn"
    ):
        live_cluster("cluster.owner=team").release(print)


def test_missing_expired_and_misnamed_credentials_give_the_next_step(cloud, stub, monkeypatch):
    with pytest.raises(RunError, match=r"(?s)profile \(nobody\).*aws sso login"):
        cluster_of("b200", None, plan_of(), profile="nobody").status()
    with monkeypatch.context() as patch:
        patch.delenv("AWS_ACCESS_KEY_ID")
        patch.delenv("AWS_SECRET_ACCESS_KEY")
        with pytest.raises(RunError, match=r"(?s)Unable to locate credentials.*aws sso login"):
            live_cluster().status()
    stub("eks").add_client_error("describe_cluster", "ExpiredTokenException")
    with pytest.raises(RunError, match=r"(?s)may still be on.*ExpiredToken.*aws sso login"):
        live_cluster().release(print)


def test_status_says_what_bills_since_when_and_until_when(cloud):
    cloud.cluster()
    cloud.node()
    cloud.node("m7i.8xlarge", pool="system")
    until = datetime.now(UTC).replace(microsecond=0) + timedelta(hours=3)
    cloud["scheduler"].create_schedule(
        Name="dynorig-b200-deadline",
        ScheduleExpression="rate(5 minutes)",
        StartDate=until,
        State="ENABLED",
        FlexibleTimeWindow={"Mode": "OFF"},
        Target={"Arn": "arn:aws:scheduler:::aws-sdk:eks:updateNodegroupConfig", "RoleArn": "arn:aws:iam::1:role/r"},
    )
    cluster = live_cluster()

    on, since, ends, stop, standing = describe_stack(cluster.address, plan_of(), until - timedelta(hours=1))

    assert on.startswith("GPUs: ON, 1 x p6-b200.48xlarge running, 1 wanted (pool ACTIVE), at $113.93/h")
    assert "2026-10-23" in on
    assert since.endswith("(2.0 h, about $228 so far).")
    assert ends == f"Until: {names.stamp(until)}, in 60 minutes."
    assert stop == "Stop them with `dynorig park b200`."
    assert "about $41 a day" in standing
    assert "the deadline passed" in describe_stack(cluster.address, plan_of(), until + timedelta(minutes=1))[2]


def test_status_tells_no_cluster_parked_and_draining_apart(cloud):
    cluster = live_cluster()
    assert cluster.status() == ["There is no cluster dynorig-b200 in us-east-2, and no GPU is on."]
    cloud.cluster(pool_nodes=0)
    gpus, standing = cluster.status()
    assert gpus == "GPUs: off."
    assert "until `dynorig down b200`" in standing
    cloud.node()
    gpus, _, until, _ = cluster.status()
    assert gpus.startswith("GPUs: ON")
    assert "draining" in until


def test_the_leak_check_finds_tagged_things_and_an_untagged_interface_in_the_vpc(cloud):
    ec2 = cloud["ec2"]
    cloud.node(cluster="dynorig-h200")
    ec2.terminate_instances(InstanceIds=[cloud.node()])
    assert live_cluster().leftovers() == []

    vpc = ec2.create_vpc(CidrBlock="10.42.0.0/16", TagSpecifications=[{"ResourceType": "vpc", "Tags": OURS}])["Vpc"]
    subnet = ec2.create_subnet(VpcId=vpc["VpcId"], CidrBlock="10.42.0.0/20")["Subnet"]["SubnetId"]
    interface = ec2.create_network_interface(SubnetId=subnet, Description="aws-K8S-i-1")["NetworkInterface"]
    files = cloud["efs"].create_file_system(Tags=OURS)["FileSystemId"]
    node = cloud.node()
    cloud.cluster()

    assert live_cluster().leftovers() == [
        f"instance {node} (p6-b200.48xlarge, running)",
        "EKS node group gpus",
        "EKS cluster dynorig-b200",
        f"EFS file system {files}",
        f"network interface {interface['NetworkInterfaceId']}",
        f"subnet {subnet}",
        f"VPC {vpc['VpcId']}",
    ]


def test_the_leak_check_reads_every_page(stub):
    efs = stub("efs")
    common = {"OwnerId": "1", "CreationToken": "t", "CreationTime": 0, "LifeCycleState": "available"}
    common |= {"NumberOfMountTargets": 0, "SizeInBytes": {"Value": 0}, "PerformanceMode": "generalPurpose"}
    efs.add_response("describe_file_systems", {"FileSystems": [], "NextMarker": "2"}, {})
    last = {"FileSystems": [{**common, "FileSystemId": "fs-2", "Tags": OURS}]}
    efs.add_response("describe_file_systems", last, {"Marker": "2"})

    assert live_cluster().leftovers() == ["EFS file system fs-2"]


def test_a_throttled_leak_check_fails_and_never_reports_a_clean_account(stub):
    stub("ec2").add_client_error("describe_instances", "RequestLimitExceeded")

    with pytest.raises(RunError, match=r"(?s)check for leftovers failed.*Try again"):
        live_cluster().leftovers()


def tagged_network(ec2):
    def tags(kind):
        return {"TagSpecifications": [{"ResourceType": kind, "Tags": OURS}]}

    vpc = ec2.create_vpc(CidrBlock="10.42.0.0/16", **tags("vpc"))["Vpc"]["VpcId"]
    subnet = ec2.create_subnet(VpcId=vpc, CidrBlock="10.42.0.0/20", **tags("subnet"))["Subnet"]["SubnetId"]
    gateway = ec2.create_internet_gateway(**tags("internet-gateway"))["InternetGateway"]["InternetGatewayId"]
    ec2.attach_internet_gateway(InternetGatewayId=gateway, VpcId=vpc)
    return vpc, subnet, gateway


def with_state(*ids):
    made = {"type": "aws:any", "urn": "any", "inputs": {"tags": {names.CLUSTER_TAG: "dynorig-b200"}}}
    return cluster_of("b200", SimpleNamespace(resources=[{**made, "id": id_} for id_ in ids]), plan_of())


def test_what_a_killed_update_left_is_removed_and_what_the_state_knows_is_not(cloud):
    vpc, subnet, gateway = known = tagged_network(cloud["ec2"])
    cloud["ec2"].create_network_interface(SubnetId=subnet, Description="aws-K8S-i-1")
    foreign = cloud["ec2"].create_network_interface(SubnetId=subnet)["NetworkInterface"]["NetworkInterfaceId"]
    cloud["efs"].create_file_system(Tags=OURS)
    cloud.cluster()
    cloud.cluster("dynorig-h200")

    assert not with_state(*known).remove_orphans(print), "a cluster on another role is another stack's"
    assert with_state(*known, ROLE).remove_orphans(print)

    kept = [f"network interface {foreign}", f"subnet {subnet}", f"internet gateway {gateway}", f"VPC {vpc}"]
    assert live_cluster().leftovers() == kept
    assert cloud.pool_size("dynorig-h200") == 1


def test_a_cluster_whose_state_is_lost_is_listed_and_can_be_removed(cloud, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("AWS_REGION", "us-east-2")
    assert "There is no dynorig cluster in us-east-2" in CliRunner().invoke(app, ["status"]).stdout
    company, _ = cloud.company_vpc()
    tagged_network(cloud["ec2"])
    cloud["eks"].create_cluster(name="prod", roleArn=ROLE, resourcesVpcConfig={})
    cloud.cluster()
    cloud.node()
    cloud.cluster("dynorig-h200", owner="user/alice", pool_nodes=None)
    cloud.node("m7i.8xlarge", cluster="dynorig-h200", pool="system")

    _, mine, node, parked, *_ = lines = describe_region(None, datetime.now(UTC) + timedelta(days=10))

    assert mine.endswith("GPUs: ON.")
    assert "240.0 hours: about $27,344 more" in node
    assert (
        parked
        == "dynorig-h200: stack h200, owner user/alice, 10.0 days old, about $411 so far at $41 a day. GPUs: off."
    )
    assert "prod" not in "".join(lines)

    with pytest.raises(NotOwnerError):
        down_without_state("h200", lambda *_: None)
    down_without_state("b200", lambda *_: None)
    assert sorted(cloud["eks"].list_clusters()["clusters"]) == ["dynorig-h200", "prod"]
    assert live_cluster().leftovers() == []
    assert cloud["ec2"].describe_vpcs(VpcIds=[company])["Vpcs"]


def role(iam, name, cluster="dynorig-b200", region="us-east-2"):
    tags = [{"Key": names.CLUSTER_TAG, "Value": cluster}, {"Key": "dynorig:region", "Value": region}]
    iam.create_role(RoleName=name, AssumeRolePolicyDocument="{}", Tags=tags)
    policy = allow_policy({"Action": "eks:DeleteNodegroup", "Resource": "*"})
    iam.put_role_policy(RoleName=name, PolicyName="own", PolicyDocument=policy)
    managed = iam.create_policy(PolicyName=name, PolicyDocument=policy)["Policy"]["Arn"]
    iam.attach_role_policy(RoleName=name, PolicyArn=managed)


def test_removal_without_state_takes_the_roles_of_this_cluster_and_region_alone(cloud):
    iam = cloud["iam"]
    role(iam, "dynorig-ours")
    role(iam, "dynorig-elsewhere", region="us-west-2")
    role(iam, "dynorig-other", cluster="dynorig-h200")

    live_cluster().remove_without_state(print)

    assert sorted(each["RoleName"] for each in iam.list_roles()["Roles"]) == ["dynorig-elsewhere", "dynorig-other"]


def test_removal_without_state_waits_for_aws_to_free_a_subnet_but_not_for_ever(cloud, monkeypatch):
    from moto.ec2.exceptions import DependencyViolationError
    from moto.ec2.models import EC2Backend

    tagged_network(cloud["ec2"])
    refusals, delete = [DependencyViolationError("The subnet has dependencies")] * 3, EC2Backend.delete_subnet

    def delete_when_free(backend, subnet_id):
        if refusals:
            raise refusals.pop()
        return delete(backend, subnet_id)

    monkeypatch.setattr(EC2Backend, "delete_subnet", delete_when_free)
    with monkeypatch.context() as impatient:
        impatient.setattr(leftovers, "_BUSY_SECONDS", -1)
        with pytest.raises(RunError, match="DependencyViolation"):
            live_cluster().remove_without_state(print)

    live_cluster().remove_without_state(print)

    assert (refusals, live_cluster().leftovers()) == ([], [])


def test_what_eks_leaks_into_an_existing_vpc_is_found_by_its_own_tags_and_removed(cloud):
    ec2, (vpc, subnets) = cloud["ec2"], cloud.company_vpc()

    def leak(cluster):
        interface = ec2.create_network_interface(SubnetId=subnets[0], Description="aws-K8S-i-1")["NetworkInterface"]
        group = ec2.create_security_group(GroupName=f"eks-cluster-sg-{cluster}-12", Description="EKS", VpcId=vpc)
        ids = interface["NetworkInterfaceId"], group["GroupId"]
        for id_, key in zip(ids, ("cluster.k8s.amazonaws.com/name", "aws:eks:cluster-name"), strict=True):
            cloud.backend("ec2").tags[id_][key] = cluster  # The API takes no tag that starts with aws:.
        return [f"network interface {ids[0]}", f"security group {ids[1]}"]

    ours, others = leak("dynorig-b200"), leak("dynorig-b200-two")
    assert live_cluster().leftovers() == ours

    assert with_state("fs-1").remove_orphans(print)

    assert live_cluster().leftovers() == []
    assert live_cluster("cluster.name=dynorig-b200-two").leftovers() == others


def test_a_run_leaves_ones_own_cluster_alone_if_another_state_has_it(cloud):
    cloud.cluster()

    live_cluster().check_owner()
    with pytest.raises(NotOwnerError, match="is not in this stack's state"):
        live_cluster().check_owner(deploying=True)


def test_the_deadlines_requests_are_valid_eks_calls_that_empty_and_then_delete_the_pool(cloud):
    resources, eks = declare_site(plan_of()), cloud["eks"]
    cloud.cluster()

    def lower_first(value):
        if not isinstance(value, dict):
            return value
        assert all(key[0].isupper() for key in value), "Scheduler takes PascalCase"
        return {key[0].lower() + key[1:]: lower_first(item) for key, item in value.items()}

    def fire(schedule):
        target = resources.named(schedule)["target"]
        call, request = target["arn"].rpartition(":eks:")[2], lower_first(json.loads(target["input"]))
        validate_parameters(request, eks.meta.service_model.operation_model(call[0].upper() + call[1:]).input_shape)
        getattr(eks, xform_name(call))(**request)

    fire("gpus-off-deadline")
    assert cloud.pool_size() == 0
    fire("gpus-off-backstop")
    assert eks.list_nodegroups(clusterName="dynorig-b200")["nodegroups"] == []


def test_the_credentials_of_aws_login_can_be_loaded(cloud, tmp_path, monkeypatch):
    session = "arn:aws:iam::123456789012:user/me"
    (tmp_path / "config").write_text(f"[profile me]\nlogin_session = {session}\n")
    access = dict.fromkeys(("accessKeyId", "secretAccessKey", "sessionToken", "accountId"), "made-up")
    token = dict.fromkeys(("refreshToken", "dpopKey", "clientId"), "made-up")
    token["accessToken"] = access | {"expiresAt": "2099-01-01T00:00:00Z"}
    (tmp_path / f"{hashlib.sha256(session.encode()).hexdigest()}.json").write_text(json.dumps(token))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_LOGIN_CACHE_DIRECTORY", str(tmp_path))

    credentials = boto3.Session(profile_name="me").get_credentials()

    assert (credentials.method, credentials.access_key) == ("login", "made-up")
