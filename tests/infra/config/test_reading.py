import contextlib
import gzip
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynorig.checks.review import review
from dynorig.config.load import load_plan
from dynorig.config.merge import at, leaves
from dynorig.config.recipes import BUNDLED
from dynorig.config.resolve import resolve
from dynorig.config.stack_file import find_root, read_stack
from dynorig.config.yaml_text import parse_yaml
from dynorig_perf.errors import InputError

TOKEN = "hf_" + "aB3" * 11
STACK = "config:\n  aws:region: us-east-2\n\n  dynorig:recipe: b200 # é\n  dynorig:serving: {workers: 4}\n"
SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "markers": lambda text: f"---\n{text}---\n".encode(),
}
NOT_FOR_PULUMI = {
    "gzipped": lambda text: gzip.compress(text.encode()),
    "UTF-32": lambda text: text.encode("utf-32"),
    "no byte-order mark": lambda text: text.encode("utf-16-le"),
}
ALL_KEYS = list(
    leaves(load_plan("b200", cwd=BUNDLED).model_dump(mode="json", exclude={"overrides", "sandbox_overrides"}))
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**14), 10**14) | st.text(st.characters(codec="ascii"), max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("abc", max_size=3), inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.parametrize("form", SAVED)
def test_a_stack_file_as_people_save_it_gives_the_clean_plan(project, form):
    project.write("stacks/Pulumi.mine.yaml", SAVED[form](STACK))
    assert project.plan().overrides == {"serving.workers": 4}


@pytest.mark.parametrize("form", NOT_FOR_PULUMI)
def test_a_stack_file_that_pulumi_cannot_read_is_refused_with_the_cause(project, form):
    project.write("stacks/Pulumi.mine.yaml", NOT_FOR_PULUMI[form](STACK))
    assert re.search(f"{form}.*, which Pulumi cannot read", project.errors()["stacks/Pulumi.mine.yaml"])


@pytest.mark.parametrize("save", [*SAVED.values(), *NOT_FOR_PULUMI.values()])
def test_a_recipe_is_read_in_every_form(project, save):
    project.write("ours.yaml", save("extends: B200\nserving: {workers: 4}\n"))
    assert project.plan("ours.yaml").serving.workers == 4


@pytest.mark.parametrize(
    ("key", "typed", "meant"),
    [
        ("benchmark.concurrency", '"192"', [192]),
        ("benchmark.enabled", "off", False),
        ("serving.kvEvents", "on", True),
        ("serving.kvEvents", "True", True),
        ("serving.router", "Round-Robin", "round-robin"),
        ("serving.revision", '"1.10"', "1.10"),
        ("serving.revision", "12", "12"),
        ("serving.revision", "no", "no"),
        ("serving.env.FLAG", "true", "true"),
        ("benchmark.maxFailedPercent", "0.50", 0.5),
        ("benchmark.maxFailedPercent", "1e-1", 0.1),
        ("serving.engineConfig.kv_cache_config.free_gpu_memory_fraction", "0.90", 0.9),
        ("serving.engineConfig.kv_cache_config.free_gpu_memory_fraction", '"0.9"', 0.9),
    ],
)
def test_a_value_means_what_was_typed_in_a_stack_and_in_set(project, key, typed, meant):
    project.stack(f"dynorig:{key.replace('.', ': {')}: {typed}{'}' * key.count('.')}")
    for plan in (project.plan(), project.plan("b200", f"{key}={typed}")):
        assert at(plan.model_dump(), key.split(".")) == meant


@pytest.mark.parametrize("typed", ["1.10", "007", "1e3", "2026-12-25", "0x1f", "True", "12345678901234567890"])
def test_text_that_pulumi_would_retype_is_refused_in_a_stack_and_kept_elsewhere(project, typed):
    project.stack(f"dynorig:benchmark: {{rerun: {typed}}}")
    with pytest.raises(InputError, match=r"benchmark\.rerun.*quotes"):
        read_stack("mine", project.root)
    assert project.plan("b200", f"benchmark.rerun={typed}").benchmark.rerun == typed


@pytest.mark.parametrize("typed", ["1e3", "010", "0x10", "1_000", "true", "on", "1.5", ".inf", "64,128", "{a: 1}", ""])
def test_a_doubtful_number_is_refused_by_key(project, typed):
    project.stack("dynorig:benchmark:", f"  concurrency: {typed}")
    assert list(project.errors()) == list(project.errors("b200", f"benchmark.concurrency={typed}"))
    assert list(project.errors()) == ["benchmark.concurrency"]


@pytest.mark.parametrize(
    ("line", "key", "advice"),
    [
        ("dynorig:serving: {wrokers: 4}", "serving.wrokers", "serving.workers?"),
        ("dynorig:serving: {context_length: 4}", "serving.context_length", "serving.contextLength?"),
        ("dynorig:concurrency: 4", "concurrency", "benchmark.concurrency?"),
        ("dynorig:serving.workers: 4", "serving.workers", "serving: {workers: ...}"),
        ("dynrig:parked: true", "dynrig:parked", "dynorig:parked?"),
        ("dynorig:cluster: eks", "cluster", "{kind: eks}"),
        ("dynorig:deadline: {value: 4h}", "deadline", "`value:`"),
        ("dynorig:serving: {revision: {secure: v1:a}}", "serving.revision", "without --secret"),
        ("dynorig:serving: {engineConfig: {x: on}}", "serving.engineConfig.x", "Write true"),
        ("dynorig:serving: {workers: 1, workers: 2}", "stacks/Pulumi.mine.yaml, line 4", "second time"),
        ("recipe: h200", "dynorig:recipe", "set twice"),
        ("dynorig:parked: !!python/name:os.system x", "stacks/Pulumi.mine.yaml, line 4", "tag"),
        ("dynorig:parked: true\ndynorig:deadline: 1h", "dynorig:deadline", "under `config:`"),
        ("dynorig:parked: true\n---\nconfig: {}", "stacks/Pulumi.mine.yaml, line 6", "second YAML document"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused_with_advice(project, line, key, advice):
    project.stack(line)
    assert advice in project.errors()[key]


@pytest.mark.parametrize(
    "line",
    [
        f"dynorig:hfToken: {TOKEN}",
        f"dynorig:hfToken: {{secure: {TOKEN}}}",
        f"dynorig:serving: {{env: {{OTHER: {TOKEN}}}}}",
        f"dynorig:serving: {{args: [--x, {TOKEN}]}}",
        f"dynorig:serving: {{{TOKEN}: 1}}",
        f"dynorig:serving: {{workers: {TOKEN}",
        f"aws:profile: {TOKEN}",
        f"# {TOKEN}",
        "dynorig:hfToken: aB3aB3",
        "dynorig:pullCredentials: aB3aB3",
        "dynorig:serving: {env: {HF_TOKEN: aB3aB3}}",
        "dynorig:download: {endpoint: 'https://me:aB3aB3@example.com'}",
        "dynorig:benchmark: {workload: {source: 'https://example.com/t?token=aB3aB3'}}",
    ],
)
def test_a_plain_credential_is_refused_and_never_echoed(project, line):
    project.stack(line)
    found = project.review()
    assert not found.ok
    assert "aB3aB3" not in found.as_json()


@pytest.mark.parametrize("text", [f"hfToken={TOKEN}", TOKEN, f"{TOKEN}=1", f"serving.model=[{TOKEN}", "hfToken=aB3aB3"])
def test_a_token_on_the_command_line_is_refused_and_never_echoed(project, text):
    for found in (project.review("b200", text), project.review(TOKEN)):
        assert not found.ok
        assert "aB3aB3" not in found.as_json()


def test_names_that_only_start_like_a_token_pass(project):
    assert project.errors("b200", "serving.env={A: hf_transfer, B: hf_quant_config.json}") == {}


def test_secrets_stay_out_of_the_config_and_providers_keys_stay_in(project):
    project.stack(
        "dynorig:hfToken: {secure: v1:a}", "aws:profile: lab", "aws:secretKey: {secure: v1:b}", "parked: true"
    )
    file = read_stack("MINE", project.root)
    assert (file.name, file.secret_keys) == ("mine", ("dynorig:hfToken",))
    assert file.config == {
        "aws:profile": "lab",
        "aws:region": "us-east-2",
        "dynorig:parked": True,
        "dynorig:recipe": "b200",
    }


@pytest.mark.parametrize(
    "text",
    [
        "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 30)),
        f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 1000}]",
        "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} {{<<: [{f'*a{n - 1}, ' * 9}]}}\n" for n in range(1, 30)),
        "a: &a [*a]",
        "a: " + "[" * 100_000,
        "a: " + "[" * 40 + "]" * 40,
        "#" * 300_000,
        gzip.compress(b"#" * 10_000_000),
    ],
    ids=["alias bomb", "long aliases", "merge bomb", "recursive", "very deep", "deep", "large", "gzip bomb"],
)
def test_a_file_beyond_the_limits_is_refused(project, text):
    project.write("ours.yaml", text)
    with pytest.raises(InputError, match="limit of"):
        project.plan("ours.yaml")


def test_anchors_and_merge_keys_work():
    assert parse_yaml("a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}", "f")["b"] == {"x": 1, "y": 3}


def test_an_unknown_stack_lists_the_others_with_a_suggestion(project):
    project.stack(name="nightly")
    assert "Did you mean nightly? Use one of: b200," in project.errors("nighty")["STACK"]


def test_outside_a_project_a_stack_is_a_recipe(project, monkeypatch):
    assert read_stack("B200", None).config == {"dynorig:recipe": "b200", "aws:region": "us-east-2"}
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-west-2")
    file = read_stack(str(project.write("My_Model.yaml", "extends: b200")), None)
    assert (file.name, file.path, file.config["aws:region"]) == ("my-model", None, "us-west-2")


def test_another_pulumi_project_is_not_taken_for_ours(project):
    other = project.write("other/Pulumi.yaml", "name: dynorig-fork\n").parent
    assert find_root(other) == project.root


@given(JSON)
def test_json_is_read_back_unchanged(value):
    assert parse_yaml(json.dumps(value), "f") == value


@given(st.text("ab1 \n\t:-[]{},&*!<|>#'\"?%\0", max_size=30))
def test_any_text_is_read_or_refused(text):
    with contextlib.suppress(InputError):
        json.dumps(parse_yaml(text, "f"))


@given(st.sampled_from(ALL_KEYS), JSON, st.booleans())
def test_any_value_at_any_key_gives_a_plan_or_a_problem(path, value, sandbox):
    found = review("b200", sets=[f"{'.'.join(path)}={json.dumps(value)}"], sandbox=sandbox, cwd=BUNDLED)
    assert found.plan or not json.loads(found.as_json())["ok"]


def test_pulumis_text_for_top_level_values_is_understood(project):
    config = {
        "dynorig:recipe": "b200",
        "dynorig:parked": "true",
        "dynorig:deadline": "",
        "dynorig:serving": '{"workers":4}',
    }
    assert resolve("mine", config, root=project.root).overrides == {"parked": True, "serving.workers": 4}


@pytest.mark.parametrize(
    ("text", "cause"),
    [("a:\n\tb: 1\n", "tabs"), ("a:\u00a01\nb: 2\n", "no-break spaces"), ("```yaml\na: 1\n```\n", "Markdown fence")],
)
def test_yaml_pasted_from_elsewhere_is_refused_with_the_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_yaml(text, "recipe.yaml")


def test_a_set_value_that_yaml_reads_as_a_tag_is_refused_and_not_dropped(project):
    assert "is not valid YAML" in str(project.errors("l4", "serving.env.NOTE=!text"))
    assert project.plan("l4", "serving.env.NOTE=''").serving.env == {"NOTE": ""}
