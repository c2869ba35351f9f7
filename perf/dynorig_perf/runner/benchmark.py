"""One benchmark run: decides which points to measure, judges each, and saves the result."""

import resource
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean

from dynorig_perf.errors import InputError, RunError, explain
from dynorig_perf.export import find_records, read_requests, read_summary
from dynorig_perf.job.inputs import BenchmarkInput
from dynorig_perf.result import Point, RequestCounts, Result, SearchOutcome
from dynorig_perf.runner.aiperf_command import forces_length, planned_requests, prompt_plan
from dynorig_perf.runner.kept import KeptPoints
from dynorig_perf.runner.points import ActiveRun, PlannedPoint, PointRunner
from dynorig_perf.runner.result_writer import ResultWriter, describe, new_run_id
from dynorig_perf.runner.server import Server
from dynorig_perf.search import best, likely_next, next_load
from dynorig_perf.specs import SearchSpec
from dynorig_perf.telemetry.diagnosis import diagnose
from dynorig_perf.telemetry.gpus import LONGEST_GAP_SECONDS, SHORTEST_POINT_SECONDS
from dynorig_perf.telemetry.samples import Signal, read_telemetry
from dynorig_perf.telemetry.summary import with_telemetry
from dynorig_perf.verdict import judge, meets
from dynorig_perf.workloads import repeats_warning, unreachable_load

_OPEN_FILES = 600_000
_PATIENCE_SECONDS = 30


class BenchmarkRunner:
    def __init__(
        self,
        job: BenchmarkInput,
        server: Server,
        folder: Path,
        *,
        log: Callable[[str], None],
        kept: KeptPoints | None = None,
        aiperf_python: str = sys.executable,
        run_id: str | None = None,
        grace_seconds: float = 4,
        served_model: str | None = None,
    ) -> None:
        """Without `kept`, every point is measured.

        `grace_seconds` is how long AIPerf has to write its records after an interrupt.
        `served_model` is the name in the server's streams. By default, it is the one in the first point's.
        """
        load: str = "workload.speedup" if job.benchmark.pace == "timestamps" else job.benchmark.pace
        load = "search.max" if job.benchmark.search else load
        self._settings = job.settings.model_copy(update={"load": f"`benchmark.{load}`"})
        self._grace_seconds, self._served_model = grace_seconds, served_model
        self._job, self._folder, self._log, self._kept = job, folder, log, kept
        self.writer = ResultWriter(job, folder, log, run_id or new_run_id(folder.name))
        self._runner = PointRunner(job, server, self.writer, aiperf_python, self._on_finished)
        if job.workload and job.workload.repeated and job.endpoint.prefix_caching:
            self.writer.add_note(repeats_warning(job.workload.repeated, job.workload.rows))
        for difference in job.workload.differences if job.workload else ():
            self.writer.add_note(difference)

    def run(self) -> Result:
        """Raises RunError if the run is not valid or is interrupted. The result is saved either way."""
        _raise_open_file_limit()
        spec = self._job.benchmark
        outcome = None
        try:
            require_reachable_load(self._job)
            if spec.search:
                outcome = self._search(spec.search)
            else:
                self._measure(self._plan(spec.listed_loads))
            self._runner.finish()
        except (Exception, KeyboardInterrupt) as error:
            raise self._abandon(error) from error
        self.writer.finish(self._runner.problems, outcome)
        if self._runner.problems:
            raise RunError(f"The result is not valid. {' '.join(self._runner.problems)}")
        return self.writer.result

    def _abandon(self, error: BaseException) -> RunError:
        reason = explain(error)
        patience = self._grace_seconds if isinstance(error, KeyboardInterrupt) else _PATIENCE_SECONDS
        try:
            self._runner.abandon(reason, patience)
        finally:
            self.writer.finish([reason], None)
        broken = [point for point in self.writer.result.points if not point.valid]
        return RunError("\n".join([reason, *(f"{describe(point, simulated=False)}." for point in broken)]))

    def _search(self, search: SearchSpec) -> SearchOutcome:
        spec = self._job.benchmark
        by_rate = spec.pace == "requestRate"
        measured: dict[float, float | None] = {}
        while (load := next_load(spec, measured)) is not None:
            guesses = [PlannedPoint(guess, 1, spec.pace) for guess in likely_next(spec, measured, load)]
            planned = self._plan([load])
            self._measure(planned, guesses)
            if not guesses and next_load(spec, {**measured, load: 0}) is None:
                self._runner.finish()  # Whatever its verdict, this point is the last.
            self._runner.judge_all()
            folders = {each.folder for each in planned}
            points = [point for point in self.writer.result.points if point.folder in folders]
            score = load if by_rate else fmean(point.output_tokens_per_second or 0 for point in points)
            measured[load] = score if all(point.slo_met for point in points) else None
        found, what = best(measured), "request rate" if by_rate else "concurrency"
        if found is None:
            self._log(f"No {what} from {search.min:g} to {search.max:g} meets the SLO")
        else:
            self._log(f"The best {what} that meets the SLO is {found:g}")
        if by_rate:
            return SearchOutcome(best_concurrency=None, tried=[], best_request_rate=found, tried_rates=list(measured))
        return SearchOutcome(best_concurrency=int(found) if found else None, tried=list(map(int, measured)))

    def _plan(self, loads: list[float]) -> list[PlannedPoint]:
        spec = self._job.benchmark
        return [PlannedPoint(load, repeat + 1, spec.pace) for repeat in range(spec.repeats) for load in loads]

    def _measure(self, points: list[PlannedPoint], guesses: Sequence[PlannedPoint] = ()) -> None:
        missing = [point for point in points if not self._reuse(point)]
        guesses = [guess for guess in guesses if not (self._kept and self._kept.find(guess))]
        for position, point in enumerate(missing):
            self._runner.measure(point, [*missing[position + 1 :], *guesses])

    def _reuse(self, planned: PlannedPoint) -> bool:
        if not self._kept or not (kept := self._kept.find(planned)):
            return False
        self._kept.link_files(kept)
        point = self._judge(planned, [])  # The limits or the files may have changed.
        if not point.valid:
            shutil.rmtree(self._folder / planned.folder, ignore_errors=True)
            return False
        self.writer.note_simulated(kept.simulated)
        how = kept.point.model_dump(include={"cold_start", "seed", "started_at"}, by_alias=False)
        self._add(planned, point.model_copy(update={**how, "reused": True}))
        return True

    def _on_finished(self, active: ActiveRun, planned: PlannedPoint) -> None:
        cold_start = "freshPrompts" if self._job.endpoint.prefix_caching else "noPrefixCache"
        how = {"cold_start": cold_start, "seed": active.run.seed, "started_at": active.started_at}
        point = self._judge(planned, active.problems).model_copy(update=how)
        self._add(planned, point)
        if not point.valid:
            raise RunError(f"The result is not valid. {' '.join(point.problems)}")

    def _judge(self, planned: PlannedPoint, problems: list[str]) -> Point:
        spec, requests = self._job.benchmark, planned_requests(self._job)
        try:
            point = judge(
                self._folder / planned.folder,
                gpus=self._job.endpoint.gpus or 0,
                planned=requests,
                forced_length=forces_length(self._job),
                max_failed_percent=spec.max_failed_percent,
                problems=problems,
                goodput=spec.goodput,
                scheduled_seconds=self._job.workload.scheduled_seconds if self._job.workload else None,
                prompts=prompt_plan(self._job),
                served_model=self._served_model,
            )
        except InputError as error:
            counts = RequestCounts(planned=requests, complete=0, too_long=0, failed=0, cut_short=0)
            point = Point(concurrency=None, valid=False, problems=problems or [str(error)], requests=counts)
        slo_met = meets(point, spec.slo) if spec.slo and point.valid else None
        update: dict[str, object] = {"repeat": planned.repeat, "folder": planned.folder, "slo_met": slo_met}
        # The records of an AIPerf that crashed do not say what it was asked for.
        if planned.pace == "concurrency":
            update["concurrency"] = int(planned.load)
        elif planned.pace == "requestRate":
            update["request_rate"] = planned.load
        point = point.model_copy(update=update)
        try:
            return self._explain(point, self._folder / planned.folder)
        except Exception as error:  # Telemetry never fails a run.
            reason = explain(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}."
            self.writer.add_note(f"The telemetry of {planned.name} was not used. {reason}")
            return point

    def _explain(self, point: Point, folder: Path) -> Point:
        """Adds what the telemetry shows to a point that has its verdict, whether it is new or kept."""
        telemetry, gpus = read_telemetry(folder), self._job.endpoint.gpus or 0
        point = with_telemetry(point, telemetry, gpus, self._job.benchmark.workload.time_cap_seconds)
        if sampled := telemetry.with_role("gpu"):
            self.writer.note_driver(", ".join(sorted({each.source.driver or "" for each in sampled})))
        is_long = point.valid and (point.duration_seconds or 0) >= SHORTEST_POINT_SECONDS
        if is_long and point.gpu_watts is None and (sampled or (gpus and self._job.endpoint.pods)):
            powered = sum(bool(each.values(Signal.WATTS)) for each in sampled)
            self.writer.add_note(
                f"A point has no gpuWatts, which needs the power of each of the {gpus} GPUs at least every "
                f"{LONGEST_GAP_SECONDS} s. {powered} gave any. See docs/telemetry.md."
            )
        if not point.started_at:  # Its records cannot be read.
            return point
        records = find_records(folder)
        requests = list(read_requests(records, read_summary(records)))
        return point.model_copy(update={"diagnosis": diagnose(point, requests, telemetry, self._settings)})

    def _add(self, planned: PlannedPoint, point: Point) -> None:
        if self._kept and point.valid:
            self._kept.keep(planned, point, simulated=self.writer.result.simulated)
        self._served_model = self._served_model or point.served_model
        self.writer.add_point(point)


def require_reachable_load(job: BenchmarkInput) -> None:
    conversations = (job.workload and job.workload.conversations) or planned_requests(job)
    if problem := unreachable_load(job.benchmark, conversations):
        raise InputError(str(problem))


def _raise_open_file_limit() -> None:
    """Each request in flight holds a socket."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (_OPEN_FILES, 10_240):  # macOS reports no hard limit, but rejects a large soft one.
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(wanted, hard)), hard))
            return
