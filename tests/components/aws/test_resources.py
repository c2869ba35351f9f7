import base64
import email
import json
from ipaddress import IPv4Network

import pytest
import yaml

from dynorig_components.aws.cluster import Account, _kubeconfig
from dynorig_components.kube.api import load_context
from tests.infra.aws.faults import Scenario
from tests.infra.aws.stacks import BLOCK_ID, PURCHASES, ScenarioMocks, declare_site, plan_of, rejection

UNTAGGABLE = ("RouteTableAssociation", "RolePolicy", "RolePolicyAttachment", "MountTarget", "Schedule")


@pytest.fixture(scope="module")
def b200():
    return declare_site(plan_of("b200", "cluster.tags={team: perf}", "cluster.apiAllowList=[203.0.113.0/24]"))


def test_everything_that_takes_tags_is_tagged(b200):
    tagged = [each.inputs for each in b200 if each.type.startswith("aws:") and not each.type.endswith(UNTAGGABLE)]
    launched = [spec for template in b200.of("LaunchTemplate") for spec in template["tagSpecifications"]]

    assert len(launched) == 6
    for inputs in tagged + launched:
        assert inputs["tags"].items() >= {"dynorig:cluster": "dynorig-b200", "team": "perf"}.items()


def test_roles_name_their_region_and_nodes_hold_few_spare_addresses(b200):
    assert {role["tags"]["dynorig:region"] for role in b200.of("Role")} == {"us-east-2"}
    assert json.loads(b200.named("eks-vpc-cni")["configurationValues"]) == {
        "env": {"WARM_IP_TARGET": "4", "MINIMUM_IP_TARGET": "16"}
    }


def test_volumes_are_encrypted_and_pods_cannot_reach_the_nodes_credentials(b200):
    assert b200.named("cache-files")["encrypted"] is True
    assert [
        (
            t["blockDeviceMappings"][0]["ebs"]["encrypted"],
            *map(t["metadataOptions"].get, ("httpTokens", "httpPutResponseHopLimit")),
        )
        for t in b200.of("LaunchTemplate")
    ] == [("true", "required", 1)] * 2


def test_only_the_api_is_open_to_the_outside_and_only_to_the_allow_list(b200):
    [group] = b200.of("SecurityGroup")

    assert [(rule["fromPort"], rule["cidrBlocks"]) for rule in group["ingress"]] == [(2049, ["10.42.0.0/16"])]
    assert b200.of("Cluster")[0]["vpcConfig"]["publicAccessCidrs"] == ["203.0.113.0/24"]


def test_the_deadlines_role_can_touch_the_gpu_pool_alone(b200):
    [statement] = json.loads(b200.of("RolePolicy")[0]["policy"])["Statement"]

    assert statement["Resource"] == "arn:aws:eks:us-east-2:000000000000:nodegroup/dynorig-b200/gpus/*"
    assert statement["Action"] == ["eks:UpdateNodegroupConfig", "eks:DeleteNodegroup"]


def test_the_deadline_repeats_and_names_the_pool(b200):
    pool = b200.named("gpus-nodes")

    assert len(b200.of("Schedule")) == 2
    for schedule in b200.of("Schedule"):
        request = json.loads(schedule["target"]["input"])
        assert schedule["scheduleExpression"] == "rate(5 minutes)"
        assert (request["ClusterName"], request["NodegroupName"]) == (pool["clusterName"], pool["nodeGroupName"])


def test_gpu_nodes_are_labelled_tainted_and_stripe_their_disks(b200):
    pool = b200.named("gpus-nodes")
    document = email.message_from_bytes(base64.b64decode(b200.named("dynorig-gpus")["userData"]))
    [part] = document.get_payload()

    assert pool["labels"] == {"nvidia.com/gpu.present": "true", "nvidia.com/gpu.product": "NVIDIA-B200"}
    assert pool["taints"] == [{"key": "nvidia.com/gpu", "value": "true", "effect": "NO_SCHEDULE"}]
    assert part.get_content_type() == "application/node.eks.aws"
    assert yaml.safe_load(part.get_payload())["spec"] == {"instance": {"localStorage": {"strategy": "RAID0"}}}


@pytest.mark.parametrize(
    ("purchase", "capacity_type", "reserved", "subnets"),
    [
        ("on-demand", "ON_DEMAND", False, 3),
        ("spot", "SPOT", False, 3),
        ("reservation", "ON_DEMAND", True, 1),
        ("capacity-block", "CAPACITY_BLOCK", True, 1),
    ],
)
def test_each_way_to_buy_is_set_up_as_eks_demands_and_buys_nothing(purchase, capacity_type, reserved, subnets):
    resources = declare_site(plan_of("h200", *PURCHASES[purchase]))
    pool, template, block = resources.named("gpus-nodes"), resources.named("dynorig-gpus"), purchase == "capacity-block"

    assert (pool["capacityType"], len(pool["subnetIds"])) == (capacity_type, subnets)
    assert (BLOCK_ID in json.dumps(template)) == reserved
    assert template.get("instanceMarketOptions") == ({"marketType": "capacity-block"} if block else None)
    assert (template.get("instanceType"), pool.get("instanceTypes")) == (
        ("p5en.48xlarge", None) if block else (None, ["p5en.48xlarge"])
    )
    assert not [each for each in resources if "Reservation" in each.type]


def test_gb200_runs_on_arm_in_a_local_zone_that_the_control_plane_and_efs_stay_out_of():
    resources = declare_site(plan_of("gb200", f"cluster.reservationId={BLOCK_ID}"))
    pool = resources.named("gpus-nodes")
    dallas = resources.named("network-use1-dfw2-az1-routes")["subnetId"]

    assert (pool["amiType"], pool["subnetIds"], pool["scalingConfig"]["maxSize"]) == (
        "AL2023_ARM_64_NVIDIA",
        [dallas],
        2,
    )
    assert resources.named("eks-system")["amiType"] == "AL2023_ARM_64_STANDARD"
    assert dallas not in json.dumps([resources.of("Cluster"), resources.of("MountTarget")])
    assert "mounttargetip" in resources.named("model-cache")["spec"]["csi"]["volumeAttributes"]
    subnets = resources.of("Subnet")
    assert "use1-az3" not in [subnet["availabilityZoneId"] for subnet in subnets]
    assert len({IPv4Network(subnet["cidrBlock"]) for subnet in subnets}) == len(subnets)


def test_parking_changes_nothing_but_the_gpus_and_the_system_node_follows_their_zone():
    def lasting(*sets):
        resources = declare_site(plan_of("b200", *sets), Scenario())
        kept = (each for each in resources if "gpu" not in each.name and each.name != "system-timer")
        return {(each.type, each.name): each.inputs for each in kept}

    usual, moved = lasting(), lasting("cluster.zones=[use2-az3]")
    system = ("aws:eks/nodeGroup:NodeGroup", "eks-system")

    assert usual == lasting("parked=true")
    assert lasting(*PURCHASES["capacity-block"]) == lasting("parked=true", *PURCHASES["capacity-block"])
    assert [key for key in usual if usual[key] != moved[key]] == [system]
    association = ("aws:ec2/routeTableAssociation:RouteTableAssociation", "network-use2-az3-routes")
    assert moved[system]["subnetIds"] == [moved[association]["subnetId"]]


def test_the_kubeconfig_fetches_fresh_tokens_with_the_stacks_profile():
    text = _kubeconfig("c", Account("1", "aws", "us-east-2", "work"), server="https://c.invalid", authority="eA==")

    user = load_context(text, None).user

    assert " ".join([user.exec.command, *user.exec.args]) == (
        "aws eks get-token --cluster-name c --region us-east-2 --output json --profile work"
    )


def test_a_vpc_with_too_few_zones_does_not_hide_the_other_problems_of_the_account():
    invokes = {"getAvailabilityZones": {"zoneIds": ["use2-az1"]}, "getServiceQuota": {"value": 0}}
    plan = plan_of("b200", "cluster.vpc={id: vpc-0123abcd, subnets: [subnet-0123abcd, subnet-0123abce]}")

    text = rejection(plan, ScenarioMocks("us-east-2", Scenario(invokes=invokes)))

    assert "EKS needs subnets in two Availability Zones" in text
    assert "allows 0 vCPUs" in text
