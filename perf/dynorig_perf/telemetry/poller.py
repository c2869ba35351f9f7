"""Samples servers, GPUs and the client in the background."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from dynorig_perf.client import HttpTransport
from dynorig_perf.endpoint import ApiKey, Query, Role
from dynorig_perf.errors import RunError
from dynorig_perf.telemetry.prometheus import read_page
from dynorig_perf.telemetry.samples import Sample, Source, Telemetry

INTERVAL_SECONDS = 1.0
TIMEOUT_SECONDS = 5
_CPU_SHARE = 0.1
"""The most of a core that one sampler takes from the client. A page that costs more is read less often."""

Sampler = Callable[[], Mapping[Source, Sample]]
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

    def __call__(self) -> Mapping[Source, Sample]:
        url = urlsplit(self.url)
        transport = HttpTransport(f"{url.scheme}://{url.netloc}", self.api_key, query=self.query)
        with transport.open("GET", url.path, None, TIMEOUT_SECONDS) as (reply, lines):
            if not reply.ok:
                raise RunError(f"It answers HTTP {reply.status}.")
            found = read_page(lines, self.name or url.netloc, self.role, self.model)
        return {source: Sample(time.time(), values) for source, values in found.items()}


class Poller:
    """Calls each sampler once a second, in a thread of its own, so that one that hangs delays nothing else."""

    def __init__(self, samplers: Iterable[Sampler], interval_seconds: float = INTERVAL_SECONDS) -> None:
        """Starts at once."""
        self._interval_seconds = interval_seconds
        self._samples: deque[tuple[Source, Sample]] = deque()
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
