import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dynorig_perf import secrets
from dynorig_perf.secrets import HIDDEN, redact, redact_error, redact_reply, redact_tree, remember

SEEDED = settings(derandomize=True, max_examples=200, deadline=None)
VALUES = st.from_regex(r"[A-Z0-9][A-Za-z0-9+/_-]{6,30}[0-9]=?", fullmatch=True)
NAMES = st.sampled_from(
    "AWS_SECRET_ACCESS_KEY AWS_ACCESS_KEY_ID AWS_SESSION_TOKEN NGC_API_KEY OPENAI_KEY DB_PASSWORD REDIS_PASS"  # noqa: SIM905
    " PGPASSWORD MYSQL_PWD SSHPASS"
    " api-key admin-api-key ssl-keyfile-password apiKey client_secret Authorization x-auth-token".split()
)
TEXTS = [
    "{name}={value}",
    "export {name}='{value}' && serve",
    "serve --{name} {value} --port 80",
    "serve --{name} \\\n  {value}",
    "--{name}={value}",
    "store:\n  {name}: {value}\n",
    '{{"{name}": "{value}", "n": 1}}',
    '{{"{name}":"{value}"}}',
    '"{{\\"{name}\\": \\"{value}\\"}}"',
    "HEADERS=team=a,{name}={value}",
    "Authorization: Basic {value}",
    "401 for Bearer {value}",
    "curl -fsS -u me:{value} https://example.com/a; serve",
    "curl \\\n  --user 'me:{value}' https://example.com/a",
    "https://example.com/t.jsonl?v=2&key={value}&x=1",
]
ORDINARY = {
    "max_num_tokens": 123456789,
    "tokenizer": "Qwen/Qwen3-0.6B",
    "name": "sk-learn-model-with-long-name",
    "TLLM_SPEC_DECODE_FORCE_NUM_ACCEPTED_TOKENS": "2.88000000",
    "TOKENIZERS_PARALLELISM": "false",
    "eos_token": "end_of_turn",
    "begin_thinking_phase_token": 128798,
    "DYN_SGL_DISAGG_CONFIG_KEY": "prefill-workers",
    "api-key-file": "keys-of-the-lab.txt",
    "GOOGLE_APPLICATION_CREDENTIALS": "/var/run/gcp/key.json",
    "VLLM_API_KEY": "EMPTY",
    "NGC_API_KEY": "$(FROM_A_SECRET)",
    "image": "docker-pullable://python@sha256:" + "a1" * 32,
    "model": "lab/sk-llama-3-8b-instruct-slovak",
    "urn": "urn:pulumi:b200::dynorig::dynorig:index:Credentials$kubernetes:core/v1:Secret::credentials-token",
    "arn": "arn:aws:secretsmanager:us-east-2:123456789012:secret:object-store",
    "PWD": "/workspace",
    "script": "curl -u me:$PASSWORD http://a:80/b && docker run -u 1000:1000 image",
    "pullSecret": "registry-login",
    "envFromSecret": "hf-token-secret",
    "secretKeyRef": {"name": "object-store", "key": "AWS_SECRET_ACCESS_KEY"},
    "secretEnv": {"AWS_SECRET_ACCESS_KEY": "object-store"},
    "serving.secretEnv.AWS_SECRET_ACCESS_KEY": "object-store",
    "tolerations": [{"key": "nvidia.com/gpu", "value": "present-here"}],
    "topologyKey": "kubernetes.io/hostname",
    "args": ["--allow-credentials", "--max-num-batched-tokens", "81920000", "--api-key", "$API_KEY"],
    "remedy": "serving.env.DB_PASSWORD: holds a value. Run `pulumi config set --secret pullCredentials`.",
}


@SEEDED
@given(NAMES, VALUES, st.sampled_from(TEXTS))
def test_a_credential_in_text_is_hidden_and_nothing_else_changes(name, value, text):
    assert redact(text.format(name=name, value=value)) == text.format(name=name, value=HIDDEN)


@SEEDED
@given(NAMES, VALUES, st.integers(0, 3))
def test_a_credential_in_settings_is_hidden_at_any_depth(name, value, depth):
    def settings_with(secret):
        env = [{"name": name, "value": secret}]
        tree = {name: secret, f"serving.env.{name}": secret, "env": env, "argv": [f"--{name}", secret, "--port", "80"]}
        for _ in range(depth):
            tree = {"inner": [tree]}
        return tree | ORDINARY

    assert redact_tree(settings_with(value)) == settings_with(HIDDEN)


@SEEDED
@given(st.lists(NAMES | VALUES | st.sampled_from([*"=: \"'\n&?@", "--", "://", "Bearer "]), max_size=12).map("".join))
def test_hiding_twice_changes_nothing_more(text):
    assert redact(redact(text)) == redact(text)


@pytest.mark.parametrize(
    "secret",
    [
        "hf_" + "MadeUp" * 5,
        "sk-" + "made-up-0" * 3,
        "nvapi-" + "MadeUp0" * 4,
        "AKIA" + "MADEUP00" * 2,
        "-----BEGIN PRIVATE KEY-----\nbWFkZSB1cA==\n-----END PRIVATE KEY-----",
    ],
)
def test_a_well_known_form_needs_no_name(secret):
    assert redact(f"It said {secret}, twice.") == f"It said {HIDDEN}, twice."


def test_a_login_in_a_url_is_hidden():
    assert redact("redis://me:made=up@cache:6379/0") == f"redis://{HIDDEN}@cache:6379/0"


def test_the_path_of_a_slack_webhook_is_hidden():
    hooks = "https://hooks.slack.com/services/"
    assert redact(f"{hooks}T0/B0/{'MadeUp' * 4}") == hooks + HIDDEN


def test_a_reply_stays_json_and_changes_only_if_it_holds_a_credential():
    assert json.loads(redact_reply('{"error": {"password": 12345678}}')) == {"error": {"password": HIDDEN}}
    assert redact_reply('{"error":"busy"}') == '{"error":"busy"}'
    assert redact_reply("No DB_PASSWORD=made-up") == f"No DB_PASSWORD={HIDDEN}"


def test_ordinary_values_stay_in_text_too():
    assert redact(json.dumps(ORDINARY | {"secretEnv": {}})) == json.dumps(ORDINARY | {"secretEnv": {}})


def test_a_value_that_this_process_holds_is_hidden_in_any_form(monkeypatch):
    monkeypatch.setattr(secrets, "_remembered", set())
    monkeypatch.setenv("DYNORIG_SECRET_STORE", "plainwords\n")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "longer plain words")
    monkeypatch.setenv("PULUMI_CONFIG_PASSPHRASE", "benchmark")
    remember("otherwords")
    remember("EMPTY")

    hidden = redact("benchmark: plainwords, longer plain words, otherwords, EMPTY")

    assert hidden == f"benchmark: {HIDDEN}, {HIDDEN}, {HIDDEN}, EMPTY"


@pytest.mark.parametrize(
    "secret",
    [
        "q7Rk2Lm9XvB4nT8wZc1Y",
        "9f86d081884c7d659a2feaa0c55ad015",
        "kPz/R2mXq8LbVt4NwYc7+HdJ/aQ3eFs9GuZx1TiO",
        "dXNlcjpwYXNzd29yZA==",
    ],
)
def test_a_nameless_credential_in_a_servers_error_is_hidden_and_the_json_stays_whole(secret):
    def event(word):
        error = {"message": f"Denied:\n{word} é{word}", "at": 1.2345678901234e-05}
        return f"data: {json.dumps({'error': error, 'model': 'ft-5e884898da28047151d0'})}"

    assert redact_error(event(secret)) == event(HIDDEN)


def test_the_names_and_numbers_in_a_servers_error_stay():
    error = (
        "InvalidInferenceResultError: Qwen2ForCausalLM of Qwen/Qwen3-235B-A22B-Instruct-2507-FP8 has "
        "context_length_exceeded at 1798572754000000000 in /model-cache/pinned/nvidia/Gemma-4-31B-IT-NVFP4"
    )

    assert redact_error(error) == error
