"""The plots with a row or a point for each run: where its time went, and the history of each headline metric."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from matplotlib.figure import Figure

from dynorig_perf.repeats import known, mean
from dynorig_perf.report import canvas, words
from dynorig_perf.report.canvas import COLORS, GREY, MUTED, OUTSIDE_SLO, ColoredRun, Plot
from dynorig_perf.report.history import HistoryEntry, images_of, title_of
from dynorig_perf.report.runs import headline_metrics, other_work, simulated_mark
from dynorig_perf.result import Timeline
from dynorig_perf.text import printable

_LINE, _BETTER = COLORS[0], COLORS[2]
_MOST_DATES = 5
_TREND_CAPTION = "A dashed line marks a new image. The line breaks at a run that has no figure or did other work."


class _Bar(NamedTuple):
    start: float
    seconds: float
    gpu_held: bool


def timeline(drawn: Sequence[ColoredRun]) -> Plot | None:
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


def trend(entries: Sequence[HistoryEntry]) -> Plot | None:
    runs = [each.run for each in entries]
    metrics = known([point for each in entries for point in each.points], headline_metrics(runs))
    if len(entries) < 2 or not metrics:
        return None
    figure = Figure(figsize=(11.6, 2.7), layout="constrained")
    dated = range(len(runs) - 1, -1, -len(runs) // _MOST_DATES)
    dates = [f"{date:%b %d}" if (date := runs[place].started_at) else "undated" for place in dated]
    steps = list(enumerate(pairwise(runs), 1))
    joined = [place for place, (before, run) in steps if not other_work(run, before)]
    new_images = [place - 0.5 for place, (before, run) in steps if images_of(run) != images_of(before)]
    for axes, metric in zip(figure.subplots(1, len(metrics), squeeze=False)[0], metrics, strict=True):
        values = {place: value for place, each in enumerate(entries) if (value := mean(each.points, metric))}
        for place in joined:
            if {place - 1, place} <= values.keys():
                axes.plot([place - 1, place], [values[place - 1], values[place]], color=GREY, lw=1.4)
        colors = [_color(entries[place], metric) for place in values]
        axes.scatter(list(values), list(values.values()), s=22, c=colors, zorder=3)
        axes.vlines(new_images, 0, 1, transform=axes.get_xaxis_transform(), colors=MUTED, lw=0.8, linestyles="dashed")
        axes.set_title(words.label(metric), loc="left", fontsize=9, fontweight="bold")
        axes.set_xticks(dated, dates)
        # A fixed margin keeps a steady series from looking wild.
        low, high = min(values.values(), default=0), max(values.values(), default=1)
        axes.set(xlim=(-0.6, len(runs) - 0.4), ylim=(low * 0.9, high * 1.1))
        axes.grid(axis="x", visible=False)
        canvas.plain_ticks(axes.yaxis)
    legend = [(_LINE, "Not marked"), (OUTSIDE_SLO, "Worse than usual"), (_BETTER, "Better than usual")]
    return Plot(f"Trend of {title_of(runs)}", canvas.svg(figure, simulated_mark(runs)), _TREND_CAPTION, legend)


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


def _color(entry: HistoryEntry, metric: str) -> str:
    marks = (OUTSIDE_SLO if each.worse else _BETTER for each in entry.departures if each.metric == metric)
    return next(marks, _LINE)
