import socket
import ssl
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynorig.measure.discovery import discover, read_url
from dynorig_perf import client
from dynorig_perf.endpoint import Abilities, ApiKey
from dynorig_perf.errors import InputError, RunError
from dynorig_perf.specs import WorkloadSpec
from tests.certificates import private_tls
from tests.timed_server import WORD, TimedServer

FAST = {"tokens_per_second": 10_000, "ttft_seconds": 0}


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/", "/v1/models", "/v1/chat/completions", " "])
@pytest.mark.parametrize("base", ["http://localhost:8000", "https://example.com/team/v1x", "http://[::1]:81"])
def test_a_url_may_end_in_v1_or_not(base, ending):
    for text in (base + ending, base.removeprefix("http://") + ending):
        assert (base, "/v1") in [(place.url, place.api_path) for place in read_url(text)]


@given(st.text(alphabet="htps:/[]v1.@?#% \n\u00e9", max_size=20))
def test_any_text_is_a_url_or_a_clear_error(text):
    try:
        assert read_url(text)[0].url.startswith("http")
    except InputError as error:
        assert "URL" in str(error)  # noqa: PT017


def test_the_model_and_its_context_come_from_the_server():
    with TimedServer(**FAST) as server:
        found = discover(server.url, None)

    assert (found.model, found.context_length, found.simulated) == ("timed/model", 32768, False)
    assert all(found.abilities.model_dump().values())


@pytest.mark.parametrize(("natural", "obeys"), [(2, True), (2, False), (40, True), (40, False)])
def test_a_model_that_thinks_first_does_not_pass_for_one_that_obeys_ignore_eos(natural, obeys):
    class Thinker(TimedServer):
        def answer(self, body):
            return super().answer(body)[: None if obeys and body.get("ignore_eos") else natural]

        def finish_reason(self, body, tokens):
            return "length" if len(tokens) == body["max_completion_tokens"] else "stop"

    with Thinker(**FAST) as server:
        found = discover(server.url, None, workload=WorkloadSpec(kind="fixed", output_tokens=64))

    assert (found.abilities.ignore_eos, found.served_model) == (obeys, "timed/model")


def test_ignore_eos_is_not_tried_when_lengths_are_not_forced():
    with TimedServer(**FAST) as server:
        discover(server.url, None, workload=WorkloadSpec(kind="fixed", force_length=False))

    assert {"ignore_eos" in body for body in server.requests} == {False}


def test_a_server_that_ignores_newer_fields_is_measured_with_the_older_ones():
    class Older(TimedServer):
        def answer(self, body):
            wanted = 100 if "Count" in body["messages"][0]["content"] else 1
            return [WORD] * min(wanted, body.get("max_tokens", wanted))

        def finish_reason(self, body, tokens):
            return "length" if len(tokens) == body.get("max_tokens") else "stop"

    with Older(usage=False, hangs_up_after=0.2, **FAST) as server:
        assert not any(discover(server.url, None).abilities.model_dump().values())


@pytest.mark.parametrize("seconds", [0, 0.2])
def test_a_server_that_hangs_up_after_a_stream_is_not_sent_another_request_on_that_connection(seconds):
    with TimedServer(hangs_up_after=seconds, **FAST) as server:
        assert discover(server.url, None).abilities == Abilities(keep_alive=False)


def test_a_wrong_model_path_or_key_fails_in_the_servers_own_words(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "right")
    with TimedServer(api_key="right", **FAST) as server:
        with pytest.raises(InputError, match=r"HTTP 401: Incorrect API key provided\. Check --api-key-env"):
            discover(server.url, None)
        key = ApiKey(value="right")
        with pytest.raises(InputError, match=r"The model `other` does not exist.* one of: timed/model"):
            discover(server.url, "other", key)
        with pytest.raises(InputError, match="HTTP 404: There is no route /api/v1/models"):
            discover(f"{server.url}/api", None, key)


def test_a_port_that_nothing_listens_on_is_named():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(RunError, match=f"{url} does not answer .*refused"):
            discover(url, None)


def test_https_aimed_at_a_plain_server_suggests_http():
    with TimedServer(**FAST) as server, pytest.raises(RunError, match=f"does not seem to use TLS. Try {server.url}"):
        discover(server.url.replace("http", "https"), None)


def test_http_aimed_at_a_server_that_hangs_up_suggests_https():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=lambda: listener.accept()[0].close(), daemon=True).start()
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        with pytest.raises(RunError, match=f"If it uses TLS, try https://{address}"):
            discover(f"http://{address}", None)


@pytest.mark.parametrize("lists_models", [True, False])
@pytest.mark.parametrize(
    ("routes", "given"),
    [
        ("/v3", "/v3"),
        ("/v1beta/openai", "/v1beta/openai/"),
        ("/openai/deployments/ours", "/openai/deployments/ours"),
        ("/openai/deployments/ours", "/openai/deployments/ours/chat/completions"),
        ("/team/llm/v1", "/team/llm"),
        ("/team/v2/v1", "/team/v2"),
        ("/models/v1", "/models"),
        ("", "/chat/completions"),
    ],
)
def test_a_gateways_routes_are_found_with_its_query_and_its_header(routes, given, lists_models):
    def no_models(handler):
        if handler.command == "GET" and not lists_models:
            handler._reject(404, "No such route.")
            return True
        return False

    query, key = "?api-version=1&sig=a%2Fb+c", ApiKey(value="right", header="api-key")
    gateway = {"api_path": routes, "query": query, "api_key": "right", "api_key_header": "api-key"}
    with TimedServer(intercept=no_models, **gateway, **FAST) as server:
        found = discover(server.url + given + query, None if lists_models else server.model, key)

    assert found.url + found.api_path == server.url + routes
    assert "sig" not in repr(found)


@pytest.mark.parametrize("status", [200, 302, 401, 404])
@pytest.mark.parametrize("secret", ["Marker", "Marker%2FMarker%3D"])
def test_a_query_that_the_server_quotes_is_not_shown(status, secret):
    def quote_it(handler):
        handler._send(status, {"detail": f"Nothing at {handler.path}."})
        return True

    with TimedServer(intercept=quote_it) as server, pytest.raises(InputError, match="Nothing at /v1/models") as refusal:
        discover(f"{server.url}?code={secret}", None)

    assert "Marker" not in str(refusal.value)


def test_an_unknown_authority_names_the_variable_that_makes_it_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "_tls", ssl.create_default_context)  # The client reads the variable only once.
    authority, tls = private_tls(tmp_path)
    with TimedServer(tls=tls, **FAST) as server:
        with pytest.raises(RunError, match="set SSL_CERT_FILE"):
            discover(server.url, None)
        monkeypatch.setenv("SSL_CERT_FILE", str(authority))
        assert discover(server.url, None).model == server.model
        with pytest.raises(RunError, match="is for another host"):
            discover(server.url.replace("127.0.0.1", "localhost"), None)
