"""The plots of cost and throughput against user speed, and of TTFT against the request rate."""

from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dynorig_perf.repeats import mean
from dynorig_perf.report import canvas, words
from dynorig_perf.report.canvas import INK, MUTED, Plot, Series
from dynorig_perf.report.frontier import frontier
from dynorig_perf.report.runs import rate, simulated_mark
from dynorig_perf.result import Point, PublishedPoint

Group = Sequence[Point] | Sequence[PublishedPoint]
_USER_SPEED = "user_tokens_per_second_p50"
# Runs that are compared lie close together, so their labels take turns.
_LABEL_CORNERS = (((6, 5), "left"), ((-7, -9), "right"), ((7, -11), "left"))


class _Chart(NamedTuple):
    axes: Axes
    legend: list[tuple[str, str]]
    caption: str


def cost(drawn: Sequence[Series]) -> Plot | None:
    chart = _chart(drawn, _USER_SPEED, "usd_per_million_output_tokens", joined=True)
    return _finish(chart, drawn, "Cost against user speed", "Down and to the right is better.")


def throughput(drawn: Sequence[Series]) -> Plot | None:
    chart = _chart(drawn, _USER_SPEED, rate([run for run, _ in drawn]), joined=True)
    return _finish(chart, drawn, "Throughput against user speed", "Up and to the right is better.")


def latency(drawn: Sequence[Series]) -> Plot | None:
    chart = _chart(drawn, "requests_per_second", "ttft_ms_p95", joined=False)
    caption = "Down and to the right is better. Rings mark the frontier: no other point is better in both."
    kinds: dict[str, list[Point | PublishedPoint]] = {
        "Measured": [point for run, _ in drawn if not run.result.simulated for point in run.points],
        "Simulated": [point for run, _ in drawn if run.result.simulated for point in run.points],
        "Published": [row for group in _published(drawn) for row in group],
    }
    for kind, rows in kinds.items():
        if chart and (best := frontier(rows)):
            xs, ys = [row.requests_per_second or 0 for row in best], [row.ttft_ms_p95 or 0 for row in best]
            line = ":" if kind == "Published" else "--"
            chart.axes.plot(xs, ys, line, color=MUTED, lw=0.9, marker="o", ms=11, mfc="none", mew=0.9, zorder=1)
            places = ", ".join(f"{_label(row)} ({words.number(row.requests_per_second)} req/s)" for row in best)
            by = "concurrency" if all(row.concurrency for row in best) else "load"
            if len(drawn) == 1:  # With several runs, a load alone does not name a point.
                caption += f"\n{kind} frontier, by {by}: {places}."
    return _finish(chart, drawn, "First token against request rate", caption)


def _published(drawn: Sequence[Series]) -> list[list[PublishedPoint]]:
    groups: list[list[PublishedPoint]] = []
    for run, _ in drawn:
        groups += [group for group in run.published.values() if group not in groups]
    return groups


def _label(row: Point | PublishedPoint) -> str:
    return f"{row.request_rate:g}/s" if isinstance(row, Point) and row.request_rate else str(row.concurrency or "")


def _chart(drawn: Sequence[Series], x: str, y: str, *, joined: bool) -> _Chart | None:
    axes = Figure(figsize=(4.3, 3.3), layout="constrained").subplots()
    axes.set(xlabel=words.label(x), ylabel=words.label(y))
    legend = []
    for index, (run, color) in enumerate(drawn):
        if _series(axes, list(run.measured.values()), x, y, color, index % 2, joined=joined):
            legend.append((color, run.label))
    if _series(axes, _published(drawn), x, y, INK, 2, joined=False):
        legend.append((INK, "published"))
    if not legend:
        return None
    floors = {limit for run, _ in drawn if (limit := _floor(run.limits, x))}
    ceilings = {run.limits[y] for run, _ in drawn if y in run.limits}
    axes.set_xlim(0, max([axes.dataLim.x1, *floors]) * 1.14 or 1)
    axes.set_ylim(0, max([axes.dataLim.y1, *ceilings]) * 1.15 or 1)
    for floor in floors:
        axes.axvspan(0, floor, color=canvas.OUTSIDE_SLO, alpha=0.05, lw=0, zorder=0)
        canvas.slo_line(axes, floor, vertical=True)
    for ceiling in ceilings:
        axes.axhspan(ceiling, axes.get_ylim()[1], color=canvas.OUTSIDE_SLO, alpha=0.05, lw=0, zorder=0)
        canvas.slo_line(axes, ceiling, vertical=False)
    canvas.plain_ticks(axes.xaxis)
    canvas.plain_ticks(axes.yaxis)
    hollow = any(not point.qualifies for run, _ in drawn for point in run.points if point.valid)
    return _Chart(axes, legend, " Labels give the load." + " Hollow points miss the SLO or are overloaded." * hollow)


def _floor(limits: dict[str, float], metric: str) -> float | None:
    """A ceiling on TPOT is a floor on user speed."""
    from_tpot = 1000 / limits["tpot_ms_p50"] if metric == _USER_SPEED and "tpot_ms_p50" in limits else 0
    return max(limits.get(metric, 0), from_tpot) or None


def _series(axes: Axes, groups: Sequence[Group], x: str, y: str, color: str, corner: int, *, joined: bool) -> bool:
    """A mark for each repeat, and a label at their mean. False when the groups lack these metrics."""
    means = []
    for group in groups:
        rows = [row for row in group if getattr(row, x) is not None and getattr(row, y) is not None]
        if not rows:
            continue
        for row in rows:
            if not isinstance(row, Point):
                axes.plot(getattr(row, x), getattr(row, y), "D", color=color, ms=4, mec="white", mew=0.5)
            else:
                fill = color if row.qualifies else "white"
                axes.plot(getattr(row, x), getattr(row, y), "o", mfc=fill, mec=color, ms=6, mew=1.2)
        means.append((mean(rows, x) or 0, mean(rows, y) or 0))
        offset, alignment = _LABEL_CORNERS[corner]
        if color != INK or len(groups) > 3:  # A few published rows stand beside the measured ones, which have labels.
            label = _label(rows[0])
            axes.annotate(label, means[-1], offset, textcoords="offset points", ha=alignment, color=color, fontsize=8)
    if joined and len(means) > 1:
        axes.plot(*zip(*means, strict=True), color=color, lw=1.5, zorder=1)
    return bool(means)


def _finish(chart: _Chart | None, drawn: Sequence[Series], title: str, caption: str) -> Plot | None:
    if chart is None:
        return None
    mark = simulated_mark([run for run, _ in drawn])
    assert isinstance(chart.axes.figure, Figure)
    opening, *rest = caption.split("\n")
    return Plot(
        title, mark, canvas.svg(chart.axes.figure, mark), "\n".join([opening + chart.caption, *rest]), chart.legend
    )
