from datetime import UTC, datetime, timedelta
from fnmatch import fnmatch

import pytest
from botocore.exceptions import ClientError
from botocore.stub import Stubber

from dynorig.aws import gates
from dynorig.aws.clock import stamp
from dynorig.offline.mocks import Mocks
from dynorig_perf.errors import RunError
from tests.infra.aws.faults import Scenario
from tests.infra.aws.stacks import BLOCK_ID, PURCHASES, ScenarioMocks, declare_site, plan_of

P_QUOTA, STANDARD_QUOTA = "L-417A185B", "L-1216C47A"


class ThroughBoto(Mocks):
    """Makes the API call behind each invoke: to moto, or to a Stubber for the two calls that moto lacks."""

    def __init__(self, cloud, quotas=None, block=None):
        super().__init__("us-east-2")
        self.cloud, self.block = cloud, block
        self.quotas = {P_QUOTA: 192, STANDARD_QUOTA: 32, **(quotas or {})}

    def call(self, args):
        filters = [{"Name": each["name"], "Values": each["values"]} for each in args.args.get("filters", [])]
        try:
            return self.answer(args.token.rpartition(":")[2], args.args, filters), []
        except ClientError as error:
            return {}, [("", str(error))]

    def answer(self, function, args, filters):
        ec2, eks = self.cloud["ec2"], self.cloud["eks"]
        match function:
            case "getCallerIdentity":
                me = self.cloud["sts"].get_caller_identity()
                return {"accountId": me["Account"], "arn": me["Arn"]}
            case "getRegion":
                return {"region": ec2.meta.region_name}
            case "getAvailabilityZones":
                zones = ec2.describe_availability_zones(Filters=filters)["AvailabilityZones"]
                return {"zoneIds": [zone["ZoneId"] for zone in zones]}
            case "getInstanceTypeOfferings":
                reply = ec2.describe_instance_type_offerings(LocationType=args["locationType"], Filters=filters)
                return {"locations": [each["Location"] for each in reply["InstanceTypeOfferings"]]}
            case "getInstanceTypes":
                kinds = ["m7i.8xlarge", "p5en.48xlarge", "p6-b200.48xlarge"]
                return {"instanceTypes": [kind for kind in kinds if fnmatch(kind, filters[0]["Values"][0])]}
            case "getInstanceType":
                [kind] = ec2.describe_instance_types(InstanceTypes=[args["instanceType"]])["InstanceTypes"]
                architectures = kind["ProcessorInfo"]["SupportedArchitectures"]
                return {"defaultVcpus": kind["VCpuInfo"]["DefaultVCpus"], "supportedArchitectures": architectures}
            case "getInstances":
                return {"ids": self.instances(args["instanceStateNames"], filters)}
            case "getClusters":
                return {"names": eks.list_clusters()["clusters"]}
            case "getCluster":
                return {"tags": eks.describe_cluster(name=args["name"])["cluster"]["tags"]}
            case "getNodeGroups":
                return {"names": eks.list_nodegroups(clusterName=args["clusterName"])["nodegroups"]}
            case "getNodeGroup":
                reply = eks.describe_nodegroup(clusterName=args["clusterName"], nodegroupName=args["nodeGroupName"])
                pool = reply["nodegroup"]
                return {"status": pool["status"], "tags": pool["tags"], "scalingConfigs": [pool["scalingConfig"]]}
            case "getServiceQuota":
                return self.quota(args["serviceCode"], args["quotaCode"])
            case "getCapacityBlockReservation":
                return self.reservation(args["id"], filters)
        raise AssertionError(f"the pre-flight makes an unknown call, {function}")

    def instances(self, states, filters):
        """moto matches no wildcard in a type and has no lifecycle filter, so those two are applied here."""
        fields = {"instance-type": "InstanceType", "instance-lifecycle": "InstanceLifecycle"}
        sent = [{"Name": "instance-state-name", "Values": states}, *(f for f in filters if f["Name"] not in fields)]
        found = self.cloud["ec2"].describe_instances(Filters=sent)["Reservations"]
        return [
            instance["InstanceId"]
            for each in found
            for instance in each["Instances"]
            if all(
                any(fnmatch(instance.get(fields[f["Name"]], ""), value) for value in f["Values"])
                for f in filters
                if f["Name"] in fields
            )
        ]

    def quota(self, service, code):
        with Stubber(self.cloud["service-quotas"]) as stub:
            if self.quotas[code] is None:
                stub.add_client_error("get_service_quota", "TooManyRequestsException")
            else:
                stub.add_response("get_service_quota", {"Quota": {"Value": self.quotas[code]}})
            return {"value": stub.client.get_service_quota(ServiceCode=service, QuotaCode=code)["Quota"]["Value"]}

    def reservation(self, id_, filters):
        with Stubber(self.cloud["ec2"]) as stub:
            if self.block is None:
                stub.add_client_error("describe_capacity_reservations", "InvalidCapacityReservationId.NotFound")
            else:
                stub.add_response("describe_capacity_reservations", {"CapacityReservations": [self.block]})
            reply = stub.client.describe_capacity_reservations(CapacityReservationIds=[id_], Filters=filters)
        fields = reply["CapacityReservations"][0].items()
        return {key[0].lower() + key[1:]: stamp(v) if isinstance(v, datetime) else v for key, v in fields}


def block(hours_left=24, **changes):
    end = datetime.now(UTC) + timedelta(hours=hours_left)
    usual = {"State": "active", "AvailabilityZoneId": "use2-az3", "AvailableInstanceCount": 1}
    return {**usual, "StartDate": end - timedelta(days=1), "EndDate": end, **changes}


def refusal(plan, mocks):
    with pytest.raises(RunError) as refused:
        declare_site(plan, mocks=mocks)
    assert mocks.declared == []
    return str(refused.value)


def test_a_new_account_is_told_both_quotas_and_the_numbers_to_ask_for(cloud):
    text = refusal(plan_of(), ThroughBoto(cloud, {P_QUOTA: 0, STANDARD_QUOTA: 5}))

    assert f"--region us-east-2 --service-code ec2 --quota-code {P_QUOTA} --desired-value 192" in text
    assert f"--quota-code {STANDARD_QUOTA} --desired-value 32" in text


def test_another_stacks_nodes_count_against_the_quota(cloud):
    cloud.node("p5en.48xlarge", cluster="dynorig-h200")

    assert "other instances use 192" in refusal(plan_of(), ThroughBoto(cloud))
    assert declare_site(plan_of(), mocks=ThroughBoto(cloud, {P_QUOTA: 384})).named("gpus-nodes")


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
    text = refusal(plan_of("b200", "cluster.zones=[usw2-az1]"), ThroughBoto(cloud))

    assert "not offered in usw2-az1. Choose from use2-az1, use2-az2, use2-az3." in text


def test_a_local_zone_that_is_not_enabled_is_refused_with_the_command_that_enables_it(cloud):
    plan = plan_of("gb200")

    with pytest.raises(RunError, match="--group-name us-east-1-dfw-2 --opt-in-status opted-in"):
        declare_site(plan.model_copy(update={"region": "us-east-1"}), mocks=InVirginia(cloud))


class InVirginia(ThroughBoto):
    def answer(self, function, args, filters):
        return {"region": "us-east-1"} if function == "getRegion" else super().answer(function, args, filters)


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
    text = refusal(plan_of("b200", *PURCHASES["capacity-block"]), ThroughBoto(cloud, block=found))

    assert f"cluster.reservationId: {BLOCK_ID}" in text
    assert message in text


def test_a_block_sets_the_zone_and_caps_the_deadline(cloud):
    found = block(2)

    resources = declare_site(plan_of("b200", *PURCHASES["capacity-block"]), mocks=ThroughBoto(cloud, block=found))

    assert resources.named("gpus-nodes")["subnetIds"] == [resources.named("network-use2-az3-routes")["subnetId"]]
    assert resources.named("gpus-off-deadline")["startDate"] == stamp(found["EndDate"] - timedelta(minutes=45))


def test_bad_credentials_give_the_next_step():
    mocks = ScenarioMocks("us-east-2", Scenario(invokes={"getCallerIdentity": "No valid credential sources found"}))

    assert "aws sso login" in refusal(plan_of(), mocks)


def test_a_real_run_refuses_a_missing_block_id_and_a_missing_aws_command(monkeypatch, tmp_path):
    args = declare_site(plan_of("gb200")).named("prerequisites")["args"]
    monkeypatch.setenv("PATH", str(tmp_path))

    with pytest.raises(RunError, match=r"(?s)cluster.reservationId: is not set.*Install the AWS CLI"):
        gates.require_prerequisites(args)

    (tmp_path / "aws").touch(mode=0o755)
    assert gates.require_prerequisites({"missing": []}) == {}
