"""Samples servers, GPUs and the client in the background."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil

from dynorig_perf.client import HttpTransport
from dynorig_perf.endpoint import ApiKey, Query, Role
from dynorig_perf.errors import RunError
from dynorig_perf.telemetry.prometheus import read_page
from dynorig_perf.telemetry.samples import Signal, Source, Telemetry, TimedSample

INTERVAL_SECONDS = 1.0
TIMEOUT_SECONDS = 5
CLIENT = Source("aiperf", "client")
_CPU_SHARE = 0.1
"""The most of a core that one sampler takes from the client. A page that costs more is read less often."""

Sampler = Callable[[], Mapping[Source, TimedSample]]
"""Reads its sources now. It may block or raise."""


@dataclass(frozen=True)
class MetricsUrl:
    """A sampler of one Prometheus page."""

    url: str
    name: str = ""
    """Defaults to the URL's host and port."""
    role: Role | None = None
    model: str | None = None
    api_key: ApiKey | None = None
    query: Query | None = None

    def __call__(self) -> Mapping[Source, TimedSample]:
        url = urlsplit(self.url)
        transport = HttpTransport(f"{url.scheme}://{url.netloc}", self.api_key, query=self.query)
        with transport.open("GET", url.path, None, TIMEOUT_SECONDS) as (reply, lines):
            if not reply.ok:
                raise RunError(f"It answers HTTP {reply.status}.")
            found = read_page(lines, self.name or url.netloc, self.role, self.model)
        return {source: TimedSample(time.time(), values) for source, values in found.items()}


class Poller:
    """Calls each sampler once a second, in a thread of its own, so that one that hangs delays nothing else."""

    def __init__(self, samplers: Iterable[Sampler], interval_seconds: float = INTERVAL_SECONDS) -> None:
        """Starts at once."""
        self._interval_seconds = interval_seconds
        self._samples: deque[tuple[Source, TimedSample]] = deque()
        self._lock, self._stopped = threading.Lock(), threading.Event()
        for sampler in samplers:
            threading.Thread(target=self._poll, args=[sampler], daemon=True).start()

    def between(self, start: float, end: float) -> Telemetry:
        """The samples between two Unix times. Earlier ones are forgotten."""
        with self._lock:
            while self._samples and self._samples[0][1].at < start:
                self._samples.popleft()
            samples = list(self._samples)
        return Telemetry.of(samples).within(start, end)

    def stop(self) -> None:
        self._stopped.set()

    def _poll(self, sampler: Sampler) -> None:
        cpu_seconds = deque([0.0], maxlen=2)  # One costly poll may be an import or a garbage collection.
        while not self._stopped.is_set():
            began, cpu_before = time.monotonic(), time.thread_time()
            with suppress(Exception):  # Telemetry never fails a run.
                found = sampler()
                with self._lock:
                    self._samples.extend(found.items())
            cpu_seconds.append(time.thread_time() - cpu_before)
            period = max(self._interval_seconds, min(cpu_seconds) / _CPU_SHARE)
            self._stopped.wait(period - (time.monotonic() - began))


class _Usage(NamedTuple):
    """One process's totals."""

    cpu_seconds: float
    waiting_seconds: float | None
    keeps_time: bool
    """False for those that only analyze finished requests, and so may be busy at no cost."""


class ClientCpu:
    """A sampler. Each sample covers the time since the one before."""

    def __init__(self, sending_pid: Callable[[], int | None]) -> None:
        """`sending_pid` gives the root of the AIPerf that is sending now."""
        self._sending_pid = sending_pid
        self._before: dict[int, _Usage] = {}
        self._before_at = 0.0

    def __call__(self) -> Mapping[Source, TimedSample]:
        before, since = self._before, self._before_at
        self._before, self._before_at = _usages(pid) if (pid := self._sending_pid()) else {}, time.monotonic()
        seconds = self._before_at - since
        pairs = [(before[pid], usage) for pid, usage in self._before.items() if pid in before]
        timed = [(old, new) for old, new in pairs if new.keeps_time]
        if not timed:
            return {}
        spent: dict[str, float] = {
            Signal.CPU_CORES: sum(new.cpu_seconds - old.cpu_seconds for old, new in pairs),
            Signal.CPU_BUSIEST: max(new.cpu_seconds - old.cpu_seconds for old, new in timed),
        }
        waits = [
            new.waiting_seconds - old.waiting_seconds
            for old, new in timed
            if new.waiting_seconds is not None and old.waiting_seconds is not None
        ]
        if waits:
            spent[Signal.CPU_WAITING] = max(waits)
        return {CLIENT: TimedSample(time.time(), {signal: value / seconds for signal, value in spent.items()})}


def _usages(pid: int) -> dict[int, _Usage]:
    root, found = psutil.Process(pid), {}
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.Error):
            times, title = process.cpu_times(), next(iter(process.cmdline()), "")
            keeps_time = not title.startswith("aiperf record")
            found[process.pid] = _Usage(times.user + times.system, _waiting_seconds(process.pid), keeps_time)
    return found


def _waiting_seconds(pid: int) -> float | None:
    """How long its main thread has been in the kernel's run queue."""
    with suppress(OSError, ValueError, IndexError):
        return int(Path(f"/proc/{pid}/schedstat").read_text().split()[1]) / 1e9
    return None
