"""Stacks of the released commit keep their resources.

That commit wrote `released/eks-state.json.gz`: `pulumi stack export --show-secrets` after an `up` of b200 on its mock
providers, without the Jobs' code, the source positions and the secrets provider.
"""

import gzip
import json
import re
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import pytest
import yaml

from tests.infra.aws.engine import POOL, OfflineStack
from tests.infra.aws.stacks import ROOT
from tests.upgrade.urns import STACKS, urns

RELEASED = Path(__file__).parent / "released"


def released_state(stack_file):
    """A file to import into the stack, as if it had come up just now."""
    text = gzip.decompress((RELEASED / "eks-state.json.gz").read_bytes()).decode()
    now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
    state = json.loads(re.sub(r'(?<=\\"since\\": \\")[^\\]+', now, text))
    salt = yaml.safe_load(stack_file.read_text())["encryptionsalt"]
    state["deployment"]["secrets_providers"] = {"type": "passphrase", "state": {"salt": salt}}
    file = stack_file.parents[1] / "released.json"
    file.write_text(json.dumps(state))
    return file


def import_released_stack(project):
    project.sh("pulumi stack init b200")
    project.sh(f"pulumi stack import --file {released_state(project.folder / 'stacks/Pulumi.b200.yaml')}")


@pytest.mark.parametrize("kind", STACKS)
def test_every_released_urn_is_still_declared(kind):
    released = json.loads((RELEASED / "urns.json").read_text())[kind]

    assert set(released) - set(urns(kind, RELEASED / "project")) == set()


def test_a_released_eks_stack_updates_with_no_cluster_file_system_or_network_replaced(tmp_path):
    stack = OfflineStack(tmp_path, "b200")
    stack.import_state(released_state(tmp_path / "project/Pulumi.b200.yaml"))
    before = stack.state()
    lasting = [name for name, each in before.items() if each["type"].startswith("aws:")]
    lasting += ["eks", "namespace", "model-cache", "storage-claim", "platform-dynamo", "platform-device-plugin"]

    up = stack.up(invokes=stack.live())

    assert up.ok, up.text
    assert {"network-vpc", "eks-control-plane", "eks-system", "cache-files", POOL} <= set(lasting)
    after = stack.state()
    assert [name for name in lasting if after.get(name, {}).get("id") != before[name]["id"]] == []


def test_down_reads_a_released_eks_state_even_when_the_stack_file_is_broken(cloud, project_on_mocks):
    project = project_on_mocks
    stack_file = project.folder / "stacks/Pulumi.b200.yaml"
    import_released_stack(project)
    cloud.cluster()
    stack_file.write_text(stack_file.read_text().replace("{kind: eks}", "{kind: eks, nmae: typo}"))

    down = project.sh("dynorig down b200", code=1).stderr  # The mock providers delete nothing in moto.

    assert cloud.pool_size() == 0
    assert "EKS cluster dynorig-b200" in down
    assert not project.json("pulumi stack export")["deployment"].get("resources")


def test_a_preview_runs_the_released_commit_as_its_base():
    command = [Path(sys.executable).with_name("dynorig"), "preview", "b200", "--base", "f459c88"]

    preview = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)

    assert "Compared with `f459c88`." in preview.stdout, preview.stdout + preview.stderr
    assert "the model downloads" not in preview.stdout
