"""AIPerf's own command line, made to wait between preparing its prompts and sending the first.

Run as `python -m dynorig_perf.job.held_aiperf SIGNALS profile ...`; it and the Job signal by files in that folder.
Where AIPerf lacks the steps that are hooked here, the whole of it waits instead.
"""

import asyncio
import functools
import json
import os
import sys
import threading
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from dynorig_perf.atomic import write_atomically

PREPARED = "prepared"
GO = "go"
STARTED = "started"
ENDED = "ended"
"""The last request has ended. AIPerf has yet to work out and write its results."""

_POLL_SECONDS = 0.02


def main(signals: Path, arguments: list[str]) -> None:
    try:
        controller = import_module("aiperf.controller.system_controller").SystemController
        _hook_controller(controller, signals)
    except (ImportError, AttributeError):
        (signals / PREPARED).touch()
        while not (signals / GO).exists():
            time.sleep(_POLL_SECONDS)
        (signals / STARTED).touch()
        os.execvp("aiperf", ["aiperf", *arguments])
    with suppress(ImportError, AttributeError):  # AIPerf forks its services, so they inherit these.
        _read_prompts_in_turn()
        _skip_inputs_file()
        _share_corpus(signals.parent / "corpus.json")
    sys.argv = ["aiperf", *arguments]
    sys.exit(import_module("aiperf.cli").app())


def _hook_controller(controller: Any, signals: Path) -> None:
    start, complete = controller._start_profiling_all_services, controller._process_credits_complete_message

    async def start_when_told(self: Any) -> None:
        (signals / PREPARED).touch()
        while not (signals / GO).exists():
            await asyncio.sleep(_POLL_SECONDS)
        (signals / STARTED).touch()
        await start(self)

    @functools.wraps(complete)  # Carries over the attributes that subscribe it to its message.
    async def tell_when_complete(self: Any, message: Any) -> None:
        (signals / ENDED).touch()
        await complete(self, message)

    controller._start_profiling_all_services = start_when_told
    controller._process_credits_complete_message = tell_when_complete


def _read_prompts_in_turn() -> None:
    """Its threads seek and read in one shared file. When two meet, a request is lost and AIPerf never exits."""
    client = import_module("aiperf.dataset.memory_map_utils").MemoryMapDatasetClient
    read, turn = client.get_conversation, threading.Lock()

    def read_in_turn(self: Any, conversation_id: str) -> Any:
        with turn:
            return read(self, conversation_id)

    client.get_conversation = read_in_turn


def _skip_inputs_file() -> None:
    """`inputs.json` repeats every prompt: most of a gigabyte for the published trace."""

    async def skip(self: Any) -> None:
        return

    import_module("aiperf.dataset.dataset_manager").DatasetManager._generate_inputs_json_file = skip


def _share_corpus(kept: Path) -> None:
    """Every run of a Job would tokenize the same text with the same tokenizer, which is half of its start."""
    generator = import_module("aiperf.dataset.generator.prompt").PromptGenerator
    tokenize = generator._initialize_corpus

    def tokenize_once(self: Any) -> None:
        if kept.exists():
            self._tokenized_corpus = json.loads(kept.read_text())
            self._corpus_size = len(self._tokenized_corpus)
        else:
            tokenize(self)
            write_atomically(kept, json.dumps(self._tokenized_corpus))

    generator._initialize_corpus = tokenize_once


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
