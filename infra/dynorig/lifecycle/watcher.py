"""Acts on a deployment's events while its update is still running."""

import threading
from collections.abc import Callable

from dynorig.automation.pulumi_cli import interrupt_updates
from dynorig.automation.state import Deployed
from dynorig_perf.events import Event, Kind


class Watcher:
    """Calls `stop` when the benchmark reports the GPUs idle, which is before AIPerf has written its files.

    If that has not happened `limit_seconds` after the workers began to start, it also interrupts the update.
    A wait for capacity does not count.
    """

    def __init__(
        self, read_state: Callable[[], Deployed], stop: Callable[[Deployed], None], limit_seconds: float | None
    ) -> None:
        self.workers_started = self.heard_idle = self.ran_out_of_time = False
        self._read_state, self._stop = read_state, stop
        self._decided = threading.Event()
        self._thread = threading.Thread(target=self._stop_when_idle, daemon=True)
        self._limit_seconds = limit_seconds
        self._timer: threading.Timer | None = None

    def hear(self, event: Event) -> None:
        if event.kind is Kind.QUEUED:
            self.workers_started = False
            if self._timer:
                self._timer.cancel()
                self._timer = None
        self.workers_started |= event.kind in (Kind.WAITING, Kind.SERVING)
        if self.workers_started and self._limit_seconds is not None and not self._timer and not self._decided.is_set():
            self._timer = threading.Timer(self._limit_seconds, self._expire)
            self._timer.daemon = True
            self._timer.start()
        if event.kind in (Kind.SERVING, Kind.GPUS_IDLE) and self._thread.ident is None:
            self._thread.start()  # Reading the state takes a second, so that happens while the benchmark runs.
        if event.kind is Kind.GPUS_IDLE:
            self.heard_idle = True
            self.close()

    def close(self) -> None:
        self._decided.set()
        if self._timer:
            self._timer.cancel()

    def _stop_when_idle(self) -> None:
        deployed = self._read_state()
        self._decided.wait()
        if self.heard_idle:
            self._stop(deployed)

    def _expire(self) -> None:
        self.ran_out_of_time = True
        interrupt_updates()
        self._stop(self._read_state())
