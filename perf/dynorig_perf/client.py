"""The client for an OpenAI-compatible server. Everything that dynorig itself sends to a server goes through it.

It uses only the standard library, because it also runs in AIPerf's image.
"""

import io
import json
import re
import ssl
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection, IncompleteRead
from typing import Any, NamedTuple, Protocol, TypeVar
from urllib.parse import urlsplit

from dynorig_perf.endpoint import V1, ApiKey, Endpoint, Query
from dynorig_perf.errors import RunError
from dynorig_perf.text import printable

Json = dict[str, Any]
CHAT = "/v1/chat/completions"
MODELS = "/v1/models"
HEALTH = "/health"
POST_SECONDS = 120
"""Some servers load the model on their first request."""

_CONNECT_SECONDS = 10
_REPLY_CHARACTERS = 50_000_000
_AUTHORITY_ADVICE = (
    "Its certificate is not trusted. If a private authority signed it, set SSL_CERT_FILE to a PEM file "
    "that holds that authority's certificate after the public ones."
)
_NAME_ADVICE = "Its certificate is for another host. Use that name in the URL."
_In = TypeVar("_In")
_Out = TypeVar("_Out")


class NoReplyError(RunError):
    """The server cannot be reached, or its reply broke off."""

    def __init__(self, url: str, reason: str, advice: str = "Check the URL, and that the server is up.") -> None:
        super().__init__(f"{url} does not answer ({reason}). {advice}")
        self.reason = reason


@dataclass(frozen=True)
class Reply:
    url: str
    status: int
    content_type: str
    location: str = ""
    """Where a redirect points. None is followed, so that the key goes nowhere else."""
    text: str = ""

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def json(self) -> Json:
        """Empty unless the request succeeded and the body is an object."""
        return _parse(self.text) if self.ok else {}


class StreamedAnswer(NamedTuple):
    """A streamed chat completion, put together."""

    reply: Reply
    text: str
    """Without the model's reasoning, if the server keeps that apart."""
    chunks: int
    """Those that held text of any kind."""
    tokens: int | None
    """The length by the server's own count."""
    finish_reason: str | None
    error: str | None
    """The body of a refusal, or an error event in the stream."""
    model: str | None = None
    """The name under which the server answered."""
    reasoning_tokens: int | None = None


class Transport(Protocol):
    def open(
        self, method: str, path: str, body: Json | None, seconds: float
    ) -> AbstractContextManager[tuple[Reply, Iterable[str]]]:
        """Sends one request. Gives the reply without its text, and the text's lines. Raises NoReplyError."""


@dataclass(frozen=True)
class HttpTransport:
    """Straight to a URL, on a new connection each time. Like AIPerf, it uses the system's certificates and no proxy."""

    url: str
    api_key: ApiKey | None = None
    api_path: str = V1
    """It takes the place of `/v1` in a request's path."""
    query: Query | None = None

    @contextmanager
    def open(self, method: str, path: str, body: Json | None, seconds: float) -> Iterator[tuple[Reply, Iterable[str]]]:
        deadline = time.monotonic() + seconds
        with self._connection(seconds) as connection, self._send(connection, method, path, body) as response:
            location = self._hide_secrets(response.headers.get("Location", ""))
            reply = Reply(self._address(path), response.status, response.headers.get_content_type(), location)
            yield reply, (self._hide_secrets(line, failed=not reply.ok) for line in self._lines(response, deadline))

    def keeps_alive(self, streamed_request: Json) -> bool:
        """Whether a connection that has carried this chat completion takes another request."""
        with self._connection(POST_SECONDS) as connection:
            self._send(connection, "POST", CHAT, streamed_request).read()
            if connection.sock:  # It is closed if the server said that it would hang up.
                connection.sock.settimeout(_CONNECT_SECONDS)
                with suppress(OSError, HTTPException), self._send(connection, "GET", MODELS, None):
                    return True
        return False

    @contextmanager
    def _connection(self, seconds: float) -> Iterator[HTTPConnection]:
        url = urlsplit(self.url)
        create = partial(HTTPSConnection, context=_tls()) if url.scheme == "https" else HTTPConnection
        try:
            with closing(create(url.netloc, timeout=min(seconds, _CONNECT_SECONDS))) as connection:
                connection.connect()
                connection.sock.settimeout(seconds)
                yield connection
        except (OSError, HTTPException, UnicodeError) as error:
            raise self._explain(error) from None

    def _send(self, connection: HTTPConnection, method: str, path: str, body: Json | None) -> HTTPResponse:
        headers = {"User-Agent": "dynorig", "Content-Type": "application/json"}
        if self.api_key:
            headers |= self.api_key.headers
        target = urlsplit(self._address(path)).path + (f"?{self.query.value.get_secret_value()}" if self.query else "")
        connection.request(method, target, None if body is None else json.dumps(body), headers)
        return connection.getresponse()

    def _address(self, path: str) -> str:
        """Without the query, so that it can be shown."""
        return self.url + (self.api_path + path.removeprefix(V1) if path.startswith(f"{V1}/") else path)

    def _lines(self, response: HTTPResponse, deadline: float) -> Iterator[str]:
        text, room = io.TextIOWrapper(response, encoding="utf-8", errors="replace", newline=""), _REPLY_CHARACTERS
        while line := text.readline(room + 1):
            if (room := room - len(line)) < 0:
                raise HTTPException(f"the reply has over {_REPLY_CHARACTERS:,} characters")
            if time.monotonic() > deadline:
                raise TimeoutError("timed out")
            yield line
        if response.length:
            raise IncompleteRead(b"", response.length)

    def _hide_secrets(self, text: str, *, failed: bool = True) -> str:
        """Some servers quote the key or the URL in an error."""
        text = self.api_key.hide(text, failed=failed) if self.api_key else text
        return self.query.hide(text, failed=failed) if self.query else text

    def _explain(self, error: Exception) -> NoReplyError:
        reason = printable(self._hide_secrets(str(error))).strip()[:200] or type(error).__name__
        scheme, _, address = self.url.partition("://")
        if isinstance(error, ssl.SSLCertVerificationError):
            return NoReplyError(self.url, reason, _NAME_ADVICE if "mismatch" in reason else _AUTHORITY_ADVICE)
        # A server that speaks the other scheme accepts the connection, and then fails in one of these ways.
        if re.search(r"WRONG_VERSION_NUMBER|record layer failure|handshake operation timed out", reason):
            return NoReplyError(self.url, reason, f"The server does not seem to use TLS. Try http://{address}.")
        if scheme == "http" and isinstance(error, ConnectionResetError | BrokenPipeError | HTTPException):
            return NoReplyError(self.url, reason, f"Check the server's log. If it uses TLS, try https://{address}.")
        return NoReplyError(self.url, reason)


@dataclass(frozen=True)
class ServerClient:
    """`get`, `post` and `stream_chat` raise NoReplyError. A reply of any status is returned."""

    transport: Transport
    get_seconds: float = 10
    post_seconds: float = POST_SECONDS

    @classmethod
    def of(cls, endpoint: Endpoint, **timeouts: float) -> "ServerClient":
        return cls(HttpTransport(endpoint.url, endpoint.api_key, endpoint.api_path, endpoint.query), **timeouts)

    def get(self, path: str) -> Reply:
        with self.transport.open("GET", path, None, self.get_seconds) as (reply, lines):
            return replace(reply, text="".join(lines))

    def post(self, path: str, body: Json) -> Reply:
        with self.transport.open("POST", path, body, self.post_seconds) as (reply, lines):
            return replace(reply, text="".join(lines))

    def read(self, path: str) -> Json:
        """Empty while the server does not answer with a JSON object."""
        try:
            return self.get(path).json
        except NoReplyError:
            return {}

    def stream_chat(self, body: Json, *, max_chunks: int | None = None) -> StreamedAnswer:
        """Hangs up after `max_chunks`, for a server that may ignore the limit on an answer's length."""
        received, text, chunks, tokens, finish_reason, error = [], "", 0, None, None, None
        model = reasoning = None
        with self.transport.open("POST", CHAT, body | {"stream": True}, self.post_seconds) as (reply, lines):
            for line in lines:
                received.append(line)
                event = _parse(line.removeprefix("data:")) if line.startswith("data:") else {}
                for choice in objects(event, "choices"):
                    delta = _object(choice, "delta")
                    chunks += any(value for name, value in delta.items() if name != "role")
                    model = str(event["model"])[:200] if event.get("model") else model
                    text += str(delta.get("content") or "")
                    finish_reason = choice.get("finish_reason") or finish_reason
                usage = _object(event, "usage")
                tokens = usage.get("completion_tokens") or tokens
                reasoning = _object(usage, "completion_tokens_details").get("reasoning_tokens") or reasoning
                error = json.dumps(event) if event.get("error") else None
                if error or chunks == max_chunks:
                    break
        reply = replace(reply, text="".join(received))
        error = error if reply.ok else reply.text
        return StreamedAnswer(reply, text, chunks, tokens, finish_reason, error, model, reasoning)


def listed_models(models: Json) -> dict[str, Json]:
    """By name, the entries of a reply from `/v1/models`."""
    return {entry["id"]: entry for entry in objects(models, "data") if isinstance(entry.get("id"), str)}


def objects(body: object, key: str) -> list[Json]:
    """The objects in a body's list, whatever a server that is still starting has sent."""
    items = body.get(key) if isinstance(body, dict) else None
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def in_background(work: Callable[[], _Out]) -> Future[_Out]:
    """Uses a daemon thread, because an executor would make Ctrl-C wait for a server that hangs."""
    future: Future[_Out] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def concurrently(work: Callable[[_In], _Out], items: Iterable[_In]) -> list[_Out]:
    futures = [in_background(partial(work, item)) for item in items]
    return [future.result() for future in futures]


def _object(body: Json, key: str) -> Json:
    return found if isinstance(found := body.get(key), dict) else {}


def _parse(text: str) -> Json:
    with suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(text), dict):
            return found
    return {}


_tls = cache(ssl.create_default_context)
