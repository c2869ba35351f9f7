"""When the GPUs started and when they stop."""

import math
from datetime import UTC, datetime, timedelta
from typing import Any

SHORTEST_USEFUL_RUN = timedelta(minutes=20)
"""Nodes take about this long to boot and load a model, so none is started with less time left."""


def stamp(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"


def start_clock(args: dict[str, Any]) -> dict[str, Any]:
    """A step, so the time stays in the stack's state until the stack is parked."""
    return {"since": stamp(datetime.now(UTC))}


def expiry(since: datetime, deadline: timedelta | None, latest_end: datetime | None) -> str | None:
    """When AWS turns the GPUs off: at the deadline, or before their Capacity Block ends."""
    ends = [end for end in (None if deadline is None else since + deadline, latest_end) if end]
    return stamp(min(ends)) if ends else None


def overdue(stack: str, since: datetime, deadline: timedelta | None, *, now: datetime, on: bool) -> str:
    """Why this `up` must not go on to the GPUs; empty if it may."""
    if deadline is None:
        return ""
    end = since + deadline
    too_late_to_start = not on and now - since > SHORTEST_USEFUL_RUN > end - now
    if now < end and not too_late_to_start:
        return ""
    hours = math.ceil((now - since + deadline) / timedelta(hours=1))
    state = "The GPUs are still on, under the deadline that AWS holds" if on else "No GPU was started"
    return (
        f"The deadline {'passed' if end <= now else 'is too near,'} at {stamp(end)}. {state}.\n"
        f"It counts from {stamp(since)}. To go on, raise it "
        f"(`pulumi config set -s {stack} deadline {hours}h`), or run `dynorig park {stack}`, after which "
        f"`dynorig run {stack}` starts a new clock."
    )
