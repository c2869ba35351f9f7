"""What the lifecycle commands do around Pulumi's updates."""

import json
import os
import sys
from importlib.metadata import version
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from dynorig.automation.state import read_deployed
from dynorig.automation.workspace import PulumiCli
from dynorig.cli.main import app
from dynorig.lifecycle import down, teardown
from dynorig.lifecycle.interrupts import Interrupts
from dynorig.lifecycle.run import run
from dynorig.lifecycle.stacks import find_stack
from dynorig.lifecycle.status import LogReader
from dynorig_perf import store
from dynorig_perf.errors import InputError
from dynorig_perf.result import Result
from tests.e2e.harness import Project
from tests.infra.lifecycle.fakes import Lines


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = Project(tmp_path)
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr("dynorig.lifecycle.run.open_for_deploying", lambda *_, **__: pytest.fail("It deployed."))
    return project


@pytest.mark.parametrize(
    ("spoil", "said"),
    [(lambda path: path.symlink_to("nowhere"), "link to nowhere"), (lambda path: path.touch(), "Not a directory")],
)
def test_a_results_folder_that_cannot_be_written_is_rejected_before_anything_starts(project, spoil, said):
    spoil(project.folder / "results")

    with pytest.raises(InputError, match=said):
        run("b200", Lines(), Interrupts(), sandbox=True)


@pytest.mark.parametrize("typed", ["Team", "team", "stacks/Pulumi.Team.yaml"])
@pytest.mark.parametrize(
    "text",
    ["config: {dynorig:recipe: b200, dynorig:servng: {}}", "<<<<<<< HEAD", "config: {dynorig:recipe: gone.yaml}"],
)
def test_a_stack_is_found_by_name_though_its_config_is_broken(project, typed, text):
    (project.folder / "stacks/Pulumi.Team.yaml").write_text(text)

    ref = find_stack(typed)

    assert (ref.name, ref.plan) == ("Team", None)
    with pytest.raises(InputError):
        ref.require_plan()


def test_a_benchmark_record_from_another_version_does_not_hide_the_workers(world):
    world.up()
    state = world.export()
    state["resources"][-1]["outputs"]["collection"] = '{"job": 3}'

    deployed = read_deployed(state, None)

    assert (deployed.server, deployed.connection.namespace, deployed.collections) == ("gemma", "team", {})
    assert deployed.warnings


def test_files_that_pulumi_leaves_in_the_temporary_folder_are_removed(tmp_path):
    program = tmp_path / "pulumi"
    program.write_text('#!/bin/sh\n[ "$2" = version ] && echo v3.0.0 || mktemp -t kubeconfigXXX\n')
    program.chmod(0o755)

    left = PulumiCli(program).run(["up"], str(tmp_path), {}).stdout

    assert "kubeconfig" in left
    assert not os.path.lexists(left)


def test_following_logs_repeats_no_line_and_ignores_a_neighbours_pods():
    log = ["2026-01-01T00:00:01.100000000Z one"]
    pods = [{"metadata": {"name": name}, "spec": {"containers": [{"name": "main"}]}} for name in ("our-w", "their-w")]
    api = SimpleNamespace(list=lambda _: pods, log=lambda *_, **__: "".join(f"{line}\n" for line in log))
    reader = LogReader(api, prefix="our-", part="", tail=10)

    assert reader.new_lines() == [("our-w", "one")]
    log.append("2026-01-01T00:00:01.200000000Z two [dynorig:serving]")
    assert reader.new_lines() == [("our-w", "two")]


def test_logs_include_init_containers():
    spec = {"initContainers": [{"name": "local-copy"}], "containers": [{"name": "main"}]}
    logs = {"local-copy": "2026-01-01T00:00:01.100000000Z copying\n", "main": ""}
    api = SimpleNamespace(
        list=lambda _: [{"metadata": {"name": "w"}, "spec": spec}], log=lambda _, container, **__: logs[container]
    )

    assert LogReader(api, prefix="", part="", tail=10).new_lines() == [("w", "copying")]


def test_list_shows_what_is_at_hand_and_names_what_is_broken(project):
    (project.folder / "stacks/Pulumi.broken.yaml").write_text("config: {dynorig:recipe: gone.yaml}")
    store.save(Result(stack="b200", run_id="r", simulated=True, valid=False), project.folder / "results/b200/r")

    listed = json.loads(CliRunner().invoke(app, ["list", "--json"]).stdout)

    stacks = {row["name"]: row for row in listed["stacks"]}
    assert (stacks["b200"]["gpus"], "gone.yaml" in stacks["broken"]["problem"]) == (8, True)
    assert "h200" in [row["name"] for row in listed["recipes"]]
    assert [(row["folder"], row["simulated"]) for row in listed["results"]] == [("results/b200/r", True)]
    assert "results/b200/r" in CliRunner().invoke(app, ["list", "results"]).stdout


def test_the_version_and_the_completion_of_stack_names(project):
    assert CliRunner().invoke(app, ["--version"]).stdout == f"dynorig {version('dynorig')}\n"
    words = {"_DYNORIG_COMPLETE": "complete_bash", "COMP_WORDS": "dynorig down sa", "COMP_CWORD": "2"}
    assert project.sh(f"{sys.prefix}/bin/dynorig", **words).stdout.split() == ["sandbox"]


def test_down_deletes_what_a_stopped_update_was_creating_but_no_volume(world, monkeypatch):
    def pending(operation, type_, name):
        resource = {"urn": f"urn::{name}", "type": type_, "inputs": {"metadata": {"name": name}}}
        return {"type": operation, "resource": resource}

    world.up()
    state = world.export()
    recorded = [
        ("core/v1:ConfigMap", "cancelled-code"),
        ("core/v1:ConfigMap", "download-code"),
        ("batch/v1:Job", "download-job"),
    ]
    state["resources"] += [pending("", f"kubernetes:{type_}", name)["resource"] for type_, name in recorded]
    state["pending_operations"] = [
        pending("creating", "kubernetes:batch/v1:Job", "bench"),
        pending("creating", "kubernetes:core/v1:ConfigMap", "code"),
        pending("creating", "kubernetes:core/v1:PersistentVolumeClaim", "cache"),
        pending("updating", "kubernetes:core/v1:Secret", "token"),
    ]
    monkeypatch.setattr(world, "export", lambda: state)
    monkeypatch.setattr(teardown, "KubeApi", lambda *_, **__: SimpleNamespace(delete_at=world.calls.append))

    down.down("b200", world.progress, Interrupts())

    paths = ["/apis/batch/v1/namespaces/team/jobs/bench", "/api/v1/namespaces/team/configmaps/code"]
    assert world.calls[-4:] == ["/apis/batch/v1/namespaces/team/jobs/cancelled", *paths, "destroy"]
    assert "download" not in str(world.calls)
