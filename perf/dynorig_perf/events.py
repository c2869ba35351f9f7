"""Log lines that a program can act on: a sentence for people, followed by a tag for code.

    The workers are no longer needed for this benchmark. [dynorig:gpus-idle]
    Point at concurrency 4, repeat 1: 512.0 tok/s [dynorig:point-finished {"valid": true}]

Code reads only the tag, so the sentence can be reworded freely. The tag is found anywhere in a line, because
Pulumi adds prefixes and colours on the way from a Job's log to the CLI. Runs on Python 3.10, without pydantic.
"""

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

LISTENER_VARIABLE = "DYNORIG_READS_EVENTS"
"""Set for a Pulumi update whose output a program reads. Without it, Pulumi shows the lines without their tags."""
_TAG = re.compile(r" \[dynorig:([a-z-]+)(?: (\{.*\}))?\]")

Printer = Callable[[str], None]
"""Takes one line for the user."""


class EventKind(Enum):
    WAITING = "waiting"
    """The deployment does not serve yet. The text says what is missing."""
    QUEUED = "queued"
    """The workers wait for capacity, so no GPU time passes. WAITING follows once they have it."""
    SERVING = "serving"
    """The deployment has answered a chat completion."""
    POINT_FINISHED = "point-finished"
    """A point's verdict is saved in `result.json`. Data: `valid` and `folder`."""
    GPUS_IDLE = "gpus-idle"
    """Nothing that the benchmark still has to do needs the server, so its GPUs can be released."""
    FAILED = "failed"
    """One graph of a round has failed, and the others go on. Data: `message`."""
    NO_CAPACITY = "no-capacity"
    """The GPU nodes did not come. The cluster is kept, so that another attempt need not build it again."""
    GPU_STATE = "gpu-state"
    """The text says whether GPUs are still on. It is out of date once they have been released."""


@dataclass(frozen=True)
class Event:
    """`str(event)` is the log line, and `parse` reads it back."""

    kind: EventKind
    text: str
    data: dict[str, Any] = field(default_factory=dict)
    position: int = 0
    """From 1, the graph of a round that it is about."""

    def __str__(self) -> str:
        fields = self.data | ({"position": self.position} if self.position else {})
        data = f" {json.dumps(fields)}" if fields else ""
        # The text may quote a server's message, which must not be able to start a line or a tag of its own.
        text = " ".join(self.text.splitlines()).replace("[dynorig:", "[dynorig ")
        return f"{text} [dynorig:{self.kind.value}{data}]"


def parse(line: str) -> Event | None:
    """The event in a line. None for an ordinary line, and for a kind that this version does not know."""
    if found := _TAG.search(line):
        try:
            data = json.loads(found[2] or "{}")
            return Event(EventKind(found[1]), line[: found.start()], data, data.pop("position", 0))
        except ValueError:
            pass
    return None


def plain(text: str) -> str:
    """One or more lines without their tags, for display."""
    return _TAG.sub("", text)


def for_pulumi(text: str | Event) -> str:
    """What a step prints or raises: with its tags only if a program reads them."""
    return str(text) if os.environ.get(LISTENER_VARIABLE) else plain(str(text))
