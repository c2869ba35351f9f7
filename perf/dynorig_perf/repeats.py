"""Mean and spread of the points that share a load."""

from collections.abc import Sequence
from statistics import fmean, stdev

from pydantic.alias_generators import to_camel

from dynorig_perf.result import Load, Metrics, Point, RepeatSummary, Spread


def stored_name(metric: str) -> str:
    """A field of `Metrics` as JSON spells it."""
    return Metrics.model_fields[metric].alias or to_camel(metric)


def valid_by_load(points: Sequence[Point]) -> dict[Load, list[Point]]:
    """The valid points, grouped by load, lightest first."""
    groups: dict[Load, list[Point]] = {}
    for point in sorted(points, key=lambda point: point.load.order):
        if point.valid:
            groups.setdefault(point.load, []).append(point)
    return groups


def summarize(points: Sequence[Point]) -> list[RepeatSummary]:
    """One summary for each load with two or more valid points. Metrics are keyed as in JSON."""
    return [
        RepeatSummary(
            concurrency=load.concurrency or 0,
            request_rate=load.request_rate,
            repeats=len(group),
            figures=_spreads(group),
        )
        for load, group in valid_by_load(points).items()
        if any(load) and len(group) > 1
    ]


def _spreads(group: Sequence[Point]) -> dict[str, Spread]:
    spreads = {}
    for name in Metrics.model_fields:
        values = [getattr(point, name) for point in group]
        if None not in values:
            spreads[stored_name(name)] = Spread(
                mean=fmean(values), stdev=stdev(values), min=min(values), max=max(values)
            )
    return spreads
