"""The plot of one point over time: what the client saw, above what the server reported."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import cycle
from statistics import fmean, median
from typing import NamedTuple

from matplotlib.figure import Figure

from dynorig_perf.errors import InputError
from dynorig_perf.metrics import Window, loaded_window, rates_within
from dynorig_perf.records import RequestOutcome, RequestRecord
from dynorig_perf.report import canvas
from dynorig_perf.report.canvas import INK, MUTED, Plot
from dynorig_perf.report.runs import Run, simulated_mark
from dynorig_perf.result import Point
from dynorig_perf.telemetry.samples import Series, Signal, Telemetry, read_telemetry
from dynorig_perf.text import printable

_MAX_PLOTS = 4
_FEWEST_STEPS, _MOST_STEPS = 3, 100
_LOADED = "#e9f1fb"

Curve = dict[int, float]
"""By step. A step with no sample is left out."""


class _Panel(NamedTuple):
    title: str
    curves: list[tuple[str, Curve]]
    """Each with its colour."""
    top: float = 0
    """The least that the axis shows."""


class _Steps:
    """Equal parts of a point. Each is at least a second long, which is how often servers are sampled."""

    def __init__(self, requests: Sequence[RequestRecord]) -> None:
        self.start = min(each.start_ns for each in requests) / 1e9
        self.seconds = max(each.end_ns for each in requests) / 1e9 - self.start
        self.count = min(_MOST_STEPS, int(self.seconds))

    def at(self, step: float) -> float:
        return self.start + self.seconds * step / self.count

    def curve(self, timed: Iterable[tuple[float, float]], summary: Callable[[list[float]], float] = fmean) -> Curve:
        groups: dict[int, list[float]] = {}
        for at, value in timed:
            if 0 <= at - self.start < self.seconds and math.isfinite(value):
                groups.setdefault(int((at - self.start) / self.seconds * self.count), []).append(value)
        return {step: summary(groups[step]) for step in sorted(groups)}

    def total(self, sources: Sequence[Series], signal: Signal) -> Curve:
        """The sum, in the steps in which all that ever had such a sample have one."""
        parts = [part for each in sources if (part := self.curve(each.timed(signal)))]
        steps = [step for step in range(self.count) if parts and all(step in part for part in parts)]
        return {step: sum(part[step] for part in parts) for step in steps}


def over_time(runs: Sequence[Run]) -> list[Plot]:
    """Each run's best load and then, while there is room, its heaviest. Only a point with its records has a plot."""
    measured = [run for run in runs if run.measured]
    best = [(run, run.best[0]) for run in measured if run.best]
    heaviest = [(run, [*run.measured.values()][-1][0]) for run in measured]
    chosen = [*best, *((run, point) for run, point in heaviest if not run.best or point is not run.best[0])]
    plots = (_plot(run, point, named=len(runs) > 1) for run, point in chosen[:_MAX_PLOTS])
    return [plot for plot in plots if plot]


def _plot(run: Run, point: Point, *, named: bool) -> Plot | None:
    folder, requests = run.folder_of(point), run.requests_of(point)
    if not folder or not requests or (steps := _Steps(requests)).count < _FEWEST_STEPS:
        return None
    try:
        telemetry, damage = read_telemetry(folder), ""
    except InputError:
        telemetry, damage = Telemetry(), "Its telemetry.jsonl is damaged."
    workers = list(zip(cycle(canvas.COLORS), telemetry.workers))
    kv_use = _kv_use(steps, workers)
    panels = [
        _Panel("Output tok/s", [(INK, _throughput(steps, requests))]),
        _ttft(steps, requests),
        _queue(steps, requests, telemetry),
        kv_use,
        _Panel("Requests on each worker", [(color, steps.curve(worker.held_requests())) for color, worker in workers]),
        _power(steps, telemetry, run.result.provenance.gpus or 0),
    ]
    figure = _draw(
        [panel for panel in panels if _has_line(panel)], steps, loaded_window(requests) if point.loaded else None
    )
    caption = [
        "The shaded part is the loaded window." if point.loaded else "The point is too short to have a loaded window.",
        damage
        or (
            ""
            if _has_line(kv_use)
            else "The engine reported no KV use."
            if workers
            else "No worker's metrics were recorded."
        ),
    ]
    legend = [(color, _short_name(each)) for color, each in workers] if 1 < len(workers) <= len(canvas.COLORS) else []
    title = f"{run.label} at {point.load}" if named else str(point.load).capitalize()
    return Plot(f"{title}, over time", canvas.svg(figure, simulated_mark([run])), " ".join(caption).strip(), legend)


def _throughput(steps: _Steps, requests: Sequence[RequestRecord]) -> Curve:
    curve = {}
    for step in range(steps.count):
        start, end = window = Window(steps.at(step) * 1e9, steps.at(step + 1) * 1e9)
        under_way = [each for each in requests if each.start_ns <= end and each.end_ns >= start]
        curve[step] = rates_within(window, under_way, 0, None)["output_tokens_per_second"]
    return curve


def _first_tokens(requests: Sequence[RequestRecord]) -> list[tuple[float, float]]:
    """When each complete request was sent, and its TTFT in ms."""
    complete = (each for each in requests if each.outcome is RequestOutcome.COMPLETE)
    return [(each.start_ns / 1e9, each.ttft_ms) for each in complete if each.ttft_ms is not None]


def _ttft(steps: _Steps, requests: Sequence[RequestRecord]) -> _Panel:
    timed = _first_tokens(requests)
    curves = [(canvas.GREY, steps.curve(timed, max)), (INK, steps.curve(timed, median))]
    return _Panel("TTFT by time of sending, ms: median and longest", curves)


def _queue(steps: _Steps, requests: Sequence[RequestRecord], telemetry: Telemetry) -> _Panel:
    if waiting := steps.total(telemetry.workers, Signal.WAITING):
        return _Panel("Requests in the engines' queues", [(INK, waiting)])
    waits = [(sent, sent + ttft_ms / 1000) for sent, ttft_ms in _first_tokens(requests)]
    for step in range(steps.count if waits else 0):
        start, end = steps.at(step), steps.at(step + 1)
        waited = sum(min(end, last) - max(start, sent) for sent, last in waits if sent < end and last > start)
        waiting[step] = waited / (end - start)
    return _Panel("Requests waiting for a first token", [(INK, waiting)])


def _kv_use(steps: _Steps, workers: Sequence[tuple[str, Series]]) -> _Panel:
    shares = [(color, steps.total([worker], Signal.KV_USAGE)) for color, worker in workers]
    curves = [(color, {step: 100 * share for step, share in curve.items()}) for color, curve in shares]
    return _Panel("KV cache in use, %", curves, top=100)


def _power(steps: _Steps, telemetry: Telemetry, gpus: int) -> _Panel:
    sampled = [each for each in telemetry.with_role("gpu") if steps.curve(each.timed(Signal.WATTS))]
    which = f"only {len(sampled)} of {gpus}" if len(sampled) < gpus else "the"
    return _Panel(f"Power of {which} GPUs, W", [(INK, steps.total(sampled, Signal.WATTS))])


def _short_name(worker: Series) -> str:
    role = "worker" if worker.source.role == "aggregated" else worker.source.role
    return printable(f"{role} {worker.source.name.rpartition('-')[2]}")


def _has_line(panel: _Panel) -> bool:
    return any(len(curve) > 1 for _, curve in panel.curves)


def _draw(panels: Sequence[_Panel], steps: _Steps, loaded: Window | None) -> Figure:
    figure = Figure(figsize=(4.7, 0.6 + 0.76 * len(panels)), layout="constrained")
    column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    seconds = [steps.at(step + 0.5) - steps.start for step in range(steps.count)]
    for axes, panel in zip(column, panels, strict=True):
        for color, curve in panel.curves:
            # A line across a gap would show values that nobody saw.
            values = [curve.get(step, math.nan) for step in range(steps.count)]
            axes.plot(seconds, values, color=color, lw=1.3, marker="." if len(curve) < steps.count else "", ms=3)
        if loaded:
            axes.axvspan(*(edge / 1e9 - steps.start for edge in loaded), color=_LOADED, lw=0, zorder=0)
        axes.set_title(panel.title, loc="left", fontsize=9, color=MUTED, pad=3)
        axes.set(xlim=(0, steps.seconds), ylim=(0, max(panel.top, axes.dataLim.y1) * 1.1 or 1))
        canvas.plain_ticks(axes.xaxis)
        canvas.plain_ticks(axes.yaxis, most=3)
    column[-1].set_xlabel("Seconds from the first request")
    return figure
