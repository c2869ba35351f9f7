"""The commands on an EKS stack: the real engine on mock providers, moto for AWS, and a dead Kubernetes API."""

import json

import pytest

from tests.e2e.harness import leaks
from tests.infra.aws.faults import Scenario
from tests.upgrade.releases import RELEASES
from tests.upgrade.test_eks import import_released_stack


@pytest.fixture
def project(project_on_mocks):
    return project_on_mocks


def test_park_and_down_release_the_gpus_first_with_kubernetes_dead_and_down_lists_what_is_left(
    cloud, project, tmp_path
):
    project.sh("pulumi stack select --create b200 && pulumi config set --path serving.transport efa")
    project.sh("pulumi up --yes --skip-preview")
    assert "gpus-nat-gateway" in ids(project)
    cloud.cluster()
    cloud.node()
    assert "GPUs: ON, 1 x p6-b200.48xlarge running" in project.sh("dynorig status b200").stdout

    # The cluster stays, so the graph must be deleted from it, and not just from the state.
    Scenario(stuck={"server-graph": "its finalizer stays"}).save(tmp_path / "plugins")
    blocked = project.sh("dynorig park b200", code=1).stderr
    Scenario().save(tmp_path / "plugins")
    park = blocked + project.sh("dynorig park b200").stderr

    assert "its finalizer stays" in blocked
    assert cloud.pool_size() == 0
    assert park.index("Scaling the GPU pool") < park.index("Removing the deployment") < park.index("Parked")
    assert [name for name in ids(project) if name.startswith("gpus-nat")] == []
    assert project.sh("pulumi config get parked").stdout == "true\n"
    left = project.json("pulumi preview --json")["steps"]
    assert [step["urn"] for step in left if step["op"] == "delete"] == []  # The program parks the same resources.

    cloud["eks"].update_nodegroup_config(
        clusterName="dynorig-b200", nodegroupName="gpus", scalingConfig={"minSize": 0, "desiredSize": 1, "maxSize": 1}
    )
    (project.folder / "stacks/Pulumi.b200.yaml").write_text("<<<<<<< HEAD\n")  # The state alone names the cluster.
    down = project.sh("dynorig down b200", code=1).stderr  # The mocks delete nothing in moto.

    # Parking took the pool out of the state, so `down` deletes it by its tag.
    assert cloud["eks"].list_nodegroups(clusterName="dynorig-b200")["nodegroups"] == []
    assert down.index("Scaling the GPU pool") < down.index("Removing the model cache")
    assert "these are left in AWS. Remove them:\nEKS cluster dynorig-b200" in down
    assert not project.json("pulumi stack export -s b200")["deployment"].get("resources")
    assert "Traceback" not in project.transcript


def ids(project, stack="b200"):
    resources = project.json(f"pulumi stack export -s {stack}")["deployment"].get("resources", [])
    return {each["urn"].rpartition("::")[2]: each["id"] for each in resources if "id" in each}


def test_status_park_and_down_act_on_what_was_deployed_and_the_state_keeps_it_encrypted(cloud, project, tmp_path):
    # The stack's file names the sandbox, and nothing of this.
    sets = ["cluster={kind: eks, name: other}", "serving.revision=v2", "hardware.hourlyUsd=77"]
    project.sh("pulumi stack init sandbox && pulumi config set aws:region us-east-2")
    invocation = json.dumps({"sets": [*sets, "description=PrivateWords", "benchmark.enabled=false"]})
    project.sh("pulumi up --yes --skip-preview", DYNORIG_INVOCATION=invocation, HF_TOKEN="PrivateToken")
    cloud.cluster("other")
    cloud.node(cluster="other")
    before = ids(project, "sandbox")
    assert "$77.00/h" in project.sh("dynorig status sandbox").stdout

    park = project.sh("dynorig park sandbox").stderr

    after = ids(project, "sandbox")
    assert (cloud.pool_size("other"), "Setting up" in park, "Downloading" in park) == (0, False, False)
    assert after.items() < before.items()
    assert after.keys() >= {"eks-control-plane", "storage-claim", "download-job", "credentials-token"}
    outputs = project.json("pulumi stack output --json")
    assert outputs == {"model": "nvidia/Gemma-4-31B-IT-NVFP4", "kubeconfig": "[secret]", "hourlyCostUsd": 0}
    assert "PrivateWords" in project.sh("pulumi stack export --show-secrets").stdout
    assert leaks("PrivateWords", park, tmp_path) == leaks("PrivateToken", park, tmp_path) == []

    again = project.sh("dynorig park sandbox --set cluster.name=third --set cluster.kind=eks").stderr

    assert ids(project, "sandbox") == after
    assert "What stays is as it was deployed" in again
    assert "EKS cluster other" in project.sh("dynorig down sandbox", code=1).stderr  # The mocks delete nothing in moto.
    assert ids(project, "sandbox") == {}


@pytest.mark.parametrize("release", RELEASES)
def test_park_replaces_nothing_of_a_released_stack_whose_file_has_changed(cloud, project, release):
    import_released_stack(project, release)
    cloud.cluster()
    before = ids(project)
    project.sh("pulumi config set --path cluster.name other && pulumi config set --path serving.revision v2")

    project.sh("dynorig park b200")

    after = ids(project)
    gone = before.keys() - after.keys()
    assert after.items() < before.items()
    assert (cloud.pool_size(), gone >= {"gpus-nodes", "gpu-clock", "server-graph", "benchmark-job"}) == (0, True)
    assert [
        name for name in gone if not name.startswith(("gpu", "dynorig-gpus", "serving-", "server-", "benchmark-"))
    ] == []


def test_run_rejects_a_setting_that_only_pulumi_reads(cloud, project):
    project.sh("echo 'config: {dynorig:storage: {value: {sizeGi: 900}}}' >> Pulumi.yaml")

    refusal = project.sh("dynorig run b200 --keep", code=1).stderr

    assert "storage.sizeGi: comes from Pulumi ESC or Pulumi.yaml" in refusal
    assert ids(project) == {}


def test_a_colleagues_cluster_in_a_shared_state_is_untouched_by_run_park_and_down(cloud, project):
    import_released_stack(project)
    cloud.cluster(owner="user/offline")
    node = cloud.node()
    before = project.json("pulumi stack export")["deployment"]["resources"]

    for command in ("run", "park", "down"):
        assert "belongs to user/offline" in project.sh(f"dynorig {command} b200", code=1).stderr

    assert project.json("pulumi stack export")["deployment"]["resources"] == before
    assert cloud.pool_size() == 1
    assert cloud.backend("ec2").get_instance(node).state == "running"


@pytest.mark.parametrize(("lacks", "code"), [("the stack", 1), ("the passphrase", 2)])
def test_down_releases_the_gpus_on_a_machine_that_cannot_read_the_state(cloud, project, lacks, code):
    if lacks == "the passphrase":
        import_released_stack(project)
    cloud.cluster()

    down = project.sh("dynorig down b200", code=code, PULUMI_CONFIG_PASSPHRASE="another").stderr

    assert cloud.pool_size() == 0
    assert "The GPUs are released" in down
