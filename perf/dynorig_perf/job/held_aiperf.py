"""AIPerf's own command line, made to wait between preparing its prompts and sending the first.

Run as `python -m dynorig_perf.job.held_aiperf SIGNALS profile ...`; it and the Job signal by files in that folder.
Where AIPerf lacks the steps that are hooked here, the whole of it waits instead.
"""

import asyncio
import functools
import os
import sys
import time
from importlib import import_module
from pathlib import Path
from typing import Any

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
    _hook_dataset_manager()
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


def _hook_dataset_manager() -> None:
    """AIPerf forks its services, so they inherit this."""

    async def skip(self: Any) -> None:
        """`inputs.json` repeats every prompt: most of a gigabyte for the published trace."""

    manager = getattr(import_module("aiperf.dataset.dataset_manager"), "DatasetManager", None)
    if manager and hasattr(manager, "_generate_inputs_json_file"):
        manager._generate_inputs_json_file = skip


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
