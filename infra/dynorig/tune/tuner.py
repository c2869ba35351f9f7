"""Runs a prepared search on one cluster and one GPU pool, and keeps `tune.json` current after every round."""

import math
import re
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from dynorig.checks.findings import check
from dynorig.config.plan import Plan
from dynorig.lifecycle.folders import prepare_out
from dynorig.lifecycle.interrupts import Interrupts
from dynorig.lifecycle.rounds import Outcome, RunRequest
from dynorig.lifecycle.runner import Runner, Summary, running
from dynorig.lifecycle.stacks import StackRef, open_for_deploying
from dynorig.progress import Progress
from dynorig.tune import outputs
from dynorig.tune.costs import SLOWEST_SCREENING
from dynorig.tune.prepare import PreparedSearch, backstop, costs_after, require_enough
from dynorig.tune.ranking import Candidate
from dynorig.tune.replay_inputs import dashed, differences
from dynorig.tune.rounds import Round
from dynorig.tune.search import Search
from dynorig.tune.slices import Slice
from dynorig.tune.trials import (
    FILE_NAME,
    Measurement,
    Trial,
    Tuning,
    measured_of,
    read_tuning,
    screened_baseline,
    spent_seconds,
)
from dynorig.tune.variants import Overrides, Space
from dynorig_perf import store
from dynorig_perf.errors import InputError, RunError
from dynorig_perf.result import Result
from dynorig_perf.store import write_record

_POD_REMOVED = re.compile(
    r"pod \S+ was removed during the benchmark|The pod of the Job \S+ was removed|The Job \S+ was deleted by something"
    r"|The Job \S+ failed\. The run was stopped before it had finished"
)
"""How a run fails when a pod or a Job is deleted from outside. A missing graph may be dynorig's own doing."""


@dataclass(frozen=True)
class Tuned:
    tuning: Tuning
    summary: Summary
    """The teardown's outcome. A variant's failure is in its trial, and is no failure of the search."""


def confirmed_variants(folder: Path) -> list[Overrides]:
    """The variants that an earlier attempt measured on the full workload. Any winner is among them."""
    trials = earlier.trials if (earlier := read_tuning(folder)) else []
    return [trial.overrides for trial in trials if trial.stage == "confirmation" and trial.measured and trial.overrides]


def earlier_trials(prepared: PreparedSearch, folder: Path) -> list[Trial]:
    """The trials that an earlier attempt ran."""
    if not (earlier := read_tuning(folder)):
        return []
    trials = [trial for trial in earlier.trials if trial.stage]
    if earlier.fingerprint == prepared.fingerprint:
        for at, trial in enumerate(trials):
            if trial.status == "interrupted" and trial.folder:  # A killed process could not record what had finished.
                result = _stored(folder / trial.folder)
                # The GPUs stayed on until `down`, which may be long after the round was expected to end.
                seconds = max(trial.gpu_held_seconds, result.timeline.gpu_held_seconds if result else 0)
                trials[at] = _with_result(
                    trial.model_copy(update={"gpu_held_seconds": seconds}), result, prepared, trials
                )
        return trials
    if any(trial.measured for trial in trials):
        raise InputError(
            f"{folder / FILE_NAME} holds a search with other settings or another workload, or one that was measured by"
            " an earlier method, so it cannot be resumed. Pass another --out, or move that folder."
        )
    return []


def tune(prepared: PreparedSearch, folder: Path, progress: Progress, interrupts: Interrupts) -> Tuned:
    """Runs or resumes the search in `folder`. A finished one starts no GPU, and only writes its files again."""
    trials = earlier_trials(prepared, folder)
    costs = costs_after(prepared, spent_seconds(trials))
    if trials:
        progress(f"Resuming the search in {folder}, after {len(trials)} trials")
    else:
        require_enough(prepared, costs)
        prepare_out(folder, progress, also=(FILE_NAME, "trials", "best.yaml", "report.html"))
    baseline, *challengers = prepared.candidates
    with ExitStack() as held:
        recorder = _Recorder(prepared, folder, trials, held, progress, interrupts)
        search = Search(
            baseline,
            challengers,
            recorder.measure,
            costs=costs,
            fits=prepared.fits,
            slo=prepared.plan.benchmark.slo,
            is_baseline_load=prepared.is_baseline_load,
            trials=trials,
        )
        try:
            found = search.run()
            text = " ".join(filter(None, [found.text, _untried_advice(prepared.space, search.trials)]))
            noise = found.noise_percent and round(found.noise_percent, 2)
            recorder.save(found.skipped, finished=True, best=found.best, conclusion=text, noise_percent=noise)
        except RunError as error:
            if recorder.is_measuring:  # It comes from the stack itself, such as its lock.
                raise
            recorder.save(conclusion=str(error))
    outputs.write(prepared, recorder.tuning, folder)
    return Tuned(recorder.tuning, recorder.summary())


class _Recorder:
    """Turns the search's rounds into deployments, and their results into trials."""

    def __init__(
        self,
        prepared: PreparedSearch,
        folder: Path,
        earlier: list[Trial],
        held: ExitStack,
        progress: Progress,
        interrupts: Interrupts,
    ) -> None:
        self._prepared, self._folder, self._trials = prepared, folder, list(earlier)
        self._held, self._progress, self._interrupts = held, progress, interrupts
        self._runner: Runner | None = None
        self._fingerprint = prepared.fingerprint
        self._hourly_usd = prepared.hourly_usd
        self._backstop = backstop(prepared, spent_seconds(earlier))
        self._has_kept_workers = False
        self.is_measuring = False
        self.tuning = Tuning(stack=prepared.plan.stack, fingerprint=self._fingerprint)

    def summary(self) -> Summary:
        if not self._runner:
            return Summary()
        whole = self._runner.summary
        # An unfinished search that was not interrupted ended with its last deployment's failure.
        outcomes = whole.outcomes[-1:] if self.is_measuring and not whole.interrupted else []
        return Summary(outcomes, whole.teardown_failure, whole.interrupted, whole.remains)

    def measure(self, round_: Round) -> list[Trial]:
        plans = [self._plan(round_, candidate) for candidate in round_.candidates]
        trials = self._pending(round_, plans)
        if self._backstop and any(each.key == "deadline" and not each.warning for each in check(plans[0]).problems):
            # The program would reject what is left of the budget as too short, which is no fault of the variants.
            return [trial.model_copy(update={"gpu_held_seconds": 0}) for trial in trials]
        self.is_measuring = True
        pool_is_up = self._runner is not None
        runner = self._runner or self._start()
        if self._has_kept_workers and not round_.reuses_workers:
            # Otherwise a deployment that must be a separate one could inherit them.
            runner.stop(runner.read_state(), release=False)
        self._has_kept_workers = round_.keeps_workers
        first, folder = len(self._trials), self._folder.absolute()
        titles = [f"trial {n} ({round_.stage}): {each.name}" for n, each in enumerate(round_.candidates, first + 1)]
        # An interrupted trial's points are still on the volume, and may be those of another pool.
        requests = [
            RunRequest(plan, folder / str(trial.folder), title=title, limit_seconds=round_.limit_seconds, afresh=True)
            for plan, trial, title in zip(plans, trials, titles, strict=True)
        ]
        self._trials += trials
        self.save()
        began = time.monotonic()
        outcomes: list[Outcome] = []
        try:
            outcomes = runner.measure(requests, last=round_.last, keep_workers=round_.keeps_workers)
        finally:
            seconds = time.monotonic() - began
            if outcomes:
                seconds = outcomes[0].pool_seconds
            elif not pool_is_up:  # Most of a first deployment's time passes before any GPU starts.
                seconds = min(seconds, round_.expected_seconds or seconds) if runner.has_started_workers else 0
            self._complete(first, outcomes, [seconds * each for each in _shares(plans)])
            self.save()
        for title, trial in zip(titles, self._trials[first:], strict=True):
            self._progress(f"{title[0].upper()}{title[1:]}: {outputs.outcome(trial, self._trials)}", "bold")
        self.is_measuring = False
        return self._trials[first:]

    def save(self, skipped: list[Trial] | None = None, **facts: object) -> None:
        prepared = self._prepared
        rejected = [
            Trial(overrides=each.overrides, status="rejected", reason=each.reason) for each in prepared.space.dropped
        ]
        seconds = round(spent_seconds(self._trials), 1)
        facts |= {
            "trials": [self._calibrated(trial) for trial in [*self._trials, *(skipped or []), *rejected]],
            "simulated": any(trial.measured.simulated for trial in self._trials if trial.measured),
            "gpu_held_seconds": seconds,
            "cost_usd": round(seconds / 3600 * self._hourly_usd, 2) if self._hourly_usd else None,
            "notes": list(prepared.notes),
        }
        self.tuning = self.tuning.model_copy(update=facts)
        write_record(self._folder / FILE_NAME, self.tuning)

    def _start(self) -> Runner:
        ref = StackRef.of(self._prepared.space.settings)
        stack = self._held.enter_context(open_for_deploying(ref, self._progress, keep=False))
        self._runner = self._held.enter_context(running(stack, self._interrupts))
        return self._runner

    def _plan(self, round_: Round, candidate: Candidate) -> Plan:
        prepared, overrides = self._prepared, candidate.overrides
        common = self._backstop | {"parked": False}
        if round_.stage == "confirmation":
            return prepared.plan_with(overrides, prepared.load_overrides(round_.load), common)
        plan, baseline = prepared.screening_plan(overrides, common), screened_baseline(self._trials)
        benchmark = plan.benchmark
        one_concurrency = benchmark.pace == "concurrency" and not benchmark.search and len(benchmark.listed_loads) == 1
        if baseline and overrides and one_concurrency and not benchmark.workload.time_cap_seconds:
            # A variant that needs this long has lost. At other loads the baseline's time would say nothing.
            cap = math.ceil(SLOWEST_SCREENING * baseline.point_seconds) + 1
            return prepared.screening_plan(overrides, common, {"benchmark.workload.timeCapSeconds": cap})
        return plan

    def _pending(self, round_: Round, plans: Sequence[Plan]) -> list[Trial]:
        """The round's trials as they stay if this process is killed: interrupted, at their expected cost."""
        names = (f"trials/{number:02}" for number in count(len(self._trials) + 1))
        taken = {trial.folder for trial in self._trials}
        folders = (name for name in names if name not in taken and not (self._folder / name).exists())
        trials = []
        for candidate, share in zip(round_.candidates, _shares(plans), strict=True):
            is_screening = round_.stage == "screening"
            own = self._prepared.slice_of(candidate.overrides) if is_screening else None
            trials.append(
                Trial(
                    overrides=candidate.overrides,
                    stage=round_.stage,
                    status="interrupted",
                    reason="The search was interrupted during this trial.",
                    pool=round_.pool,
                    round=round_.number,
                    share=own.share if own else 1,
                    kept_workers=round_.reuses_workers,
                    load=round_.load,
                    predicted=candidate.predicted if is_screening else None,
                    gpu_held_seconds=share * round_.expected_seconds,
                    folder=next(folders),
                )
            )
        return trials

    def _complete(self, first: int, outcomes: Sequence[Outcome], seconds: Sequence[float]) -> None:
        """Records the round that starts at trial `first`. `seconds` is what each trial cost if it left no result."""
        # A variant's probes are judged against the baseline's.
        for place in sorted(range(len(seconds)), key=lambda place: bool(self._trials[first + place].overrides)):
            trial = self._trials[first + place]
            result = _stored(self._folder / str(trial.folder))
            if result and result.provenance.hourly_cost_usd:  # A spot price is known only once the nodes run.
                self._hourly_usd = result.provenance.hourly_cost_usd
            changes: dict[str, object] = {"gpu_held_seconds": round(seconds[place], 1), "folder": None}
            if result:
                changes = {"gpu_held_seconds": result.timeline.gpu_held_seconds}
            if outcomes:
                changes |= {"kept_workers": outcomes[place].kept_workers} | _failure(outcomes[place])
            trial = trial.model_copy(update=changes)
            self._trials[first + place] = _with_result(trial, result, self._prepared, self._trials)

    def _calibrated(self, trial: Trial) -> Trial:
        measured, predicted = (
            screened_baseline(self._trials, trial.pool if trial.stage else None),
            self._prepared.candidates[0].predicted,
        )
        if not (trial.predicted and measured and predicted):
            return trial
        scale = measured.score / predicted.output_tokens_per_second_per_gpu
        calibrated = {"calibrated_tokens_per_second_per_gpu": scale * trial.predicted.output_tokens_per_second_per_gpu}
        return trial.model_copy(update={"predicted": trial.predicted.model_copy(update=calibrated)})


def _shares(plans: Sequence[Plan]) -> list[float]:
    """Each plan's share of its round's time."""
    gpus = [plan.gpus or 1 for plan in plans]
    return [each / sum(gpus) for each in gpus]


def _stored(folder: Path) -> Result | None:
    with suppress(InputError):
        return store.load(folder) if (folder / store.FILE_NAME).exists() else None
    return None


def _failure(outcome: Outcome) -> dict[str, object]:
    """What the trial becomes unless it left a valid result."""
    if outcome.ran_out_of_time:
        return {"reason": "It was stopped to stay within the budget or the deadline."}
    if _POD_REMOVED.search(str(outcome.failure)):
        return {"reason": str(outcome.failure), "pod_removed": True}
    return {"status": "failed", "reason": str(outcome.failure or "The run left no valid result.")}


def _with_result(trial: Trial, result: Result | None, prepared: PreparedSearch, trials: Sequence[Trial]) -> Trial:
    """The trial as it was, unless the result is valid."""
    if not result or not (measured := measured_of(result)):
        return trial
    own = prepared.slice_of(trial.overrides) if trial.stage == "screening" else None
    if trial.share != (own.share if own else 1):  # The variants have changed since, and with them the slices.
        return trial
    baseline = screened_baseline(trials) if trial.overrides else None
    if baseline and (lost := _lost_probes(measured, baseline)):
        reason = f"It fails or skips probes that the baseline passes: {', '.join(sorted(lost))}."
        return trial.model_copy(update={"status": "failed", "reason": reason, "pod_removed": False})
    measured = _at_full_size(measured, own) if own else measured
    return trial.model_copy(update={"status": "measured", "reason": "", "pod_removed": False, "measured": measured})


def _at_full_size(measured: Measurement, own: Slice) -> Measurement:
    changes = {
        "load": own.full_load(measured.load),
        "fallback_load": measured.fallback_load and own.full_load(measured.fallback_load),
        "point_requests": measured.point_requests / own.share,
        "planned_requests": round(measured.planned_requests / own.share),
        "work": measured.work and own.full_work(measured.work),
    }
    return measured.model_copy(update=changes)


def _untried_advice(space: Space, trials: list[Trial]) -> str | None:
    """The advice of the baseline's last trial, if it names settings and no variant changes any of them."""
    diagnosis = [trial.measured.diagnosis for trial in trials if trial.measured and not trial.overrides][-1]
    if not diagnosis or not diagnosis.advice or not re.search(r"`(serving|benchmark)\.", diagnosis.advice):
        return None
    named = set(re.findall(r"\w[\w.-]*\w", dashed(diagnosis.advice)))
    varied = {
        *space.keys,
        *(each.name for variant in space.challengers for each in differences(space.baseline.plan, variant.plan)),
    }
    varied |= {f"serving.engineConfig.{name}" for name in varied}
    if named & set(map(dashed, varied)):
        return None
    return f"The baseline's diagnosis points at a setting that no variant changes. {diagnosis.advice}"


def _lost_probes(variant: Measurement, baseline: Measurement) -> set[str]:
    newly_failed = set(variant.failed_probes) - set(baseline.failed_probes)
    return newly_failed | (set(baseline.passed_probes) - set(variant.passed_probes))
