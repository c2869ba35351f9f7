"""The commands on an EKS stack: the real engine on mock providers, moto for AWS, and a dead Kubernetes API."""

import pytest

from tests.upgrade.test_eks import import_released_stack


@pytest.fixture
def project(project_on_mocks):
    return project_on_mocks


def test_park_and_down_release_the_gpus_first_with_kubernetes_dead_and_down_lists_what_is_left(cloud, project):
    project.sh("pulumi stack select --create b200 && pulumi up --yes --skip-preview")
    cloud.cluster()
    cloud.node()
    assert "GPUs: ON, 1 x p6-b200.48xlarge running" in project.sh("dynorig status b200").stdout

    park = project.sh("dynorig park b200").stderr

    assert cloud.pool_size() == 0
    assert park.index("Scaling the GPU pool") < park.index("deleted DynamoGraphDeployment") < park.index("Parked")
    assert project.sh("pulumi config get parked").stdout == "true\n"

    cloud["eks"].update_nodegroup_config(
        clusterName="dynorig-b200", nodegroupName="gpus", scalingConfig={"minSize": 0, "desiredSize": 1, "maxSize": 1}
    )
    (project.folder / "stacks/Pulumi.b200.yaml").write_text("<<<<<<< HEAD\n")  # The state alone names the cluster.
    down = project.sh("dynorig down b200", code=1).stderr  # The mocks delete nothing in moto.

    # Parking took the pool out of the state, so `down` deletes it by its tag.
    assert cloud["eks"].list_nodegroups(clusterName="dynorig-b200")["nodegroups"] == []
    assert down.index("Scaling the GPU pool") < down.index("deleted ")
    assert "these are left in AWS. Remove them:\nEKS cluster dynorig-b200" in down
    assert not project.json("pulumi stack export -s b200")["deployment"].get("resources")
    assert "Traceback" not in project.transcript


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
