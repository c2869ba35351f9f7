"""Connects a command that changes a stack to its terminal: signals come in, and output may go nowhere."""

import io
import signal
import sys
from typing import Any

from dynorig.lifecycle.interrupts import Abandoned, Interrupts
from dynorig.progress import Progress


def attend(down_command: str) -> tuple[Progress, Interrupts]:
    """The first Ctrl-C, SIGTERM or SIGHUP stops the work and lets the teardown run. A later Ctrl-C exits at once."""
    _ignore_write_errors()
    progress, interrupts = Progress(), Interrupts()

    def handle(number: int, _frame: object) -> None:
        if not interrupts.requested:
            progress("Stopping. A second Ctrl-C exits at once, even with GPUs on.", "yellow")
            interrupts.request()
        elif number == signal.SIGINT:
            raise Abandoned(f"GPUs may still be on. `{down_command}` releases them and cleans up.")

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # `nohup` asks to ignore it.
            signal.signal(number, handle)
    return progress, interrupts


class _LossyFile(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def _ignore_write_errors() -> None:
    """A closed pipe, a closed terminal or a full disk must change neither the teardown nor the exit code."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream and stream is getattr(sys, f"__{name}__"):
            file = _LossyFile(stream.fileno(), "w", closefd=False)
            setattr(sys, name, io.TextIOWrapper(file, stream.encoding, errors="replace", write_through=True))
