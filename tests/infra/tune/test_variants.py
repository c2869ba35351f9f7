import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynorig.config.load import load_plan
from dynorig.config.plan import Budget, parse_budget
from dynorig.tune.replay_inputs import unseen_in
from dynorig.tune.variants import expand
from dynorig_perf.errors import InputError
from tests.infra.tune.manifests import write_manifest_recipe

BATCH = "serving.engineConfig.max_batch_size"


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("stack", ["b200", "gb200", "h200"])
def test_each_cloud_recipe_has_twelve_variants_that_pass_check_and_one_is_the_baseline(stack):
    space = expand(stack)

    assert (len(space.variants), len(space.challengers), space.dropped) == (12, 11, [])
    assert {variant.plan.gpus for variant in space.variants} == {8}


@pytest.mark.parametrize("typed", ["serving.kvEvents=[false, true]", " serving.kvEvents = False,TRUE,true"])
def test_vary_replaces_the_recipes_space_and_a_repeated_value_counts_once(typed):
    assert [variant.label for variant in expand("b200", vary=[typed]).variants] == ["baseline", "kvEvents=true"]


@pytest.mark.parametrize("vary", ["{serving.kvEvents: [true]}", "{serving: {kvEvents: [true]}}"])
def test_a_later_layers_space_replaces_the_recipes_and_is_no_override(vary):
    space = expand("b200", sets=[f"tune.vary={vary}"])

    assert [variant.overrides for variant in space.variants] == [{"serving.kvEvents": True}]
    assert space.baseline.plan.overrides == load_plan("b200").overrides


def test_a_group_changes_keys_together_and_a_variant_that_does_not_fit_is_dropped_with_the_reason():
    layouts = "layout=[{serving.workers: 4, serving.gpusPerWorker: 2}, {serving: {workers: 8, gpusPerWorker: 2}}]"

    space = expand("b200", vary=[layouts])

    assert [variant.label for variant in space.variants] == ["workers=4, gpusPerWorker=2"]
    assert "8 workers x 2 GPU" in space.dropped[0].reason


def test_a_variant_that_would_replace_the_pool_to_get_efa_is_dropped():
    space = expand("b200", vary=["serving.transport=[tcp,efa]"])

    assert [variant.label for variant in space.variants] == ["transport=tcp"]
    assert "needs other nodes than the baseline" in space.dropped[0].reason


@pytest.mark.parametrize(
    ("vary", "said"),
    [
        (["serving.kvEvents"], "has no values"),
        (["serving.kvEvents=[]"], "no list of values"),
        (["serving.kvEvnts=[true]"], "Did you mean serving.kvEvents"),
        (["benchmark.slo.ttftMsP99=[100,9000]"], "easier terms"),
        (["hardware.nodes=[1,2]"], "cannot be varied"),
        (["g=[{cluster.kind: existing}]"], "cannot be varied"),
        (["serving.workers=[4]", "serving.workers=[2]"], "given twice"),
        (["serving.workers=[4]", "g=[{serving.workers: 2}]"], "varied in two places"),
        ([f"serving.env.K{n}=[a,b,c,d]" for n in range(20)], "1,099,511,627,776 variants, and the limit is 256"),
    ],
)
def test_a_bad_space_is_rejected_with_its_cause(vary, said):
    with pytest.raises(InputError, match=said):
        expand("b200", vary=vary)


@pytest.mark.parametrize(
    ("text", "budget"),
    [
        ("300usd", Budget(usd=300)),
        (" 12.5 USD", Budget(usd=12.5)),
        ("$7", Budget(usd=7)),
        ("1H30m", Budget(seconds=5400)),
    ],
)
def test_a_budget_is_dollars_or_time(text, budget):
    assert parse_budget(text) == budget


@given(st.from_regex(r"-?[0-9]{0,9}(\.[0-9])? ?(usd|m|h|eur|none)?", fullmatch=True) | st.text())
def test_any_text_is_a_positive_budget_or_a_value_error(text):
    try:
        budget = parse_budget(text)
    except ValueError:
        return
    assert (budget.usd or budget.seconds) > 0
    assert not text.strip().isdigit()


FORCED = "serving.env.TLLM_SPEC_DECODE_FORCE_NUM_ACCEPTED_TOKENS"


@pytest.mark.parametrize(
    ("sets", "faking"),
    [
        ([], f"{FORCED}: 3"),
        ([f"{FORCED}=2"], f"{FORCED}: 3"),
        ([f"{FORCED}=2"], "serving.engineConfig.speculative_config.max_draft_len: 1"),
    ],
)
def test_a_variant_that_fakes_draft_acceptance_unlike_the_baseline_never_runs(sets, faking):
    space = expand("b200", sets=sets, vary=[f"choice=[{{{faking}}}, {{serving.kvEvents: true}}]"])

    assert [variant.label for variant in space.variants] == ["kvEvents=true"]
    assert "fakes draft acceptance" in space.dropped[0].reason


@pytest.mark.parametrize(
    ("key", "values", "is_seen"),
    [
        ("args", "[[], [--router-temperature=0.5]]", True),
        ("args", "[[--router-temperature=0.5, --migration-limit=3]]", False),
        ("args", "[[--router-temperature=0.5], [--router-ttl-secs=60]]", False),
        ("env.DYN_ROUTER_TEMPERATURE", "[0.5]", True),
        ("env.DYN_LOG", "[debug]", False),
        ("replicas", "[1, 2]", False),
    ],
)
def test_the_frontend_can_be_varied_and_the_prediction_says_which_of_it_it_sees(key, values, is_seen):
    space = expand("b200", vary=[f"serving.frontend.{key}={values}"])

    assert space.dropped == []
    assert all(each.plan.deployment.manifest != space.baseline.plan.deployment.manifest for each in space.challengers)
    assert unseen_in(space) == [f"serving.frontend.{key}"] * (not is_seen)


def test_a_routers_weight_is_unseen_where_that_router_does_not_run():
    key = "serving.frontend.env.DYN_ROUTER_TEMPERATURE"

    assert unseen_in(expand("b200", sets=["serving.router=round-robin"], vary=[f"{key}=[0.5]"])) == [key]


@pytest.mark.parametrize(
    ("name", "values", "is_seen"),
    [("MAX_SEQS", [32, 64], True), ("WORKER_COUNT", [1], True), ("BLOCK_SIZE", [32], False)],
)
def test_a_manifests_placeholder_can_be_varied_and_is_seen_by_what_it_fills(tmp_path, name, values, is_seen):
    key = f"serving.manifestValues.{name}"

    space = expand(write_manifest_recipe(tmp_path), vary=[f"{key}={values}"])

    assert [each.plan.serving.manifest_values[name] for each in space.challengers] == list(map(str, values))
    assert unseen_in(space) == [key] * (not is_seen)


def test_a_placeholder_may_not_rename_the_deployment(tmp_path):
    with pytest.raises(InputError, match="renames the deployment"):
        expand(write_manifest_recipe(tmp_path), vary=["serving.manifestValues.GRAPH_NAME=[other]"])
