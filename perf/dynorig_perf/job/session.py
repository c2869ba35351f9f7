"""Drives the deployment and AIPerf through warm-ups and points, keeping the GPUs busy from one to the next."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from dynorig_perf.errors import RunError
from dynorig_perf.events import Event, Kind
from dynorig_perf.export import Outcome
from dynorig_perf.job.aiperf_command import planned_requests, point_command, warmup_command
from dynorig_perf.job.aiperf_run import AiperfRun
from dynorig_perf.job.deployment import Deployment, Serving
from dynorig_perf.job.inputs import BenchmarkInput
from dynorig_perf.job.kept import any_marked, mark_workers
from dynorig_perf.job.ledger import Ledger, Span
from dynorig_perf.job.runtime import TransientError, say
from dynorig_perf.job.standby import Standby

KUBELET_LAG_SECONDS = 2.0
"""The kubelet looks at its containers once a second, and then reports."""
_TICK_SECONDS = 0.05
_WATCH_SECONDS = 1
_API_OUTAGE_SECONDS = 120
_EXPORT_SECONDS = 180
_PROGRESS_SECONDS = 30
_USED, _HOLDS_PROMPTS = "used", "prompts"


class Slot(NamedTuple):
    """A point that is to be measured."""

    concurrency: int
    repeat: int

    @property
    def folder(self) -> str:
        return f"points/c{self.concurrency}-r{self.repeat}"


@dataclass
class Flight:
    """An AIPerf run from its release until it has been judged."""

    run: AiperfRun
    slot: Slot | None
    """None for a warm-up."""
    cold_start: str | None = None
    problems: list[str] = field(default_factory=list)
    undisturbed: bool = False
    """The pods were seen unchanged, long enough after its last request."""

    @property
    def name(self) -> str:
        return f"concurrency {self.slot.concurrency}, repeat {self.slot.repeat}" if self.slot else "warm-up"

    @property
    def started_at(self) -> datetime:
        return datetime.fromtimestamp(self.run.started_at or self.run.released_at or 0, UTC)


class Session:
    """A point's export and verdict overlap the next point. `land` is given each, and raises if it is not valid."""

    def __init__(
        self,
        order: BenchmarkInput,
        deployment: Deployment,
        folder: Path,
        ledger: Ledger,
        land: Callable[[Flight, Slot], None],
    ) -> None:
        self._order, self._deployment, self._folder, self._ledger, self._land = order, deployment, folder, ledger, land
        self._standby = Standby(order.benchmark)
        self._literal = order.benchmark.workload.kind == "sharegpt" and order.endpoint.prefix_caching
        self._serving: Serving | None = None
        self._flights: list[Flight] = []
        self._warmups = 0
        self._warm = self._idle = False
        self._watched_at = 0.0

    def measure(self, slot: Slot, upcoming: list[Slot]) -> None:
        """Returns when the point's last request has ended."""
        self._expect([slot, *upcoming])
        serving = self.await_serving()
        cold_start = "freshPrompts" if self._order.endpoint.prefix_caching else "noPrefixCache"
        if self._literal:
            cold_start = "freshWorkers"
            if any_marked(serving.workers, _HOLDS_PROMPTS):
                cold_start, serving = "restartedWorkers", self._restart(serving)
            mark_workers(serving.workers, _HOLDS_PROMPTS)
        if not self._warm and self._order.benchmark.warmup.requests:
            self._fly(self._warmup_folder(), None, None)
            self._warmups += 1
        self._warm = True
        self._fly(self._folder / slot.folder, slot, cold_start)

    def await_serving(self) -> Serving:
        if self._serving:
            return self._serving
        minutes = self._order.start_timeout_minutes
        began, looked_at, shown = time.time(), 0.0, ""
        while True:
            self._tick()
            if self._deployment.answers() or time.time() > looked_at + 2:
                looked_at, found = time.time(), self._deployment.look()
                if isinstance(found, Serving):
                    break
                if time.time() > began + minutes * 60:
                    raise RunError(f"The deployment did not serve within {minutes} minutes: {found}. See its logs.")
                if found != shown:
                    say(str(Event(Kind.WAITING, f"Waiting: {(shown := found)}")))
                    time.sleep(0.3)
            time.sleep(0.1)
        # Workers that an earlier run started are not this run's cost.
        since = began if any_marked(found.workers, _USED) or self._warmups else found.created_at
        mark_workers(found.workers, _USED)
        self._serving = found
        self._ledger.add_phase("worker start", "worker_start_seconds", since, time.time())
        self._ledger.note_simulated(found.simulated)
        self._ledger.note_images(self._deployment.images(found))
        say(str(Event(Kind.SERVING, "The deployment is serving.")))
        return found

    def land_all(self) -> None:
        while self._flights:
            self._tick()

    def finish(self) -> None:
        self._standby.expect({})
        self.await_serving()
        self._await_undisturbed()
        self._release_gpus()
        self.land_all()
        self._standby.close()

    def abandon(self, reason: str, patience_seconds: float) -> None:
        """Stops what is running, and keeps its records."""
        self._release_gpus()
        self._standby.expect({})
        for flight in self._flights:
            if flight.run.ended_at is None:
                flight.run.cancel()
            if not flight.undisturbed and not flight.problems:
                flight.problems.append(reason)
        deadline = time.time() + patience_seconds
        while self._flights:
            self._flights[0].run.wait(deadline - time.time())
            with suppress(RunError):
                self._land_first()
        self._standby.close()

    def _expect(self, slots: list[Slot]) -> None:
        order, upcoming = self._order, {}
        warmups = self._warmups
        for position, slot in enumerate(slots):
            if order.benchmark.warmup.requests and (self._literal or (position == 0 and not self._warm)):
                upcoming[self._warmup_folder(warmups)] = warmup_command(order)
                warmups += 1
            upcoming[self._folder / slot.folder] = point_command(order, slot.concurrency)
        self._standby.expect(upcoming)

    def _warmup_folder(self, earlier: int | None = None) -> Path:
        return self._folder / "warmups" / f"warmup-{(self._warmups if earlier is None else earlier) + 1}"

    def _restart(self, serving: Serving) -> Serving:
        self._await_undisturbed()
        say("Restarting the workers, whose caches hold these prompts")
        self._serving, self._warm = None, False
        self._deployment.restart_workers(serving)
        return self.await_serving()

    def _fly(self, folder: Path, slot: Slot | None, cold_start: str | None) -> None:
        if not (run := self._standby.take(folder)):
            say("AIPerf is preparing its prompts")
        while not run:
            self._tick()
            run = self._standby.take(folder)
        flight = Flight(run, slot, cold_start)
        self._flights.append(flight)
        run.release()
        say(f"Measuring {flight.name}" if slot else "Warming up")
        began = reported_at = time.time()
        minutes = self._order.benchmark.timeout_minutes
        try:
            while flight in self._flights and run.ended_at is None:
                if time.time() > began + minutes * 60:
                    raise RunError(f"AIPerf ran for over {minutes} minutes. Raise benchmark.timeoutMinutes.")
                if time.time() > reported_at + _PROGRESS_SECONDS:
                    self._review(flight, time.time() - began)
                    reported_at = time.time()
                self._tick()
        finally:
            span: Span = "replay_seconds" if slot else "warmup_seconds"
            self._ledger.add_phase(flight.name, span, run.started_at or began, run.ended_at or time.time())

    def _review(self, flight: Flight, seconds: float) -> None:
        """Shows progress, and stops a point that has already lost more requests than all of it may."""
        outcomes = flight.run.outcomes()
        planned = planned_requests(self._order) if flight.slot else self._order.benchmark.warmup.requests
        say(f"{outcomes.total():,} of {planned:,} requests are recorded after {seconds:.0f} s ({flight.name})")
        lost, limit = outcomes[Outcome.FAILED] + outcomes[Outcome.CUT_SHORT], self._order.benchmark.max_failed_percent
        if flight.slot and lost * 100 > limit * planned:
            raise RunError(
                f"The point was stopped, because {lost:,} requests had failed or been cut short: over {limit:g}% of "
                f"the {planned:,} planned. See the workers' logs."
            )

    def _await_undisturbed(self) -> None:
        while not all(flight.undisturbed for flight in self._flights):
            self._tick()

    def _tick(self) -> None:
        time.sleep(_TICK_SECONDS)
        self._standby.tend(
            measuring=any(flight.slot and flight.run.ended_at is None for flight in self._flights),
            used_bytes=sum(flight.run.command.memory_bytes for flight in self._flights),
        )
        if self._flights and self._flights[0].undisturbed:
            run = self._flights[0].run
            if run.exit_code is not None or run.silent_seconds > _EXPORT_SECONDS:
                self._land_first()
        self._watch()  # Last, so that the GPUs are released before the last point is judged.

    def _watch(self) -> None:
        now = time.time()
        open_flights = [flight for flight in self._flights if not flight.undisturbed]
        due = [flight for flight in open_flights if now >= (flight.run.ended_at or now) + KUBELET_LAG_SECONDS]
        interval = _TICK_SECONDS if due else _WATCH_SECONDS
        if self._serving is None or self._idle or now < self._watched_at + interval:
            return
        self._watched_at = now
        try:
            disturbance = self._deployment.disturbance(self._serving)
        except TransientError as error:
            if any(now > (flight.run.ended_at or now) + _API_OUTAGE_SECONDS for flight in due):
                raise RunError(f"It is not known whether a worker restarted. {error}") from None
            return
        if disturbance:
            raise RunError(f"{disturbance} during the benchmark. See its logs, and run again.")
        for flight in due:
            flight.undisturbed = True

    def _land_first(self) -> None:
        flight = self._flights.pop(0)
        run = flight.run
        if run.exit_code is None:
            flight.problems.append(f"AIPerf hung for {_EXPORT_SECONDS} s after its last record. See its console.log.")
        elif run.exit_code and not run.crashed_on_exit and not flight.problems:
            flight.problems.append(run.failure())
        run.close()
        if flight.slot:
            self._land(flight, flight.slot)
        elif flight.problems:
            raise RunError(f"The warm-up failed. {' '.join(flight.problems)}")

    def _release_gpus(self) -> None:
        if not self._idle:
            self._idle = True
            self._ledger.note_gpus_idle()
            say(str(Event(Kind.GPUS_IDLE, "The GPUs are no longer needed.")))
