"""Runs AIPerf's own command line, paused between preparing its prompts and sending the first one.

This file runs as a script in AIPerf's environment, so it imports nothing from dynorig. It exchanges signals with the
point runner through files in the folder that `DYNORIG_SIGNALS` names. The hooks replace private methods of AIPerf
0.11.0. Each hook that does not find its method is reported in `missed-hooks`.
"""

import asyncio
import functools
import json
import logging
import os
import re
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

SIGNALS_VARIABLE = "DYNORIG_SIGNALS"
API_KEY_VARIABLE = "DYNORIG_API_KEY"
"""A JSON list of an `ApiKey`'s `headers`, `pattern` and `is_short`."""
BLOCK_TOKENS_VARIABLE = "DYNORIG_BLOCK_TOKENS"
PREPARED = "prepared"
GO = "go"
STARTED = "started"
ENDED = "ended"
"""The last request has ended. AIPerf still has to compute and write its results."""
MISSED_HOOKS = "missed-hooks"
CACHED_TOKENIZER = "dynorig/tokenizer"
"""What AIPerf calls the tokenizer in the cache that `as_hub_cache` makes."""

_POLL_SECONDS = 0.02
_COMMIT = "0" * 40


def main() -> None:
    signals = _signals()
    threading.Thread(target=_exit_with_parent, args=[os.getppid()], daemon=True).start()
    _cache_tokenizer_folder()
    missed = install_hooks()
    (signals / MISSED_HOOKS).write_text("".join(f"{warning}\n" for warning in missed.values()))
    if _pause_before_first_request in missed:
        (signals / PREPARED).touch()
        while not (signals / GO).exists():
            time.sleep(_POLL_SECONDS)
        (signals / STARTED).touch()
    sys.argv[0] = "aiperf"
    sys.exit(import_module("aiperf.cli").app(sys.argv[1:]))


def as_hub_cache(tokenizer: Path, cache: Path) -> Path:
    """Offline, AIPerf loads a tokenizer only from a Hugging Face cache, never from a folder."""
    repository = cache / f"models--{CACHED_TOKENIZER.replace('/', '--')}"
    for part in ("refs", "snapshots"):
        (repository / part).mkdir(parents=True)
    (repository / "refs/main").write_text(_COMMIT)
    (repository / "snapshots" / _COMMIT).symlink_to(tokenizer)
    return cache


def _cache_tokenizer_folder() -> None:
    """Must precede AIPerf's import, which reads the cache's location."""
    place = sys.argv.index("--tokenizer") + 1 if "--tokenizer" in sys.argv else None
    if place and (folder := Path(sys.argv[place])).is_absolute():
        os.environ["HF_HUB_CACHE"] = str(as_hub_cache(folder, Path(tempfile.mkdtemp())))
        sys.argv[place] = CACHED_TOKENIZER


def _exit_with_parent(parent: int) -> None:
    """A runner that is killed cannot stop its AIPerf, which would go on loading the server."""
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)


def install_hooks() -> dict[Callable[[], None], str]:
    """Returns a warning for each hook that could not be installed."""
    effects = {
        _guard_requests: "it sends no API key, and follows redirects",  # First, so that no other hook sees the key.
        _pause_before_first_request: "it prepares its prompts while the GPUs wait",
        _signal_last_request: "the GPUs are held until each export is written",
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
    """Follows no redirect, adds the API key to each request, and removes it from the reply before AIPerf reads that.

    AIPerf itself is never told the key, so none of its files can hold it, however the run ends.
    """
    client = import_module("aiperf.transports.aiohttp_client").AioHttpClient
    send = client._request
    key_headers, pattern, is_short = json.loads(os.environ.get(API_KEY_VARIABLE, '[{}, "", false]'))
    hide = functools.partial(re.compile(pattern).sub, "[key]")

    async def send_guarded(self: Any, method: str, url: str, headers: dict[str, str], **options: Any) -> Any:
        record = await send(self, method, url, headers | key_headers, allow_redirects=False, **options)
        if key_headers:
            _hide_in_record(record, hide, only_errors=is_short)
        return record

    client._request = send_guarded
    if key_headers:
        _hide_in_log(hide)


def _hide_in_record(record: Any, hide: Callable[[str], str], *, only_errors: bool) -> None:
    record.trace_data.request_headers = record.trace_data.response_headers = None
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
        if shared.exists():
            self._tokenized_corpus = json.loads(shared.read_text())
            self._corpus_size = len(self._tokenized_corpus)
        else:
            tokenize(self)
            own.write_text(json.dumps(self._tokenized_corpus))
            own.replace(shared)

    generator._initialize_corpus = tokenize_once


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
