"""Packs variants into rounds that fit the pool and the budget. The search and `--dry-run` both ask here."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from dynorig.tune.costs import Costs
from dynorig.tune.ranking import Candidate
from dynorig.tune.trials import LoadSetting, Stage, Trial
from dynorig.tune.verdicts import AMPLE_FREEDOM, LEAST_FREEDOM

Fits = Callable[[Sequence[Candidate]], bool]
"""Whether the slices of these candidates can run side by side."""


@dataclass(frozen=True)
class Round:
    """Deployments that are measured together. A confirmation has one, at full size."""

    candidates: Sequence[Candidate]
    stage: Stage = "screening"
    load: LoadSetting = field(default_factory=dict)
    reuses_workers: bool = False
    """Each candidate runs on the workers that the round before kept at its position."""
    keeps_workers: bool = False
    expected_seconds: float = 0
    limit_seconds: float | None = None
    """It must be stopped after this much GPU time."""
    last: bool = False
    """No round can follow, so the GPUs can be released as soon as they are idle."""
    pool: int = 0
    number: int = 0


@dataclass(frozen=True)
class PoolState:
    """What decides the next round, besides the variants that wait."""

    seconds_left: float = math.inf
    has_baseline: bool = False
    """The baseline has been screened on this pool."""
    freedom: int = 0
    """The degrees of freedom of the spread: the baseline's deployments, less the first on each pool."""
    kept: Sequence[Candidate] = ()
    """Those whose workers still run, by position."""

    def after(self, round_: Round) -> "PoolState":
        """As it will be if the round goes as expected."""
        copies = sum(not each.overrides for each in round_.candidates)
        return PoolState(
            self.seconds_left - round_.expected_seconds,
            self.has_baseline or copies > 0,
            self.freedom + max(0, copies - (not self.has_baseline)),
            round_.candidates if round_.keeps_workers else (),
        )

    def missing_baselines(self, freedom: int) -> int:
        """How many more deployments give the spread that many degrees of freedom."""
        return freedom - self.freedom + (not self.has_baseline) if self.freedom < freedom else 0


class Packer:
    """Offers only rounds that leave enough to conclude: the baseline's missing deployments and the confirmation."""

    def __init__(self, baseline: Candidate, fits: Fits, costs: Costs, trials: Sequence[Trial]) -> None:
        self._baseline, self._fits = baseline, fits
        self._seconds = {reuses: costs.of_screening(trials, reuses_workers=reuses) for reuses in (False, True)}
        self._confirmations = costs.of_confirmation(trials) + costs.of_baseline_confirmation(trials)
        self._most_baselines = next((n for n in range(LEAST_FREEDOM + 1, 1, -1) if fits([baseline] * n)), 1)

    def variants_round(self, waiting: Sequence[Candidate], state: PoolState) -> Round | None:
        """`waiting` has the most promising first. None if none of them can be paid for."""
        paid = (self._within_budget(each, state, waiting) for each in self._choices(waiting, state))
        return next(filter(None, paid), None)

    def baseline_round(self, freedom: int, state: PoolState) -> Round | None:
        """A round towards that many degrees of freedom. None if there are enough, or if it cannot be paid for."""
        if not state.missing_baselines(freedom):
            return None
        return self._within_budget(self._round([self._baseline], [], state), state, [])

    def least_seconds(self, waiting: Sequence[Candidate]) -> float:
        """What a new search needs to screen and confirm one variant."""
        state = PoolState()
        return min(
            each.expected_seconds + self._reserve(each, state, waiting) for each in self._choices(waiting, state)
        )

    def _choices(self, waiting: Sequence[Candidate], state: PoolState) -> Iterator[Round]:
        """Best first. The later ones give up variants for the baseline's deployments, which can save a round."""
        if not waiting:
            return
        if followers := _followers(state.kept, waiting):
            yield self._round(followers, waiting, state, reuses_workers=True)
        if state.has_baseline and not self._fits([self._baseline, waiting[0]]):
            yield self._round(self._filled([waiting[0]], waiting), waiting, state)
        for copies in range(1, min(self._most_baselines, max(1, state.missing_baselines(LEAST_FREEDOM))) + 1):
            members = self._filled([self._baseline] * copies, waiting)
            if len(members) > copies or not state.has_baseline:
                yield self._round(members, waiting, state)

    def _filled(self, members: list[Candidate], waiting: Sequence[Candidate]) -> list[Candidate]:
        """A variant that can follow on a member's workers yields its place to one that needs a load of its own."""
        for may_follow in (False, True):
            for each in _without(waiting, members):
                if self._fits([*members, each]) and (may_follow or not _followers([each], members)):
                    members = [*members, each]
        return members

    def _round(
        self, members: list[Candidate], waiting: Sequence[Candidate], state: PoolState, *, reuses_workers: bool = False
    ) -> Round:
        rest = _without(waiting, members)
        if not reuses_workers:
            while self._fits([*members, self._baseline]) and state.after(Round(members)).freedom < AMPLE_FREEDOM:
                members = [*members, self._baseline]
            # Workers are kept by position, so those that are needed longest come first.
            members = sorted(members, key=lambda member: -sum(_can_follow(member, each) for each in rest))
        return Round(
            members,
            reuses_workers=reuses_workers,
            keeps_workers=bool(_followers(members, rest)),
            expected_seconds=self._seconds[reuses_workers],
        )

    def _within_budget(self, round_: Round, state: PoolState, waiting: Sequence[Candidate]) -> Round | None:
        available = state.seconds_left - self._reserve(round_, state, waiting)
        if round_.expected_seconds >= available:
            return None
        return replace(round_, limit_seconds=None if math.isinf(available) else available)

    def _reserve(self, round_: Round, state: PoolState, waiting: Sequence[Candidate]) -> float:
        """What must follow the round for it to be of use."""
        rounds = math.ceil(state.after(round_).missing_baselines(LEAST_FREEDOM) / self._most_baselines)
        needs_variant = bool(waiting) and not any(each.overrides for each in round_.candidates)
        variant = self._seconds[round_.keeps_workers] if needs_variant else 0
        return variant + rounds * self._seconds[False] + self._confirmations


def _can_follow(first: Candidate, second: Candidate) -> bool:
    return first.workers is not None and first.workers == second.workers


def _followers(kept: Sequence[Candidate], waiting: Sequence[Candidate]) -> list[Candidate]:
    """A variant for the workers of each position, up to the first position that has none."""
    found: list[Candidate] = []
    for graph in kept:
        if not (follower := next((each for each in _without(waiting, found) if _can_follow(graph, each)), None)):
            break
        found.append(follower)
    return found


def _without(candidates: Sequence[Candidate], taken: Sequence[Candidate]) -> list[Candidate]:
    ids = set(map(id, taken))
    return [each for each in candidates if id(each) not in ids]
