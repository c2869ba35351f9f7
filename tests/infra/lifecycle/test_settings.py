"""A command reads its files once, and the program and the state get the plan that it resolved."""

import contextlib
from pathlib import Path

import pytest

from dynorig.automation.state import PLAN_TYPE, read_deployed
from dynorig.config.load import load_plan
from dynorig.config.recipes import bundled_names
from dynorig.lifecycle.interrupts import Interrupts
from dynorig.lifecycle.run import ladder
from dynorig.lifecycle.stacks import sandbox_stack
from dynorig.tune import predict, tuner
from dynorig.tune.prepare import prepare
from dynorig.tune.variants import expand
from tests.infra.graphs.conftest import FILES, RECIPE

COUNTS = {"planned": 4, "complete": 4, "tooLong": 0, "failed": 0, "cutShort": 0}
POINT = {"concurrency": 1, "valid": True, "outputTokensPerSecond": 100, "durationSeconds": 9, "requests": COUNTS}
STACK = "config: {dynorig:recipe: team.yaml, aws:region: us-east-2, dynorig:benchmark: {concurrency: %d}}"
EDITS = {
    "team.yaml": ("inputTokens: 64", "inputTokens: 65"),
    "deploy.yaml": ("replicas: 2", "replicas: 3"),
    "stacks/Pulumi.one.yaml": ("us-east-2", "us-west-2"),
    "stacks/Pulumi.two.yaml": ("concurrency: 2", "concurrency: 3"),
}


@pytest.fixture
def deployed(world, tmp_path, monkeypatch):
    """The plan and the result's name of each update. The first update edits every file."""
    monkeypatch.chdir(tmp_path)
    Path("stacks").mkdir()
    files = {"Pulumi.yaml": "name: dynorig", "team.yaml": RECIPE, "deploy.yaml": (FILES / "beta.yaml").read_text()}
    for name, text in (files | {"stacks/Pulumi.one.yaml": STACK % 1, "stacks/Pulumi.two.yaml": STACK % 2}).items():
        Path(name).write_text(text)
    updates = []

    def up(emit):
        for name, (old, new) in () if updates else EDITS.items():
            assert old in Path(name).read_text()
            Path(name).write_text(Path(name).read_text().replace(old, new))
        updates.append((world.given, world.graph.title))

    world.on_up, world.job_result = up, {"valid": True, "points": [POINT]}
    for module in ("lifecycle.run", "tune.tuner"):
        monkeypatch.setattr(
            f"dynorig.{module}.open_for_deploying", lambda *_, **__: contextlib.nullcontext(world.stack)
        )
    return updates


def test_editing_the_recipe_a_stack_file_or_the_manifest_changes_no_rung_of_a_ladder(world, deployed):
    one, two = load_plan("one"), load_plan("two")

    ladder(["one", "TWO"], world.progress, Interrupts()).raise_failures()

    assert [(plan.stack, name) for plan, name in deployed] == [("one", "one"), ("one", "two")]
    for (plan, _), wanted in zip(deployed, (one, two), strict=True):
        assert (plan.benchmark, plan.deployment, plan.region) == (wanted.benchmark, wanted.deployment, "us-east-2")


def test_editing_the_recipe_the_stack_file_or_the_manifest_changes_no_trial(world, deployed, tmp_path, monkeypatch):
    monkeypatch.setattr(predict, "predict", lambda plans, _: [None] * len(plans))
    before = load_plan("one")
    prepared = prepare(expand("one", vary=["benchmark.concurrency=[1,2,4]"]), tmp_path, world.progress)

    tuner.tune(prepared, tmp_path, world.progress, Interrupts())

    assert {load for plan, _ in deployed for load in plan.benchmark.listed_loads} == {1, 2, 4}
    for plan, _ in deployed:
        assert (plan.benchmark.workload.input_tokens, plan.region) == (64, "us-east-2")
        assert plan.deployment == before.deployment != load_plan("one").deployment
    assert "inputTokens: 64" in (tmp_path / "best.yaml").read_text()


def kept(text):
    return read_deployed({"resources": [{"urn": "plan", "type": PLAN_TYPE, "outputs": {"json": text}}]}, None).plan


@pytest.mark.parametrize("sandbox", [False, True])
@pytest.mark.parametrize("stack", [*bundled_names(), "one"])
def test_a_plan_is_the_same_after_its_way_through_json(deployed, stack, sandbox):
    plan = load_plan(stack, sets=["deadline=1h0m1s"], sandbox=sandbox)

    copy = kept(plan.model_dump_json(exclude_unset=True))

    assert (copy, copy.deployment) == (plan, plan.deployment)
    assert copy.model_dump_json(exclude_unset=True) == plan.model_dump_json(exclude_unset=True)


def test_a_plan_that_another_version_kept_is_no_obstacle():
    assert kept('{"stack": "b200", "newKey": 1}') is None


def test_a_sandbox_has_the_size_of_its_stack_file_and_needs_none(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ref = sandbox_stack("sandbox")
    assert (ref.name, ref.root, ref.on_sandbox, ref.plan.hardware.gpus_per_node) == ("sandbox", tmp_path, True, 8)

    (tmp_path / "stacks").mkdir()
    (tmp_path / "stacks/Pulumi.sandbox.yaml").write_text("config: {dynorig:recipe: l4}")
    assert sandbox_stack("sandbox").require_plan().hardware.gpus_per_node == 1
