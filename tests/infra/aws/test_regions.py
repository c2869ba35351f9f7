"""A stack stays in the region in which it was deployed."""

import json
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from dynorig.automation.state import read_deployed
from dynorig.clusters import cluster_of
from dynorig.clusters.moves import refuse_move
from dynorig_perf.errors import InputError
from tests.infra.aws.stacks import plan_of
from tests.upgrade.releases import RELEASES, stored_text


@pytest.mark.parametrize("release", RELEASES)
def test_a_released_stack_cannot_change_its_region(release):
    deployed = read_deployed(json.loads(stored_text(release, "eks-state.json.gz"))["deployment"], None)

    refuse_move(deployed.resources, plan_of(), down="down")
    with pytest.raises(InputError, match=r"aws:region: is 'us-west-2'.*deployed with 'us-east-2'"):
        refuse_move(deployed.resources, plan_of("b200", "aws:region=us-west-2"), down="down")


@pytest.mark.parametrize("order", [1, -1])
def test_the_gpus_are_released_where_they_are_though_the_state_and_the_config_name_another_region(cloud, order):
    def provider(region):
        return {"type": "pulumi:providers:aws", "urn": "aws", "id": region, "inputs": {"region": region}}

    def resource(type_, region, **inputs):
        inputs["tags"] = {"dynorig:cluster": "dynorig-b200"}
        return {"type": type_, "urn": type_, "provider": f"aws::{region}", "inputs": inputs}

    resources = [provider("us-east-2"), resource("aws:eks/nodeGroup:NodeGroup", "us-east-2", nodeGroupName="gpus")]
    resources += [provider("us-west-2"), resource("aws:ec2/vpc:Vpc", "us-west-2")]
    cloud.cluster()
    state = SimpleNamespace(resources=resources[::order])
    cluster = cluster_of("b200", state, plan_of("b200", "aws:region=us-west-2"))

    assert cluster.status()[0].startswith("GPUs: ON")
    cluster.release(print)
    assert cloud.pool_size() == 0


@pytest.mark.slow
def test_set_moves_the_provider_too_and_bare_pulumi_up_refuses_a_move_or_expiring_credentials(project_on_mocks):
    project = project_on_mocks

    def resources():
        return project.json("pulumi stack export -s b200")["deployment"]["resources"]

    project.sh("dynorig run b200 --keep --set aws:region=us-west-2 --set benchmark.enabled=false")

    before = resources()
    assert [each["inputs"]["region"] for each in before if each["type"] == "pulumi:providers:aws"] == ["us-west-2"]
    assert project.sh("pulumi config get aws:region -s b200").stdout == "us-east-2\n"

    moved = project.sh("pulumi up --yes --skip-preview -s b200", code=255).stdout

    assert "aws:region: is 'us-east-2', but the stack was deployed with 'us-west-2'" in moved
    assert {each.get("id") for each in resources()} == {each.get("id") for each in before}

    project.sh("pulumi config set aws:region us-west-2 -s b200")
    elsewhere = json.dumps({"sets": ["cluster={kind: existing}"]})
    moved = project.sh("pulumi up -y -f -s b200", code=255, DYNORIG_INVOCATION=elsewhere).stdout
    assert "cluster.kind: is 'existing', but the stack was deployed with 'eks'" in moved

    expiring = {"AWS_SESSION_TOKEN": "made-up", "AWS_CREDENTIAL_EXPIRATION": datetime.now(UTC).isoformat()}
    assert "cannot renew themselves" in project.sh("pulumi up -y -f -s b200", code=255, **expiring).stdout
