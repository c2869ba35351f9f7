"""`dynorig preview` in a git repository, on the real engine."""

import json
import shutil

import pytest

from tests.e2e.harness import ROOT, TOKEN, Project, leaks

STACK = "stacks/Pulumi.b200.yaml"


@pytest.fixture
def branch(tmp_path):
    project = Project(tmp_path)
    project.env |= {"HF_TOKEN": TOKEN, "PULUMI_BACKEND_URL": f"file://{tmp_path}/real-state"}
    for package in ("infra/dynorig", "components", "perf"):
        shutil.copytree(ROOT / package, project.folder / package)
    project.commit()
    return project


def edit(project, path, old, new):
    file = project.folder / path
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def test_an_unchanged_branch_says_so_and_nothing_real_is_touched(branch, tmp_path):
    preview = branch.sh("dynorig preview b200 --base HEAD")

    assert preview.stdout.startswith("### `b200`: no changes\n")
    assert branch.sh("git status --porcelain").stdout == ""
    assert not (tmp_path / "real-state").exists()


def test_a_new_concurrency_only_measures_again(branch):
    edit(branch, STACK, "config:\n", "config:\n  dynorig:benchmark: {concurrency: [128, 192]}\n")

    preview = branch.sh("dynorig preview b200 --base HEAD").stdout

    assert preview.startswith("### `b200`: the benchmark runs again, nothing else changes\n")
    assert "`benchmark.concurrency`: `[192]` → `[128, 192]`" in preview
    assert "**Resources:** 1 replaced" in preview
    assert "| +\\$" in preview


def test_the_base_runs_its_own_code_so_a_changed_component_shows_down_to_the_field(branch):
    edit(branch, "components/dynorig_components/deployment/bind.py", '_PEEK_MS": "500"', '_PEEK_MS": "750"')

    preview = branch.sh("dynorig preview b200 --base HEAD").stdout

    assert preview.startswith("### `b200`: the frontend restarts, the benchmark runs again\n")
    assert "Workers do not restart." in preview
    assert "env[DYN_HTTP_PRE_COMMIT_ERROR_PEEK_MS].value`: `500` → `750`" in preview
    assert "**Settings**" not in preview


def test_the_headline_names_a_replaced_cluster_and_pvc(branch):
    preview = branch.sh("dynorig preview b200 --base HEAD --set cluster.name=other").stdout

    assert preview.startswith("### `b200`: the cluster is replaced, the PVC is replaced")


def test_nine_workers_are_refused_with_the_arithmetic(branch):
    edit(branch, STACK, "config:\n", "config:\n  dynorig:serving: {workers: 9}\n")

    refusal = branch.sh("dynorig preview b200 --base HEAD", code=2)

    assert "9 workers x 1 GPU = 9 GPUs, but the pool has 1 node x 8 GPUs = 8" in refusal.stderr
    assert refusal.stdout == ""


def test_an_unknown_base_is_refused_by_name(branch):
    assert "--base: 'mian' is not a branch" in branch.sh("dynorig preview b200 --base mian", code=2).stderr


def test_json_is_pulumis_plan_and_needs_no_passphrase_for_the_stacks_secrets(branch):
    secret = "encryptionsalt: v1:c2FsdA==:v1:bm9uY2U=:c2VhbGVk\nconfig:\n  dynorig:hfToken: {secure: v1:YQ==:Yg==}\n"
    edit(branch, STACK, "config:\n", secret)

    preview = branch.sh("dynorig preview b200 --json")

    created = {step["urn"].rpartition("::")[2] for step in json.loads(preview.stdout)["steps"]}
    assert created >= {"gpus-nodes", "gpus-off-deadline", "credentials-token", "server-graph", "benchmark-job"}
    assert leaks(TOKEN, preview.output) == []
