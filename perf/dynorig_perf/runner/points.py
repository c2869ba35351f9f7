"""Runs warm-ups and points back to back, so that the GPUs do not wait between them."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from dynorig_perf.client import POST_SECONDS, ServerClient
from dynorig_perf.errors import RunError
from dynorig_perf.events import Event, EventKind
from dynorig_perf.export import SILENT_TOKENS
from dynorig_perf.job.inputs import BenchmarkInput
from dynorig_perf.records import RequestOutcome
from dynorig_perf.runner.accuracy import AccuracyCheck
from dynorig_perf.runner.aiperf_command import planned_requests, point_command, warmup_command
from dynorig_perf.runner.aiperf_run import AiperfRun, PreparedRuns
from dynorig_perf.runner.result_writer import ResultWriter, Span
from dynorig_perf.runner.server import Server, count_silent_tokens, probe_server
from dynorig_perf.telemetry.poller import INTERVAL_SECONDS, ClientCpu, Poller
from dynorig_perf.telemetry.samples import write_telemetry

_TICK_SECONDS = 0.05
_WATCH_SECONDS = 1
_UNVERIFIED_SECONDS = 120
_EXPORT_SECONDS = 180
_PROGRESS_SECONDS = 30


class PlannedPoint(NamedTuple):
    load: float
    """A concurrency, a request rate or a trace's speedup, as `pace` says."""
    repeat: int
    pace: str = "concurrency"

    @property
    def name(self) -> str:
        load = {"concurrency": "concurrency {}", "requestRate": "{} req/s", "timestamps": "the trace's timestamps"}
        return f"{load[self.pace].format(f'{self.load:.12g}')}, repeat {self.repeat}"

    @property
    def folder(self) -> str:
        prefix = {"concurrency": "c", "requestRate": "rate", "timestamps": "speedup"}[self.pace]
        return f"points/{prefix}{self.load:.12g}-r{self.repeat}"


@dataclass
class ActiveRun:
    """An AIPerf run from its first request until it has been judged."""

    run: AiperfRun
    point: PlannedPoint | None
    """None for a warm-up."""
    problems: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.point.name if self.point else "warm-up"

    @property
    def started_at(self) -> datetime:
        return datetime.fromtimestamp(self.run.started_at or self.run.told_to_start_at or 0, UTC)


class PointRunner:
    """Measures points one after another. A point's export and verdict overlap the next point.

    `on_finished` is called with each point once AIPerf has exited, and raises RunError if the point is not valid.
    """

    def __init__(
        self,
        job: BenchmarkInput,
        server: Server,
        writer: ResultWriter,
        aiperf_python: str,
        on_finished: Callable[[ActiveRun, PlannedPoint], None],
    ) -> None:
        self._job, self._server, self._on_finished = job, server, on_finished
        self._writer, self._log = writer, writer.log
        self._needs_probes = bool(job.benchmark.probes)
        self.problems: list[str] = []
        """What makes the run invalid although it has finished."""
        self._prepared = PreparedRuns(self._job.benchmark, aiperf_python)
        self._active: list[ActiveRun] = []
        self._needs_warmup = bool(job.benchmark.warmup.requests)
        self._warmup_folder = writer.folder / "warmups/warmup-1"
        self._serving = self._gpus_idle = False
        self._poller = Poller([])
        self._silent_tokens: int | None = None
        self._require_fabric: Callable[[], None] | None = None
        self._watched_at = 0.0
        self._verified_until = 0.0
        """The server is known not to have restarted before this time."""
        self._questions_ended_at: float | None = None

    def measure(self, point: PlannedPoint, upcoming: list[PlannedPoint]) -> None:
        """Returns when the point's last request has ended. `upcoming` points are prepared in the meantime."""
        self._prepare([point, *upcoming])
        self._wait_for_server()
        if self._needs_warmup:
            self._needs_warmup = False
            self._run(self._warmup_folder, None)
        self._probe_once()
        self._try_once()
        if require_fabric := self._require_fabric:
            self._require_fabric = None
            require_fabric()
        self._run(self._writer.folder / point.folder, point)

    def judge_all(self) -> None:
        while self._active:
            self._tick()

    def finish(self) -> None:
        """Runs the accuracy check, announces that the GPUs are idle, and judges what remains."""
        if not self._gpus_idle:
            self._prepared.expect({})
            self._wait_for_server()
            self._probe_once()
            check = AccuracyCheck(self._job, self._writer) if self._job.benchmark.accuracy else None
            if check:
                check.ask(self._tick)
                self._questions_ended_at = time.time()
            self._wait_until_verified()
            self._announce_idle_gpus()
            try:
                if check:
                    self._log(check.judge())
            except RunError as error:
                self.problems.append(str(error))
        self.judge_all()
        self._prepared.close()

    def abandon(self, reason: str, patience_seconds: float) -> None:
        """Stops what is running, and keeps its records."""
        self._announce_idle_gpus()
        self._prepared.expect({})
        for active in self._active:
            if active.run.ended_at is None:
                active.run.cancel()
            if not self._is_verified(active) and not active.problems:
                active.problems.append(reason)
        deadline = time.time() + patience_seconds
        while self._active:
            self._active[0].run.wait(deadline - time.time())
            with suppress(RunError):
                self._judge_first()
        self._prepared.close()

    def _wait_for_server(self) -> None:
        if self._serving:
            return
        start = self._server.wait_until_serving(self._tick)
        self._serving, self._require_fabric = True, start.require_fabric
        self._poller = Poller([*start.samplers, ClientCpu(self._sending_pid)])
        if start.since is not None:
            self._writer.add_phase("worker start", "worker_start_seconds", start.since, time.time())
        self._writer.note_simulated(start.simulated)
        self._writer.note_images(start.images)
        self._log(str(Event(EventKind.SERVING, "The model is serving.")))
        # Dynamo's engines batch, so the probes can overlap the warm-up. Another server may have room for only one.
        if not ((pods := self._job.endpoint.pods) and pods.dynamo):
            self._probe_once()

    def _sending_pid(self) -> int | None:
        return next((active.run.pid for active in reversed(self._active)), None)

    def _probe_once(self) -> None:
        if self._needs_probes:
            self._needs_probes = False
            probe_server(self._job, self._writer)

    def _try_once(self) -> None:
        if self._silent_tokens is None:
            seconds = min(POST_SECONDS, self._job.benchmark.request_timeout_seconds)
            client = ServerClient.of(self._job.endpoint, post_seconds=seconds)
            staged = self._job.workload
            chats = Path(staged.path) if staged and self._job.benchmark.workload.kind == "sharegpt" else None
            self._silent_tokens = count_silent_tokens(client, self._job.endpoint, chats)

    def _prepare(self, points: list[PlannedPoint]) -> None:
        upcoming = {self._warmup_folder: warmup_command(self._job)} if self._needs_warmup else {}
        for point in points:
            upcoming[self._writer.folder / point.folder] = point_command(self._job, point.load)
        self._prepared.expect(upcoming)

    def _run(self, folder: Path, point: PlannedPoint | None) -> None:
        if not (run := self._prepared.take(folder)):
            self._log("AIPerf is preparing its prompts")
            self._probe_once()
        while not run:
            self._tick()
            run = self._prepared.take(folder)
        if any(earlier.point for earlier in self._active):
            self._wait_until_verified()  # Or a worker that this point crashes at once would void the last one too.
        active = ActiveRun(run, point)
        self._active.append(active)
        run.start()
        if self._silent_tokens:  # It stays with the records, which are judged again when the point is reused.
            (folder / SILENT_TOKENS).write_text(f"{self._silent_tokens}\n")
        self._log(f"Measuring {active.name}" if point else "Warming up")
        for warning in run.missed_hooks():
            self._writer.add_note(warning)
        began = reported_at = time.time()
        minutes = self._job.benchmark.timeout_minutes
        try:
            self._probe_once()  # Only a warm-up finds them still to be sent.
            while active in self._active and run.ended_at is None:
                if time.time() > began + minutes * 60:
                    raise RunError(f"AIPerf ran for over {minutes} minutes. Raise benchmark.timeoutMinutes.")
                if time.time() > reported_at + _PROGRESS_SECONDS:
                    self._report_progress(active, time.time() - began)
                    reported_at = time.time()
                self._tick()
        finally:
            span: Span = "replay_seconds" if point else "warmup_seconds"
            self._writer.add_phase(active.name, span, run.started_at or began, run.ended_at or time.time())

    def _report_progress(self, active: ActiveRun, seconds: float) -> None:
        """Also stops a point that has already lost more requests than the whole point may."""
        outcomes = active.run.outcomes()
        planned = planned_requests(self._job) if active.point else self._job.benchmark.warmup.requests
        self._log(f"{outcomes.total():,} of {planned:,} requests are recorded after {seconds:.0f} s ({active.name})")
        lost, limit = (
            outcomes[RequestOutcome.FAILED] + outcomes[RequestOutcome.CUT_SHORT],
            self._job.benchmark.max_failed_percent,
        )
        if active.point and lost * 100 > limit * planned:
            raise RunError(
                f"The point was stopped, because {lost:,} requests had "
                f"failed or been cut short: over {limit:g}% of the {planned:,} planned. See the server's logs."
            )

    def _wait_until_verified(self) -> None:
        """The GPUs are idle here, so this asks the server's processes before it waits for a late restart report."""
        if self._unverified_ends() and self._server.is_alive() and self._server.verify():
            self._verified_until = time.time()
        while self._unverified_ends():
            self._tick()

    def _unverified_ends(self) -> list[float]:
        """When each run ended whose requests a restart may yet turn out to have hit."""
        ends = [*(active.run.ended_at for active in self._active), self._questions_ended_at]
        return [at for at in ends if at and at > self._verified_until]

    def _is_verified(self, active: ActiveRun) -> bool:
        return (ended_at := active.run.ended_at) is not None and ended_at <= self._verified_until

    def _tick(self) -> None:
        time.sleep(_TICK_SECONDS)
        self._prepared.advance(
            measuring=any(active.point and active.run.ended_at is None for active in self._active),
            used_bytes=sum(active.run.command.memory_bytes for active in self._active),
        )
        if self._active and self._is_verified(self._active[0]):
            run = self._active[0].run
            if run.exit_code is not None or run.silent_seconds > _EXPORT_SECONDS:
                self._judge_first()
        self._watch_server()  # Last, so that the GPUs are released before the last point is judged.

    def _watch_server(self) -> None:
        now = time.time()
        reported_until = now - self._server.restart_lag_seconds
        due = [at for at in self._unverified_ends() if at <= reported_until]
        interval = _TICK_SECONDS if due else _WATCH_SECONDS
        if not self._serving or self._gpus_idle or now < self._watched_at + interval:
            return
        self._watched_at = now
        if self._server.verify():
            self._verified_until = max(self._verified_until, reported_until)
        elif any(now > at + _UNVERIFIED_SECONDS for at in due):
            raise RunError(
                f"It is not known whether the server restarted: it could not be checked for {_UNVERIFIED_SECONDS} s. "
                "The log says why."
            )

    def _judge_first(self) -> None:
        active = self._active.pop(0)
        run = active.run
        if run.exit_code is None:
            active.problems.append(f"AIPerf hung for {_EXPORT_SECONDS} s after its last record. See its console.log.")
        elif run.exit_code and not run.crashed_on_exit and not active.problems:
            active.problems.append(run.failure())
        run.close()
        if active.point:
            self._save_telemetry(active)
            self._on_finished(active, active.point)
        elif active.problems:
            raise RunError(f"The warm-up failed. {' '.join(active.problems)}")

    def _save_telemetry(self, active: ActiveRun) -> None:
        start, end = active.started_at.timestamp(), active.run.ended_at or time.time()
        try:
            write_telemetry(self._poller.between(start - INTERVAL_SECONDS, end + INTERVAL_SECONDS), active.run.folder)
        except OSError as error:
            self._writer.add_note(f"A point's telemetry could not be saved: {error.strerror}.")

    def _announce_idle_gpus(self) -> None:
        if not self._gpus_idle:
            self._gpus_idle = True
            self._poller.stop()
            self._log(str(Event(EventKind.GPUS_IDLE, "The workers are no longer needed for this benchmark.")))
