"""A point's samples, `telemetry.jsonl` that stores them, and the server's settings that they are judged against.

The file's first line is `{"format": 1, "startedAt": UNIX_SECONDS}`. Each source then has one object with its
`columns`, followed by one array for each sample: the seconds since `startedAt`, then the columns' values.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Literal, NamedTuple

from dynorig_perf.atomic import write_atomically
from dynorig_perf.endpoint import Role
from dynorig_perf.errors import InputError
from dynorig_perf.model import Spec

TELEMETRY = "telemetry.jsonl"
WORKER_ROLES = ("aggregated", "prefill", "decode")

SourceRole = Role | Literal["router", "gpu", "client"]
"""A `router` source is one worker as the frontend's router sees it."""


class Signal(StrEnum):
    """A gauge, unless it says counter. A source has only those that its server emits."""

    WAITING = "waiting"
    """Requests in the engine's queue."""
    RUNNING = "running"
    """Requests in the engine's batch."""
    KV_USAGE = "kvUsage"
    """The share of the KV cache in use, from 0 to 1."""
    PREEMPTIONS = "preemptions"
    """Counter of running requests that were put back for lack of KV cache."""
    PAUSED = "paused"
    """Requests that are paused for lack of KV cache. TensorRT-LLM has this in place of preemptions."""
    PREFIX_HITS = "prefixHits"
    PREFIX_QUERIES = "prefixQueries"
    """Counters of the tokens or blocks that were found in the prefix cache, and that were looked up."""
    DRAFTS = "drafts"
    ACCEPTED_TOKENS = "acceptedTokens"
    """Counters of speculative steps, and of the draft tokens that they kept."""
    ACCEPTANCE_LENGTH = "acceptanceLength"
    """Tokens per speculative step, from engines without those counters."""
    KV_TRANSFERS = "kvTransfers"
    KV_TRANSFER_SECONDS = "kvTransferSeconds"
    """Counters of transfers from prefill to decode workers, and of their time."""
    IN_FLIGHT = "inFlight"
    """Requests that a Dynamo frontend or worker holds, whether they wait or run. It needs no engine metrics."""
    REQUESTS = "requests"
    REQUEST_SECONDS = "requestSeconds"
    """Counters of the requests that a Dynamo worker has ended, and of their time."""

    BEFORE_FIRST_TOKEN = "beforeFirstToken"
    """Requests in the frontend that have had no token yet."""
    OUTPUT_TOKENS = "outputTokens"
    """Counter of the tokens that the frontend has sent."""
    BATCH_LIMIT = "batchLimit"
    KV_BLOCKS = "kvBlocks"
    """One worker's limits, as it told the frontend."""
    DECODE_BLOCKS = "decodeBlocks"
    PREFILL_TOKENS = "prefillTokens"
    """The router's count of a worker's load. It includes waiting requests, so it is demand and not KV use."""

    WATTS = "watts"
    UTILIZATION = "utilization"
    """The share of the time in which a GPU ran any kernel, from 0 to 1."""
    MEMORY_MIB = "memoryMib"
    THROTTLED = "throttled"
    """1 while heat or the hardware slows a GPU's clock, and else 0."""
    POWER_CAPPED = "powerCapped"
    """1 while a GPU's power limit lowers its clock, which is usual under full load."""

    CPU_CORES = "cpuCores"
    """The cores that AIPerf's processes used together."""
    CPU_BUSIEST = "cpuBusiest"
    """The share of one core that the busiest of its processes used. Those that only analyze records are left out."""
    CPU_WAITING = "cpuWaiting"
    """The largest share of the time in which one of them was ready to run but had no core. Only on Linux."""


class Source(NamedTuple):
    name: str
    """A pod, a URL, a worker's id, or a GPU's UUID."""
    role: SourceRole
    engine: str | None = None
    """A key of `prometheus.ENGINES`. None without engine metrics."""
    driver: str | None = None
    """A GPU's driver version."""


class TimedSample(NamedTuple):
    at: float
    """Unix seconds, on the clock of AIPerf's records."""
    values: Mapping[str, float]
    """By `Signal`."""


@dataclass(frozen=True)
class Series:
    """One source's samples, in order of time. A poll that failed leaves none."""

    source: Source
    samples: list[TimedSample]

    def timed(self, signal: str) -> list[tuple[float, float]]:
        return [(at, values[signal]) for at, values in self.samples if signal in values]

    def values(self, signal: str) -> list[float]:
        return [value for _, value in self.timed(signal)]

    def mean(self, signal: str) -> float | None:
        return fmean(values) if (values := self.values(signal)) else None

    def held_requests(self) -> list[tuple[float, float]]:
        """The requests that a server held at each time, whether they waited or ran."""
        return self.timed(Signal.IN_FLIGHT) or [
            (at, values[Signal.RUNNING] + values[Signal.WAITING])
            for at, values in self.samples
            if Signal.RUNNING in values and Signal.WAITING in values
        ]

    def increase(self, signal: str) -> float | None:
        """How much a counter grew. One that fell has started again from zero.

        None if it fell again: a load balancer then shows several servers' counters in turn.
        """
        steps = list(pairwise(self.values(signal)))
        if not steps or sum(after < before for before, after in steps) > 1:
            return None
        return sum(after - before if after >= before else after for before, after in steps)


@dataclass(frozen=True)
class Telemetry:
    """Its samples reach a little beyond the point at both ends."""

    series: list[Series] = field(default_factory=list)

    @classmethod
    def of(cls, samples: Iterable[tuple[Source, TimedSample]]) -> "Telemetry":
        by_source: dict[Source, list[TimedSample]] = {}
        for source, sample in sorted(samples, key=lambda pair: (pair[0].role, pair[0].name, pair[1].at)):
            by_source.setdefault(source, []).append(sample)
        return cls([Series(*pair) for pair in by_source.items()])

    def with_role(self, *roles: str) -> list[Series]:
        return [each for each in self.series if each.source.role in roles]

    @property
    def workers(self) -> list[Series]:
        return self.with_role(*WORKER_ROLES)

    @property
    def decoders(self) -> list[Series]:
        """The workers that generate tokens."""
        return self.with_role("aggregated", "decode")

    @property
    def engine(self) -> str | None:
        return next((each.source.engine for each in self.workers if each.source.engine), None)

    def within(self, start: float, end: float) -> "Telemetry":
        """The samples between two Unix times. A source that has none is left out."""
        cut = [replace(each, samples=[one for one in each.samples if start <= one.at <= end]) for each in self.series]
        return Telemetry([each for each in cut if each.samples])


class SettingNames(Spec):
    """What to raise, as the user would write it. The defaults are for an engine that is not known."""

    batch: str = "the engine's limit on requests in a batch"
    step_tokens: str = "the engine's limit on tokens in a step"
    kv_cache: str = "the KV cache's memory"
    workers: str = "the number of workers"


class GroupSettings(Spec):
    """One worker group's. A limit is None unless the user has set it."""

    role: Role
    replicas: int
    has_one_batch: bool = True
    """False if a worker's ranks may each have their own batch and KV cache."""
    max_requests: int | None = None
    max_tokens: int | None = None
    names: SettingNames = SettingNames()


class ServerSettings(Spec):
    groups: list[GroupSettings] = []
    """Empty for a server that dynorig did not deploy."""
    flags: dict[str, SettingNames] = {}
    """For such a server, by engine. Its metrics show which one it runs."""
    router: str = "routing mode"
    load: str = "the load"


def write_telemetry(telemetry: Telemetry, folder: Path) -> None:
    lines = (json.dumps(line, separators=(",", ":")) + "\n" for line in _lines(telemetry))
    write_atomically(folder / TELEMETRY, "".join(lines))


def read_telemetry(folder: Path) -> Telemetry:
    """The samples in a point's folder. Empty if it has none. Raises InputError if the file is damaged."""
    path, number = folder / TELEMETRY, 1
    if not path.is_file():
        return Telemetry()
    series: list[Series] = []
    shared = lru_cache(4096)(float)  # Most values repeat, and an hour of them would take megabytes.
    try:
        with path.open(encoding="utf-8-sig") as file:
            started_at = float(json.loads(file.readline())["startedAt"])
            for text in file:
                number += 1
                line = json.loads(text)
                if isinstance(line, dict):
                    columns = line["columns"]
                    source = Source(str(line["name"]), line["role"], line.get("engine"), line.get("driver"))
                    series.append(Series(source, []))
                    continue
                samples, (seconds, *row) = series[-1].samples, line
                values = {name: shared(value) for name, value in zip(columns, row, strict=True) if value is not None}
                samples.append(TimedSample(started_at + seconds, values))
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        raise InputError(f"Line {number} of {path} cannot be read. Delete the file to go on without it.") from None
    return Telemetry(series)


def _lines(telemetry: Telemetry) -> Iterator[object]:
    started_at = int(min((sample.at for each in telemetry.series for sample in each.samples), default=0))
    yield {"format": 1, "startedAt": started_at}
    for each in telemetry.series:
        columns = list(dict.fromkeys(name for sample in each.samples for name in sample.values))
        yield {key: value for key, value in each.source._asdict().items() if value is not None} | {"columns": columns}
        for at, values in each.samples:
            yield [_short(at - started_at), *(_short(values[name]) if name in values else None for name in columns)]


def _short(value: float) -> float:
    rounded = round(value, 3)
    return int(rounded) if rounded == int(rounded) else rounded
