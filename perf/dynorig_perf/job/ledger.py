"""The run's result, saved whole after every change."""

import time
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Literal

from dynorig_perf.events import Event, Kind
from dynorig_perf.job.inputs import BenchmarkInput
from dynorig_perf.job.runtime import say
from dynorig_perf.repeats import summarize
from dynorig_perf.result import Phase, Point, Provenance, Result, SearchOutcome
from dynorig_perf.store import save

Span = Literal["worker_start_seconds", "warmup_seconds", "replay_seconds"]


class Ledger:
    def __init__(self, order: BenchmarkInput, folder: Path) -> None:
        self._folder = folder
        tools = {}
        with suppress(PackageNotFoundError):
            tools["aiperf"] = version("aiperf")
        self.result = Result(
            stack=order.stack,
            run_id=f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{folder.name[:4]}",
            simulated=False,
            valid=False,
            problems=["The run has not finished."],
            provenance=Provenance(
                tools=tools, gpus=order.endpoint.gpus, workload_sha256=order.workload.sha256 if order.workload else None
            ),
        )
        self._held_since = time.time()
        self._held_until: float | None = None
        folder.mkdir(parents=True, exist_ok=True)
        self._update()

    def note_simulated(self, simulated: bool) -> None:
        """One simulated point makes the whole result simulated."""
        self._update(simulated=simulated or self.result.simulated)

    def note_images(self, images: dict[str, str]) -> None:
        self._update(provenance=self.result.provenance.model_copy(update={"images": images}))

    def add_phase(self, name: str, span: Span, start: float, end: float) -> None:
        timeline, seconds = self.result.timeline, round(max(0, end - start), 3)
        phase = Phase(name=name, started_at=datetime.fromtimestamp(start, UTC), seconds=seconds, gpu_held=True)
        self._held_since = min(self._held_since, start) if timeline.phases else start
        changes = {"phases": [*timeline.phases, phase], span: round(getattr(timeline, span) + seconds, 3)}
        self._update(timeline=timeline.model_copy(update=changes))

    def add_point(self, point: Point) -> None:
        points = sorted([*self.result.points, point], key=lambda each: (each.concurrency, each.repeat))
        self._update(points=points, repeats=summarize(points))
        text = f"point {describe(point, simulated=self.result.simulated)}"
        say(str(Event(Kind.POINT_FINISHED, text, {"valid": point.valid, "folder": point.folder})))

    def note_gpus_idle(self) -> None:
        self._held_until = time.time()

    def finish(self, problems: list[str], search: SearchOutcome | None) -> None:
        self._update(valid=not problems, problems=problems, search=search)

    def _update(self, **changes: object) -> None:
        result = self.result.model_copy(update=changes)
        held = round((self._held_until or time.time()) - self._held_since, 3)
        self.result = result.model_copy(
            update={"timeline": result.timeline.model_copy(update={"gpu_held_seconds": held})}
        )
        save(self.result, self._folder)


def describe(point: Point, *, simulated: bool) -> str:
    counts = point.requests
    outcome = "not valid"
    if point.valid:
        per_gpu = point.output_tokens_per_second_per_gpu
        outcome = f"{per_gpu:,.1f} tok/s/GPU" if per_gpu else f"{point.output_tokens_per_second:,.1f} tok/s"
        outcome += " (simulated)" if simulated else ""
        outcome += {None: "", True: ", SLO met", False: ", SLO missed"}[point.slo_met]
    return (
        f"at concurrency {point.concurrency}, repeat {point.repeat}: {outcome}; {counts.planned} planned, "
        f"{counts.complete} complete, {counts.too_long} too long, {counts.failed} failed, {counts.cut_short} cut short"
        f"{'; kept from an earlier run' if point.reused else ''}"
    )
