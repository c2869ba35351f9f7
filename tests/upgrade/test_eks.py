"""Stacks of the released commits keep their resources. Each EKS state follows an `up` of b200 on mock providers."""

import json
import re
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import pytest
import yaml

from tests.infra.aws.engine import POOL, OfflineStack
from tests.infra.aws.stacks import EFA, ROOT
from tests.upgrade.releases import LATEST, RELEASED, RELEASES, stored, stored_text
from tests.upgrade.urns import urns

URNS = {release: stored(release, "urns.json") for release in RELEASES}


def released_state(release, stack_file):
    """A file to import into the stack, as if it had come up just now."""
    text = stored_text(release, "eks-state.json.gz")
    now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
    state = json.loads(re.sub(r'(?<=\\"since\\": \\")[^\\]+', now, text))
    salt = yaml.safe_load(stack_file.read_text())["encryptionsalt"]
    state["deployment"]["secrets_providers"] = {"type": "passphrase", "state": {"salt": salt}}
    file = stack_file.parents[1] / "released.json"
    file.write_text(json.dumps(state))
    return file


def import_released_stack(project, release=LATEST):
    project.sh("pulumi stack init b200")
    project.sh(f"pulumi stack import --file {released_state(release, project.folder / 'stacks/Pulumi.b200.yaml')}")


@pytest.mark.parametrize(("release", "kind"), [(release, kind) for release in RELEASES for kind in URNS[release]])
def test_every_released_urn_is_still_declared(release, kind):
    assert set(URNS[release][kind]) - set(urns(kind, RELEASED / release / "project")) == set()


@pytest.mark.parametrize("kind", ["eks-dynamo", "eks-plain", "eks-manifest"])
def test_a_stack_that_needs_no_fabric_has_exactly_the_aws_resources_that_it_had(kind):
    def in_aws(found):
        return [urn for urn in found if re.search(r"(^|\$)aws:", urn)]

    assert in_aws(urns(kind, RELEASED / LATEST / "project")) == in_aws(URNS[LATEST][kind]) != []


def test_a_worker_that_comes_to_span_nodes_over_efa_replaces_the_pool_alone(tmp_path):
    stack = OfflineStack(tmp_path, "b200", "hardware.nodes=2")
    assert stack.up().ok
    before = stack.state()
    spanning = ["serving.workers=1", "serving.gpusPerWorker=16", "serving.nodesPerWorker=2", EFA]
    image = "serving.image=nvcr.io/nvidia/ai-dynamo/tensorrtllm-runtime:1.5.0-efa"

    up = stack.up(*spanning, image, invokes=stack.live())

    assert up.ok, up.text
    after = stack.state()
    lasting = [name for name, each in before.items() if each["type"].startswith("aws:")]
    lasting += ["eks", "namespace", "model-cache", "storage-claim", "download-job", "platform-dynamo"]
    assert [name for name in lasting if after[name]["id"] != before[name]["id"]] == [POOL]
    # Pulumi ignores a movable pool's subnets, and must not carry the public one over.
    assert after[POOL]["inputs"]["subnetIds"] == [after["private-use2-az1"]["id"]]
    assert ("update", "platform-dynamo") in up.changed
    assert up.done_before("platform-dynamo") >= {"platform-lws", "platform-pod-groups"}
    assert "gpus-nat-route" in up.done_before("gpu-capacity-wait")


@pytest.mark.parametrize("release", RELEASES)
def test_a_released_eks_stack_updates_with_no_cluster_file_system_or_network_replaced(tmp_path, release):
    stack = OfflineStack(tmp_path, "b200")
    stack.import_state(released_state(release, tmp_path / "project/Pulumi.b200.yaml"))
    before = stack.state()
    lasting = [name for name, each in before.items() if each["type"].startswith("aws:")]
    lasting += ["eks", "namespace", "model-cache", "storage-claim", "platform-dynamo", "platform-device-plugin"]
    later_versions = {"getClusterVersions": {"clusterVersions": [{"clusterVersion": "1.37"}]}}

    up = stack.up(invokes=stack.live() | later_versions)

    assert up.ok, up.text
    assert {"network-vpc", "eks-control-plane", "eks-system", "cache-files", POOL} <= set(lasting)
    after = stack.state()
    assert [name for name in lasting if after.get(name, {}).get("id") != before[name]["id"]] == []
    assert after["eks-control-plane"]["inputs"]["version"] == "1.35"


@pytest.mark.parametrize("release", RELEASES)
def test_down_reads_a_released_eks_state_even_when_the_stack_file_is_broken(cloud, project_on_mocks, release):
    project = project_on_mocks
    stack_file = project.folder / "stacks/Pulumi.b200.yaml"
    import_released_stack(project, release)
    cloud.cluster()
    stack_file.write_text(stack_file.read_text().replace("{kind: eks}", "{kind: eks, nmae: typo}"))

    down = project.sh("dynorig down b200", code=1).stderr  # The mock providers delete nothing in moto.

    assert cloud.pool_size() == 0
    assert "EKS cluster dynorig-b200" in down
    assert not project.json("pulumi stack export")["deployment"].get("resources")


@pytest.mark.parametrize("release", RELEASES)
def test_a_preview_runs_a_released_commit_as_its_base(release):
    command = [Path(sys.executable).with_name("dynorig"), "preview", "b200", "--base", release]

    preview = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)

    assert f"Compared with `{release}`." in preview.stdout, preview.stdout + preview.stderr
    assert "the model downloads" not in preview.stdout
