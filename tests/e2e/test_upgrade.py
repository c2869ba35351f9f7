"""A stack that the released commit left running, in the hands of today's commands."""

import json
import os

import pytest

from dynorig import tools
from dynorig_components.kube.api import Connection, KubeApi
from tests.e2e.harness import ROOT, SMALL, eventually, write_trace

RELEASE = "f459c88"
MOVE_MAIN = """
import pathlib, sys
from dynorig.sandbox import api
repositories = {name: api.HubRule(unavailable_file="main has moved") for name in sys.argv[2:]}
api.attach(pathlib.Path(sys.argv[1])).set_hub(repositories)
"""


@pytest.fixture
def released(project, tmp_path):
    """The environment in which `dynorig` is the released commit."""
    source = tmp_path / "released"
    source.mkdir()
    project.sh(f"set -o pipefail; git -C {ROOT} archive {RELEASE} infra components perf | tar -x -C {source}")
    # That commit's mock of Hugging Face cannot publish a new commit, which this test needs. Nothing else is edited.
    hub = source / "infra/dynorig/sandbox/hub/server.py"
    moved = 'else "f" * 40 if rule.unavailable_file == "main has moved" else repository.commit'
    hub.write_text(hub.read_text().replace("else repository.commit", moved))
    return {
        "PYTHONPATH": os.pathsep.join(str(source / folder) for folder in ("infra", "components", "perf")),
        "PATH": f"{project.env['PATH']}:{tools.kubernetes_plugin_bin(print)}",  # So that it builds none of its own.
    }


def test_a_released_stack_is_read_updated_with_its_pvc_and_model_commit_kept_and_removed(project, released):
    write_trace(project.folder / "trace.jsonl", 8)
    benchmark = SMALL | {"workload": {"kind": "trace", "source": "trace.jsonl"}}
    config = {"recipe": "b200", "cluster": {"kind": "sandbox"}, "serving": {"workers": 1}, "benchmark": benchmark}
    project.write_stack("sandbox", **config)
    project.sh("dynorig run sandbox --keep --out before", **released)
    (kubeconfig,) = project.home.rglob("sandbox/kubeconfig")
    before = json.loads((project.folder / "before/result.json").read_text())
    models = before["provenance"]["models"]
    project.sh(f"python -c '{MOVE_MAIN}' {kubeconfig.parent} {' '.join(models)}", **released)

    def volumes():
        api = KubeApi(Connection(namespace="dynorig-sandbox", kubeconfig=str(kubeconfig)))
        return [(pvc["metadata"]["uid"], pvc["spec"]["volumeName"]) for pvc in api.list("persistentvolumeclaims")]

    (volume,) = volumes()
    assert "1 GPU" in project.sh("dynorig status sandbox").stdout

    project.sh("dynorig run sandbox --keep --out after")

    after = json.loads((project.folder / "after/result.json").read_text())
    assert (after["valid"], after["provenance"]["models"], volumes()) == (True, models, [volume])
    assert {path.name for path in kubeconfig.parent.glob("volumes/*/hub/*/snapshots/*")} == set(models.values())
    assert "8 of 8" in project.sh("dynorig report after", **released).stdout

    project.sh("dynorig down sandbox")
    assert "nothing is deployed" in project.sh("dynorig status sandbox").stdout
    assert eventually(lambda: not project.processes(), 10), project.processes()
