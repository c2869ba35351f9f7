"""Which cluster a command acts on, from the state, the plan or both."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from dynorig.clusters import NotOwnerError, cluster_of
from dynorig.clusters.eks.names import Address, owner
from dynorig_components.kube.api import Connection
from tests.infra.aws.stacks import ROOT, plan_of
from tests.upgrade.releases import LATEST, stored


def state(resources=(), connection=None):
    return SimpleNamespace(resources=resources, connection=connection, server="server", dynamo=True)


@pytest.fixture
def resources():
    return stored(LATEST, "eks-state.json.gz")["deployment"]["resources"]


@pytest.mark.parametrize("sets", [None, ["cluster.name=renamed", "aws:region=us-west-2"], ["cluster.kind=existing"]])
def test_the_state_names_the_cluster_whatever_the_config_now_says(resources, sets):
    cluster = cluster_of("b200", state(resources), sets and plan_of("b200", *sets))

    assert cluster.address == Address("b200", "dynorig-b200", "us-east-2")


def test_a_stack_that_got_no_further_than_its_vpc_is_still_found(resources):
    early = [each for each in resources if each["type"] in ("pulumi:providers:aws", "aws:ec2/vpc:Vpc")]

    assert cluster_of("b200", state(early), None).address == Address("b200", "dynorig-b200", "us-east-2")


def test_with_no_state_the_plan_names_the_cluster_and_with_neither_there_is_none():
    assert cluster_of("b200", state(), plan_of(), profile="work").address.profile == "work"
    assert cluster_of("b200", None, plan_of("b200", "cluster.name=mine")).address.cluster == "mine"
    assert cluster_of("b200", state(), None) is None


@pytest.mark.parametrize(("kubeconfig", "simulated"), [(None, False), ("/sandbox/kubeconfig", True)])
def test_a_state_without_aws_resources_is_an_existing_cluster_even_if_the_plan_says_eks(kubeconfig, simulated):
    cluster = cluster_of("b200", state(connection=Connection(namespace="n", kubeconfig=kubeconfig)), plan_of())

    assert (cluster.disposable, cluster.simulated) == (False, simulated)


def test_with_no_plan_a_colleagues_cluster_is_rejected_unless_set_names_its_owner(cloud, resources):
    cloud.cluster(owner="user/offline")

    with pytest.raises(NotOwnerError, match="belongs to user/offline"):
        cluster_of("b200", state(resources), None).check_owner()

    cluster = cluster_of("b200", state(resources), None, sets=["cluster.owner=user/offline"])
    cloud.node()
    assert "$113.93/h" in cluster.status()[0]
    cluster.release(print)
    assert cloud.pool_size() == 0


def test_only_the_caller_who_deployed_with_an_owner_need_not_set_it_again(cloud, resources):
    [control_plane] = [each for each in resources if each["type"] == "aws:eks/cluster:Cluster"]
    [claim] = [each for each in resources if each["urn"].endswith("::cluster-name")]
    control_plane["inputs"]["tags"]["dynorig:owner"] = "team"
    cloud.cluster(owner="team")
    with pytest.raises(NotOwnerError, match="belongs to team"):
        cluster_of("b200", state(resources), plan_of()).release(print)

    claim["inputs"]["args"]["owner"] = owner(cloud["sts"].get_caller_identity()["Arn"])
    cluster_of("b200", state(resources), plan_of()).release(print)

    assert cloud.pool_size() == 0


def test_with_no_plan_a_teams_shared_owner_is_read_from_the_state(cloud, resources):
    [control_plane] = [each for each in resources if each["type"] == "aws:eks/cluster:Cluster"]
    control_plane["inputs"]["tags"]["dynorig:owner"] = "team"
    cloud.cluster(owner="team")

    cluster_of("b200", state(resources), None).release(print)

    assert cloud.pool_size() == 0


def test_the_offline_checks_load_neither_pulumi_nor_boto3_nor_a_client():
    code = "import sys; from dynorig.checks.review import review; assert review('b200').ok; print(*sys.modules)"

    loaded = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True).stdout

    assert not {"pulumi", "boto3", "botocore", "asyncio", "http", "ssl", "msgspec"} & set(loaded.split())
