"""When the GPUs started and when they stop."""

import math
from datetime import UTC, datetime, timedelta
from typing import Any

from dynorig_perf.errors import RunError

SHORTEST_USEFUL_RUN = timedelta(minutes=20)
"""Nodes take about this long to boot and load a model, so none is started with less time left."""


def stamp(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"


def start_clock(args: dict[str, Any]) -> dict[str, Any]:
    """A step, so the time stays in the stack's state until the stack is parked."""
    return {"since": stamp(datetime.now(UTC))}


def expiry(
    stack: str, since: datetime, deadline: timedelta | None, latest_end: datetime | None, *, now: datetime, on: bool
) -> str | None:
    """When AWS turns the GPUs off. Raises RunError if that has passed, so that no `up` restarts them unasked."""
    if deadline is not None:
        end = since + deadline
        too_late_to_start = not on and now - since > SHORTEST_USEFUL_RUN > end - now
        if end <= now or too_late_to_start:
            hours = math.ceil((now - since + deadline) / timedelta(hours=1))
            state = "The GPUs are still on, under the deadline that AWS holds" if on else "No GPU was started"
            raise RunError(
                f"The deadline {'passed' if end <= now else 'is too near,'} at {stamp(end)}. {state}.\n"
                f"It counts from the first attempt to start the pool, at {stamp(since)}. To go on, raise it "
                f"(`pulumi config set -s {stack} deadline {hours}h`), or run `dynorig park {stack}`, after which "
                f"`dynorig run {stack}` starts a new clock."
            )
        latest_end = min(end, latest_end or end)
    return stamp(latest_end) if latest_end else None
