"""The first interruption stops the work and lets the teardown run. The second abandons the teardown."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dynorig.automation.workspace import interrupt_updates


class Abandoned(KeyboardInterrupt):
    """The user will not wait for the teardown."""


class Interrupts:
    """Carries an interruption to the work in progress. The caller's signal handler calls `request`."""

    def __init__(self) -> None:
        self.requested = False
        self._protected = False
        self._on_request: Callable[[], None] | None = None

    def request(self) -> None:
        """Raises KeyboardInterrupt, unless the work in progress must end in its own way."""
        self.requested = True
        if self._protected:
            return
        if self._on_request:
            threading.Thread(target=self._on_request, daemon=True).start()
            if interrupt_updates():
                return
        raise KeyboardInterrupt

    @contextmanager
    def updating(self, on_request: Callable[[], None]) -> Iterator[None]:
        """Lets Pulumi finish its current steps, which keeps its state consistent. `on_request` does not wait for it."""
        self._on_request = on_request
        try:
            yield
        finally:
            self._on_request = None
        if self.requested:
            raise KeyboardInterrupt

    @contextmanager
    def protected(self) -> Iterator[None]:
        """Records an interruption without acting on it."""
        before, self._protected = self._protected, True
        try:
            yield
        finally:
            self._protected = before
