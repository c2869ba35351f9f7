"""A run's GPU time, and its dollars at the GPU nodes' hourly price."""

from datetime import datetime

from dynorig_perf.repeats import summarize
from dynorig_perf.result import Point, Result


def finalize(
    result: Result, *, since: datetime | None = None, until: datetime | None = None, released: bool = True
) -> Result:
    """The result with its GPU time and its costs.

    Args:
        result: The run so far. It may have been finalized before.
        since: When this run began to pay for the GPUs. Defaults to the start of its first phase on them.
        until: When the GPUs were released, or now. None if the server is someone else's, so only the phases count.
        released: Whether the GPUs are off at `until`.
    """
    phases = result.timeline.phases
    if since:  # An earlier run on the same nodes has paid for their start.
        phases = [each for each in phases if not each.gpu_held or each.ended_at >= since]
    held = [phase for phase in phases if phase.gpu_held]
    if until:
        seconds = (until - (since or min((phase.started_at for phase in held), default=until))).total_seconds()
    else:
        seconds = sum(phase.seconds for phase in held)
    seconds *= result.provenance.pool_share or 1
    changes = {"gpu_held_seconds": round(seconds, 3), "gpus_released": released, "phases": phases}
    return priced(result.model_copy(update={"timeline": result.timeline.model_copy(update=changes)}))


def priced(result: Result) -> Result:
    """The result with the run's cost and each valid point's price per token. Unchanged when no price is known."""
    hourly = result.provenance.hourly_cost_usd
    if hourly is None:
        return result
    points = [_priced(point, hourly * (result.provenance.pool_share or 1)) for point in result.points]
    provenance = result.provenance.model_copy(update={"cost_usd": hourly * result.timeline.gpu_held_seconds / 3600})
    return result.model_copy(update={"points": points, "repeats": summarize(points), "provenance": provenance})


def usd_per_million(hourly_usd: float, tokens_per_second: float) -> float:
    return hourly_usd / (tokens_per_second * 3600 / 1e6)


def _priced(point: Point, hourly: float) -> Point:
    if not point.valid or not point.output_tokens_per_second:
        return point
    cost = usd_per_million(hourly, point.output_tokens_per_second)
    return point.model_copy(update={"usd_per_million_output_tokens": cost})
