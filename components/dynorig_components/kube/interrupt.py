"""Lets Ctrl-C end a wait."""

import threading

from dynorig_perf.errors import RunError

INTERRUPTED = threading.Event()


def pause(seconds: float) -> None:
    if INTERRUPTED.wait(seconds):
        raise RunError("Interrupted.")
