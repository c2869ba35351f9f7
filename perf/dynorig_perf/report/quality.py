"""How a report shows the probes and the accuracy."""

from collections import Counter
from collections.abc import Callable, Sequence

from dynorig_perf.quality import Accuracy
from dynorig_perf.report.runs import Run
from dynorig_perf.report.words import MISSING, number
from dynorig_perf.text import printable


def short_columns(runs: Sequence[Run]) -> dict[str, Callable[[Run], str]]:
    """By heading, the cells that stand beside a run's speed. A column that no run fills is left out."""
    columns: dict[str, Callable[[Run], str]] = {}
    if any(run.result.accuracy for run in runs):
        columns["Accuracy"] = _accuracy_cell
    if any(run.result.probes for run in runs):
        columns["Probes"] = _probes_cell
    return columns


def score(accuracy: Accuracy) -> str:
    return f"{number(accuracy.score * 100, None if accuracy.min is None else accuracy.min * 100)}%"


def accuracy_text(run: Run, accuracy: Accuracy) -> str:
    task = printable(accuracy.task)
    if run.result.simulated:
        return f"{task}: not judged, because mock workers answered its {accuracy.total:,} questions with random text."
    rest = {"unparsed": accuracy.unparsed, "failed": accuracy.failed, "truncated": accuracy.truncated}
    counts = [
        f"{accuracy.correct:,} of {accuracy.total:,} correct",
        *(f"{n:,} {outcome}" for outcome, n in rest.items() if n),
    ]
    interval = f"{accuracy.low * 100:.1f} to {accuracy.high:.1%}"
    minimum = "" if accuracy.min is None else f" The minimum is {accuracy.min * 100:g}%."
    return f"{task}: {score(accuracy)} (95% interval {interval}); {', '.join(counts)}.{minimum}"


def _accuracy_cell(run: Run) -> str:
    if (accuracy := run.result.accuracy) is None:
        return MISSING
    return "not judged" if run.result.simulated else f"{score(accuracy)}\n{accuracy.low * 100:.0f}-{accuracy.high:.0%}"


def _probes_cell(run: Run) -> str:
    counts = Counter[str](probe.status for probe in run.result.probes)
    labels = {"failed": "FAILED", "passed": "passed", "not judged": "not judged"}
    return "\n".join(f"{counts[status]} {label}" for status, label in labels.items() if counts[status]) or MISSING
