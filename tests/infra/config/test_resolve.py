from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynorig.config.plan import Plan, format_deadline, parse_deadline
from dynorig.config.recipes import bundled_names
from dynorig.config.sandbox_layer import HUB


@pytest.mark.parametrize("sandbox", [False, True])
@pytest.mark.parametrize("name", bundled_names())
def test_a_plan_survives_json(project, name, sandbox):
    plan = project.plan(name, "deadline=1h30m", sandbox=sandbox)
    assert Plan.model_validate(plan.model_dump(mode="json")) == plan


def test_set_wins_over_the_stack_and_the_stack_over_the_recipe(project):
    project.stack(
        "dynorig:serving: {workers: 4, router: random}", "dynorig:benchmark: {concurrency: [192], repeats: 1}"
    )
    assert project.plan("mine", "serving.workers=2").overrides == {"serving.router": "random", "serving.workers": 2}


def test_maps_merge_lists_replace_and_null_removes(project):
    project.stack(
        "dynorig:serving: {args: [--x], engineConfig: {speculative_config: null, kv_cache_config: {dtype: auto}}}"
    )
    plan = project.plan()
    assert plan.serving.args == ["--x"]
    assert "speculative_config" not in plan.serving.engine_config
    assert plan.serving.engine_config["kv_cache_config"]["enable_block_reuse"] is True
    assert plan.overrides["serving.engineConfig.speculative_config.max_draft_len"] is None


def test_a_change_drops_what_it_leaves_without_meaning(project):
    assert project.plan("b200", "benchmark.workload.source=t.jsonl").benchmark.workload.sha256 is None
    assert project.plan("b200", "benchmark.workload.kind=fixed").benchmark.workload.source is None
    assert project.plan("b200", "benchmark.workload.kind=trace").benchmark.workload.sha256
    vllm = project.plan("b200", "serving.engine=vLLM").serving
    assert (vllm.engine, vllm.engine_config, vllm.args) == ("vllm", {}, [])
    assert project.plan("rtx5090", "cluster.kind=eks").cluster.kind == "eks"
    project.write("ours.yaml", "extends: b200\nbenchmark: {search: {min: 1, max: 9}}")
    assert project.plan("ours.yaml").benchmark.search
    assert project.plan("ours.yaml", "benchmark.concurrency=8").benchmark.search is None


def test_the_order_of_sets_for_different_keys_is_of_no_account(project):
    sets = [f"benchmark.workload.sha256={'A' * 64}", "benchmark.workload.source=t.jsonl"]
    assert project.plan("b200", *sets).benchmark.workload.sha256 == "a" * 64
    assert project.plan("b200", "serving.env=null", "serving.env.A=1").serving.env == {"A": "1"}


def test_an_instance_type_brings_its_own_facts_under_the_users(project):
    plan = project.plan("b200", "hardware={instanceType: p5en.48xlarge, cpus: 96}")
    assert (plan.hardware.gpu_product, plan.hardware.gpu_memory_gi, plan.hardware.cpus) == ("NVIDIA-H200", 140.4, 96)
    assert plan.overrides == {"hardware.cpus": 96, "hardware.instanceType": "p5en.48xlarge"}


def test_a_relative_source_starts_at_the_file_that_names_it(project):
    project.write("recipes/base/a.yaml", "extends: b200\nbenchmark: {workload: {source: t.jsonl}}")
    project.write("recipes/b.yaml", "extends: base/a.yaml")
    project.stack(recipe="recipes/b.yaml")
    assert project.plan().benchmark.workload.source == str(project.root / "recipes/base/t.jsonl")
    plan = project.plan("mine", "benchmark.workload.source=u.jsonl")
    assert plan.benchmark.workload.source == str(project.root / "u.jsonl")
    assert plan.overrides == {"benchmark.workload.source": "u.jsonl"}


def test_recipes_that_extend_each_other_are_refused(project):
    project.write("a.yaml", "extends: b.yaml")
    project.write("b.yaml", "extends: a.yaml")
    assert "circular: a.yaml -> b.yaml -> a.yaml" in project.errors("a.yaml")["extends (in b.yaml)"]


@pytest.mark.parametrize(("text", "minutes"), [("3h", 180), ("90m", 90), ("1h30m", 90), ("1.5H", 90), ("None", None)])
def test_a_deadline_has_a_unit_or_is_none(project, text, minutes):
    assert project.plan("b200", f"deadline={text}").deadline == (minutes and timedelta(minutes=minutes))


@pytest.mark.parametrize("text", ["3", "0h", "-1h", "1:30", "off", "false", "9999999h"])
def test_any_other_deadline_is_refused(project, text):
    assert list(project.errors("b200", f"deadline={text}")) == ["deadline"]


@given(st.integers(60, 366 * 86400))
def test_a_deadline_is_read_as_it_is_written(seconds):
    assert parse_deadline(format_deadline(timedelta(seconds=seconds))) == timedelta(seconds=seconds)


def test_the_sandbox_lists_its_overlay_apart_from_the_users_and_drops_another_clusters_keys(project):
    project.stack("dynorig:cluster: {kind: eks, purchase: spot}")
    plan = project.plan("mine", "cluster.namespace=team", sandbox=True)
    assert plan.overrides == {"cluster.namespace": "team"}
    assert plan.sandbox_overrides == {
        "benchmark.probeImageUrl": None,
        "benchmark.processes": 2,
        "benchmark.workload.sha256": None,
        "benchmark.workload.source": f"{HUB}/workloads/trace.jsonl",
        "cluster.kind": "sandbox",
        "download.endpoint": HUB,
    }


def test_the_sandbox_keeps_the_users_own_settings(project):
    benchmark = project.plan(
        "dgx-spark", "benchmark={processes: 8, workload: {source: s.json}}", sandbox=True
    ).benchmark
    assert (benchmark.processes, benchmark.workload.requests) == (8, 1000)
    assert benchmark.workload.source == str(project.root / "s.json")


def test_the_sandbox_scales_workloads_down_unless_the_engine_is_real(project):
    assert project.plan("dgx-spark", sandbox=True).benchmark.workload.requests == 240
    assert project.plan("rtx5090", sandbox=True).benchmark.workload.requests == 48
    assert project.plan("cpu", sandbox=True).benchmark.workload == project.plan("cpu").benchmark.workload


def test_asking_for_the_sandbox_never_gives_another_cluster(project):
    assert "--sandbox" in project.errors("b200", "cluster.kind=eks", sandbox=True)["cluster.kind"]
    assert project.plan("b200", "cluster=null", sandbox=True).cluster.kind == "sandbox"


def test_a_recipe_for_another_model_inherits_no_published_figures(project):
    project.write("same.yaml", "extends: b200\nserving: {router: random}\n")
    project.write("other.yaml", "extends: b200\nserving: {model: Qwen/Qwen3-8B}\n")

    assert [len(project.plan(name).published.points) for name in ("same.yaml", "other.yaml")] == [1, 0]


def test_a_plan_resolves_its_deployment_once_and_a_changed_copy_resolves_its_own(project):
    plan = project.plan("b200")
    assert plan.deployment is plan.deployment
    smaller = plan.model_copy(update={"serving": plan.serving.model_copy(update={"workers": 2})})
    assert (plan.gpus, smaller.gpus) == (8, 2)
    assert plan == project.plan("b200")
    assert "deployment" not in plan.model_dump()
