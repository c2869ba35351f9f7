"""What a result records about the model's answers: the probes' outcomes and the accuracy."""

import math
from typing import Literal

from dynorig_perf.model import Record
from dynorig_perf.significance import Sample, difference

_Z_95 = 1.959964


class ProbeResult(Record):
    name: str
    status: Literal["passed", "failed", "not judged"]
    """A failed probe in a valid result is a warning: `onProbeFailure` was `warn`."""
    detail: str = ""
    """Why it failed or was not judged."""
    request: str | None = None
    reply: str | None = None
    """The exchange that failed, shortened. Both are untrusted text."""
    seconds: float = 0


class Accuracy(Record):
    task: str
    """`gsm8k`, or `custom` for the user's own questions."""
    sha256: str = ""
    """Of the questions that were asked. Scores are comparable only if this is the same."""
    score: float
    """`correct` / `total`."""
    low: float
    high: float
    """The bounds of the score's 95% Wilson interval."""
    correct: int
    total: int
    unparsed: int = 0
    """Replies without the final `#### answer` line that was asked for. They are graded by their last line."""
    failed: int = 0
    """Requests that failed or were cut short. They count as wrong."""
    truncated: int = 0
    """Replies that reached `outputTokens`."""
    min: float | None = None
    met: bool | None = None
    """Whether the score reaches `min`. Null without one, and on mock workers."""
    folder: str | None = None
    """Where the graded replies are, relative to the result."""

    def has_questions_of(self, other: "Accuracy") -> bool:
        return (self.task, self.sha256) == (other.task, other.sha256)

    def noise_against(self, other: "Accuracy") -> float:
        """The difference between the two scores that chance explains."""
        if not self.total or not other.total:
            return 1
        return difference(*(Sample.of_share(each.correct, each.total) for each in (self, other))).margin


def wilson_interval(correct: int, total: int) -> tuple[float, float]:
    """The 95% interval of a proportion. Unlike the normal approximation, it holds near 0 and 1."""
    centre = (correct + _Z_95**2 / 2) / (total + _Z_95**2)
    margin = _Z_95 * math.sqrt(correct * (total - correct) / total + _Z_95**2 / 4) / (total + _Z_95**2)
    return round(centre - margin, 6) or 0.0, round(centre + margin, 6)
