"""The plot of where each run's time went."""

from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.figure import Figure

from dynorig_perf.report import canvas, words
from dynorig_perf.report.canvas import GREY, MUTED, Plot, Series
from dynorig_perf.report.runs import simulated_mark
from dynorig_perf.result import Timeline
from dynorig_perf.text import printable


class _Bar(NamedTuple):
    start: float
    seconds: float
    gpu_held: bool


def timeline(drawn: Sequence[Series]) -> Plot | None:
    shown = [(color, run, lanes) for run, color in drawn if (lanes := _lanes(run.result.timeline))]
    if not shown:
        return None
    end = max(bar.start + bar.seconds for _, _, lanes in shown for bars in lanes.values() for bar in bars)
    unit, unit_name = (60, "Minutes") if end > 600 else (1, "Seconds")
    heights = [len(lanes) + 0.4 for _, _, lanes in shown]
    figure = Figure(figsize=(11.6, 0.7 + 0.2 * sum(heights) + 0.3 * len(shown)), layout="constrained")
    panels = figure.subplots(len(shown), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (color, run, lanes) in zip(panels, shown, strict=True):
        for place, bars in enumerate(lanes.values()):
            spans = [(bar.start / unit, max(bar.seconds, end / 500) / unit) for bar in bars]
            colors = [color if bar.gpu_held else GREY for bar in bars]
            axes.broken_barh(spans, (place - 0.34, 0.68), facecolors=colors)
            total = words.duration(sum(bar.seconds for bar in bars))
            last = (max(map(sum, spans)), place)
            axes.annotate(total, last, (4, 0), textcoords="offset points", va="center", color=MUTED, fontsize=8)
        axes.set_title(canvas.shorten(run.label, 80), loc="left", fontsize=9, fontweight="bold")
        axes.set_yticks(range(len(lanes)), [canvas.shorten(name, 40) for name in lanes])
        axes.set(xlim=(0, end * 1.09 / unit or 1), ylim=(len(lanes) - 0.3, -0.7))
        axes.grid(axis="y", visible=False)
        canvas.plain_ticks(axes.xaxis)
    panels[-1].set_xlabel(f"{unit_name} from the start of the run")
    mark = simulated_mark([run for run, _ in drawn])
    return Plot("Timeline", canvas.svg(figure, mark), "GPUs were held in the coloured phases, not in the grey.")


def _lanes(times: Timeline) -> dict[str, list[_Bar]]:
    """Phases by name, in the order they began. Without phases, the totals are laid end to end."""
    lanes: dict[str, list[_Bar]] = {}
    phases = sorted(times.phases, key=lambda phase: phase.started_at.timestamp())
    for phase in phases:
        start = phase.started_at.timestamp() - phases[0].started_at.timestamp()
        lanes.setdefault(printable(phase.name), []).append(_Bar(start, phase.seconds, phase.gpu_held))
    if not phases:
        start = 0
        for name, seconds in words.gpu_time_parts(times).items():
            lanes[name] = [_Bar(start, seconds, gpu_held=True)]
            start += seconds
    return lanes
