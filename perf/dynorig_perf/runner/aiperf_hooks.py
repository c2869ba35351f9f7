"""Runs AIPerf's own command line, paused between preparing its prompts and sending the first one.

This file runs as a script in AIPerf's environment, so of dynorig it loads only `secrets.py`, by its path. It exchanges
signals with the point runner through files in the folder that `DYNORIG_SIGNALS` names. The hooks replace private
methods of AIPerf 0.11.0. Each hook that does not find its method is reported in `missed-hooks`.
"""

import asyncio
import base64
import functools
import gc
import io
import json
import logging
import os
import random
import re
import runpy
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

SIGNALS_VARIABLE = "DYNORIG_SIGNALS"
API_KEY_VARIABLE = "DYNORIG_API_KEY"
"""A JSON list of an `ApiKey`'s `headers`, `pattern` and `is_short`."""
QUERY_VARIABLE = "DYNORIG_QUERY"
"""A JSON list of a `Query`'s `value` and `pattern`."""
BLOCK_TOKENS_VARIABLE = "DYNORIG_BLOCK_TOKENS"
CHATS_VARIABLE = "DYNORIG_CHATS"
"""The run's own copy of a chat file, whose images are still to be tagged."""
PREPARED = "prepared"
GO = "go"
STARTED = "started"
ENDED = "ended"
"""The last request has ended. AIPerf still has to compute and write its results."""
MISSED_HOOKS = "missed-hooks"
_CACHED_TOKENIZER = "dynorig/tokenizer"
"""What AIPerf calls the tokenizer in the cache that `_as_hub_cache` makes."""

_POLL_SECONDS = 0.02
_CORPUS_WAIT_SECONDS = 10
_COMMIT = "0" * 40
_TAG_PIXELS = 8
"""The side of a JPEG block. A smaller change may be lost when the image is encoded or scaled."""
_SMALLEST_TOKEN = re.compile(r" ?[A-Za-z]{1,4}| ?\S|\s")
"""Tokenizers make no more tokens of a text than it has of these."""
_ONE_WORD = re.compile(r" [A-Za-z]\w*|[A-Za-z]\w* ")
_TWO_WORDS = re.compile(r"\S\s+\S")


def main() -> None:
    signals = _signals()
    threading.Thread(target=_exit_with_parent, args=[os.getppid()], daemon=True).start()
    _cache_tokenizer_folder()
    if chats := os.environ.get(CHATS_VARIABLE):
        tag_images(Path(chats), int(_argument("--random-seed")))
    # Imports make many objects and no garbage. Frozen, they cost the forked services no collection and no copy.
    gc.disable()
    missed = install_hooks()
    gc.freeze()
    gc.enable()
    (signals / MISSED_HOOKS).write_text("".join(f"{warning}\n" for warning in missed.values()))
    if _pause_before_first_request in missed:
        (signals / PREPARED).touch()
        while not (signals / GO).exists():
            time.sleep(_POLL_SECONDS)
        (signals / STARTED).touch()
    sys.argv[0] = "aiperf"
    sys.exit(import_module("aiperf.cli").app(sys.argv[1:]))


def _as_hub_cache(tokenizer: Path, cache: Path) -> Path:
    """Makes a Hugging Face cache that holds the folder, because offline AIPerf loads a tokenizer from nothing else."""
    repository = cache / f"models--{_CACHED_TOKENIZER.replace('/', '--')}"
    for part in ("refs", "snapshots"):
        (repository / part).mkdir(parents=True)
    (repository / "refs/main").write_text(_COMMIT)
    (repository / "snapshots" / _COMMIT).symlink_to(tokenizer)
    return cache


def tag_images(chats: Path, seed: int) -> None:
    """Changes each inline image alike, so that the server's caches know none from another run.

    Engines find an image by its pixels or its `uuid`. This runs here because AIPerf's environment has Pillow.
    """
    tagged = functools.lru_cache(64)(functools.partial(_tagged_image, seed=seed))  # Each turn repeats the images.
    draft = chats.with_suffix(".tagged")
    with chats.open() as lines, draft.open("w") as copy:
        for row in map(json.loads, lines):
            for part in (part for message in row["messages"] for part in _objects(message["content"])):
                image = _object(part, "image_url")
                if str(image.get("url")).startswith("data:"):
                    image["url"] = tagged(image["url"])
                    part.pop("uuid", None)
            print(json.dumps(row), file=copy)
    draft.replace(chats)


def _tagged_image(url: str, seed: int) -> str:
    """The data URL with a small square of noise, in the centre because some models crop the edges."""
    pillow, encoded = import_module("PIL.Image"), io.BytesIO()
    header, _, data = url.partition(",")
    try:
        image = pillow.open(io.BytesIO(base64.b64decode(data)))
        noise = random.Random(seed).randbytes(4 * _TAG_PIXELS**2)
        corner = tuple(side // 2 // _TAG_PIXELS * _TAG_PIXELS for side in image.size)
        image.paste(pillow.frombytes(image.mode, (_TAG_PIXELS, _TAG_PIXELS), noise), corner)
        image.save(encoded, image.format, **({"quality": "keep"} if image.format == "JPEG" else {}))
    except Exception:  # Each decoder has its own errors. The server will say what is wrong with the image.
        return url
    return f"{header},{base64.b64encode(encoded.getvalue()).decode()}"


def _cache_tokenizer_folder() -> None:
    """Puts a tokenizer folder in a cache. Must precede AIPerf's import, which reads the cache's location."""
    place = sys.argv.index("--tokenizer") + 1 if "--tokenizer" in sys.argv else None
    if place and (folder := Path(sys.argv[place])).is_absolute():
        os.environ["HF_HUB_CACHE"] = str(_as_hub_cache(folder, Path(tempfile.mkdtemp())))
        sys.argv[place] = _CACHED_TOKENIZER


def _exit_with_parent(parent: int) -> None:
    """A runner that is killed cannot stop its AIPerf, which would go on loading the server."""
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)


def install_hooks() -> dict[Callable[[], None], str]:
    """Returns a warning for each hook that could not be installed."""
    effects = {
        _guard_requests: "it sends no API key or query, and follows redirects",  # First, so no other hook sees them.
        _guard_errors: "a credential that the server quotes in an error stays in its files",
        _pause_before_first_request: "it prepares its prompts while the GPUs wait",
        _signal_last_request: "the GPUs are held until each export is written",
        _describe_requests: "an aborted answer or a truncated prompt may count as complete",
        _keep_names_whole: "it splits a model's name or a URL at each comma",
        _read_prompts_in_turn: "its threads may garble a prompt and hang",
        _sleep_while_slots_are_full: "it keeps a CPU core busy while it waits for answers",
        _skip_inputs_file: "it spends time writing every prompt to disk",
        _share_corpus: "it takes longer to prepare each point",
        _start_with_own_token: "a few generated prompts may be in the cache from an earlier point",
    }
    if BLOCK_TOKENS_VARIABLE in os.environ:
        effects[_set_block_size] = "it rejects a trace whose blocks do not have 512 tokens"
    missed = {}
    for hook, effect in effects.items():
        try:
            hook()
        except (ImportError, AttributeError) as error:
            missed[hook] = f"A hook for AIPerf 0.11.0 does not fit this AIPerf ({error}), so {effect}."
    return missed


def _signals() -> Path:
    return Path(os.environ[SIGNALS_VARIABLE])


def _guard_requests() -> None:
    """Follows no redirect, adds the API key and the query to each request, and removes them from the reply.

    AIPerf itself is never told either, so none of its files can hold them, however the run ends.
    """
    client = import_module("aiperf.transports.aiohttp_client").AioHttpClient
    send = client._request
    key_headers, pattern, is_short = json.loads(os.environ.get(API_KEY_VARIABLE, '[{}, "", false]'))
    query, query_pattern = json.loads(os.environ.get(QUERY_VARIABLE, '["", ""]'))
    hide_key = functools.partial(re.compile(pattern).sub, "[key]")
    hide_query = functools.partial(re.compile(query_pattern).sub, "[query]")

    async def send_guarded(self: Any, method: str, url: str, headers: dict[str, str], **options: Any) -> Any:
        # aiohttp would quote a plain string anew, which breaks a signed query.
        target = import_module("yarl").URL(f"{url}?{query}", encoded=True) if query else url
        record = await send(self, method, target, headers | key_headers, allow_redirects=False, **options)
        if key_headers or query:
            record.trace_data.request_headers = record.trace_data.response_headers = None
        if key_headers:
            _hide_in_record(record, hide_key, only_errors=is_short)
        if query:
            _hide_in_record(record, hide_query, only_errors=True)
        return record

    client._request = send_guarded
    if key_headers:
        _hide_in_log(hide_key)
    if query:
        _hide_in_log(hide_query)


def _guard_errors() -> None:
    """Hides credentials in the server's errors before AIPerf reads them, because a worker may quote its own."""
    client = import_module("aiperf.transports.aiohttp_client").AioHttpClient
    send = client._request
    hide = runpy.run_path(str(Path(__file__).parents[1] / "secrets.py"))["redact_error"]

    async def send_guarded(self: Any, *arguments: Any, **options: Any) -> Any:
        record = await send(self, *arguments, **options)
        _hide_in_record(record, hide, only_errors=True)
        return record

    client._request = send_guarded
    _hide_in_log(hide)


def _hide_in_record(record: Any, hide: Callable[[str], str], *, only_errors: bool) -> None:
    texts = [(record.error, name) for name in ("type", "message", "cause")]
    for response in record.responses:
        texts += [(packet, "value") for packet in getattr(response, "packets", ())] or [(response, "text")]
    for owner, name in texts:
        if (text := getattr(owner, name, None)) and (record.error or not only_errors or '"error"' in text):
            setattr(owner, name, hide(text))


def _hide_in_log(hide: Callable[[str], str]) -> None:
    """AIPerf logs a request's exception, with the server's words, before it returns the record."""
    create = logging.getLogRecordFactory()

    def create_hidden(*arguments: Any, **options: Any) -> logging.LogRecord:
        entry = create(*arguments, **options)
        if entry.levelno >= logging.WARNING:
            entry.msg, entry.args = hide(entry.getMessage()), ()
        return entry

    logging.setLogRecordFactory(create_hidden)


def _pause_before_first_request() -> None:
    controller = import_module("aiperf.controller.system_controller").SystemController
    start = controller._start_profiling_all_services

    async def start_when_told(self: Any) -> None:
        (_signals() / PREPARED).touch()
        while not (_signals() / GO).exists():
            await asyncio.sleep(_POLL_SECONDS)
        (_signals() / STARTED).touch()
        await start(self)

    controller._start_profiling_all_services = start_when_told


def _signal_last_request() -> None:
    controller = import_module("aiperf.controller.system_controller").SystemController
    complete = controller._process_credits_complete_message

    @functools.wraps(complete)  # Copies the attributes that subscribe it to its message.
    async def signal_and_complete(self: Any, message: Any) -> None:
        (_signals() / ENDED).touch()
        await complete(self, message)

    controller._process_credits_complete_message = signal_and_complete


def _describe_requests() -> None:
    """Adds to each record, as `metadata.dynorig`, the evidence that AIPerf drops."""
    parser = import_module("aiperf.records.inference_result_parser").InferenceResultParser
    processor = import_module("aiperf.records.record_processor_service").RecordProcessor
    parse, create_metadata = parser.parse_request_record, processor._create_metric_record_metadata

    async def describe_and_parse(self: Any, record: Any) -> Any:
        events = (((each.perf_ns - record.start_perf_ns) / 1e6, each.get_json()) for each in record.responses)
        record.dynorig = describe_prompt(json.loads(record.request_info.payload_bytes or "{}")) | describe_stream(
            events
        )
        return await parse(self, record)

    def create_with_description(self: Any, record: Any, *others: Any) -> Any:
        metadata = create_metadata(self, record, *others)
        metadata.dynorig = record.dynorig
        return metadata

    parser.parse_request_record = describe_and_parse
    processor._create_metric_record_metadata = create_with_description


def describe_prompt(body: dict[str, Any]) -> dict[str, Any]:
    """The sizes of what was sent, without its text."""
    size, fewest, only_text = len(json.dumps(body["tools"])) if body.get("tools") else 0, 0.0, True
    for message in _objects(body.get("messages")):
        content = message.get("content") or ""
        parts = [content] if isinstance(content, str) else [part.get("text") for part in _objects(content)]
        text = " ".join(part for part in parts if isinstance(part, str))
        only_text &= None not in parts
        size += len(text.encode(errors="replace")) + len(str(message.get("tool_calls") or ""))
        if message.get("role") != "assistant":  # Templates drop the reasoning of earlier answers.
            unspaced = len(text) - len(text.encode("ascii", "ignore"))
            fewest += max(0.9 * min(len(text.split()), len(text) / 4), unspaced / 8)
    return {
        "asked_tokens": body.get("max_completion_tokens") or body.get("max_tokens"),
        "prompt_bytes": size if only_text else None,
        "fewest_prompt_tokens": int(fewest),
    }


def describe_stream(events: Iterable[tuple[float, Any]]) -> dict[str, Any]:
    """How a stream ended and what its chunks held, from each event's time in ms and its JSON. It keeps no answer."""
    found: dict[str, Any] = {"finish_reason": None, "reasoning": False}
    usage: dict[str, Any] = {}
    texts, empty_ms, models = [], [], {}
    for place, (at, event) in enumerate(events):
        if not isinstance(event, dict):
            continue
        if event.get("error") or event.get("object") == "error":
            found.setdefault("error", json.dumps(event)[:4000])
            continue
        usage = _object(event, "usage") or usage
        for choice in _objects(event.get("choices"))[:1]:
            delta = _object(choice, "delta")
            calls = [_object(call, "function") for call in _objects(delta.get("tool_calls"))]
            parts = [delta.get("reasoning_content") or delta.get("reasoning"), delta.get("content")]
            found["reasoning"] |= bool(parts[0])
            parts += [call.get(key) for call in calls for key in ("name", "arguments")]
            if text := "".join(str(part) for part in parts if part):
                texts.append(text)
                models[str(event.get("model") or "")[:200]] = True
            elif not choice.get("finish_reason") and not found["finish_reason"] and (place or "role" not in delta):
                empty_ms.append(round(at, 3))
            if choice.get("finish_reason") and found["finish_reason"] in (None, "stop", "length"):
                found["finish_reason"] = str(choice["finish_reason"])[:40]
                found.setdefault("finish_ms", at)
    if usage and not texts:
        counts = {f"usage_{name}": usage.get(name) for name in ("prompt_tokens", "completion_tokens", "total_tokens")}
        counts["usage_reasoning_tokens"] = _object(usage, "completion_tokens_details").get("reasoning_tokens")
        counts["usage_prompt_cache_read_tokens"] = _object(usage, "prompt_tokens_details").get("cached_tokens")
        found["usage"] = {name: count for name, count in counts.items() if isinstance(count, int)}
    return found | {"models": [name for name in models if name], "sizes": _sizes(texts), "empty_ms": empty_ms}


def _sizes(texts: list[str]) -> list[int]:
    """The most tokens that each chunk can hold. Where chunks are single words and never two, each is one token."""
    words, phrases = sum(map(bool, map(_ONE_WORD.fullmatch, texts))), sum(map(bool, map(_TWO_WORDS.search, texts)))
    single = words * 2 > len(texts) and phrases * 50 < len(texts)
    return [
        1 if single and text.isascii() and not _TWO_WORDS.search(text) else len(_SMALLEST_TOKEN.findall(text))
        for text in texts
    ]


def _object(holder: dict[str, Any], key: str) -> dict[str, Any]:
    return found if isinstance(found := holder.get(key), dict) else {}


def _objects(items: object) -> list[dict[str, Any]]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _keep_names_whole() -> None:
    """AIPerf reads `--model` and `--url` as lists with commas, and would send each request to one of the parts."""
    resolver: Any = import_module("aiperf.config.flags.resolver")
    resolve = resolver.resolve_config

    def resolve_whole(flags: Any, *others: Any) -> Any:
        model, url = _argument("--model"), _argument("--url")
        return resolve(flags.model_copy(update={"model_names": [model], "urls": [url]}), *others)

    resolver.resolve_config = resolve_whole


def _argument(flag: str) -> str:
    """The value that follows `flag` on the command line, after a space or `=`."""
    if flag in sys.argv:
        return sys.argv[sys.argv.index(flag) + 1]
    return next(each.partition("=")[2] for each in sys.argv if each.startswith(f"{flag}="))


def _read_prompts_in_turn() -> None:
    """Its threads seek and read in one shared file. When two collide, a request is lost and AIPerf never exits."""
    client = import_module("aiperf.dataset.memory_map_utils").MemoryMapDatasetClient
    read, turn = client.get_conversation, threading.Lock()

    def read_in_turn(self: Any, conversation_id: str) -> Any:
        with turn:
            return read(self, conversation_id)

    client.get_conversation = read_in_turn


def _sleep_while_slots_are_full() -> None:
    """At a fixed concurrency it polls for a free slot without a pause, which takes a whole core from its workers.

    The pause delays a request's start by about a millisecond at most. It is in no request's latency.
    """
    issuer = import_module("aiperf.credit.issuer").CreditIssuer
    try_issue = issuer.try_issue_credit

    async def try_issue_or_sleep(self: Any, turn: Any) -> Any:
        if (issued := await try_issue(self, turn)) is None:
            await asyncio.sleep(0.001)
        return issued

    issuer.try_issue_credit = try_issue_or_sleep


def _skip_inputs_file() -> None:
    """`inputs.json` repeats every prompt: most of a gigabyte for the published trace."""
    manager = import_module("aiperf.dataset.dataset_manager").DatasetManager

    @functools.wraps(manager._generate_inputs_json_file)  # Fails if the method is gone.
    async def skip(self: Any) -> None:
        return

    manager._generate_inputs_json_file = skip


def _set_block_size() -> None:
    """AIPerf rejects `--isl-block-size` together with a file, and always reads a trace in blocks of 512."""
    loader = import_module("aiperf.dataset.loader.base_trace_loader").BaseTraceDatasetLoader
    create = loader.__init__

    def create_with_size(self: Any, **options: Any) -> None:
        create(self, **options | {"default_block_size": int(os.environ[BLOCK_TOKENS_VARIABLE])})

    loader.__init__ = create_with_size


def _share_corpus() -> None:
    """Every run of a benchmark would tokenize the same text with the same tokenizer, which is half of its start."""
    generator = import_module("aiperf.dataset.generator.prompt").PromptGenerator
    tokenize = generator._initialize_corpus

    def tokenize_once(self: Any) -> None:
        shared, own = _signals().parent / "corpus.json", _signals() / "corpus.json"
        try:
            shared.with_suffix(".claimed").touch(exist_ok=False)
        except FileExistsError:
            give_up = time.monotonic() + _CORPUS_WAIT_SECONDS  # The run that claimed it may be paused or dead.
            while not shared.exists() and time.monotonic() < give_up:
                time.sleep(_POLL_SECONDS)
        if shared.exists():
            self._tokenized_corpus = json.loads(shared.read_text())
            self._corpus_size = len(self._tokenized_corpus)
        else:
            tokenizer, self.tokenizer = self.tokenizer, _without_offsets(self.tokenizer)
            tokenize(self)
            self.tokenizer = tokenizer
            own.write_text(json.dumps(self._tokenized_corpus))
            own.replace(shared)

    generator._initialize_corpus = tokenize_once


def _without_offsets(tokenizer: Any) -> Any:
    """An encoder of the same tokens that does not track their places in the text, which takes half the time."""
    backend = getattr(getattr(tokenizer, "_tokenizer", None), "backend_tokenizer", None)
    if backend is None:
        return tokenizer
    tokenizer.encode("")  # Turns off any truncation and padding that the tokenizer's file sets.
    return SimpleNamespace(encode=lambda text: backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)


def _start_with_own_token() -> None:
    """Generated text is cut from one corpus at random places, so a large point would hit places of earlier points.

    Each cut starts with one token that the run's seed picks. It replaces the first, so lengths stay exact.
    """
    generator = import_module("aiperf.dataset.generator.prompt").PromptGenerator
    sample = generator._sample_tokens

    def sample_with_own_token(self: Any, num_tokens: int) -> list[int]:
        tokens: list[int] = sample(self, num_tokens)
        if not hasattr(self, "own_token"):
            self.own_token = self._corpus_rng.choice(sorted(set(self._tokenized_corpus)))
        return [self.own_token, *tokens[1:]] if len(tokens) > 1 else tokens

    generator._sample_tokens = sample_with_own_token


if __name__ == "__main__":
    main()
elif __name__ == "__mp_main__":  # Where AIPerf spawns its services, as on macOS, they do not inherit the hooks.
    install_hooks()
