"""Which pod gets which credential, and whose code runs beside it."""

import json
from pathlib import Path

import pytest

from dynorig.offline.mocks import manifests
from dynorig.preview.changes import input_of
from dynorig.program.stack import deploy
from dynorig_components.deployment.components import components_of
from dynorig_components.specs.deployment import GRAPH
from dynorig_perf.job.inputs import from_annotations

SECRET = "MadeUp0123456789"
HOME = "{name: HF_HOME, value: /cache}"
MODEL = "- --model=lab/tiny"


def declared(plan, **options):
    objects = manifests(lambda: deploy(plan, results=Path("results"), **options), "team", {})
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


@pytest.mark.parametrize(
    ("setting", "key"),
    [
        (f"serving.env.AWS_SECRET_ACCESS_KEY={SECRET}", "serving.env.AWS_SECRET_ACCESS_KEY"),
        (f"serving.env.OTEL_EXPORTER_OTLP_HEADERS=x-team={SECRET}", "serving.env.OTEL_EXPORTER_OTLP_HEADERS"),
        (f"serving.args=[--api-key, {SECRET}]", "serving.args"),
        (f"serving.engineConfig.model-loader-extra-config={{password: {SECRET}}}", "serving.engineConfig"),
        ("serving.env.NGC_API_KEY='[hidden]'", "serving.env.NGC_API_KEY"),
    ],
)
def test_a_plain_or_hidden_credential_in_a_recipe_is_rejected_with_the_way_to_pass_it(graph, setting, key):
    found = graph.review("l4", setting)

    assert not found.ok
    assert any(each.key.startswith(key) and "serving.secretEnv" in each.remedy for each in found.findings.problems)
    assert SECRET not in found.as_json()


@pytest.mark.parametrize(
    "edit",
    [
        (HOME, f"{{name: NGC_API_KEY, value: {SECRET}}}"),
        (HOME, f"{{name: HEADERS, value: Authorization=Bearer {SECRET}}}"),
        (MODEL, f"{MODEL}\n                - --api-key={SECRET}"),
        ("data:\n  real", f"data:\n  store.yaml: 'secret_key: {SECRET}'\n  real"),
    ],
)
def test_a_plain_credential_in_a_manifest_is_rejected_with_the_way_to_pass_it(graph, edit):
    assert "secretKeyRef: {name: dynorig-secrets" in graph.use("beta", edit).said()
    assert SECRET not in json.dumps(graph.checked())


def test_a_key_in_a_source_url_or_in_place_of_a_secrets_name_is_rejected_and_not_echoed(graph):
    for setting in (f"benchmark.workload.source=https://example.com/t?key={SECRET}", f"serving.secretEnv.A={SECRET}"):
        found = graph.review("b200", setting)
        assert not found.ok
        assert SECRET not in found.as_json()


@pytest.mark.slow
def test_workers_read_variables_from_the_stacks_secret_the_tokens_and_the_users_own(graph):
    wanted = "serving.secretEnv={NGC_API_KEY: dynorig-secrets, HF_TOKEN: hf-token-secret, DB_PASSWORD: database}"
    sets = [wanted, "serving.name=team", "cluster={kind: existing, namespace: ours}"]
    assert graph.errors("l4", *sets) == {}
    assert "the Secret database" in graph.errors("l4", wanted)["serving.secretEnv"]
    plan = graph.plan("l4", *sets)

    objects = declared(plan, worker_values=dict.fromkeys(plan.deployment.secret_keys, SECRET))

    frontend, worker = components_of(objects[GRAPH, "team"])
    sources = {name: each.get("valueFrom", {}).get("secretKeyRef") for name, each in worker.env.items()}
    assert {name: source["name"] for name, source in sources.items() if source} == {
        "NGC_API_KEY": "team-dynorig-secrets",
        "HF_TOKEN": "team-hf-token-secret",
        "DB_PASSWORD": "database",
    }
    assert objects["Secret", "team-dynorig-secrets"]["data"] == {"NGC_API_KEY": "[secret]"}
    assert "secretKeyRef" not in str(frontend.fields)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sets", "trusted"),
    [
        ([], False),
        (["benchmark.trustTokenizerCode=true"], True),
        (["serving.engineConfig.trust-remote-code=true"], True),
        (["serving.args=[--trust-remote-code]"], True),
        (["serving.args=[--trust-remote-code]", "serving.tokenizer=other/tokenizer"], False),
    ],
)
def test_a_tokenizers_code_runs_only_if_the_user_trusts_that_code(graph, sets, trusted):
    objects = declared(graph.plan("l4", "benchmark.name=bench", *sets))
    endpoint = from_annotations(objects["Job", "bench"]["spec"]["template"]["metadata"]["annotations"])["endpoint"]
    folder = f"/model-cache/pinned/{endpoint['tokenizer']}/{endpoint['tokenizerRevision']}"

    assert endpoint["trustTokenizerCode"] is trusted
    assert input_of(objects["Job", "workload-staging"])["untrustedTokenizer"] == (None if trusted else folder)
