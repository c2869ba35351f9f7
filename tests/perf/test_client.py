import json
import socket
import threading
from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import SecretStr

from dynorig_perf import client
from dynorig_perf.client import HttpTransport, NoReplyError, Reply, ServerClient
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
        reply = ServerClient(HttpTransport(f"{url}/team", SecretStr("sk-marker"))).get("/v1/models")

    assert (reply.status, reply.location) == (307, "/elsewhere")
    assert requests[0].startswith("GET /team/v1/models HTTP/1.1")
    assert "Authorization: Bearer sk-marker" in requests[0]


def test_a_placeholder_key_does_not_garble_the_reply():
    with answering(b'HTTP/1.1 200 OK\r\n\r\n{"tokens": 12}') as (url, _):
        assert ServerClient(HttpTransport(url, SecretStr("1"))).read("/") == {"tokens": 12}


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

    assert answer[1:] == ("".join(pieces), len(pieces) + 1, 7, "stop", None)
