"""The first Ctrl-C stops the work and lets the teardown run. The second leaves at once."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from dynorig.automation.pulumi_cli import interrupt_engine
from dynorig.cli.progress import Progress


class Abandoned(KeyboardInterrupt):
    """The user will not wait for the teardown."""


class Interrupts:
    def __init__(self, progress: Progress, stack: str) -> None:
        self.heard = False
        self._progress, self._stack = progress, stack
        self._updating = self._shielded = False
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                signal.signal(number, self._hear)

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Pulumi gets to finish its steps in flight, which keeps its state whole."""
        self._updating = True
        try:
            yield
        finally:
            self._updating = False
        if self.heard and not self._shielded:
            raise KeyboardInterrupt

    @contextmanager
    def shielded(self) -> Iterator[None]:
        self._shielded = True
        try:
            yield
        finally:
            self._shielded = False

    def _hear(self, number: int, _frame: object) -> None:
        if self.heard:
            if number == signal.SIGINT:
                raise Abandoned(f"GPUs may still be on. `dynorig down {self._stack}` releases them and cleans up.")
            return
        self.heard = True
        self._progress("Stopping. A second Ctrl-C leaves at once, even with GPUs on.", "yellow")
        if not self._shielded and not (self._updating and interrupt_engine()):
            raise KeyboardInterrupt
