"""The plot of how latencies spread, from the records beside a result or else from its percentiles."""

from collections.abc import Sequence
from dataclasses import dataclass

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dynorig_perf.metrics import PERCENTILES, CompletedRequests, percentile
from dynorig_perf.repeats import mean
from dynorig_perf.report import canvas, words
from dynorig_perf.report.canvas import INK, ColoredRun, Plot
from dynorig_perf.report.runs import Run, simulated_mark
from dynorig_perf.result import Load, Point

_PANELS = {"ttft_ms": "Time to first token, ms", "tpot_ms": "Time per output token, ms", "e2e_ms": "End to end, ms"}
_MAX_STROKES = 150
"""A row shows this many evenly spaced quantiles, so that the page does not grow with the workload."""


@dataclass(frozen=True)
class _Row:
    label: str
    color: str
    points: list[Point]
    strokes: dict[str, list[float]]


def distributions(drawn: Sequence[ColoredRun]) -> Plot | None:
    runs = [run for run, _ in drawn]
    rows = [
        _Row(_label(run, load, alone=len(runs) == 1), color, group, _strokes(run, group))
        for run, color in drawn
        for load, group in run.measured.items()
    ]
    rows.sort(key=lambda row: row.points[0].load.order)
    panels = [name for name in _PANELS if any(_percentiles(row, name) for row in rows)]
    if not panels:
        return None
    figure = Figure(figsize=(11.6, 0.95 + 0.32 * len(rows)), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(panels), sharey=True, squeeze=False)[0], panels, strict=True):
        limits = {
            (metric[-3:].upper(), limit)
            for run in runs
            for metric, limit in run.limits.items()
            if metric.startswith(name)
        }
        _panel(axes, rows, name, limits)
    caption = "The dot is P50, and the ticks are P95 and P99."
    with_records = sum(bool(row.strokes) for row in rows)
    if with_records:
        caption += " The strokes behind them are the complete requests, dense where most lie."
    if with_records < len(rows):
        caption += " Where the per-request records are not beside a result, only its percentiles are shown."
    mark = simulated_mark(runs)
    legend = [(color, run.label) for run, color in drawn if run.measured and len(drawn) > 1]
    return Plot("Latency distributions", canvas.svg(figure, mark), caption, legend)


def _label(run: Run, load: Load, *, alone: bool) -> str:
    return str(load) if alone else f"{canvas.shorten(run.name)} at {words.load(load)}"


def _strokes(run: Run, points: Sequence[Point]) -> dict[str, list[float]]:
    """Empty unless every repeat has its records."""
    pooled: dict[str, list[float]] = {name: [] for name in _PANELS}
    for point in points:
        if not (requests := run.requests_of(point)):
            return {}
        answers = CompletedRequests(requests)
        for name, values in pooled.items():
            values.extend(answers.timing(name))
    return {name: _thin(sorted(values)) for name, values in pooled.items()}


def _thin(ordered: list[float]) -> list[float]:
    if len(ordered) <= _MAX_STROKES:
        return ordered
    return [percentile(ordered, 100 * step / (_MAX_STROKES - 1)) for step in range(_MAX_STROKES)]


def _percentiles(row: _Row, name: str) -> list[float]:
    values = (mean(row.points, f"{name}_p{percent}") for percent in PERCENTILES)
    return [value for value in values if value is not None]


def _panel(axes: Axes, rows: Sequence[_Row], name: str, limits: set[tuple[str, float]]) -> None:
    drawn = [limit for _, limit in limits]
    for turn, (rank, limit) in enumerate(sorted(limits)):
        canvas.slo_line(axes, limit, vertical=True, label=f"SLO {rank}", turn=turn)
    for place, row in enumerate(rows):
        strokes, marks = row.strokes.get(name, []), _percentiles(row, name)
        drawn += strokes + marks
        axes.vlines(strokes, place - 0.32, place + 0.32, color=row.color, alpha=0.3, lw=1)
        axes.plot(marks, [place] * len(marks), color=row.color, lw=1.6)
        axes.plot(marks[1:], [place] * len(marks[1:]), "|", color=INK, ms=8, mew=1.3)
        axes.plot(marks[:1], [place] * len(marks[:1]), "o", color=row.color, ms=7, mec="white", mew=1)
    span = max(drawn) / min(drawn) if min(drawn) > 0 else 1
    if span > 30:
        axes.set_xscale("log")
    else:
        axes.set_xlim(0, max(drawn) * 1.06 or 1)
    canvas.plain_ticks(axes.xaxis, log_span=span if span > 30 else None)
    axes.set_xlabel(_PANELS[name] + (" (log scale)" if span > 30 else ""))
    axes.set_yticks(range(len(rows)), [row.label for row in rows])
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.grid(axis="y", visible=False)
