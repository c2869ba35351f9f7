"""The run's result, saved after every change. Whoever knows when the GPUs went off adds their time and cost."""

from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Literal

from dynorig_perf.events import Event, EventKind
from dynorig_perf.job.inputs import BenchmarkInput
from dynorig_perf.repeats import summarize
from dynorig_perf.result import Phase, Point, Provenance, Result, SearchOutcome
from dynorig_perf.search import small_samples
from dynorig_perf.store import save

Span = Literal["worker_start_seconds", "warmup_seconds", "replay_seconds"]


def new_run_id(uid: str) -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{uid[:4]}"


class ResultWriter:
    def __init__(self, job: BenchmarkInput, folder: Path, log: Callable[[str], None], run_id: str) -> None:
        self.folder, self.log = folder, log
        tools = {}
        with suppress(PackageNotFoundError):
            tools["aiperf"] = version("aiperf")
        self._slo = job.benchmark.slo
        self.result = Result(
            stack=job.stack,
            run_id=run_id,
            simulated=False,
            valid=False,
            problems=["The run has not finished."],
            provenance=Provenance(
                tools=tools, gpus=job.endpoint.gpus, workload_sha256=job.workload.sha256 if job.workload else None
            ),
        )
        folder.mkdir(parents=True, exist_ok=True)
        self.update()

    def note_simulated(self, simulated: bool) -> None:
        """One simulated point makes the whole result simulated."""
        self.update(simulated=simulated or self.result.simulated)

    def note_images(self, images: dict[str, str]) -> None:
        self.update(provenance=self.result.provenance.model_copy(update={"images": images}))

    def note_driver(self, version: str) -> None:
        self.update(provenance=self.result.provenance.model_copy(update={"gpu_driver": version}))

    def add_note(self, note: str) -> None:
        """Logs and records, once, something that the run could not know or do."""
        if note not in self.result.notes:
            self.log(f"Note: {note}")
            self.update(notes=[*self.result.notes, note])

    def add_phase(self, name: str, span: Span | None, start: float, end: float) -> None:
        """Adds time on the GPUs to the timeline, and to the total that `span` names."""
        timeline, seconds = self.result.timeline, round(max(0, end - start), 3)
        phase = Phase(name=name, started_at=datetime.fromtimestamp(start, UTC), seconds=seconds, gpu_held=True)
        changes: dict[str, object] = {"phases": [*timeline.phases, phase]}
        if span:
            changes[span] = round(getattr(timeline, span) + seconds, 3)
        self.update(timeline=timeline.model_copy(update=changes))

    def add_point(self, point: Point) -> None:
        points = sorted([*self.result.points, point], key=lambda each: (each.load.order, each.repeat))
        self.update(points=points, repeats=summarize(points))
        text = describe(point, simulated=self.result.simulated)
        text = ". ".join([text, *small_samples([point], self._slo)[:1]])
        self.log(str(Event(EventKind.POINT_FINISHED, text, {"valid": point.valid, "folder": point.folder})))

    def finish(self, problems: list[str], search: SearchOutcome | None) -> None:
        self.update(valid=not problems, problems=problems, search=search)

    def update(self, **changes: object) -> None:
        """Sets fields of the result, and saves it."""
        self.result = self.result.model_copy(update=changes)
        save(self.result, self.folder)


def describe(point: Point, *, simulated: bool) -> str:
    counts = point.requests
    outcome = "not valid"
    if point.valid:
        per_gpu = point.output_tokens_per_second_per_gpu
        outcome = f"{per_gpu:,.1f} tok/s/GPU" if per_gpu else f"{point.output_tokens_per_second:,.1f} tok/s"
        outcome += " (simulated)" if simulated else ""
        outcome += ", overloaded" if point.overloaded else ""
        outcome += {None: "", True: ", SLO met", False: ", SLO missed"}[point.slo_met]
    return (
        f"Point at {point.load}, repeat {point.repeat}: {outcome}; {counts.planned} planned, "
        f"{counts.complete} complete, {counts.too_long} too long, {counts.failed} failed, {counts.cut_short} cut short"
        f"{'; kept from an earlier run' if point.reused else ''}"
    )
