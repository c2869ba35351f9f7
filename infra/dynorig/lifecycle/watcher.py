"""Acts on a round's events while its update is still running."""

import threading
from collections.abc import Callable, Iterable
from datetime import UTC, datetime

from dynorig.automation.state import Deployed
from dynorig.automation.workspace import interrupt_updates
from dynorig_perf.events import Event, EventKind


class Watcher:
    """Calls `on_idle` when every benchmark has failed or reported its GPUs idle, before AIPerf has written its files.

    If that has not happened `limit_seconds` after the first workers began to start, it interrupts the update and
    calls `on_expiry`. A wait for capacity does not count, unless another graph has its GPUs meanwhile.
    """

    def __init__(
        self,
        positions: Iterable[int],
        read_state: Callable[[], Deployed],
        *,
        on_idle: Callable[[Deployed], None],
        on_expiry: Callable[[Deployed], None],
        limit_seconds: float | None,
    ) -> None:
        self.heard_idle = self.ran_out_of_time = False
        self.started_at: datetime | None = None
        """When the first workers began to start."""
        self._busy, self._started = set(positions), set[int]()
        self._read_state, self._on_idle, self._on_expiry = read_state, on_idle, on_expiry
        self._decided = threading.Event()
        self._thread = threading.Thread(target=self._await_idle, daemon=True)
        self._limit_seconds = limit_seconds
        self._timer: threading.Timer | None = None

    def on_event(self, event: Event) -> None:
        if event.kind is EventKind.QUEUED:
            self._started.discard(event.position)
            if not self._started:
                self.started_at = None
                if self._timer:
                    self._timer.cancel()
        if event.kind in (EventKind.WAITING, EventKind.SERVING):
            self._started.add(event.position)
            if not self.started_at:
                self._start_clock()
        if event.kind in (EventKind.GPUS_IDLE, EventKind.FAILED):
            self._busy.discard(event.position)
        if (event.kind is EventKind.SERVING or not self._busy) and self._thread.ident is None:
            self._thread.start()  # Reading the state takes a second, so that happens while the benchmark runs.
        if not self._busy:
            self.heard_idle = True
            self.close()

    def close(self) -> None:
        self._decided.set()
        if self._timer:
            self._timer.cancel()

    def wait(self) -> None:
        """After `close`, returns once no callback is left that could reach into the next round."""
        for thread in (self._thread, self._timer):
            if thread and thread.is_alive():
                thread.join()

    def _start_clock(self) -> None:
        self.started_at = datetime.now(UTC)
        if self._limit_seconds is not None and not self._decided.is_set():
            self._timer = threading.Timer(self._limit_seconds, self._expire)
            self._timer.daemon = True
            self._timer.start()

    def _await_idle(self) -> None:
        deployed = self._read_state()
        self._decided.wait()
        if self.heard_idle:
            self._on_idle(deployed)

    def _expire(self) -> None:
        self.ran_out_of_time = True
        interrupt_updates()
        self._on_expiry(self._read_state())
