"""Mean and spread of the points that share a load."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any, TypeVar

from pydantic.alias_generators import to_camel

from dynorig_perf.result import METRICS, Load, Metrics, MetricsAtLoad, Point, RepeatSummary, Spread
from dynorig_perf.significance import Sample, mean_interval

AtLoad = TypeVar("AtLoad", bound=MetricsAtLoad)


def stored_name(metric: str) -> str:
    """A field of `Metrics` as JSON spells it."""
    return Metrics.model_fields[metric].alias or to_camel(metric)


def mean(rows: Sequence[Metrics], metric: str) -> float | None:
    values = [value for row in rows if (value := getattr(row, metric)) is not None]
    return fmean(values) if values else None


def known(rows: Sequence[Metrics], metrics: Iterable[str]) -> list[str]:
    """Those of `metrics` that any row has."""
    return [metric for metric in metrics if mean(rows, metric) is not None]


def averaged(rows: Sequence[Metrics]) -> dict[str, Any]:
    """The mean of every metric, by field name."""
    return {name: mean(rows, name) for name in METRICS}


def throughput(rows: Sequence[Metrics]) -> float | None:
    """The mean tok/s/GPU, or tok/s where there is no GPU."""
    return mean(rows, "output_tokens_per_second_per_gpu") or mean(rows, "output_tokens_per_second")


def by_load(points: Iterable[AtLoad]) -> dict[Load, list[AtLoad]]:
    """The repeats of each load, lightest first."""
    groups: dict[Load, list[AtLoad]] = {}
    for point in sorted(points, key=lambda point: point.load.order):
        groups.setdefault(point.load, []).append(point)
    return groups


def sample(repeats: Sequence[Metrics], metric: str) -> Sample:
    """The metric's sample over the repeats that have it, of which there must be one."""
    return Sample.of([value for point in repeats if (value := getattr(point, metric)) is not None])


def summarize(points: Sequence[Point]) -> list[RepeatSummary]:
    """One summary for each load with two or more valid points. Metrics are keyed as in JSON."""
    return [
        RepeatSummary(
            concurrency=load.concurrency or 0,
            request_rate=load.request_rate,
            repeats=len(group),
            figures={stored_name(name): found for name in METRICS if (found := spread(group, name))},
        )
        for load, group in by_load(point for point in points if point.valid).items()
        if any(load) and len(group) > 1
    ]


def spread(repeats: Sequence[Metrics], metric: str) -> Spread | None:
    """The metric's spread over two or more repeats. None unless each has the metric."""
    values = [getattr(point, metric) for point in repeats]
    if None in values:
        return None
    found = Sample.of(values)
    interval = mean_interval(found)
    return Spread(
        mean=found.mean, stdev=found.stdev, min=min(values), max=max(values), low=interval.low, high=interval.high
    )
