import base64
import json
import struct
import time

import pytest

from dynorig_perf.client import ServerClient
from dynorig_perf.endpoint import Abilities, Endpoint
from dynorig_perf.probes.features import PROBES, describe, run_probes
from dynorig_perf.quality import ProbeResult
from tests.scripted_model import MODEL, scripted_model

FAULTS = [
    ("chat", "no usage", "ends without usage"),
    ("chat", "wrong total", "not the sum"),
    ("chat", "no finish reason", "without a finish_reason"),
    ("chat", "no done", "[DONE]"),
    ("chat", "error in the stream", "not a valid chunk"),
    ("responses", "no responses route", "HTTP 404"),
    ("responses", "empty response", "no message with output_text"),
    ("tools", "call in the text", "left in the text"),
    ("tools", "call as plain JSON", "left in the text"),
    ("tools", "no call", "has no tool call"),
    ("tools", "markup beside the call", "<tool_call|> leaked"),
    ("tools", "broken arguments", "Invalid JSON"),
    ("tools", "wrong arguments", "do not follow the tool's schema"),
    ("tools", "arguments as an object", "function.arguments"),
    ("tools", "unknown tool", "not to get_weather"),
    ("tools", "wrong finish reason", "is stop, not tool_calls"),
    ("tools", "ignores the result", "ignores the tool's result"),
    ("reasoning", "reasoning in the answer", "<|channel> leaked into the answer"),
    ("reasoning", "reasoning without markup", "no separate reasoning"),
    ("reasoning", "reasoning twice", "repeated in the answer"),
    ("reasoning", "answer in the reasoning", "answer is empty"),
    ("reasoning", "always thinks", "With thinking off"),
    ("image", "ignores the image", "image was ignored"),
    ("image", "ignores the image and rambles", "varies even without it"),
    ("json", "wrong type", "districts"),
    ("json", "extra key", "country"),
    ("json", "missing key", "Field required"),
    ("json", "fenced JSON", "Invalid JSON"),
]


def probe(server, names=PROBES, *, key=None, simulated=False, **options):
    endpoint = Endpoint(url=server.url, model=MODEL, tokenizer=MODEL, api_key=key and {"value": key})
    results = run_probes(names, ServerClient.of(endpoint), MODEL, simulated=simulated, **options)
    return {result.name: result for result in results}


def statuses(results):
    return {name: result.status for name, result in results.items()}


@pytest.mark.parametrize("variant", [None, "newer field name", "leaves images out of usage"])
def test_every_probe_passes_on_a_correct_server(variant):
    with scripted_model(variant) as server:
        assert statuses(probe(server)) == dict.fromkeys(PROBES, "passed")


@pytest.mark.parametrize(("name", "fault", "reason"), FAULTS)
def test_a_fault_fails_its_own_probe_and_shows_the_request_and_the_reply(name, fault, reason):
    with scripted_model(fault) as server:
        results = probe(server)

    assert statuses(results) == dict.fromkeys(PROBES, "passed") | {name: "failed"}
    assert reason in results[name].detail
    assert results[name].request.startswith("POST /v1/")
    assert results[name].reply.startswith("HTTP ")


def test_every_probe_has_a_fault_that_fails_it():
    assert {name for name, _, _ in FAULTS} == set(PROBES)


def test_a_server_that_hangs_up_fails_every_probe():
    with scripted_model("hangs up") as server:
        results = probe(server)

    assert all("no complete reply" in result.detail and result.reply is None for result in results.values())


@pytest.mark.parametrize("fault", [None, "call in the text"])
def test_mock_workers_are_never_judged(fault):
    with scripted_model(fault) as server:
        assert statuses(probe(server, simulated=True)) == dict.fromkeys(PROBES, "not judged")


def test_the_api_key_is_sent_and_never_shown():
    with scripted_model("echoes the key") as server:
        result = probe(server, ["chat"], key="sk-marker")["chat"]

    assert "Bearer [key]" in result.reply
    assert "sk-marker" not in result.model_dump_json()


def test_requests_stay_within_the_limits_of_the_gemma_recipe_and_the_context():
    with scripted_model() as server:
        probe(server, context_length=1024, image_url="https://example.com/cat.jpg")

    sent = json.dumps(server.requests)
    assert "https://example.com/cat.jpg" in sent
    assert [word for word in ("data:", "penalty", "min_tokens", "min_p", '"n"') if word in sent] == []
    assert max(body.get("max_completion_tokens") or body["max_output_tokens"] for body in server.requests) == 512


def test_an_older_server_gets_the_older_name_for_the_token_limit():
    with scripted_model() as server:
        probe(server, ["json"], abilities=Abilities(max_completion_tokens=False))

    assert [key for key in server.requests[0] if "tokens" in key] == ["max_tokens"]


def test_the_inline_image_is_a_png():
    with scripted_model() as server:
        probe(server, ["image"])

    parts = [part for body in server.requests for part in body["messages"][0]["content"]]
    (url,) = [part["image_url"]["url"] for part in parts if "image_url" in part]
    png = base64.b64decode(url.removeprefix("data:image/png;base64,"))
    assert png.startswith(b"\x89PNG\r\n\x1a\n")
    assert struct.unpack(">II", png[16:24]) == (224, 224)


def test_the_probes_run_at_the_same_time():
    def answer_once_the_others_have_asked(_):
        deadline = time.monotonic() + 20
        while len(server.requests) < 10 and time.monotonic() < deadline:
            time.sleep(0.01)
        return "Hello." if len(server.requests) == 10 else 500

    with scripted_model(answer=answer_once_the_others_have_asked) as server:
        assert probe(server)["chat"].status == "passed"


def test_a_reply_cannot_send_commands_to_the_terminal_or_forge_a_line():
    result = ProbeResult(name="chat", status="failed", request="POST /", reply="\x1b[2J\nProbe chat: passed.")

    assert "\x1b" not in describe(result)
    assert len(describe(result).splitlines()) == 3
