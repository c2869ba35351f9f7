"""Samples the CPU that AIPerf uses."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from dynorig_perf.telemetry.names import Signal
from dynorig_perf.telemetry.samples import Sample, Source

CLIENT = Source("aiperf", "client")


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

    def __call__(self) -> Mapping[Source, Sample]:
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
        return {CLIENT: Sample(time.time(), {signal: value / seconds for signal, value in spent.items()})}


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
