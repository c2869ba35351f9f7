"""Decides which trial comes next, and what the trials show. It does no I/O: the caller measures."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from dynorig.tune.costs import Costs
from dynorig.tune.ranking import Candidate, Outlook, rank
from dynorig.tune.trials import Best, LoadSetting, Measured, Stage, Trial, screened_baseline
from dynorig.tune.variants import describe
from dynorig_perf.comparable import why_not_comparable
from dynorig_perf.errors import RunError
from dynorig_perf.specs import SloSpec

WORTH_A_TRIAL = 1.03
"""A variant is measured only if it may beat the leader by this factor."""
LEAST_NOISE_PERCENT = 1.0
"""Three repeats can agree by chance, so no smaller gain is ever claimed."""
_RAISE = {"budget": "Raise --budget, and run this again.", "deadline": "Run this again, or raise the deadline."}


@dataclass(frozen=True)
class TrialRequest:
    candidate: Candidate
    stage: Stage
    load: LoadSetting = field(default_factory=dict)
    pool: int = 0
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


@dataclass(frozen=True)
class _Screened:
    candidate: Candidate
    measured: Measured
    reference: Measured
    """The baseline's screening on the same pool."""

    @property
    def ratio(self) -> float:
        return self.measured.score / self.reference.score

    @property
    def leads(self) -> bool:
        beats = bool(self.reference.shortfall) or self.ratio > 1 + _noise(self.reference) / 100
        return beats and not self.measured.shortfall

    @property
    def other_work(self) -> str | None:
        return _other_work(self.measured, self.reference, "screening")


@dataclass(frozen=True)
class _Verdict:
    """What the full workload showed about one variant."""

    text: str
    best: Best | None = None
    """Set if it beat the baseline."""
    baseline: Measured | None = None
    disqualified: bool = False
    """Its score says nothing, so the runner-up gets its turn."""


class _OutOfBudgetError(Exception):
    pass


class _NotMeasuredError(Exception):
    """The trial is missing, and its pool is gone."""


class Search:
    """`trials` holds those of earlier attempts, each of which had a pool of its own.

    A variant is only ever compared with the baseline on the same pool. No other finished trial is repeated, except a
    confirmation whose pool ended before the baseline's.
    """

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
        self._goal = "meets the SLO" if slo else "keeps up with its load"
        self._pool_start = costs.pool_start
        self._pool = 1 + max((trial.pool for trial in trials), default=0)

    def run(self) -> Conclusion:
        limit = self._costs.limited_by
        if not screened_baseline(self.trials):
            try:
                self._screen_baseline(reserve=0)
            except _OutOfBudgetError:
                raise RunError(f"The {limit} does not cover the baseline. {_RAISE[limit]}") from None
        skipped = self._screen_challengers()
        noise = _noise(self._reference)
        best, text = self._confirm()
        for each in self._screened():
            if reason := each.other_work:
                text += f" {_name(each.candidate)} cannot win, because it did other work than the baseline: {reason}."
        text += "".join(f" {sentence}" for sentence in self._small_samples(best))
        if abs(drift := self._drift_percent()) > noise:
            text += f" The baseline itself moved by {drift:+.0f}% between its two trials, so repeat this comparison."
        if unpaid := sum(trial.reason.startswith(f"The {limit}") for trial in skipped):
            text += f" The {limit} ended the search with {unpaid} of {len(self._challengers)} variants unmeasured."
        if lost := self._disturbed():
            text += f" A pod was removed during {' and '.join(lost)}, so run this again."
        return Conclusion(best, text, noise, skipped)

    @property
    def _reference(self) -> Measured:
        """The baseline's latest screening."""
        reference = screened_baseline(self.trials)
        assert reference
        return reference

    def _screen_baseline(self, reserve: float) -> None:
        trial = self._try(TrialRequest(self._baseline, "screening"), self._costs.of_baseline(self.trials), reserve)
        if not trial.measured:
            raise RunError(f"The baseline {_fate(trial)}, so there is nothing to compare with. {trial.reason}")

    def _screen_challengers(self) -> list[Trial]:
        """Returns a record of each variant that got no trial."""
        while True:
            scaled = self._scaled()
            leader = max((measured.score for _, measured in scaled if not measured.shortfall), default=0)
            waiting = [each for each in self._challengers if not self._finished(each, "screening")]
            outlooks = rank(waiting, scaled, self._slo)
            worthy = [each for each in outlooks if each.needs_measuring or each.optimistic > leader * WORTH_A_TRIAL]
            with suppress(_OutOfBudgetError):
                if worthy:
                    cost, reserve = self._costs.of_screening(self.trials), 2 * self._costs.of_confirmation(self.trials)
                    if screened_baseline(self.trials, self._pool):
                        self._try(TrialRequest(worthy[0].candidate, "screening"), cost, reserve)
                    else:
                        self._screen_baseline(reserve=cost + reserve)
                    continue
            return [_skipped(each, leader, self._costs.limited_by if each in worthy else None) for each in outlooks]

    def _confirm(self) -> tuple[Best, str]:
        reference = self._reference
        stays = Best(load={} if reference.overloaded else reference.load, slo_met=reference.slo_met)
        leaders = [each for each in self._screened() if each.leads and not each.other_work]
        if not leaders and reference.shortfall:
            return stays, f"Neither the baseline nor any measured variant {self._goal}."
        verdicts, unpaid = self._verdicts(sorted(leaders, key=lambda each: -each.ratio))
        won = [(each.best, each.text) for each in verdicts if each.best]
        lost = [each.text for each in verdicts if not each.best]
        if won:
            best, text = max(won, key=lambda pair: pair[0].gain_percent)
            return best, " ".join([text, *lost, *filter(None, [unpaid])])
        for baseline in (each.baseline for each in verdicts):
            stays = Best(load=baseline.load) if baseline and not baseline.shortfall else stays
        if unpaid:
            return stays, " ".join([f"No gain is confirmed: {unpaid}", *lost])
        why = (
            " ".join(lost) or f"No variant beat it in the screening by more than the noise of {_noise(reference):.1f}%."
        )
        standing = "overloaded at every load" if reference.overloaded and not stays.load else "still the best"
        return stays, f"The baseline is {standing}. {why}"

    def _verdicts(self, leaders: Sequence[_Screened]) -> tuple[list[_Verdict], str]:
        """Confirms the leaders until one is not disqualified, and adds what earlier attempts confirmed.

        The text names the leader that could not be paid for, if there is one.
        """
        verdicts: list[_Verdict] = []
        unpaid, limit = "", self._costs.limited_by
        for leader in leaders:
            verdict = self._earlier_verdict(leader)
            if not verdict and not unpaid and all(each.disqualified for each in verdicts):
                try:
                    verdict = self._verdict(leader, self._pool, last=leader is leaders[-1])
                except _OutOfBudgetError:
                    unpaid = (
                        f"{_name(leader.candidate)} leads the screening, but the {limit} does not cover its"
                        f" confirmation. {_RAISE[limit]}"
                    )
            verdicts += filter(None, [verdict])
        return verdicts, unpaid

    def _earlier_verdict(self, leader: _Screened) -> _Verdict | None:
        for pool in sorted({trial.pool for trial in self.trials} - {self._pool}, reverse=True):
            with suppress(_NotMeasuredError):
                return self._verdict(leader, pool)
        return None

    def _verdict(self, leader: _Screened, pool: int, *, last: bool = False) -> _Verdict:
        """`last` says that no runner-up can need the pool."""
        name, goal = _name(leader.candidate), self._goal
        winner = self._confirmed(leader.candidate, leader.measured, pool)
        if not winner or winner.shortfall:
            fault = f"no longer {goal}" if winner else "did not finish"
            return _Verdict(f"On the full workload, {name} {fault}.", disqualified=True)
        baseline = self._confirmed(self._baseline, leader.reference, pool, last=last)
        if baseline is None:
            raise RunError(f"The baseline failed on the full workload, so {name} cannot be compared with it.")
        other_work = _other_work(winner, baseline, "confirmation")
        if loss := (f"did other work: {other_work}" if other_work else _lost_accuracy(winner, baseline)):
            return _Verdict(f"On the full workload, {name} {loss}.", baseline=baseline, disqualified=True)
        gain, noise = 100 * (winner.score / baseline.score - 1), _noise(leader.reference, winner, baseline)
        best = Best(overrides=leader.candidate.overrides, gain_percent=round(gain, 2), load=winner.load)
        if baseline.shortfall:
            return _Verdict(f"{name} {goal}, and the baseline does not. Its throughput differs by {gain:+.1f}%.", best)
        if gain > noise:
            text = f"{name} beats the baseline by {gain:.1f}% on the full workload; the noise is {noise:.1f}%."
            return _Verdict(text, best)
        text = f"On the full workload, {name} differs by {gain:+.1f}%, and the noise is {noise:.1f}%."
        return _Verdict(text, baseline=baseline)

    def _confirmed(
        self, candidate: Candidate, screening: Measured, pool: int, *, last: bool = False
    ) -> Measured | None:
        """Measures the full workload at the screening's best load and, if that falls short, at the next lower."""
        is_baseline = candidate is self._baseline
        loads = [screening.load, *filter(None, [screening.fallback_load])]
        measured = None
        for load in loads:
            trial = self._finished(candidate, "confirmation", load, pool)
            if trial is None or (is_baseline and not trial.measured):
                if pool != self._pool:
                    raise _NotMeasuredError
                cost = self._costs.of_confirmation(self.trials)
                request = TrialRequest(candidate, "confirmation", load, last=last and load is loads[-1])
                is_paired = is_baseline or self._finished(self._baseline, "confirmation", self._reference.load, pool)
                trial = self._try(request, cost, 0 if is_paired else cost)
            measured = trial.measured
            if not measured or not measured.shortfall:
                break
        return measured

    def _small_samples(self, best: Best) -> list[str]:
        """Those of the last trial of the chosen settings at the chosen load."""
        own = [trial.measured for trial in self.trials if trial.measured and trial.overrides == best.overrides]
        return next((measured.small_samples for measured in reversed(own) if measured.load == best.load), [])

    def _drift_percent(self) -> float:
        """Back-to-back repeats miss a slow change in the machine's speed, which two trials of one workload show."""
        again = self._finished(self._baseline, "confirmation", self._reference.load)
        if not (self._screens_full_workload and again and again.measured):
            return 0
        before = screened_baseline(self.trials, again.pool)
        return 100 * (again.measured.score / before.score - 1) if before else 0

    def _disturbed(self) -> list[str]:
        """The trials that this attempt gave up on because their pods were removed."""
        latest = {
            f"the {trial.stage} of {_name(candidate)}": trial
            for candidate in self._challengers
            for trial in self.trials
            if (trial.overrides, trial.pool) == (candidate.overrides, self._pool)
        }
        return [name for name, trial in latest.items() if trial.pod_removed]

    def _try(self, request: TrialRequest, cost: float, reserve: float) -> Trial:
        """A removed pod says nothing about the variant, so its trial gets a second try."""
        trial = self._try_once(request, cost, reserve)
        return self._try_once(request, cost, reserve) if trial.pod_removed else trial

    def _try_once(self, request: TrialRequest, cost: float, reserve: float) -> Trial:
        spent = self._pool_start + sum(trial.gpu_held_seconds for trial in self.trials)
        available = math.inf if self._costs.limit is None else self._costs.limit - spent - reserve
        if cost >= available:
            raise _OutOfBudgetError
        limit = None if self._costs.limit is None else available
        trial = self._measure(replace(request, pool=self._pool, limit_seconds=limit, expected_seconds=cost))
        self.trials.append(trial)
        self._pool_start = 0
        if trial.status == "interrupted" and not trial.pod_removed:
            raise _OutOfBudgetError
        return trial

    def _finished(
        self, candidate: Candidate, stage: Stage, load: LoadSetting | None = None, pool: int | None = None
    ) -> Trial | None:
        for trial in reversed(self.trials):
            same = (trial.overrides, trial.stage, trial.load) == (candidate.overrides, stage, load or {})
            is_over = trial.status in ("measured", "failed") or (trial.pod_removed and trial.pool == self._pool)
            if same and is_over and pool in (None, trial.pool):
                return trial
        return None

    def _screened(self) -> list[_Screened]:
        trials = [(each, self._finished(each, "screening")) for each in self._challengers]
        return [
            _Screened(candidate, trial.measured, reference)
            for candidate, trial in trials
            if trial and trial.measured and (reference := screened_baseline(self.trials, trial.pool))
        ]

    def _scaled(self) -> list[tuple[Candidate, Measured]]:
        """The baseline, and then the variants that did the same work, as if all had run on the baseline's last pool."""
        scaled = [(self._baseline, self._reference)]
        for each in self._screened():
            if not each.other_work:
                score = each.ratio * self._reference.score
                rates = {"output_tokens_per_second": score, "output_tokens_per_second_per_gpu": score}
                scaled.append((each.candidate, each.measured.model_copy(update=rates)))
        return scaled


def _name(candidate: Candidate) -> str:
    return describe({key: candidate.overrides[key] for key in candidate.changed})


def _fate(trial: Trial) -> str:
    return "was interrupted" if trial.pod_removed else "failed"


def _noise(*measured: Measured) -> float:
    return max(LEAST_NOISE_PERCENT, *(each.noise_percent or 0 for each in measured))


def _other_work(variant: Measured, baseline: Measured, stage: Stage) -> str | None:
    if not variant.work or not baseline.work:
        return None
    # The search itself gives a variant's screening a time cap that the baseline's lacks.
    same_cap = {"time_cap_seconds": baseline.work.time_cap_seconds} if stage == "screening" else {}
    return why_not_comparable(variant.work.model_copy(update=same_cap), baseline.work)


def _lost_accuracy(variant: Measured, baseline: Measured) -> str | None:
    ours, theirs = variant.accuracy, baseline.accuracy
    if not theirs or baseline.simulated:  # A mock worker's answers mean nothing.
        return None
    if not ours or not ours.has_questions_of(theirs):
        return "was not asked the baseline's accuracy questions"
    if theirs.score - ours.score > ours.noise_against(theirs):
        return f"lost accuracy: {ours.score:.0%} against {theirs.score:.0%}"
    return None


def _skipped(outlook: Outlook, leader: float, limit: str | None) -> Trial:
    """`limit` is what kept a promising variant from its trial."""
    reason = f"The {limit} does not cover it."
    if not limit:
        reason = f"Predicted {outlook.expected / leader - 1:+.0%} against the leader, after correction by the trials."
    candidate = outlook.candidate
    return Trial(overrides=candidate.overrides, status="skipped", reason=reason, predicted=candidate.predicted)
