"""What every wait shares: it prints its lines, and Ctrl-C ends it."""

import sys
import threading
from contextvars import ContextVar
from dataclasses import replace

from dynorig_perf import events
from dynorig_perf.errors import RunError

INTERRUPTED = threading.Event()
POSITION: ContextVar[int] = ContextVar("position", default=0)
"""That of the graph for which this thread's step runs, or 0."""


def pause(seconds: float) -> None:
    if INTERRUPTED.wait(seconds):
        raise RunError("Interrupted.")


def say(line: str | events.Event) -> None:
    """In a round, the line and its event say whose they are."""
    if position := POSITION.get():
        event = events.parse(line) if isinstance(line, str) else line
        line = replace(event, text=f"[{position}] {event.text}", position=position) if event else f"[{position}] {line}"
    sys.stdout.write(f"{events.for_pulumi(line)}\n")  # In one call, so that no other thread comes between.
    sys.stdout.flush()
