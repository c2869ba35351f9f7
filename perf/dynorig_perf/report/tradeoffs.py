"""The two plots of throughput against what a user feels."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dynorig_perf.report import canvas, words
from dynorig_perf.report.canvas import INK, MUTED, Plot
from dynorig_perf.report.frontier import frontier
from dynorig_perf.report.runs import Run, mean, rate, simulated_mark
from dynorig_perf.result import Point, PublishedPoint

Group = Sequence[Point] | Sequence[PublishedPoint]
# Runs that are compared lie close together, so their labels take turns.
_LABEL_CORNERS = (((8, 5), "left"), ((-8, 0), "right"), ((8, -11), "left"))


def throughput(runs: Sequence[Run]) -> Plot | None:
    axes = _axes("User tok/s, P50", words.LABELS[rate(runs)])
    legend = _draw(axes, runs, "user_tokens_per_second_p50", rate(runs), joined=True)
    caption = "Up and to the right is better. Each point is labelled with its concurrency."
    return _finish(axes, runs, "Throughput against user speed", caption, legend)


def latency(runs: Sequence[Run]) -> Plot | None:
    axes = _axes("Requests per second", "TTFT P95, ms")
    legend = _draw(axes, runs, "requests_per_second", "ttft_ms_p95", joined=False)
    caption = "Down and to the right is better. Rings mark the efficient frontier: no other point is better in both."
    kinds: dict[str, list[Point | PublishedPoint]] = {
        "Measured": [point for run in runs if not run.result.simulated for point in run.points],
        "Simulated": [point for run in runs if run.result.simulated for point in run.points],
        "Published": [row for group in _published(runs) for row in group],
    }
    for kind, rows in kinds.items():
        if best := frontier(rows):
            xs, ys = [row.requests_per_second or 0 for row in best], [row.ttft_ms_p95 or 0 for row in best]
            line = ":" if kind == "Published" else "--"
            axes.plot(xs, ys, line, color=MUTED, lw=0.9, marker="o", ms=11, mfc="none", mew=0.9, zorder=1)
            places = ", ".join(f"{row.concurrency} ({words.number(row.requests_per_second)} req/s)" for row in best)
            caption += f"\n{kind} frontier, by concurrency: {places}."
    return _finish(axes, runs, "Time to first token against request rate", caption, legend)


def _published(runs: Sequence[Run]) -> list[list[PublishedPoint]]:
    groups: list[list[PublishedPoint]] = []
    for run in runs:
        groups += [group for group in run.published.values() if group not in groups]
    return groups


def _axes(x_label: str, y_label: str) -> Axes:
    axes = Figure(figsize=(5.6, 3.7), layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    return axes


def _draw(axes: Axes, runs: Sequence[Run], x: str, y: str, *, joined: bool) -> list[tuple[str, str]]:
    legend = []
    for index, run in enumerate(runs):
        if _series(axes, list(run.measured.values()), x, y, canvas.color(index), index % 2, joined=joined):
            legend.append((canvas.color(index), run.label))
    if _series(axes, _published(runs), x, y, INK, 2, joined=False):
        legend.append((INK, "published"))
    return legend


def _series(axes: Axes, groups: Sequence[Group], x: str, y: str, color: str, corner: int, *, joined: bool) -> bool:
    """A mark for each repeat, and a label at their mean. False when the groups lack these metrics."""
    means = []
    published = color == INK
    for group in groups:
        rows = [row for row in group if getattr(row, x) is not None and getattr(row, y) is not None]
        if not rows:
            continue
        xs, ys = [getattr(row, x) for row in rows], [getattr(row, y) for row in rows]
        axes.plot(xs, ys, "D" if published else "o", color=color, ms=5 if published else 6, mec="white", mew=0.6)
        means.append((mean(rows, x) or 0, mean(rows, y) or 0))
        offset, alignment = _LABEL_CORNERS[corner]
        label = str(rows[0].concurrency or "")
        axes.annotate(label, means[-1], offset, textcoords="offset points", ha=alignment, color=color, fontsize=8)
    if joined and len(means) > 1:
        axes.plot(*zip(*means, strict=True), color=color, lw=1.5, zorder=1)
    return bool(means)


def _finish(axes: Axes, runs: Sequence[Run], title: str, caption: str, legend: list[tuple[str, str]]) -> Plot | None:
    if not legend:
        return None
    axes.set_xlim(0, axes.dataLim.x1 * 1.12 or 1)
    axes.set_ylim(0, axes.dataLim.y1 * 1.15 or 1)
    canvas.plain_ticks(axes.xaxis)
    canvas.plain_ticks(axes.yaxis)
    mark = simulated_mark(runs)
    assert isinstance(axes.figure, Figure)
    return Plot(title, mark, canvas.svg(axes.figure, mark), caption, legend)
