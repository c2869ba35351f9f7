"""The plots of cost and throughput against user speed, and of TTFT against the request rate."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dynorig_perf.repeats import mean
from dynorig_perf.report import canvas, words
from dynorig_perf.report.canvas import INK, MUTED, ColoredRun, Label, Plot
from dynorig_perf.report.runs import simulated_mark, throughput_metric
from dynorig_perf.result import Metrics, Point, PublishedPoint

Group = Sequence[Point] | Sequence[PublishedPoint]
_Measured = TypeVar("_Measured", bound=Metrics)
_USER_SPEED = "user_tokens_per_second_p50"
_TTFTS = ("ttft_ms_p95", "ttft_ms_p99", "ttft_ms_p50")


class _Chart(NamedTuple):
    axes: Axes
    legend: list[tuple[str, str]]
    caption: str
    labels: list[Label]


def cost(drawn: Sequence[ColoredRun]) -> Plot | None:
    chart = _chart(drawn, _USER_SPEED, "usd_per_million_output_tokens", joined=True)
    return _finish(chart, drawn, "Cost against user speed", "Down and to the right is better.")


def throughput(drawn: Sequence[ColoredRun]) -> Plot | None:
    chart = _chart(drawn, _USER_SPEED, throughput_metric([run for run, _ in drawn]), joined=True)
    return _finish(chart, drawn, "Throughput against user speed", "Up and to the right is better.")


def latency(drawn: Sequence[ColoredRun]) -> Plot | None:
    ttft = next((name for name in _TTFTS if any(name in run.limits for run, _ in drawn)), _TTFTS[0])
    chart = _chart(drawn, "requests_per_second", ttft, joined=False)
    caption = "Down and to the right is better. Rings mark the frontier: no other point is better in both."
    kinds: dict[str, list[Point | PublishedPoint]] = {
        "The": [point for run, _ in drawn for point in run.points],
        "The published": [row for group in _published(drawn) for row in group],
    }
    for kind, rows in kinds.items():
        if chart and (best := frontier(rows, ttft)):
            xs, ys = [row.requests_per_second or 0 for row in best], [getattr(row, ttft) or 0 for row in best]
            line = ":" if kind == "The published" else "--"
            chart.axes.plot(xs, ys, line, color=MUTED, lw=0.9, marker="o", ms=11, mfc="none", mew=0.9, zorder=1)
            places = ", ".join(f"{_label(row)} ({words.number(row.requests_per_second)} req/s)" for row in best)
            by = "concurrency" if all(row.concurrency for row in best) else "load"
            if len(drawn) == 1:  # With several runs, a load alone does not name a point.
                caption += f"\n{kind} frontier, by {by}: {places}."
    return _finish(chart, drawn, "First token against request rate", caption)


def frontier(rows: Sequence[_Measured], ttft: str = "ttft_ms_p95") -> list[_Measured]:
    """The rows that no other beats in one of rate and latency while matching it in the other, slowest rate first."""
    placed = [
        (row.requests_per_second, getattr(row, ttft), row)
        for row in rows
        if row.requests_per_second is not None and getattr(row, ttft) is not None
    ]
    kept: list[tuple[float, float, _Measured]] = []
    for served, latency, row in sorted(placed, key=lambda entry: (-entry[0], entry[1])):
        if not kept or latency < kept[-1][1] or (served, latency) == kept[-1][:2]:
            kept.append((served, latency, row))
    return [row for _, _, row in reversed(kept)]


def _published(drawn: Sequence[ColoredRun]) -> list[list[PublishedPoint]]:
    groups: list[list[PublishedPoint]] = []
    for run, _ in drawn:
        groups += [group for group in run.published.values() if group not in groups]
    return groups


def _label(row: Point | PublishedPoint) -> str:
    return f"{row.request_rate:g}/s" if isinstance(row, Point) and row.request_rate else str(row.concurrency or "")


def _chart(drawn: Sequence[ColoredRun], x: str, y: str, *, joined: bool) -> _Chart | None:
    """None unless there is a curve, or there are three dots. A table says all that fewer would."""
    series = [(color, run.label, _having(list(run.measured.values()), x, y)) for run, color in drawn]
    series = [each for each in [*series, (INK, "published", _having(_published(drawn), x, y))] if each[2]]
    counts = [len(groups) for _, _, groups in series]
    if sum(counts) < 3 and counts != [2]:
        return None
    axes = Figure(figsize=(4.3, 3.3), layout="constrained").subplots()
    axes.set(xlabel=words.label(x), ylabel=words.label(y))
    labels = []
    for color, _, groups in series:
        labels += _series(axes, groups, x, y, color, joined=joined and color != INK)
    floors = {limit for run, _ in drawn if (limit := _floor(run.limits, x))}
    ceilings = {run.limits[y] for run, _ in drawn if y in run.limits}
    axes.set_xlim(0, max([axes.dataLim.x1, *floors]) * 1.14 or 1)
    axes.set_ylim(0, max([axes.dataLim.y1, *ceilings]) * 1.15 or 1)
    for turn, floor in enumerate(sorted(floors)):
        axes.axvspan(0, floor, color=canvas.OUTSIDE_SLO, alpha=0.05, lw=0, zorder=0)
        canvas.slo_line(axes, floor, vertical=True, turn=turn)
    for turn, ceiling in enumerate(sorted(ceilings)):
        axes.axhspan(ceiling, axes.get_ylim()[1], color=canvas.OUTSIDE_SLO, alpha=0.05, lw=0, zorder=0)
        canvas.slo_line(axes, ceiling, vertical=False, turn=turn)
    canvas.plain_ticks(axes.xaxis)
    canvas.plain_ticks(axes.yaxis)
    hollow = any(not point.qualifies for run, _ in drawn for point in run.points if point.valid)
    caption = " Labels give the load." + " Hollow points miss the SLO or are overloaded." * hollow
    return _Chart(axes, [(color, name) for color, name, _ in series], caption, labels)


def _having(groups: Sequence[Group], x: str, y: str) -> list[Group]:
    return [group for group in groups if mean(group, x) is not None and mean(group, y) is not None]


def _floor(limits: dict[str, float], metric: str) -> float | None:
    """A ceiling on TPOT is a floor on user speed."""
    from_tpot = 1000 / limits["tpot_ms_p50"] if metric == _USER_SPEED and "tpot_ms_p50" in limits else 0
    return max(limits.get(metric, 0), from_tpot) or None


def _series(axes: Axes, groups: Sequence[Group], x: str, y: str, color: str, *, joined: bool) -> list[Label]:
    """Draws a mark for each repeat, and returns a label for their mean."""
    labels = []
    for group in groups:
        rows = [row for row in group if getattr(row, x) is not None and getattr(row, y) is not None]
        for row in rows:
            if not isinstance(row, Point):
                axes.plot(getattr(row, x), getattr(row, y), "D", color=color, ms=4, mec="white", mew=0.5)
            else:
                fill = color if row.qualifies else "white"
                axes.plot(getattr(row, x), getattr(row, y), "o", mfc=fill, mec=color, ms=6, mew=1.2)
        labels.append(Label(_label(group[0]), mean(group, x) or 0, mean(group, y) or 0, color))
    if joined and len(labels) > 1:
        axes.plot([label.x for label in labels], [label.y for label in labels], color=color, lw=1.5, zorder=1)
    return labels


def _finish(chart: _Chart | None, drawn: Sequence[ColoredRun], title: str, caption: str) -> Plot | None:
    if chart is None:
        return None
    assert isinstance(chart.axes.figure, Figure)
    picture = canvas.svg(chart.axes.figure, simulated_mark([run for run, _ in drawn]), (chart.axes, chart.labels))
    opening, *rest = caption.split("\n")
    return Plot(title, picture, "\n".join([opening + chart.caption, *rest]), chart.legend)
