"""Measures rounds of deployments one after another on one cluster, volume and GPU pool, and then tears down."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from dynorig.automation.state import Deployed
from dynorig.automation.updates import LockedError, UpdateError
from dynorig.checks.findings import check
from dynorig.config.invocation import ALONE, Graph, ProgramInvocation
from dynorig.lifecycle import teardown
from dynorig.lifecycle.interrupts import Abandoned, Interrupts
from dynorig.lifecycle.rounds import (
    GraphRun,
    Outcome,
    RunRequest,
    fit_together,
    graphs_of,
    least_limit,
    logs_folder,
    measured_afresh,
    pod_logs_of,
    title_of,
    worker_pods,
    workers_key,
)
from dynorig.lifecycle.stacks import Failure, OpenStack
from dynorig.lifecycle.teardown import INTERRUPTED, Ending, UnsavedError
from dynorig.lifecycle.watcher import Watcher
from dynorig_components.kube.lease import keep_renewing
from dynorig_components.kube.pod_logs import PodLogs
from dynorig_perf import events, store
from dynorig_perf.errors import InputError, RunError
from dynorig_perf.events import Event, EventKind


@dataclass
class Summary:
    """What a command did. It is complete once the teardown has ended."""

    outcomes: list[Outcome] = field(default_factory=list)
    teardown_failure: RunError | None = None
    interrupted: bool = False
    remains: str = ""
    """What is left of the stack, unless `teardown_failure` says so."""
    port_forward: str | None = None

    @property
    def folders(self) -> list[Path]:
        return [outcome.folder for outcome in self.outcomes if outcome.folder]

    def raise_failures(self) -> None:
        failures = [*filter(None, [*(outcome.failure for outcome in self.outcomes), self.teardown_failure])]
        message = "\n".join(filter(None, [*map(str, failures), self.remains]))
        if self.interrupted:
            raise KeyboardInterrupt(message)
        if failures:
            raise (InputError if isinstance(failures[0], InputError) else RunError)(message)


class _CannotContinueError(Exception):
    """Another deployment would find no GPUs, or would make the stack forget a result that has not been saved."""


@contextlib.contextmanager
def running(stack: OpenStack, interrupts: Interrupts, *, keep: bool = False) -> Iterator["Runner"]:
    """Yields a Runner, and then tears the stack down, unless `keep` is set or the user abandons the teardown.

    An interruption ends the block without an exception. Read `Runner.summary` afterwards.
    """
    runner = Runner(stack, interrupts, keep=keep)
    try:
        yield runner
    except (Abandoned, LockedError):
        raise
    except (KeyboardInterrupt, _CannotContinueError) as stop:
        runner.finish(interrupted=isinstance(stop, KeyboardInterrupt))
    except BaseException:
        runner.finish(interrupted=False)
        if runner.summary.teardown_failure:
            stack.progress(str(runner.summary.teardown_failure), "yellow")
        raise
    else:
        runner.finish(interrupted=False)


class Runner:
    """Measures rounds on an open stack. `running` makes one, and ends it."""

    def __init__(self, stack: OpenStack, interrupts: Interrupts, *, keep: bool) -> None:
        self.summary = Summary()
        self.has_started_workers = False
        self._stack, self._interrupts, self._keep = stack, interrupts, keep
        self._deployed = stack.take_over(deploying=True)
        self._has_deployed = False
        self._unsaved: str | None = None
        self._one_stop_at_a_time = threading.Lock()
        self._released = False
        self._no_capacity = False
        self._stopped_at: datetime | None = None
        self._logs: list[PodLogs] = []
        self._trials: dict[int, GraphRun] = {}
        self._removals: list[threading.Thread] = []
        self._kept: dict[int, Graph] = {}
        self._nodes_are_on = False
        self._held_since: datetime | None = None
        """The end of the round before, if its GPUs are still held."""
        self._renewal: threading.Event | None = None

    def measure(self, requests: Sequence[RunRequest], *, last: bool, keep_workers: bool = False) -> list[Outcome]:
        """Deploys the requests side by side in one update, measures them together, and returns an outcome for each.

        The plans have one stack, cluster, hardware and `serving.name`, and their GPUs together fit the pool. The
        workers end when all benchmarks are idle, and after the `last` round the GPUs go off. With `keep_workers`, each
        graph that did not fail stays for a request at its position in the next round that has the same workers.
        Requests that do not `fit_together` run as two halves in turn, and keep no workers.
        """
        if fit_together([request.plan for request in requests]):
            return self._measure_round(requests, last=last, keep_workers=keep_workers)
        half = len(requests) // 2
        self._stack.progress(f"{len(requests)} deployments lack the CPUs, memory or ports to run at once.", "yellow")
        limit = least_limit(requests)
        first = self.measure([replace(each, limit_seconds=limit) for each in requests[:half]], last=False)
        spent = first[0].pool_seconds
        left = None if limit is None else max(0, limit - spent)
        rest = self.measure([replace(each, limit_seconds=left) for each in requests[half:]], last=last)
        return [replace(each, pool_seconds=spent + rest[0].pool_seconds) for each in [*first, *rest]]

    def read_state(self) -> Deployed:
        """Reads the stack's state, or returns the last copy if that fails."""
        with contextlib.suppress(InputError, RunError):  # A running update may be rewriting a local state file.
            return self._stack.deployed()
        try:
            return self._stack.deployed()
        except (InputError, RunError) as failure:
            self._stack.progress(f"The stack's state cannot be read, so an earlier copy is used. {failure}", "yellow")
            return self._deployed

    def stop(self, deployed: Deployed, *, release: bool) -> None:
        """Ends the workers or, with `release`, turns the GPUs off. It can be called again, and from any thread."""
        with self._one_stop_at_a_time:
            if self._released or (self._stopped_at and not release):
                return
            if not self._stopped_at:
                self._note_kept_workers(deployed)
            try:
                stopped_at = (teardown.release_gpus if release else teardown.end_workers)(self._stack, deployed)
            except RunError as failure:  # Destroying the stack releases the GPUs too.
                self._stack.progress(f"The GPUs could not be released ahead of the rest. {failure}", "yellow")
            else:
                self._stopped_at, self._released, self._kept = stopped_at, release, {}

    def finish(self, *, interrupted: bool) -> None:
        stack, summary = self._stack, self.summary
        with self._interrupts.protected():
            if self._keep:
                billing = "" if stack.sandbox else ", and GPUs may be on"
                summary.remains = f"The stack is still up{billing}. `{stack.command('down')}` removes it."
                summary.port_forward = stack.port_forward()
            elif self._no_capacity and not self._interrupts.requested:
                # The error says that the cluster is kept for the next attempt, and what that costs.
                self.stop(self._deployed, release=True)
            elif self._has_deployed:
                self._tear_down()
            if self._renewal:
                self._renewal.set()
            for logs in self._logs:
                logs.wait()
        summary.interrupted = interrupted or self._interrupts.requested

    def _measure_round(self, requests: Sequence[RunRequest], *, last: bool, keep_workers: bool) -> list[Outcome]:
        stack, before = self._stack, self._deployed
        if not self._has_deployed and stack.ref.file.config.get("dynorig:parked") is not None:
            stack.pulumi.remove_config("dynorig:parked")
        keep_workers = keep_workers and not last
        may_be_in_the_way = not self._stopped_at and (self._has_deployed or len(requests) > 1 or bool(before.round))
        follows_round = not self._stopped_at and bool(self._kept.keys() - {ALONE})
        self._stopped_at, self._released, self._has_deployed = None, False, True
        graphs = graphs_of(requests, stack.ref.root, follows_round=follows_round)
        self._trials = {
            graph.position: self._trial(graph, afresh=request.afresh)
            for graph, request in zip(graphs, requests, strict=True)
        }
        limit = least_limit(requests)

        def stop(deployed: Deployed) -> None:
            if deployed.connection:  # Otherwise it is an earlier copy, and the end of the round stops them.
                self.stop(deployed, release=last)

        on_idle = (lambda _: None) if keep_workers else stop
        watcher = Watcher(self._trials, self.read_state, on_idle=on_idle, on_expiry=stop, limit_seconds=limit)
        title = title_of(requests, stack.ref.name)
        failure: Failure | None = None
        try:
            with stack.progress.step(f"Deploying {title}"), self._interrupts.updating(self._release_during_update):
                if may_be_in_the_way:
                    teardown.end_workers(stack, before, spare=self._names(lambda each: bool(each.inherited_pods)))
                self._update(watcher, refresh=not before.is_empty)
        except (Abandoned, LockedError):
            raise
        except KeyboardInterrupt:
            self._interrupts.requested = True
        except (InputError, RunError) as error:
            reported = filter(None, map(events.parse, str(error).splitlines()))
            self._no_capacity = any(event.kind is EventKind.NO_CAPACITY for event in reported)
            failure = (
                None if self._interrupts.requested else stack.explain(error, self.read_state(), gpus_stay=self._keep)
            )
        finally:
            watcher.close()
            self.has_started_workers |= watcher.started_at is not None
        if failure and watcher.ran_out_of_time:
            failure = RunError(f"The run was stopped at its time limit of {limit:,.0f} s.")
        stopped_early = self._interrupts.requested or failure is not None
        with self._interrupts.protected():
            self._deployed = self.read_state()
            watcher.wait()
            ended_at = self._end_round(last=last, keep_workers=keep_workers and not stopped_early)
            outcomes = self._outcomes(before, failure, watcher, ended_at)
            self.summary.outcomes += outcomes
            self._nodes_are_on |= any(each.gpus_since for each in self._deployed.collections.values())
            self._held_since, self._trials = ended_at if self._kept or self._nodes_are_on else None, {}
        if not (self._keep or stopped_early or watcher.heard_idle) and self._deployed.collections != before.collections:
            stack.progress("The benchmark never reported the GPUs idle, so they were held to the end.", "yellow")
        if self._interrupts.requested:
            raise KeyboardInterrupt
        if self._unsaved or self._no_capacity:
            raise _CannotContinueError
        return outcomes

    def _trial(self, graph: Graph, *, afresh: bool) -> GraphRun:
        logs = pod_logs_of(graph, self.read_state, self._stack.progress)
        self._logs.append(logs)
        kept = self._kept.get(graph.position)
        can_keep = kept and workers_key(kept.served) == workers_key(graph.served)
        pods = worker_pods(self._deployed, graph) if can_keep else set()
        return GraphRun(measured_afresh(graph) if afresh or pods else graph, logs, inherited_pods=pods)

    def _names(self, holds: Callable[[GraphRun], bool]) -> list[str]:
        return [trial.graph.name for trial in self._trials.values() if holds(trial)]

    def _update(self, watcher: Watcher, *, refresh: bool) -> None:
        """Runs `up`, and again without each graph that is refused before it starts, as for its image."""
        stack, trials = self._stack, self._trials
        invocation = ProgramInvocation(
            root=stack.ref.root, releases_gpus=not self._keep, cluster_stays=not stack.is_temporary
        )

        def on_event(event: Event) -> None:
            if not (trial := trials.get(event.position)):
                return  # It is about the whole pool.
            if event.kind in (EventKind.WAITING, EventKind.SERVING):
                trial.logs.follow()
            if event.kind is EventKind.FAILED and not (watcher.ran_out_of_time or self._interrupts.requested):
                self._fail(trial, RunError(event.data["message"]))
            if not self._keep:
                watcher.on_event(event)

        def leave_out(position: int, error: Failure) -> None:
            trials[position].is_deployed = False
            cause = events.plain(str(error)).splitlines()[0]
            stack.progress(f"[{position}] is left out of the round. {cause}", "yellow")
            self._fail(trials[position], error)
            watcher.on_event(Event(EventKind.FAILED, "", position=position))

        for position, trial in trials.items():
            if trial.inherited_pods:  # No wait will say so if the server is unchanged.
                on_event(Event(EventKind.WAITING, "The workers are running.", position=position))
            try:
                if position != ALONE:
                    check(trial.graph.plan).refuse()
            except InputError as error:
                leave_out(position, error)
        while graphs := [trial.graph for trial in trials.values() if trial.is_deployed]:
            try:
                # With a refresh, Pulumi learns that the previous workers were ended without it.
                stack.updates.up(graphs, invocation, refresh=refresh, on_event=on_event)
                return
            except UpdateError as error:
                blamed = error.by_position.keys() & {graph.position for graph in graphs} - {ALONE}
                if not blamed or watcher.ran_out_of_time or self._interrupts.requested:
                    raise
                for position in blamed:
                    leave_out(position, RunError(error.by_position[position]))
                refresh = True

    def _fail(self, trial: GraphRun, error: Failure) -> None:
        """Frees the graph's GPUs at once, on another thread."""
        trial.failure = trial.failure or error

        def remove() -> None:
            trial.logs.end()
            with contextlib.suppress(RunError):  # The end of the round tries again, and reports it.
                teardown.end_workers(self._stack, self.read_state(), spare=self._names(lambda each: not each.failure))

        if not self._keep:
            self._removals.append(threading.Thread(target=remove, daemon=True))
            self._removals[-1].start()

    def _end_round(self, *, last: bool, keep_workers: bool) -> datetime | None:
        """Stops or keeps the workers. Returns when the round's GPU time ended, or None if it goes on."""
        deployed, self._kept = self._deployed, {}
        if keep_workers and not self._stopped_at:
            self._kept = {at: trial.graph for at, trial in self._trials.items() if not trial.failure}
        if self._kept:
            self._note_kept_workers(deployed)
            if deployed.connection and deployed.lease and not self._renewal:
                # Between two updates no program does, and the guard would take the command to be gone.
                self._renewal = keep_renewing(deployed.connection, deployed.lease)
        elif not self._keep:
            self.stop(deployed, release=last or self._interrupts.requested)
        while self._removals:  # A late one would remove a graph of the next round.
            self._removals.pop().join()
        return datetime.now(UTC) if self._kept else self._stopped_at

    def _note_kept_workers(self, deployed: Deployed) -> None:
        for trial in self._trials.values():
            if trial.inherited_pods and not self._interrupts.requested:
                trial.kept_workers = trial.inherited_pods == worker_pods(deployed, trial.graph)

    def _outcomes(
        self, before: Deployed, failure: Failure | None, watcher: Watcher, ended_at: datetime | None
    ) -> list[Outcome]:
        """Saves each graph's result and logs. `failure` is the update's."""
        stack, interrupted, outcomes = self._stack, self._interrupts.requested, []
        since = self._held_since or watcher.started_at
        seconds = max(0.0, ((ended_at or datetime.now(UTC)) - since).total_seconds()) if since else 0.0
        for position, trial in self._trials.items():
            own = stack.explain(trial.failure, self._deployed, gpus_stay=self._keep) if trial.failure else failure
            stopped_early = interrupted or own is not None
            ending = Ending(
                ended_at, INTERRUPTED if interrupted and not trial.failure else str(own or ""), self._held_since
            )
            collection, earlier = (state.collections.get(position) for state in (self._deployed, before))
            folder = None
            if collection and trial.is_deployed and not (stopped_early and earlier and earlier.uid == collection.uid):
                try:
                    folder = teardown.save_before_destroy(
                        stack, self._deployed, collection, ending, keep=self._keep, saved_by_update=not stopped_early
                    )
                except UnsavedError as error:
                    self._unsaved = str(error)
            if folder:
                result = store.load(folder)
                seconds = result.timeline.gpu_held_seconds / (result.provenance.pool_share or 1)
                if result.valid and position != ALONE:  # It had finished when the round was stopped.
                    own = None
            trial.logs.save(folder or logs_folder(trial.graph), announce=stopped_early or not folder)
            ran_out_of_time = watcher.ran_out_of_time and own is not None and not trial.failure
            outcomes.append(Outcome(folder, own, ran_out_of_time, kept_workers=trial.kept_workers))
        if failure and not any(outcome.failure is failure for outcome in outcomes):
            stack.progress(str(failure), "yellow")
        return [replace(outcome, pool_seconds=seconds) for outcome in outcomes]

    def _tear_down(self) -> None:
        stack, summary = self._stack, self.summary
        with stack.progress.step("Tearing down"):
            deployed = self._deployed if self._released else self.read_state()
            self.stop(deployed, release=True)
            try:
                if self._unsaved:
                    raise RunError(f"{self._unsaved}\n{teardown.volume_kept(stack, released=self._released)}")
                teardown.destroy(stack, deployed, released=self._released)
                summary.remains = "Nothing is left, and no GPU is on."
            except RunError as failure:
                summary.teardown_failure = failure

    def _release_during_update(self) -> None:
        """Releases the GPUs on Ctrl-C without waiting for Pulumi. They are released again after the update ends."""
        if not self._keep:
            with contextlib.suppress(RunError):  # `stop` reports it.
                teardown.release_gpus(self._stack, self.read_state())
