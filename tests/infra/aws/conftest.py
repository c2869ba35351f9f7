import os
from dataclasses import dataclass

import boto3
import pytest
from botocore.loaders import create_loader

from dynorig.automation.workspace import scratch_variables
from dynorig.clusters.eks import leftovers, names, pool, session
from dynorig.tools.installers import pulumi_bin
from tests.e2e.harness import Project
from tests.infra.aws.engine import STATE_WRITTEN_ONCE
from tests.infra.aws.faults import faulty_plugins
from tests.infra.aws.permissions import ADMINISTRATOR, denied, documented_policy, note_stubbed_calls

ROLE = "arn:aws:iam::123456789012:role/dynorig-any"
_LOADER = create_loader()


@pytest.fixture(scope="session")
def gateway():
    from tests.infra.aws.gateway import Gateway, complete_ec2

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")
        complete_ec2(patch)
        server = Gateway()
        yield server
        server.stop()


@dataclass
class Cloud:
    """An account in moto, and what an `up` would have put in it."""

    session: boto3.Session
    clients: dict

    def __getitem__(self, service):
        if service not in self.clients:
            self.clients[service] = self.session.client(service)
        return self.clients[service]

    def backend(self, service):
        from moto.backends import get_backend

        return get_backend(service)["123456789012"]["us-east-2"]

    def cluster(self, name="dynorig-b200", owner=None, pool_nodes=1, vpc=None):
        owner = owner or names.owner(self["sts"].get_caller_identity()["Arn"])
        tags = {names.CLUSTER_TAG: name, names.OWNER_TAG: owner, names.STACK_TAG: name.removeprefix("dynorig-")}
        self["eks"].create_cluster(name=name, roleArn=ROLE, resourcesVpcConfig={}, tags=tags)
        if vpc:
            self.backend("eks").clusters[name].resources_vpc_config["vpcId"] = vpc
        if pool_nodes is not None:
            self.pool("gpus", name, pool_nodes)

    def pool(self, name, cluster="dynorig-b200", nodes=1):
        self["eks"].create_nodegroup(
            clusterName=cluster,
            nodegroupName=name,
            nodeRole=ROLE,
            subnets=["subnet-1"],
            scalingConfig={"minSize": 0, "desiredSize": nodes, "maxSize": 2},
            tags={names.GENERATION_TAG: "first"},
        )

    def company_vpc(self, *, dns=True, way_out="nat", zones="ab", prefix=24):
        """Its id and its private subnets. The first subnet has a route table of its own."""
        ec2 = self["ec2"]
        vpc = ec2.create_vpc(CidrBlock="10.9.0.0/16")["Vpc"]["VpcId"]
        ec2.modify_vpc_attribute(VpcId=vpc, EnableDnsHostnames={"Value": dns})
        places = [
            {"CidrBlock": f"10.9.{n}.0/{prefix}", "AvailabilityZone": f"us-east-2{zone}"}
            for n, zone in enumerate(zones)
        ]
        subnets = [ec2.create_subnet(VpcId=vpc, **place)["Subnet"]["SubnetId"] for place in places]
        own = ec2.create_route_table(VpcId=vpc)["RouteTable"]["RouteTableId"]
        ec2.associate_route_table(RouteTableId=own, SubnetId=subnets[0])
        if way_out == "nat":
            target = {"NatGatewayId": ec2.create_nat_gateway(SubnetId=subnets[0])["NatGateway"]["NatGatewayId"]}
        else:
            target = {"GatewayId": ec2.create_internet_gateway()["InternetGateway"]["InternetGatewayId"]}
        tables = ec2.describe_route_tables(Filters=[{"Name": "vpc-id", "Values": [vpc]}])["RouteTables"]
        for table in tables if way_out else ():
            ec2.create_route(RouteTableId=table["RouteTableId"], DestinationCidrBlock="0.0.0.0/0", **target)
        return vpc, subnets

    def node(self, instance_type="p6-b200.48xlarge", cluster="dynorig-b200", pool="gpus", **more):
        tags = [{"Key": names.CLUSTER_TAG, "Value": cluster}, {"Key": "eks:nodegroup-name", "Value": pool}]
        reply = self["ec2"].run_instances(
            ImageId="ami-12345678",
            InstanceType=instance_type,
            MinCount=1,
            MaxCount=1,
            TagSpecifications=[{"ResourceType": "instance", "Tags": tags}],
            **more,
        )
        return reply["Instances"][0]["InstanceId"]

    def empty(self):
        """Far quicker than moto's own reset, after which it builds every EC2 region again."""
        from moto.backends import get_backend

        for service in ("eks", "efs", "iam", "scheduler"):
            get_backend(service).clear()
        ec2 = self.backend("ec2")
        ec2.reservations.clear()
        ec2.tags.clear()
        ec2.addresses.clear()

    def pool_size(self, cluster="dynorig-b200", pool="gpus"):
        group = self["eks"].describe_nodegroup(clusterName=cluster, nodegroupName=pool)["nodegroup"]
        return group["scalingConfig"]["desiredSize"]


@pytest.fixture(scope="session")
def _clients():
    return {}


@pytest.fixture
def cloud(gateway, _clients, monkeypatch):
    """The test fails if dynorig or a provider makes a call that the documented IAM policy does not allow."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_ENDPOINT_URL": gateway.url,
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(pool, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr(leftovers, "_RETRY_SECONDS", 0)
    monkeypatch.setattr(session, "_POLL_SECONDS", 0)
    # Loading EC2's model takes each new session most of a second.
    monkeypatch.setattr("botocore.session.create_loader", lambda _: _LOADER)
    account = Cloud(boto3.Session(ADMINISTRATOR, "testing", region_name="us-east-2"), _clients)
    gateway.permissions.clear()
    note_stubbed_calls(gateway.permissions, monkeypatch)
    yield account
    account.empty()
    assert denied(gateway.permissions, documented_policy()) == []


@pytest.fixture
def stock(cloud, monkeypatch):
    from tests.infra.aws.stock import Stock

    stock = Stock(cloud, monkeypatch)
    yield stock
    stock.server.shutdown()
    stock.server.server_close()


@pytest.fixture
def project_on_mocks(cloud, tmp_path):
    project, programs = Project(tmp_path), faulty_plugins(tmp_path / "plugins")
    (programs / "aws").write_text("#!/bin/sh\nexit 1\n")  # It gives no token, so no request reaches Kubernetes.
    (programs / "aws").chmod(0o755)
    project.env |= scratch_variables(tmp_path / "pulumi", [programs, pulumi_bin(print), project.folder / ".venv/bin"])
    project.env |= {"HTTPS_PROXY": "http://127.0.0.1:9"} | STATE_WRITTEN_ONCE
    return project
