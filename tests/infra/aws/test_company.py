"""An account with rules: its own VPC, address ranges, a permissions boundary, and one identity."""

import json
from ipaddress import IPv4Network

import pytest

from dynorig.clusters.eks import names
from tests.infra.aws.faults import Scenario
from tests.infra.aws.stacks import ThroughBoto, declare_site, plan_of, rejection

BOUNDARY = "arn:aws:iam::123456789012:policy/boundary"
NETWORK = ("Vpc", "Subnet", "RouteTable", "RouteTableAssociation", "InternetGateway")


def setting(vpc, subnets):
    return f"cluster.vpc={json.dumps({'id': vpc, 'subnets': subnets})}"


def test_an_existing_vpc_is_used_and_none_of_it_is_declared(cloud):
    vpc, subnets = cloud.company_vpc()

    resources = declare_site(plan_of("b200", setting(vpc, subnets)), mocks=ThroughBoto(cloud))

    assert not [each for each in resources if each.type.rpartition(":")[2] in NETWORK]
    assert resources.of("Cluster")[0]["vpcConfig"]["subnetIds"] == resources.named("gpus-nodes")["subnetIds"] == subnets
    assert sorted(each["subnetId"] for each in resources.of("MountTarget")) == sorted(subnets)


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ({"dns": False}, "needs both DNS resolution and DNS hostnames"),
        ({"way_out": None}, "has no route to 0.0.0.0/0"),
        ({"way_out": "igw"}, "gives nodes no public address"),
        ({"zones": "aa"}, "are both in use2-az1"),
        ({"prefix": 26}, "has 59 free addresses"),
    ],
)
def test_a_vpc_in_which_nodes_could_not_work_is_rejected_before_anything_is_created(cloud, flaw, message):
    assert message in rejection(plan_of("b200", setting(*cloud.company_vpc(**flaw))), ThroughBoto(cloud))


@pytest.mark.parametrize(
    ("servers", "works"), [(["10.1.1.1"], False), (["10.1.1.1", "AmazonProvidedDNS"], True), (["10.9.0.2"], True)]
)
def test_a_vpc_must_use_amazons_resolver(cloud, servers, works):
    ec2, (vpc, subnets) = cloud["ec2"], cloud.company_vpc()
    options = ec2.create_dhcp_options(DhcpConfigurations=[{"Key": "domain-name-servers", "Values": servers}])
    ec2.associate_dhcp_options(DhcpOptionsId=options["DhcpOptions"]["DhcpOptionsId"], VpcId=vpc)
    plan = plan_of("b200", setting(vpc, subnets))

    if works:
        assert declare_site(plan, mocks=ThroughBoto(cloud)).of("Cluster")
    else:
        assert "uses the DNS servers 10.1.1.1" in rejection(plan, ThroughBoto(cloud))


def test_a_blackhole_is_rejected_only_if_it_is_the_way_to_the_internet(cloud):
    ec2, (vpc, subnets) = cloud["ec2"], cloud.company_vpc()
    plan = plan_of("b200", setting(vpc, subnets))
    [table] = ec2.describe_route_tables(Filters=[{"Name": "association.subnet-id", "Values": subnets[:1]}])[
        "RouteTables"
    ]
    [way_out] = [route["NatGatewayId"] for route in table["Routes"] if "NatGatewayId" in route]
    other = ec2.create_nat_gateway(SubnetId=subnets[0])["NatGateway"]["NatGatewayId"]
    ec2.create_route(RouteTableId=table["RouteTableId"], DestinationCidrBlock="10.1.0.0/16", NatGatewayId=other)

    ec2.delete_nat_gateway(NatGatewayId=other)
    assert declare_site(plan, mocks=ThroughBoto(cloud)).of("Cluster")

    ec2.delete_nat_gateway(NatGatewayId=way_out)
    text = rejection(plan, ThroughBoto(cloud))
    assert [f"{subnet} routes 0.0.0.0/0 to something that is gone" in text for subnet in subnets] == [True, True]


def test_a_subnet_of_another_vpc_and_a_gpu_zone_with_no_subnet_are_rejected(cloud):
    (vpc, subnets), (_, others) = cloud.company_vpc(), cloud.company_vpc()

    assert "is not in it" in rejection(plan_of("b200", setting(vpc, [subnets[0], others[1]])), ThroughBoto(cloud))
    elsewhere = plan_of("b200", setting(vpc, subnets), "cluster.zones=[use2-az3]")
    assert "would start in use2-az3. Add a subnet there" in rejection(elsewhere, ThroughBoto(cloud))


def test_a_running_cluster_cannot_move_to_another_network(cloud):
    (vpc, _), other = cloud.company_vpc(), cloud.company_vpc()
    cloud.cluster(vpc=vpc)

    assert f"the cluster runs in {vpc}" in rejection(plan_of("b200", setting(*other)), ThroughBoto(cloud))
    assert "cluster.vpc: is not set" in rejection(plan_of(), ThroughBoto(cloud))
    cloud["ec2"].create_tags(Resources=[vpc], Tags=[{"Key": names.CLUSTER_TAG, "Value": "dynorig-b200"}])
    assert "the cluster's VPC has 10.9.0.0/16" in rejection(plan_of(), ThroughBoto(cloud))


def test_the_cidr_the_boundary_and_the_ami_reach_every_resource_that_they_concern():
    sets = ["vpcCidr=172.20.16.0/20", f"permissionsBoundary={BOUNDARY}", "amiRelease=1.35.2-20260304"]

    resources = declare_site(plan_of("b200", *(f"cluster.{each}" for each in sets)))

    subnets = {IPv4Network(each["cidrBlock"]) for each in resources.of("Subnet")}
    assert [each.subnet_of(IPv4Network("172.20.16.0/20")) for each in subnets] == [True] * 3
    assert resources.of("Vpc")[0]["cidrBlock"] == "172.20.16.0/20"
    assert resources.of("SecurityGroup")[0]["ingress"][0]["cidrBlocks"] == ["172.20.16.0/20"]
    assert [role["permissionsBoundary"] for role in resources.of("Role")] == [BOUNDARY] * 4
    assert resources.named("gpus-nodes")["releaseVersion"] == "1.35.2-20260304"


@pytest.mark.parametrize(
    ("caller", "admin"),
    [
        ("iam::111111111111:user/team/alice", "iam::111111111111:user/team/alice"),
        ("sts::111111111111:assumed-role/ci/run-7", "iam::111111111111:role/bots/ci"),
        ("sts::111111111111:assumed-role/AWSReservedSSO_A_1/al", "iam::111111111111:role/sso/AWSReservedSSO_A_1"),
    ],
)
def test_the_creator_among_the_admins_gets_no_second_access_entry(caller, admin):
    me = Scenario(invokes={"getCallerIdentity": {"accountId": "111111111111", "arn": f"arn:aws:{caller}"}})
    namesake = f"arn:aws:{admin}".replace("111111111111", "222222222222")

    resources = declare_site(plan_of("b200", f"cluster.admins=['arn:aws:{admin}', '{namesake}']"), me)

    assert [entry["principalArn"] for entry in resources.of("AccessEntry")] == [namesake]


@pytest.mark.parametrize("key", ["aws:assumeRoles", "aws:accessKey"])
def test_an_identity_that_only_pulumi_would_follow_is_rejected_unless_the_stack_parks(cloud, key):
    text = rejection(plan_of(), ThroughBoto(cloud), config={key: "anything"})

    assert f"{key}: is followed by Pulumi alone" in text
    assert "aws:profile" in text
    assert declare_site(plan_of("b200", "parked=true"), config={key: "anything"}).of("Cluster")
