"""Finds a server's model, the parts of the API that it has and its tokenizer, so that a mistake fails early."""

import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import httpx
from pydantic import SecretStr

from dynorig.tools.aiperf import generated_tokenizer
from dynorig_perf.client import (
    HEALTH,
    MODELS,
    HttpTransport,
    Json,
    NoReplyError,
    Reply,
    ServerClient,
    StreamedAnswer,
    listed_models,
)
from dynorig_perf.endpoint import V1, Abilities, ApiKey, Query
from dynorig_perf.errors import KEY_ADVICE, InputError, RunError
from dynorig_perf.events import Printer
from dynorig_perf.job.readiness import is_simulated
from dynorig_perf.records import server_message
from dynorig_perf.secrets import redact, remember
from dynorig_perf.specs import WorkloadSpec
from dynorig_perf.text import printable

_TRIAL_TOKENS = 12
_LONG_TRIAL_TOKENS = 512
_SHORT_PROMPT = "Reply with only the word OK."
_QUERY_SIGNS = "%&=+/?:@!$'()*,;"
_CONTEXT_KEYS = ("max_model_len", "context_window", "context_length", "max_context_length")
_FILES = ("tokenizer*", "config.json", "special_tokens_map.json", "vocab.*", "merges.txt", "*.model", "*.jinja")
_DOWNLOAD = "import sys, huggingface_hub as hub; print(hub.snapshot_download(sys.argv[1], allow_patterns=sys.argv[2:]))"
_GUESS_SECONDS = 15
_GENERIC_CONFIG = '{"tokenizer_class": "PreTrainedTokenizerFast"}'


@dataclass(frozen=True)
class Discovered:
    url: str
    api_path: str
    query: Query | None
    model: str
    repository: str
    """What the server loaded the model from, if it says; else the model's name."""
    context_length: int | None
    served_model: str | None
    """The name in its streams, which may be another than the one that it lists."""
    abilities: Abilities
    simulated: bool


class _RejectedError(InputError):
    """The server found fault with the request's body."""


def read_url(text: str, api_key: ApiKey | None = None) -> list[HttpTransport]:
    """The places where the URL may have its routes, the likeliest first."""
    address, _, parameters = text.strip().partition("#")[0].partition("?")
    if "@" in address:
        raise InputError("The URL has credentials. Remove them, and name a key with --api-key-env.")
    try:
        url = httpx.URL(address if "://" in address else f"http://{address}")
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise InputError(f"{redact(address)!r} is not a server's URL. Give one such as http://localhost:8000.")
    query = Query(value=SecretStr(quote(parameters, safe=_QUERY_SIGNS))) if parameters.strip("&") else None
    for parameter in query.parameters if query else ():
        remember(parameter)
    origin, path = f"{url.scheme}://{url.netloc.decode()}", url.raw_path.decode().rstrip("/")
    base = re.sub(r"(/models|(/chat)?/completions)$", "", path)
    if not path or base.endswith(V1):
        return [HttpTransport(origin + base.removesuffix(V1), api_key, V1, query)]
    as_written = HttpTransport(origin + base, api_key, "", query)
    below_v1 = HttpTransport(origin + path, api_key, V1, query)
    return [as_written, below_v1] if base != path or re.search(r"/v\d", path) else [below_v1, as_written]


def discover(
    url: str, model: str | None, api_key: ApiKey | None = None, workload: WorkloadSpec | None = None
) -> Discovered:
    """Asks the server with a few short requests. Raises InputError or RunError if it cannot be measured."""
    transport = _answering(read_url(url, api_key), model)
    client = ServerClient(transport)
    entry = _model_entry(client, model)
    abilities, trial = _abilities(client, entry["id"], forced=workload is None or workload.forces_length)
    # llama.cpp closes the connection after a stream without saying so, and a tunnel can pass that on late.
    keep_alive = transport.keeps_alive(_request(entry["id"], "Hello.") | {"stream": True, abilities.limit_field: 1})
    context = next((entry[name] for name in _CONTEXT_KEYS if entry.get(name)), None) or _llama_cpp_context(client)
    context = context if isinstance(context, int) and context > 0 else None
    if abilities.ignore_eos:
        length = min((workload and workload.output_tokens) or _LONG_TRIAL_TOKENS, _LONG_TRIAL_TOKENS)
        length = min(length, context // 2) if context else length
        obeys = not _ends_by_itself(client, entry["id"], abilities.limit_field, length)
        abilities = abilities.model_copy(update={"ignore_eos": obeys})
    return Discovered(
        url=transport.url,
        api_path=transport.api_path,
        query=transport.query,
        model=entry["id"],
        repository=str(entry.get("root") or entry["id"]),
        context_length=context,
        served_model=trial.model,
        abilities=abilities.model_copy(update={"keep_alive": keep_alive}),
        simulated=is_simulated(client.read(HEALTH)),
    )


def chosen_tokenizer(name: str, aiperf: Path) -> Path:
    """The folder of the tokenizer that `--tokenizer` names."""
    path = Path(name).expanduser().absolute()
    if path.exists():
        return _require_tokenizer(path if path.is_dir() else path.parent, name)
    return _download(name, aiperf, (*_FILES, "*.py"), None)


def models_tokenizer(repository: str, aiperf: Path) -> Path | None:
    """The folder of the served model's tokenizer, if Hugging Face or its local cache has one under that name."""
    if re.fullmatch(r"[\w.-]+/[\w.-]+", repository):
        try:
            folder = _download(repository, aiperf, _FILES, _GUESS_SECONDS)
        except (InputError, subprocess.TimeoutExpired):
            return None
        config = folder / "tokenizer_config.json"
        needs_code = config.is_file() and b'"auto_map"' in config.read_bytes()
        return None if needs_code else folder
    return None


def generic_tokenizer(aiperf: Path, folder: Path, progress: Printer) -> Path:
    """Creates `folder` with a tokenizer that belongs to no model."""
    folder.mkdir()
    (folder / "tokenizer.json").symlink_to(generated_tokenizer(aiperf, progress, 16_384) / "tokenizer.json")
    (folder / "tokenizer_config.json").write_text(_GENERIC_CONFIG)
    return folder


def _answering(places: list[HttpTransport], model: str | None) -> HttpTransport:
    """The place that lists models, or else the one that chats. Failing both, the first gives the error."""
    if len(places) == 1:
        return places[0]
    for place in places:
        if listed_models(ServerClient(place).get(MODELS).json):
            return place
    if model:
        for place in places:
            if ServerClient(place).stream_chat(_request(model, _SHORT_PROMPT), max_chunks=1).chunks:
                return place
    return places[0]


def _model_entry(client: ServerClient, model: str | None) -> Json:
    reply = client.get(MODELS)
    if not reply.ok and not (model and reply.status in (404, 405)):
        raise _failure(reply)
    entries = listed_models(reply.json)
    names = _excerpt(", ".join(entries))
    if not model and len(entries) == 1:
        return next(iter(entries.values()))
    if not model and entries:
        raise InputError(f"The server has {len(entries)} models: {names}. Choose one with --model.")
    if not model:
        message = f"{reply.url} lists no model: {_message(reply.text)}"
        raise InputError(f"{message} Check the URL, wait until the model has loaded, or pass --model.")
    if entries and model not in entries:
        said = ""
        try:
            _try(client, model, {"max_tokens": 1})  # llama.cpp answers under any name, so success proves nothing.
        except (InputError, RunError) as error:
            said = f"{error} "
        raise InputError(f"{said}The server does not list {model}. Pass --model with one of: {names}.")
    return entries.get(model, {"id": model})


def _abilities(client: ServerClient, model: str, *, forced: bool) -> tuple[Abilities, StreamedAnswer]:
    """Some servers reject a field that they do not know, and others ignore it. Both show in a short answer."""
    usage: Json = {"stream_options": {"include_usage": True}}
    rejection = None
    for extras in [{"ignore_eos": True, **usage}] * forced + [usage, {}]:
        for limit in ("max_completion_tokens", "max_tokens"):
            try:
                trial = _try(client, model, extras | {limit: _TRIAL_TOKENS})
            except _RejectedError as error:
                rejection = error
                continue
            length = max(trial.tokens or 0, trial.chunks)
            was_cut = length >= _TRIAL_TOKENS or trial.finish_reason == "length"
            obeys = "ignore_eos" in extras and was_cut
            if limit == "max_completion_tokens" and not obeys:
                # The answer was too short to show whether the limit holds.
                trial = _try(client, model, extras | {limit: _TRIAL_TOKENS}, "Count from 1 to 100.")
                length = max(trial.tokens or 0, trial.chunks)
            if length <= _TRIAL_TOKENS + 2 or limit == "max_tokens":
                modern = limit == "max_completion_tokens"
                return Abilities(usage=trial.tokens is not None, ignore_eos=obeys, max_completion_tokens=modern), trial
    raise rejection or RunError("The server ignores the limit on an answer's length.")


def _ends_by_itself(client: ServerClient, model: str, limit: str, length: int) -> bool:
    """Whether an answer ends early in spite of `ignore_eos`. A model that thinks first fills a short trial anyway."""
    request = _request(model, _SHORT_PROMPT)
    with suppress(NoReplyError):  # The points will show what is wrong.
        if length > _TRIAL_TOKENS and client.stream_chat(request | {limit: _TRIAL_TOKENS}).finish_reason != "stop":
            answer = client.stream_chat(request | {limit: length, "ignore_eos": True}, max_chunks=length)
            return answer.finish_reason == "stop" and max(answer.tokens or 0, answer.chunks) < length
    return False


def _request(model: str, prompt: str) -> Json:
    return {"model": model, "messages": [{"role": "user", "content": prompt}]}


def _try(client: ServerClient, model: str, fields: Json, prompt: str = _SHORT_PROMPT) -> StreamedAnswer:
    answer = client.stream_chat(_request(model, prompt) | fields, max_chunks=2 * _TRIAL_TOKENS + 1)
    if not answer.reply.ok:
        raise _failure(answer.reply)
    if answer.error:
        raise _RejectedError(f"{answer.reply.url} answered with an error: {_message(answer.error)}")
    if not answer.chunks and not answer.tokens:
        raise RunError(
            f"{answer.reply.url} did not stream a chat completion. It answered: {_message(answer.reply.text)}"
        )
    return answer


def _failure(reply: Reply) -> Exception:
    text = f"{reply.url} answered HTTP {reply.status}: {_message(reply.text)}"
    if reply.status in (401, 403):
        return InputError(f"{text} {KEY_ADVICE}")
    if 300 <= reply.status < 400:
        return InputError(f"{text} Use the URL that it redirects to: {_excerpt(reply.location)}")
    if reply.status in (400, 422):
        return _RejectedError(text)
    if reply.status == 404:
        return InputError(f"{text} Check the URL and the model's name.")
    return RunError(f"{text} Check the server's log, or wait until it is ready.")


def _message(body: str) -> str:
    return f"{_excerpt(server_message(body)).rstrip('.') or '(nothing)'}."


def _excerpt(text: str) -> str:
    return printable(" ".join(redact(text).split()))[:400]


def _llama_cpp_context(client: ServerClient) -> object:
    settings = client.read("/props").get("default_generation_settings")
    return settings.get("n_ctx") if isinstance(settings, dict) else None


def _download(repository: str, aiperf: Path, files: tuple[str, ...], seconds: float | None) -> Path:
    command = [str(aiperf / "bin/python"), "-I", "-c", _DOWNLOAD, repository, *files]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=seconds)
    if done.returncode:
        causes = re.findall(r"^[\w.]+Error: (.*)", done.stderr, re.MULTILINE) or [done.stderr[-300:]]
        raise InputError(
            f"--tokenizer: {repository} is not a folder, and Hugging Face does not give it ({redact(causes[-1])}). "
            "Check the name, and set HF_TOKEN for a gated model."
        )
    return _require_tokenizer(Path(done.stdout.splitlines()[-1]).absolute(), repository)


def _require_tokenizer(folder: Path, name: str) -> Path:
    if not any(folder.glob("tokenizer*")):
        raise InputError(f"--tokenizer: {name} has no tokenizer files. For a GGUF, name the model it was made from.")
    return folder
