"""Samples GPUs, and works out their mean power."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise

from dynorig_perf.client import HttpTransport, ServerClient
from dynorig_perf.telemetry.nvidia_smi import FIELDS, NvidiaSmi
from dynorig_perf.telemetry.poller import TIMEOUT_SECONDS, Sampler
from dynorig_perf.telemetry.samples import Signal, Source, Telemetry, TimedSample
from dynorig_perf.text import printable

LONGEST_GAP_SECONDS = 3
SHORTEST_POINT_SECONDS = 5
"""A reading is the mean of about a second, so a shorter point's power is not its own."""

# Bits of NVML's nvmlClocksThrottleReasons.
_POWER_CAP = 0x4
_SLOWDOWNS = 0x8 | 0x20 | 0x40 | 0x80
"""The hardware's slowdown, the driver's and the hardware's for heat, and the power brake."""


@dataclass(frozen=True)
class PodGpus:
    """A sampler of the GPUs of one worker."""

    url: str

    def __call__(self) -> Mapping[Source, TimedSample]:
        return read_rows(ServerClient(HttpTransport(self.url), get_seconds=TIMEOUT_SECONDS).get("/").json["rows"])


@contextmanager
def local_gpus(ids: Sequence[str]) -> Iterator[Sampler]:
    """A sampler of this machine's GPUs, by index or UUID. Raises OSError without nvidia-smi."""
    gpus = NvidiaSmi(f"--id={','.join(ids)}")
    with gpus.process:
        try:
            yield lambda: read_rows(gpus.rows())
        finally:
            gpus.process.kill()


def read_rows(rows: Iterable[tuple[float, str]]) -> dict[Source, TimedSample]:
    """Takes lines of nvidia-smi, each after its age. Leaves out old lines, messages, and values such as `[N/A]`."""
    found = {}
    for age, row in rows:
        cells = [cell.strip() for cell in printable(row).split(",")]
        if age > LONGEST_GAP_SECONDS or len(cells) != len(FIELDS.split(",")):
            continue
        uuid, driver, watts, percent, mib, reasons = cells
        values: dict[str, float] = {}
        for signal, text, scale in [
            (Signal.WATTS, watts, 1),
            (Signal.UTILIZATION, percent, 0.01),
            (Signal.MEMORY_MIB, mib, 1),
        ]:
            with suppress(ValueError):
                if 0 <= float(text) < math.inf:
                    values[signal] = float(text) * scale
        with suppress(ValueError):
            values[Signal.THROTTLED] = float(bool(int(reasons, 16) & _SLOWDOWNS))
            values[Signal.POWER_CAPPED] = float(bool(int(reasons, 16) & _POWER_CAP))
        found[Source(uuid[:80], "gpu", driver=driver[:40])] = TimedSample(time.time() - age, values)
    return found


def mean_watts(telemetry: Telemetry, gpus: int, start: float, end: float) -> float | None:
    """The power of all GPUs together. None unless exactly `gpus` were sampled from `start` to `end`, with no gap.

    Samples outside that time are of another load, so the nearest one inside stands for each edge.
    """
    readings = [each.timed(Signal.WATTS) for each in telemetry.within(start, end).with_role("gpu")]
    if not gpus or len(readings) != gpus or not all(readings) or end - start < SHORTEST_POINT_SECONDS:
        return None
    joules = 0.0
    for timed in readings:
        for (since, before), (until, after) in pairwise([(start, timed[0][1]), *timed, (end, timed[-1][1])]):
            if until - since > LONGEST_GAP_SECONDS:
                return None
            joules += (before + after) / 2 * (until - since)
    return joules / (end - start)
