"""Decides which round comes next, and concludes. It does no I/O: the caller measures."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile

from dynorig.tune.costs import Costs
from dynorig.tune.ranking import Candidate
from dynorig.tune.rounds import Fits, Packer, PoolState, Round
from dynorig.tune.trials import Best, LoadSetting, Measurement, Trial, baseline_deployments, next_pool, spent_seconds
from dynorig.tune.verdicts import AMPLE_FREEDOM, LEAST_FREEDOM, TRIES, Judge, Screened, Standings, Verdict
from dynorig_perf.errors import RunError
from dynorig_perf.specs import SloSpec

_MOST_COMPARISONS = 2
"""The leader and one runner-up, in case the leader's slice misled."""
_RAISE = {"budget": "Raise --budget, and run this again.", "deadline": "Run this again, or raise the deadline."}


@dataclass(frozen=True)
class Conclusion:
    best: Best
    text: str
    noise_percent: float | None
    skipped: list[Trial]


class _OutOfBudgetError(Exception):
    pass


class _NotMeasuredError(Exception):
    """The trial is missing, and its pool is gone."""


class Search:
    """Screens the challengers and confirms the leaders. `measure` returns a trial for each candidate of a round.

    `trials` holds those of earlier attempts, each of which had a pool of its own. A variant is only ever compared with
    the baseline on the same pool, so its trial is repeated only if the pool ended before the baseline's.
    `is_baseline_load` says whether the baseline's own list or range has a load.
    """

    def __init__(
        self,
        baseline: Candidate,
        challengers: Sequence[Candidate],
        measure: Callable[[Round], list[Trial]],
        *,
        costs: Costs,
        fits: Fits,
        slo: SloSpec | None = None,
        is_baseline_load: Callable[[LoadSetting], bool] = lambda _: True,
        trials: Sequence[Trial] = (),
    ) -> None:
        self.trials = list(trials)
        self._baseline, self._challengers, self._measure = baseline, challengers, measure
        self._costs, self._fits, self._slo, self._is_baseline_load = costs, fits, slo, is_baseline_load
        self._pool_start = costs.pool_start
        self._pool = next_pool(trials)
        self._kept: Sequence[Candidate] = ()

    def run(self) -> Conclusion:
        limit = self._costs.limited_by
        standings = self._screen()
        if not standings.reference:
            raise RunError(f"The {limit} does not cover the baseline and one variant. {_RAISE[limit]}")
        judge = Judge(standings.spread, self._slo, _comparisons(standings))
        best, text = self._confirm(standings, standings.reference, judge)
        sentences = [
            f"{each.candidate.name} cannot win, because it did other work than the baseline: {each.other_work}."
            for each in standings.screened
            if each.other_work
        ]
        sentences += self._small_samples(best)
        if unpaid := len(standings.worthy):
            sentences += [
                f"The {limit} ended the search with {unpaid} of {len(self._challengers)} variants unmeasured."
            ]
        if lost := self._disturbed():
            sentences += [f"A pod was removed during {' and '.join(lost)}, so run this again."]
        noise = judge.noise_percent if math.isfinite(judge.noise_percent) else None
        return Conclusion(best, " ".join([text, *sentences]), noise, _skipped(standings, limit))

    def _screen(self) -> Standings:
        """Screens what may win, and then the baseline as often as a claim about the leader needs."""
        overruns = 0
        while True:
            standings = Standings([self._baseline, *self._challengers], self.trials, self._pool, self._slo)
            packer = Packer(self._baseline, self._fits, self._costs, self.trials)
            has_baseline = self._pool in baseline_deployments(self.trials)
            state = PoolState(self._seconds_left, has_baseline, standings.spread.freedom, self._kept)
            # A round that overran has left only the reserve, which is for the baseline and the confirmation.
            round_ = None if overruns else packer.variants_round(standings.worthy, state)
            round_ = round_ or packer.baseline_round(_wanted_freedom(standings), state)
            if not round_ or overruns > 1:
                return standings
            try:
                self._require_baseline(self._run(round_))
            except _OutOfBudgetError:
                overruns += 1

    def _require_baseline(self, trials: Sequence[Trial]) -> None:
        """A deployment of the baseline may fail where others have run on the pool, and the round had more to do."""
        own = [trial for trial in trials if not trial.overrides]
        can_spare = self._pool in baseline_deployments(self.trials) and len(own) < len(trials)
        if can_spare or not own or any(trial.measured for trial in own):
            return
        removals = {
            each.round for each in self.trials if each.pool == self._pool and each.pod_removed and not each.overrides
        }
        if not own[0].pod_removed or len(removals) >= TRIES:
            fate = "was interrupted" if own[0].pod_removed else "failed"
            raise RunError(f"The baseline {fate}, so there is nothing to compare with. {own[0].reason}")

    def _confirm(self, standings: Standings, reference: Measurement, judge: Judge) -> tuple[Best, str]:
        stays = Best(load={} if reference.overloaded else reference.load, slo_met=reference.slo_met)
        if not standings.leaders and reference.shortfall:
            return stays, f"Neither the baseline nor any measured variant {judge.goal}."
        verdicts, unpaid = self._verdicts(standings.leaders, judge)
        won = [(each.best, each.text) for each in verdicts if each.best]
        lost = [each.text for each in verdicts if not each.best]
        if won:
            best, text = max(won, key=lambda pair: pair[0].gain_percent)
            return best, " ".join([text, *lost, *filter(None, [unpaid])])
        for baseline in (each.baseline for each in verdicts):
            stays = Best(load=baseline.load) if baseline and not baseline.shortfall else stays
        if unpaid:
            return stays, " ".join([f"No gain is confirmed: {unpaid}", *lost])
        why = " ".join(lost) or "No variant beat it in the screening by more than deployments differ."
        standing = "overloaded at every load" if reference.overloaded and not stays.load else "still the best"
        return stays, f"The baseline is {standing}. {why}"

    def _verdicts(self, leaders: Sequence[Screened], judge: Judge) -> tuple[list[Verdict], str]:
        """Confirms the leaders while one may be best and the error rate lasts, and adds what earlier attempts did.

        The text names the leader that could not be paid for, if there is one.
        """
        if leaders and judge.spread.freedom < LEAST_FREEDOM:
            if any(trial.stage == "confirmation" for trial in self.trials):  # An earlier release's winner stays.
                raise RunError(self._unpaid(leaders[0]))
            return [], self._unpaid(leaders[0])
        verdicts: list[Verdict] = []
        winners: list[tuple[Screened, float]] = []
        unpaid = ""
        for leader in leaders:
            verdict = self._earlier_verdict(leader, judge)
            turns = judge.comparisons - sum(not each.disqualified for each in verdicts)
            if not verdict and not unpaid and turns > 0 and all(leader.may_beat(*each) for each in winners):
                try:
                    verdict = self._verdict(leader, judge, self._pool, last=leader is leaders[-1])
                except _OutOfBudgetError:
                    unpaid = self._unpaid(leader)
            verdicts += filter(None, [verdict])
            if verdict and verdict.best:
                winners.append((leader, verdict.best.gain_percent))
        return verdicts, unpaid

    def _unpaid(self, leader: Screened) -> str:
        name, limit = leader.candidate.name, self._costs.limited_by
        return f"{name} is ahead in the screening, but the {limit} does not cover its confirmation. {_RAISE[limit]}"

    def _earlier_verdict(self, leader: Screened, judge: Judge) -> Verdict | None:
        for pool in sorted({trial.pool for trial in self.trials} - {self._pool}, reverse=True):
            with suppress(_NotMeasuredError):
                return self._verdict(leader, judge, pool)
        return None

    def _verdict(self, leader: Screened, judge: Judge, pool: int, *, last: bool = False) -> Verdict:
        """`last` says that no runner-up can need the pool."""
        name = leader.candidate.name
        variant = self._confirmed(leader.candidate, leader.measured, pool)[-1]
        if not variant or variant.shortfall:
            fault = f"no longer {judge.goal}" if variant else "did not finish"
            return Verdict(f"On the full workload, {name} {fault}.", disqualified=True)
        # The baseline's screening may have missed the variant's load by chance.
        also = variant.load if self._is_baseline_load(variant.load) else None
        baselines = self._confirmed(self._baseline, leader.reference, pool, also=also, last=last)
        if not baselines[-1]:
            raise RunError(f"The baseline failed on the full workload, so {name} cannot be compared with it.")
        return judge.verdict(leader.candidate, variant, list(filter(None, baselines)))

    def _confirmed(
        self,
        candidate: Candidate,
        screening: Measurement,
        pool: int,
        *,
        also: LoadSetting | None = None,
        last: bool = False,
    ) -> list[Measurement | None]:
        """Measures the full workload at the screening's best load and, while that falls short, at the lower ones.

        The load `also` takes its place among them. If it is the highest, it may fail, and the best load still follows.
        """
        loads = [screening.load, *filter(None, [screening.fallback_load])]
        if also and also not in loads:
            loads = sorted([*loads, also], key=lambda load: -sum(load.values()))
        found: list[Measurement | None] = []
        for load in loads:
            is_extra = load is loads[0] and load is not screening.load
            while not (trial := self._confirmation(candidate, load, pool, may_fail=is_extra)):
                if pool != self._pool:
                    raise _NotMeasuredError
                round_ = Round([candidate], "confirmation", load, last=last and load is loads[-1])
                follows = bool(found) and self._kept == [candidate] and self.trials[-1].stage == "confirmation"
                self._run(self._paid(replace(round_, reuses_workers=follows, keeps_workers=load is not loads[-1])))
            found.append(trial.measured)
            if not is_extra and not (trial.measured and trial.measured.shortfall):
                break
        return found

    def _confirmation(self, candidate: Candidate, load: LoadSetting, pool: int, *, may_fail: bool) -> Trial | None:
        """None if it has yet to run."""
        wanted = (candidate.overrides, "confirmation", load, pool)
        own = [each for each in self.trials if (each.overrides, each.stage, each.load, each.pool) == wanted]
        if pool == self._pool:
            return own[-1] if own and (own[-1].status != "interrupted" or len(own) >= TRIES) else None
        # A baseline that failed at its own load on an earlier pool is tried again, as nothing is concluded without it.
        is_final = may_fail or bool(candidate.overrides)
        return next((each for each in own if each.measured or (each.status == "failed" and is_final)), None)

    def _paid(self, confirmation: Round) -> Round:
        """A variant's confirmation must leave enough for the baseline's."""
        costs = self._costs
        cost = costs.of_confirmation(self.trials, reuses_workers=confirmation.reuses_workers)
        is_paired = not confirmation.candidates[0].overrides or any(
            each.measured and (each.overrides, each.stage, each.pool) == ({}, "confirmation", self._pool)
            for each in self.trials
        )
        available = self._seconds_left - (0 if is_paired else costs.of_baseline_confirmation(self.trials))
        if cost >= available:
            raise _OutOfBudgetError
        return replace(confirmation, expected_seconds=cost, limit_seconds=None if math.isinf(available) else available)

    def _run(self, round_: Round) -> list[Trial]:
        number = 1 + max((trial.round for trial in self.trials), default=0)
        trials = self._measure(replace(round_, pool=self._pool, number=number))
        self.trials += trials
        self._pool_start = 0
        healthy = takewhile(lambda pair: pair[1].measured, zip(round_.candidates, trials, strict=True))
        self._kept = [candidate for candidate, _ in healthy] if round_.keeps_workers else ()
        if any(trial.status == "interrupted" and not trial.pod_removed for trial in trials):
            raise _OutOfBudgetError
        return trials

    @property
    def _seconds_left(self) -> float:
        spent = self._pool_start + spent_seconds(self.trials)
        return math.inf if self._costs.limit is None else self._costs.limit - spent

    def _small_samples(self, best: Best) -> list[str]:
        """Those of the last trial of the chosen settings at the chosen load."""
        own = [trial.measured for trial in self.trials if trial.measured and trial.overrides == best.overrides]
        return next((measured.small_samples for measured in reversed(own) if measured.load == best.load), [])

    def _disturbed(self) -> list[str]:
        """The trials that this attempt gave up on because their pods were removed."""
        latest = {
            f"the {trial.stage} of {candidate.name}": trial
            for candidate in self._challengers
            for trial in self.trials
            if (trial.overrides, trial.pool) == (candidate.overrides, self._pool)
        }
        return [name for name, trial in latest.items() if trial.pod_removed]


def _comparisons(standings: Standings) -> int:
    return max(1, min(_MOST_COMPARISONS, len(standings.leaders)))


def _wanted_freedom(standings: Standings) -> int:
    """A few deployments estimate the spread poorly, which matters unless the lead is twice the noise."""
    if not standings.leaders:
        return 0 if standings.reference or standings.worthy else LEAST_FREEDOM
    spread, leader = standings.spread, standings.leaders[0]
    is_clear = leader.ratio > spread.noise(comparisons=_comparisons(standings)) ** 2
    return LEAST_FREEDOM if is_clear or spread.freedom < LEAST_FREEDOM else AMPLE_FREEDOM


def _skipped(standings: Standings, limit: str) -> list[Trial]:
    """A record of each variant that got no trial."""
    trials = []
    for estimate in standings.estimates:
        candidate, reason = estimate.candidate, f"The {limit} does not cover it."
        if candidate not in standings.worthy:
            lead = estimate.expected / standings.best_score - 1
            reason = f"Predicted {lead:+.0%} against the leader, after correction by the trials."
        trials.append(
            Trial(overrides=candidate.overrides, status="skipped", reason=reason, predicted=candidate.predicted)
        )
    return trials
