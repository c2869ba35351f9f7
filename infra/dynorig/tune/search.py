"""Decides which trial comes next, and what the trials show. It does no I/O: the caller measures."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from dynorig.tune.costs import Costs
from dynorig.tune.ranking import Candidate, Outlook, rank
from dynorig.tune.trials import Best, LoadSetting, Measured, Stage, Trial
from dynorig.tune.variants import describe
from dynorig_perf.comparable import why_not_comparable
from dynorig_perf.errors import RunError
from dynorig_perf.specs import SloSpec

WORTH_A_TRIAL = 1.03
"""A variant is measured only if it may beat the leader by this factor."""
LEAST_NOISE_PERCENT = 1.0
"""Three repeats can agree by chance, so no smaller gain is ever claimed."""


@dataclass(frozen=True)
class TrialRequest:
    candidate: Candidate
    stage: Stage
    load: LoadSetting = field(default_factory=dict)
    limit_seconds: float | None = None
    """The trial must be stopped after this much GPU time."""
    expected_seconds: float = 0
    last: bool = False
    """No trial can follow, so the GPUs can be released as soon as they are idle."""


@dataclass(frozen=True)
class Conclusion:
    best: Best
    text: str
    noise_percent: float
    skipped: list[Trial]


class _OutOfBudgetError(Exception):
    pass


class Search:
    """`trials` holds the trials of earlier attempts, none of which is repeated unless it was interrupted."""

    def __init__(
        self,
        baseline: Candidate,
        challengers: Sequence[Candidate],
        measure: Callable[[TrialRequest], Trial],
        *,
        costs: Costs,
        slo: SloSpec | None = None,
        trials: Sequence[Trial] = (),
        screens_full_workload: bool = False,
    ) -> None:
        self.trials = list(trials)
        self._baseline, self._challengers, self._measure = baseline, challengers, measure
        self._costs, self._slo, self._screens_full_workload = costs, slo, screens_full_workload
        self._pool_start = costs.pool_start

    def run(self) -> Conclusion:
        reference = self._screen_baseline()
        skipped = self._screen_challengers()
        noise = max(LEAST_NOISE_PERCENT, reference.noise_percent or 0)
        best, text = self._confirm(reference, noise)
        for candidate, measured in self._measured()[1:]:
            if reason := _other_work(measured, reference, "screening"):
                text += f" {_name(candidate)} cannot win, because it did other work than the baseline: {reason}."
        text += "".join(f" {sentence}" for sentence in self._small_samples(best))
        if abs(drift := self._drift_percent(reference)) > noise:
            text += f" The baseline itself moved by {drift:+.0f}% between its two trials, so repeat this comparison."
        if unpaid := sum(trial.reason.startswith("The budget") for trial in skipped):
            text += f" The budget ended the search with {unpaid} of {len(self._challengers)} variants unmeasured."
        return Conclusion(best, text, noise, skipped)

    def _screen_baseline(self) -> Measured:
        trial = self._finished(self._baseline, "screening")
        if not trial or not trial.measured:  # Nothing can go on without it, so a failed baseline is tried again.
            try:
                trial = self._try(TrialRequest(self._baseline, "screening"), self._costs.of_screening(self.trials), 0)
            except _OutOfBudgetError:
                raise RunError("The budget does not cover the baseline. Raise --budget, and run this again.") from None
        if not trial.measured:
            raise RunError(f"The baseline failed, so there is nothing to compare with. {trial.reason}")
        return trial.measured

    def _screen_challengers(self) -> list[Trial]:
        """Returns a record of each variant that got no trial."""
        while True:
            screened = self._screened()
            leader = max((measured.score for _, measured in screened if not measured.shortfall), default=0)
            waiting = [each for each in self._challengers if not self._finished(each, "screening")]
            outlooks = rank(waiting, screened, self._slo)
            worthy = [each for each in outlooks if each.needs_measuring or each.optimistic > leader * WORTH_A_TRIAL]
            try:
                if worthy:
                    cost, reserve = self._costs.of_screening(self.trials), 2 * self._costs.of_confirmation(self.trials)
                    self._try(TrialRequest(worthy[0].candidate, "screening"), cost, reserve)
                    continue
            except _OutOfBudgetError:
                pass
            return [_skipped(outlook, leader, unpaid=outlook in worthy) for outlook in outlooks]

    def _confirm(self, reference: Measured, noise: float) -> tuple[Best, str]:
        stays = Best(load={} if reference.overloaded else reference.load, slo_met=reference.slo_met)
        to_beat = 0 if reference.shortfall else reference.score * (1 + noise / 100)
        leaders = [pair for pair in self._screened()[1:] if not pair[1].shortfall and pair[1].score > to_beat]
        goal = "meets the SLO" if self._slo else "keeps up with its load"
        if not leaders and reference.shortfall:
            return stays, f"Neither the baseline nor any measured variant {goal}."
        why = f"No variant beat it in the screening by more than the noise of {noise:.1f}%."
        for candidate, screening in sorted(leaders, key=lambda pair: -pair[1].score):
            name = _name(candidate)
            try:
                winner = self._confirmed(candidate, screening)
                if not winner or winner.shortfall:
                    why = f"No variant that led the screening completes the full workload and {goal} there."
                    continue
                baseline = self._confirmed(self._baseline, reference)
            except _OutOfBudgetError:
                return stays, (
                    f"No gain is confirmed: {name} leads the screening, but the budget does not cover its"
                    " confirmation. Raise --budget, and run this again."
                )
            if baseline is None:
                raise RunError(f"The baseline failed on the full workload, so {name} cannot be compared with it.")
            stays = stays if baseline.shortfall else Best(load=baseline.load)
            if reason := _other_work(winner, baseline, "confirmation"):
                why = f"On the full workload, {name} did other work: {reason}."
                break
            gain = 100 * (winner.score / baseline.score - 1)
            noise = max(noise, winner.noise_percent or 0, baseline.noise_percent or 0)
            best = Best(overrides=candidate.overrides, gain_percent=round(gain, 2), load=winner.load)
            if baseline.shortfall:
                return best, f"{name} {goal}, and the baseline does not. Its throughput differs by {gain:+.1f}%."
            if gain > noise:
                return (
                    best,
                    f"{name} beats the baseline by {gain:.1f}% on the full workload; the noise is {noise:.1f}%.",
                )
            why = f"On the full workload, {name} differs by {gain:+.1f}%, and the noise is {noise:.1f}%."
            break
        standing = "overloaded at every load" if reference.overloaded and not stays.load else "still the best"
        return stays, f"The baseline is {standing}. {why}"

    def _confirmed(self, candidate: Candidate, screening: Measured) -> Measured | None:
        """Measures the full workload at the screening's best load and, if that falls short, at the next lower."""
        is_baseline = candidate is self._baseline
        loads = [screening.load, *filter(None, [screening.fallback_load])]
        measured = None
        for load in loads:
            trial = self._finished(candidate, "confirmation", load)
            if trial is None or (is_baseline and not trial.measured):
                cost = self._costs.of_confirmation(self.trials)
                request = TrialRequest(candidate, "confirmation", load, last=is_baseline and load is loads[-1])
                trial = self._try(request, cost, 0 if is_baseline else cost)
            measured = trial.measured
            if not measured or not measured.shortfall:
                break
        return measured

    def _small_samples(self, best: Best) -> list[str]:
        """Those of the last trial of the chosen settings at the chosen load."""
        own = [trial.measured for trial in self.trials if trial.measured and trial.overrides == best.overrides]
        return next((measured.small_samples for measured in reversed(own) if measured.load == best.load), [])

    def _drift_percent(self, reference: Measured) -> float:
        """Back-to-back repeats miss a slow change in the machine's speed, which two trials of one workload show."""
        again = self._finished(self._baseline, "confirmation", reference.load)
        if not (self._screens_full_workload and again and again.measured):
            return 0
        return 100 * (again.measured.score / reference.score - 1)

    def _try(self, request: TrialRequest, cost: float, reserve: float) -> Trial:
        spent = self._pool_start + sum(trial.gpu_held_seconds for trial in self.trials)
        available = math.inf if self._costs.limit is None else self._costs.limit - spent - reserve
        if cost >= available:
            raise _OutOfBudgetError
        limit = None if self._costs.limit is None else available
        trial = self._measure(replace(request, limit_seconds=limit, expected_seconds=cost))
        self.trials.append(trial)
        self._pool_start = 0
        if trial.status == "interrupted":
            raise _OutOfBudgetError
        return trial

    def _finished(self, candidate: Candidate, stage: Stage, load: LoadSetting | None = None) -> Trial | None:
        for trial in reversed(self.trials):
            same = (trial.overrides, trial.stage, trial.load) == (candidate.overrides, stage, load or {})
            if same and trial.status in ("measured", "failed"):
                return trial
        return None

    def _screened(self) -> list[tuple[Candidate, Measured]]:
        """The baseline, and then the variants that did the same work. The others' scores say nothing about it."""
        measured = self._measured()
        return [pair for pair in measured if not _other_work(pair[1], measured[0][1], "screening")]

    def _measured(self) -> list[tuple[Candidate, Measured]]:
        """Every screening. The baseline comes first."""
        trials = [(each, self._finished(each, "screening")) for each in [self._baseline, *self._challengers]]
        return [(candidate, trial.measured) for candidate, trial in trials if trial and trial.measured]


def _name(candidate: Candidate) -> str:
    return describe({key: candidate.overrides[key] for key in candidate.changed})


def _other_work(variant: Measured, baseline: Measured, stage: Stage) -> str | None:
    if not variant.work or not baseline.work:
        return None
    # The search itself gives a variant's screening a time cap that the baseline's lacks.
    same_cap = {"time_cap_seconds": baseline.work.time_cap_seconds} if stage == "screening" else {}
    return why_not_comparable(variant.work.model_copy(update=same_cap), baseline.work)


def _skipped(outlook: Outlook, leader: float, *, unpaid: bool) -> Trial:
    reason = "The budget does not cover it."
    if not unpaid:
        reason = f"Predicted {outlook.expected / leader - 1:+.0%} against the leader, after correction by the trials."
    candidate = outlook.candidate
    return Trial(overrides=candidate.overrides, status="skipped", reason=reason, predicted=candidate.predicted)
