"""Dollars, from the GPU nodes' hourly price."""

from dynorig_perf.repeats import summarize
from dynorig_perf.result import Point, Result


def priced(result: Result) -> Result:
    """The result with the run's cost and each valid point's price per token. Unchanged when no price is known."""
    hourly = result.provenance.hourly_cost_usd
    if hourly is None:
        return result
    points = [_priced(point, hourly) for point in result.points]
    provenance = result.provenance.model_copy(update={"cost_usd": hourly * result.timeline.gpu_held_seconds / 3600})
    return result.model_copy(update={"points": points, "repeats": summarize(points), "provenance": provenance})


def _priced(point: Point, hourly: float) -> Point:
    if not point.valid or not point.output_tokens_per_second:
        return point
    cost = usd_per_million(hourly, point.output_tokens_per_second)
    return point.model_copy(update={"usd_per_million_output_tokens": cost})


def usd_per_million(hourly_usd: float, tokens_per_second: float) -> float:
    return hourly_usd / (tokens_per_second * 3600 / 1e6)
