"""Asks a server what it serves and which parts of the API it has, so that a mistake fails before AIPerf starts."""

import json
import os
import re
import ssl
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import httpx
from pydantic import SecretStr

from dynorig_perf.endpoint import Abilities
from dynorig_perf.errors import InputError, RunError, redact
from dynorig_perf.job.readiness import Json, is_simulated
from dynorig_perf.records import server_message

_TRIAL_TOKENS = 12
_CONTEXT_KEYS = ("max_model_len", "context_window", "context_length", "max_context_length")
_QUICK = httpx.Timeout(10, connect=5)
_FIRST_ANSWER = httpx.Timeout(120, connect=5)  # Some servers load the model on its first request.


@dataclass(frozen=True)
class Discovered:
    url: str
    model: str
    repository: str
    """What the server loaded the model from, if it says; else the model's name."""
    context_length: int | None
    abilities: Abilities
    simulated: bool
    api_key: SecretStr | None


class _Trial(NamedTuple):
    chunks: int
    counted: int | None
    """The answer's length by the server's own count."""
    finish_reason: str | None


class _RejectedError(InputError):
    """The server found fault with the request's body."""


def base_url(text: str) -> str:
    """The URL without `/v1` and what follows it."""
    text = text.strip()
    if "@" in text or "?" in text:
        raise InputError("The URL has credentials or a query. Remove them, and put the key in OPENAI_API_KEY.")
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise InputError(f"{redact(text)!r} is not a server's URL. Give one such as http://localhost:8000.")
    path = re.sub(r"(/v1(/models|(/chat)?/completions)?)?/*$", "", url.raw_path.decode())
    return f"{url.scheme}://{url.netloc.decode()}{path}"


def discover(url: str, model: str | None) -> Discovered:
    key = os.environ.get("OPENAI_API_KEY", "").strip()
    if not re.fullmatch(r"[!-~]*", key):
        raise InputError("OPENAI_API_KEY holds a space or a character that is not ASCII. Set it to the key alone.")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    # Like AIPerf, this uses the system's certificates and no proxy.
    connect = partial(httpx.Client, base_url=url, headers=headers, verify=ssl.create_default_context(), trust_env=False)
    with connect(limits=httpx.Limits(max_keepalive_connections=0)) as client, connect() as reusing:
        try:
            entry = _model_entry(client, model)
            abilities = _abilities(client, entry["id"])
            abilities = abilities.model_copy(update={"keep_alive": _keeps_alive(reusing, entry["id"], abilities)})
        except httpx.TransportError as error:
            reason = redact(str(error)) or type(error).__name__
            raise RunError(f"{url} does not answer ({reason}). {_next_step(url, error)}") from None
        context = next((entry[name] for name in _CONTEXT_KEYS if entry.get(name)), None) or _llama_cpp_context(client)
        return Discovered(
            url=url,
            model=entry["id"],
            repository=str(entry.get("root") or entry["id"]),
            context_length=context if isinstance(context, int) and context > 0 else None,
            abilities=abilities,
            simulated=is_simulated(_optional(client, "/health")),
            api_key=SecretStr(key) if key else None,
        )


def _model_entry(client: httpx.Client, model: str | None) -> Json:
    response = client.get("/v1/models", timeout=_QUICK)
    if not response.is_success and not (model and response.status_code in (404, 405)):
        raise _failure(response)
    listed = _json(response.text).get("data")
    entries = {
        entry["id"]: entry
        for entry in (listed if isinstance(listed, list) else [])
        if isinstance(entry, dict) and isinstance(entry.get("id"), str)
    }
    names = _printable(", ".join(entries))
    if not model and len(entries) == 1:
        return next(iter(entries.values()))
    if not model and entries:
        raise InputError(f"The server has {len(entries)} models: {names}. Choose one with --model.")
    if not model:
        message = f"{response.url} lists no model: {_message(response.text)}"
        raise InputError(f"{message} Check the URL, wait until the model has loaded, or pass --model.")
    if entries and model not in entries:
        said = ""
        try:
            _try(client, model, {"max_tokens": 1})  # llama.cpp answers under any name, so success proves nothing.
        except (InputError, RunError) as error:
            said = f"{error} "
        raise InputError(f"{said}The server does not list {model}. Pass --model with one of: {names}.")
    return entries.get(model, {"id": model})


def _abilities(client: httpx.Client, model: str) -> Abilities:
    """Some servers reject a field that they do not know, and others ignore it. Both show in a short answer."""
    usage: Json = {"stream_options": {"include_usage": True}}
    rejection = None
    for extras in ({"ignore_eos": True, **usage}, usage, {}):
        for limit in ("max_completion_tokens", "max_tokens"):
            try:
                trial = _try(client, model, extras | {limit: _TRIAL_TOKENS})
            except _RejectedError as error:
                rejection = error
                continue
            length = trial.counted or trial.chunks
            was_cut = length >= _TRIAL_TOKENS or trial.finish_reason == "length"
            forced = "ignore_eos" in extras and was_cut
            if limit == "max_completion_tokens" and not forced:
                # The answer was too short to show whether the limit holds.
                trial = _try(client, model, extras | {limit: _TRIAL_TOKENS}, "Count from 1 to 100.")
                length = trial.counted or trial.chunks
            if length <= _TRIAL_TOKENS + 2 or limit == "max_tokens":
                modern = limit == "max_completion_tokens"
                return Abilities(usage=trial.counted is not None, ignore_eos=forced, max_completion_tokens=modern)
    raise rejection or RunError("The server ignores the limit on an answer's length.")


def _keeps_alive(client: httpx.Client, model: str, abilities: Abilities) -> bool:
    """llama.cpp closes the connection after a stream without saying so, and a tunnel can pass that on late."""
    limit = "max_completion_tokens" if abilities.max_completion_tokens else "max_tokens"
    body = {"model": model, "messages": [{"role": "user", "content": "Hello."}], "stream": True, limit: 1}
    first = client.post("/v1/chat/completions", json=body, timeout=_FIRST_ANSWER)
    try:
        second = client.get("/v1/models", timeout=_QUICK)
    except httpx.TransportError:
        return False
    return second.extensions["network_stream"] is first.extensions["network_stream"]


def _try(client: httpx.Client, model: str, fields: Json, prompt: str = "Reply with only the word OK.") -> _Trial:
    body = {"model": model, "messages": [{"role": "user", "content": prompt}], "stream": True, **fields}
    chunks, counted, finish_reason, other = 0, None, None, ""
    with client.stream("POST", "/v1/chat/completions", json=body, timeout=_FIRST_ANSWER) as response:
        if not response.is_success:
            response.read()
            raise _failure(response)
        for line in response.iter_lines():
            event = _json(line.removeprefix("data:")) if line.startswith("data:") else {}
            if event.get("error"):
                raise _RejectedError(f"{response.url} answered with an error: {_message(json.dumps(event))}")
            other = (other + line)[:1000]
            for choice in event.get("choices") or []:
                chunks += any(value for name, value in (choice.get("delta") or {}).items() if name != "role")
                finish_reason = choice.get("finish_reason") or finish_reason
            counted = (event.get("usage") or {}).get("completion_tokens") or counted
            if chunks > 2 * _TRIAL_TOKENS:
                return _Trial(chunks, None, None)
    if not chunks and not counted:
        raise RunError(f"{response.url} did not stream a chat completion. It answered: {_message(other)}")
    return _Trial(chunks, counted, finish_reason)


def _next_step(url: str, error: httpx.TransportError) -> str:
    """A server that speaks the other scheme accepts the connection, and then fails in one of these ways."""
    scheme, _, address = url.partition("://")
    if re.search(r"WRONG_VERSION_NUMBER|record layer failure|handshake operation timed out", str(error)):
        return f"The server does not seem to use TLS. Try http://{address}."
    if scheme == "http" and isinstance(error, httpx.ReadError | httpx.RemoteProtocolError):
        return f"Check the server's log. If it uses TLS, try https://{address}."
    return "Check the URL, and that the server is up."


def _failure(response: httpx.Response) -> Exception:
    status = response.status_code
    text = f"{response.url} answered HTTP {status}: {_message(response.text)}"
    if status in (401, 403):
        has_key = "Authorization" in response.request.headers
        return InputError(f"{text} {'Check' if has_key else 'Set'} OPENAI_API_KEY.")
    if response.is_redirect:
        return InputError(
            f"{text} Use the URL that it redirects to: {_printable(response.headers.get('location', ''))}"
        )
    if status in (400, 422):
        return _RejectedError(text)
    if status == 404:
        return InputError(f"{text} Check the URL and the model's name.")
    return RunError(f"{text} Check the server's log, or wait until it is ready.")


def _message(body: str) -> str:
    return f"{_printable(server_message(body)).rstrip('.') or '(nothing)'}."


def _printable(text: str) -> str:
    return "".join(filter(str.isprintable, " ".join(redact(text).split())))[:400]


def _llama_cpp_context(client: httpx.Client) -> object:
    settings = _optional(client, "/props").get("default_generation_settings")
    return settings.get("n_ctx") if isinstance(settings, dict) else None


def _optional(client: httpx.Client, path: str) -> Json:
    with suppress(httpx.HTTPError):
        return _json(client.get(path, timeout=3).text)
    return {}


def _json(text: str) -> Json:
    with suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(text), dict):
            return found
    return {}
