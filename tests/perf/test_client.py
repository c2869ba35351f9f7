import html
import json
import socket
import threading
from contextlib import contextmanager
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynorig_perf import client
from dynorig_perf.client import HttpTransport, NoReplyError, Reply, ServerClient
from dynorig_perf.endpoint import ApiKey
from tests.timed_server import WORD, TimedServer

ASK = {"model": "timed/model", "messages": [{"role": "user", "content": "Hi."}]}


@contextmanager
def answering(response):
    """Yields the URL of a server that sends these bytes once, and a list that gets the request."""
    requests = []

    def serve():
        with listener.accept()[0] as connection:
            requests.append(connection.recv(65536).decode())
            connection.sendall(response)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}", requests


def test_a_request_goes_under_the_urls_path_with_the_key_and_a_redirect_is_not_followed():
    with answering(b"HTTP/1.1 307 Moved\r\nLocation: /elsewhere\r\n\r\n") as (url, requests):
        reply = ServerClient(HttpTransport(f"{url}/team", ApiKey(value="sk-marker"))).get("/v1/models")

    assert (reply.status, reply.location) == (307, "/elsewhere")
    assert requests[0].startswith("GET /team/v1/models HTTP/1.1")
    assert "Authorization: Bearer sk-marker" in requests[0]


def test_a_key_goes_bare_in_the_header_that_is_named():
    with answering(b"HTTP/1.1 307 Moved\r\nLocation: /login?key=abc\r\n\r\n") as (url, requests):
        reply = ServerClient(HttpTransport(url, ApiKey(value="abc", header="api-key"))).get("/")

    assert "\r\napi-key: abc\r\n" in requests[0]
    assert "Authorization" not in requests[0]
    assert reply.location == "/login?key=[key]"


SPELLINGS = [
    str,
    html.escape,
    lambda key: quote(key, safe=""),
    lambda key: json.dumps(key)[1:-1].replace("/", r"\/").replace("+", r"\u002B"),
]


@given(st.from_regex(r"[A-Za-z0-9][!-~]{0,40}[A-Za-z0-9]|[0-9]", fullmatch=True), st.sampled_from(SPELLINGS))
def test_a_quoted_key_is_hidden_whatever_its_length_and_spelling(key, spell):
    assert ApiKey(value=key).hide(f"\u2192 {spell(key)} \u2190") == "\u2192 [key] \u2190"


def test_a_short_key_is_hidden_in_a_refusal_which_stays_readable():
    with answering(b'HTTP/1.1 401 No\r\n\r\n{"error": "No errors but the key: error"}') as (url, _):
        reply = ServerClient(HttpTransport(url, ApiKey(value="error"))).get("/")

    assert json.loads(reply.text) == {"error": "No errors but the key: [key]"}


def test_a_placeholder_key_does_not_garble_the_reply():
    with answering(b'HTTP/1.1 200 OK\r\n\r\n{"tokens": 12}') as (url, _):
        assert ServerClient(HttpTransport(url, ApiKey(value="1"))).read("/") == {"tokens": 12}


@pytest.mark.parametrize(
    ("response", "reason"),
    [
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nhello\r\n", "IncompleteRead"),
        (b"HTTP/1.1 200 OK\r\n\r\n" + b"x" * 101, "over 100 characters"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhello", "4 more expected"),
        (b"SSH-2.0\r\n", "SSH-2.0"),
    ],
    ids=["broken off", "too large", "too short", "not HTTP"],
)
def test_a_reply_that_is_not_whole_is_no_reply(monkeypatch, response, reason):
    monkeypatch.setattr(client, "_REPLY_CHARACTERS", 100)

    with answering(response) as (url, _), pytest.raises(NoReplyError, match=reason):
        ServerClient(HttpTransport(url)).get("/")


def test_a_stream_that_goes_on_is_left_at_the_timeout_or_after_enough_chunks():
    with TimedServer(tokens_per_second=200, ttft_seconds=0, default_tokens=30_000) as server:
        assert ServerClient(HttpTransport(server.url)).stream_chat(ASK, max_chunks=3).text == WORD * 3
        with pytest.raises(NoReplyError, match="timed out"):
            ServerClient(HttpTransport(server.url), post_seconds=0.1).stream_chat(ASK)


class Replaying:
    def __init__(self, lines):
        self.lines = lines

    @contextmanager
    def open(self, method, path, body, seconds):
        yield Reply(path, 200, "text/event-stream"), self.lines


@given(st.lists(st.text(min_size=1)), st.sampled_from(["data: ", "data:"]), st.sampled_from(["\n", "\r\n"]))
def test_a_stream_gives_its_text_without_the_reasoning_however_it_is_framed(pieces, prefix, ending):
    deltas = [{"role": "assistant", "content": ""}, {"reasoning": "Hm."}, *({"content": each} for each in pieces)]
    events = [{"choices": [{"delta": delta}]} for delta in deltas]
    events += [{"choices": [{"delta": None, "finish_reason": "stop"}]}, {"usage": {"completion_tokens": 7}}]
    lines = [line + ending for data in [*map(json.dumps, events), "[DONE]"] for line in (": ping", prefix + data, "")]

    answer = ServerClient(Replaying(lines)).stream_chat(ASK)

    assert answer[1:] == ("".join(pieces), len(pieces) + 1, 7, "stop", None, None, None)
