"""A stack that a released commit left running, in the hands of today's commands."""

import json
import os
import shutil

import pytest

from dynorig.tools.pulumi_plugin import kubernetes_plugin_bin
from dynorig_components.kube.api import Connection, KubeApi
from tests.e2e.harness import ROOT, SMALL, eventually, write_trace
from tests.upgrade.releases import RELEASED

RECIPE = {"recipe": "b200", "serving": {"workers": 1}}
MANIFEST = {"recipe": "recipes/team.yaml"}
MOVED_MAIN = """
def _commit(repository, revision):
    import pathlib

    if moved := (mark := pathlib.Path(__file__).with_name("moved")).exists():
        mark.write_text("seen")
    return revision if re.fullmatch(r"[0-9a-f]{40}", revision or "") else "f" * 40 if moved else repository.commit
"""


@pytest.fixture
def source(project, tmp_path, release):
    """The released commit's packages. Their mock of Hugging Face learns to publish a new commit, and nothing else."""
    source = tmp_path / "released"
    source.mkdir()
    project.sh(f"set -o pipefail; git -C {ROOT} archive {release} infra components perf | tar -x -C {source}")
    hub = source / "infra/dynorig/sandbox/hub/server.py"
    (line,) = [line.strip() for line in hub.read_text().splitlines() if line.endswith("else repository.commit")]
    hub.write_text(hub.read_text().replace(line, 'commit = _commit(repository, found["revision"])') + MOVED_MAIN)
    return source


@pytest.fixture
def released(project, source):
    """The environment in which `dynorig` is the released commit."""
    return {
        "PYTHONPATH": os.pathsep.join(str(source / folder) for folder in ("infra", "components", "perf")),
        "PATH": f"{project.env['PATH']}:{kubernetes_plugin_bin(print)}",  # So that it builds none of its own.
    }


@pytest.mark.parametrize(
    ("release", "serving", "gpus"),
    [("f459c88", RECIPE, 1), ("2441231", RECIPE, 1), ("2441231", MANIFEST, 3)],
    ids=["f459c88-recipe", "2441231-recipe", "2441231-manifest"],
)
def test_a_released_stack_is_read_updated_with_its_pvc_and_model_commit_kept_and_removed(
    project, source, released, release, serving, gpus
):
    shutil.copytree(RELEASED / release / "project/recipes", project.folder / "recipes")
    write_trace(project.folder / "trace.jsonl", 8)
    benchmark = SMALL | {"workload": {"kind": "trace", "source": "trace.jsonl", "requests": 8}}
    project.write_stack("sandbox", **serving, cluster={"kind": "sandbox"}, benchmark=benchmark)
    project.sh("dynorig run sandbox --keep --out before", **released)
    (kubeconfig,) = project.home.rglob("sandbox/kubeconfig")
    before = json.loads((project.folder / "before/result.json").read_text())
    models = before["provenance"]["models"]
    main_has_moved = source / "infra/dynorig/sandbox/hub/moved"
    main_has_moved.touch()

    def volumes():
        api = KubeApi(Connection(namespace="dynorig-sandbox", kubeconfig=str(kubeconfig)))
        return [(pvc["metadata"]["uid"], pvc["spec"]["volumeName"]) for pvc in api.list("persistentvolumeclaims")]

    (volume,) = volumes()
    assert f"{gpus} GPU" in project.sh("dynorig status sandbox").stdout

    project.sh("dynorig run sandbox --keep --out after")

    after = json.loads((project.folder / "after/result.json").read_text())
    assert main_has_moved.read_text() == "seen"  # The download Job ran again, and could have followed it.
    assert (after["valid"], after["provenance"]["models"], volumes()) == (True, models, [volume])
    assert {path.name for path in kubeconfig.parent.glob("volumes/*/hub/*/snapshots/*")} == set(models.values())
    assert "8 of 8" in project.sh("dynorig report after", **released).stdout

    project.sh("dynorig down sandbox")
    assert "nothing is deployed" in project.sh("dynorig status sandbox").stdout
    assert eventually(lambda: not project.processes(), 10), project.processes()
