"""A point's samples, and `telemetry.jsonl`, which stores them.

The file's first line is `{"format": 1, "startedAt": UNIX_SECONDS}`. Each source then has one object with its
`columns`, followed by one array for each sample: the seconds since `startedAt`, then the columns' values.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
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


class Source(NamedTuple):
    name: str
    """A pod, a URL, a worker's id, or a GPU's UUID."""
    role: SourceRole
    engine: str | None = None
    """A key of `names.ENGINES`. None without engine metrics."""
    driver: str | None = None
    """A GPU's driver version."""


class Sample(NamedTuple):
    at: float
    """Unix seconds, on the clock of AIPerf's records."""
    values: Mapping[str, float]
    """By `names.Signal`."""


@dataclass(frozen=True)
class Series:
    """One source's samples, in order of time. A poll that failed leaves none."""

    source: Source
    samples: list[Sample]

    def timed(self, signal: str) -> list[tuple[float, float]]:
        return [(at, values[signal]) for at, values in self.samples if signal in values]

    def values(self, signal: str) -> list[float]:
        return [value for _, value in self.timed(signal)]

    def mean(self, signal: str) -> float | None:
        return fmean(values) if (values := self.values(signal)) else None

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
    def of(cls, samples: Iterable[tuple[Source, Sample]]) -> "Telemetry":
        by_source: dict[Source, list[Sample]] = {}
        for source, sample in sorted(samples, key=lambda pair: (pair[0].role, pair[0].name, pair[1].at)):
            by_source.setdefault(source, []).append(sample)
        return cls([Series(*pair) for pair in by_source.items()])

    def with_role(self, *roles: str) -> list[Series]:
        return [each for each in self.series if each.source.role in roles]

    @property
    def workers(self) -> list[Series]:
        return self.with_role(*WORKER_ROLES)

    def within(self, start: float, end: float) -> "Telemetry":
        """The samples between two Unix times. A source that has none is left out."""
        cut = [replace(each, samples=[one for one in each.samples if start <= one.at <= end]) for each in self.series]
        return Telemetry([each for each in cut if each.samples])


def write_telemetry(telemetry: Telemetry, folder: Path) -> None:
    lines = (json.dumps(line, separators=(",", ":")) + "\n" for line in _lines(telemetry))
    write_atomically(folder / TELEMETRY, "".join(lines))


def read_telemetry(folder: Path) -> Telemetry:
    """The samples in a point's folder. Empty if it has none. Raises InputError if the file is damaged."""
    path, number = folder / TELEMETRY, 1
    if not path.is_file():
        return Telemetry()
    series: list[Series] = []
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
                values = {name: float(value) for name, value in zip(columns, row, strict=True) if value is not None}
                samples.append(Sample(started_at + seconds, values))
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
