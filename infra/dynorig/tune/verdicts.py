"""What the screenings and the full workload show about a variant, given how far deployments of the baseline differ."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from dynorig.tune.ranking import Candidate, ScoreEstimate, rank
from dynorig.tune.trials import Best, Measurement, Trial, baseline_deployments, screened_baseline
from dynorig_perf.comparable import why_not_comparable
from dynorig_perf.result import METRICS
from dynorig_perf.significance import PooledDeviation, Sample, difference
from dynorig_perf.specs import SloSpec
from dynorig_perf.verdict import missed_limits

LEAST_FREEDOM = 2
"""No gain is claimed with fewer degrees of freedom. Three deployments on one pool give two."""
AMPLE_FREEDOM = 4
"""Further deployments would narrow the interval little."""
_LEAST_GAIN = 1.01
"""Deployments can agree by chance, so no smaller gain is ever claimed."""
_WORTH_A_TRIAL = 1.03
"""A variant is measured only if it may beat the leader by this factor."""
_MOST_RIVALS = 4
TRIES = 2
"""A removed pod says nothing about a variant, so its trial gets a second try on the same pool."""
_SCORE = "score"
_SHOWS_OVERLOAD = "e2e_ms_p50"


class DeploymentSpread:
    """How far separate deployments of the baseline differ.

    It works on logarithms, so that the spread of short runs on slices applies to a full run as a share.
    """

    def __init__(self, trials: Sequence[Trial]) -> None:
        pools = list(baseline_deployments(trials).values())
        self.freedom = _freedom(pools)
        # Chance moves a deployment's best load at the edge of an SLO. A confirmation's load is fixed, so it has no
        # such jumps, and they would hide any gain.
        alike = [group for pool in pools for group in _by_load(pool)]
        self._groups = alike if _freedom(alike) >= LEAST_FREEDOM else pools

    def noise(self, metric: str = _SCORE, *, comparisons: int = 1, baseline_runs: int = 1) -> float:
        """The factor by which one run must beat the baseline. It is infinite with too few deployments."""
        logs = ([math.log(value) for each in group if (value := getattr(each, metric))] for group in self._groups)
        spread = PooledDeviation.within([Sample.of(values) for values in logs if values])
        if spread.freedom < LEAST_FREEDOM:
            return math.inf
        ours, theirs = Sample(0, 0, 1), Sample(0, 0, baseline_runs)
        margin = difference(ours, theirs, one_sided=True, comparisons=comparisons, spread=spread).margin
        return max(_LEAST_GAIN, math.exp(margin))

    def is_better(self, variant: Measurement, baseline: Measurement, metric: str, comparisons: int) -> bool:
        ours, theirs = getattr(variant, metric), getattr(baseline, metric)
        if not ours or not theirs:
            return bool(ours) and theirs == 0
        lead: float = ours / theirs if metric == _SCORE or METRICS[metric].better == "higher" else theirs / ours
        return lead > self.noise(metric, comparisons=comparisons)


@dataclass(frozen=True)
class Verdict:
    text: str
    best: Best | None = None
    """Set if it beat the baseline."""
    baseline: Measurement | None = None
    disqualified: bool = False
    """Its score says nothing, so it has used none of the error rate."""


@dataclass(frozen=True)
class Judge:
    """Decides whether a confirmed variant beat the baseline."""

    spread: DeploymentSpread
    slo: SloSpec | None
    comparisons: int
    """How many variants may be judged by their score. They share the error rate."""

    @property
    def goal(self) -> str:
        return "meets the SLO" if self.slo else "keeps up with its load"

    @property
    def noise_percent(self) -> float:
        return 100 * (self.spread.noise(comparisons=self.comparisons) - 1)

    def verdict(self, candidate: Candidate, variant: Measurement, baselines: Sequence[Measurement]) -> Verdict:
        """Judges a variant's confirmation against the baseline's, at each load that the baseline was measured at."""
        able = [each for each in baselines if not each.shortfall]
        name, baseline = candidate.name, max(able, key=lambda each: each.score, default=baselines[-1])
        if loss := _other_work(variant, baseline) or _lost_accuracy(variant, baseline):
            return Verdict(f"On the full workload, {name} {loss}.", baseline=baseline, disqualified=True)
        gain = 100 * (variant.score / baseline.score - 1)
        noise = f"the noise is {self.noise_percent:.1f}%"
        # The baseline may have missed a limit by chance, so it must be beaten at the load where it did so too.
        if unbeaten := [each for each in baselines if not self._beats(variant, each)]:
            text = f"On the full workload, {name} differs by {gain:+.1f}%, and {noise}."
            if all(each.shortfall for each in unbeaten):
                text += f" It {self.goal} where the baseline did not, but by no more than deployments differ."
            return Verdict(text, baseline=baseline)
        best = Best(overrides=candidate.overrides, gain_percent=round(gain, 2), load=variant.load)
        if baseline.shortfall:
            text = f"{name} {self.goal}, and the baseline does not. Its throughput differs by {gain:+.1f}%"
        else:
            text = f"{name} beats the baseline by {gain:.1f}% on the full workload"
        return Verdict(f"{text}; {noise}.", best)

    def _beats(self, variant: Measurement, baseline: Measurement) -> bool:
        """In throughput, or in a metric in which the baseline fell short."""
        metrics = [_SCORE]
        if baseline.shortfall:
            metrics += [_SHOWS_OVERLOAD] if baseline.overloaded else missed_limits(baseline, self.slo or SloSpec())
        return any(self.spread.is_better(variant, baseline, each, self.comparisons * len(metrics)) for each in metrics)


@dataclass(frozen=True)
class Screened:
    """A variant's screening, beside the baseline's."""

    candidate: Candidate
    measured: Measurement
    reference: Measurement
    """The baseline's screenings on the same pool."""
    deployments: Sequence[Measurement]
    """Those that `reference` stands for."""

    @property
    def ratio(self) -> float:
        """Its lead over the baseline, as expected at full size."""
        return self.candidate.slice_correction * self.measured.score / self.reference.score

    def may_beat(self, winner: "Screened", gain_percent: float) -> bool:
        """Slices of one size mislead alike, so only one of another size can have passed the winner unseen."""
        promises_more = self.ratio > _WORTH_A_TRIAL * (1 + gain_percent / 100)
        return promises_more and self.candidate.gpus != winner.candidate.gpus

    @cached_property
    def other_work(self) -> str | None:
        ours, theirs = self.measured.work, self.reference.work
        if not ours or not theirs:
            return None
        # The search itself gives a variant's screening a time cap that the baseline's lacks.
        return why_not_comparable(ours.model_copy(update={"time_cap_seconds": theirs.time_cap_seconds}), theirs)


class Standings:
    """Which variants lead, and which may yet win. `pool` is the one on which the next round would run."""

    def __init__(
        self, candidates: Sequence[Candidate], trials: Sequence[Trial], pool: int, slo: SloSpec | None = None
    ) -> None:
        self._baseline, *challengers = candidates
        self._trials, self._slo = trials, slo
        self.spread = DeploymentSpread(trials)
        self.reference = screened_baseline(trials)
        self.screened: list[Screened] = []
        self._waiting: list[Candidate] = []
        references = {
            number: (reference, deployments)
            for number, deployments in baseline_deployments(trials).items()
            if (reference := screened_baseline(trials, number))
        }
        for candidate in challengers:
            own = [each for each in trials if each.stage == "screening" and each.overrides == candidate.overrides]
            found = [
                (each.measured, *references[each.pool]) for each in own if each.measured and each.pool in references
            ]
            if found:
                self.screened.append(Screened(candidate, *found[-1]))
            elif not _is_over(own, pool):
                self._waiting.append(candidate)

    @cached_property
    def estimates(self) -> list[ScoreEstimate]:
        """Of the variants that have not been screened, with the most promising first."""
        return rank(self._waiting, self._scaled, self._slo) if self._waiting else []

    @cached_property
    def best_score(self) -> float:
        return max((measured.score for _, measured in self._scaled if not measured.shortfall), default=0)

    @cached_property
    def worthy(self) -> list[Candidate]:
        """Those of `estimates` that may yet win."""
        least = self.best_score * _WORTH_A_TRIAL
        return [each.candidate for each in self.estimates if each.needs_measuring or each.optimistic > least]

    @cached_property
    def leaders(self) -> list[Screened]:
        """The variants that deserve a confirmation, best first. Until the spread is known, any lead counts."""
        confirmed = [each.overrides for each in self._trials if each.stage == "confirmation" and each.measured]
        able = (each for each in self.screened if not each.measured.shortfall and not each.other_work)
        leading = (each for each in able if each.candidate.overrides in confirmed or self._leads(each))
        return sorted(leading, key=lambda each: -each.ratio)

    def _leads(self, variant: Screened) -> bool:
        if variant.reference.shortfall:
            return True
        if self.spread.freedom < LEAST_FREEDOM:
            return variant.ratio > _LEAST_GAIN
        # Chance puts one of many variants ahead. With few deployments, allowing for that would hide true gains too.
        comparisons = min(len(self.screened), _MOST_RIVALS) if self.spread.freedom >= AMPLE_FREEDOM else 1
        if variant.ratio <= self.spread.noise(comparisons=comparisons, baseline_runs=len(variant.deployments)):
            return False
        # The baseline's mean is lowered by the deployments that missed the variant's load by chance.
        load, score = variant.measured.load, variant.ratio * variant.reference.score
        alike = [each.score for each in variant.deployments if each.load == load and not each.shortfall]
        return not alike or score / fmean(alike) > self.spread.noise(comparisons=comparisons, baseline_runs=len(alike))

    @cached_property
    def _scaled(self) -> list[tuple[Candidate, Measurement]]:
        """The baseline, and then the variants that did the same work, as if all had run on the baseline's last pool."""
        reference = self.reference or Measurement(output_tokens_per_second=1)
        alike = (each for each in self.screened if not each.other_work)
        scaled = [(each.candidate, each.measured.with_score(each.ratio * reference.score)) for each in alike]
        return [(self._baseline, reference), *scaled]


def _freedom(groups: Sequence[Sequence[Measurement]]) -> int:
    return sum(len(group) - 1 for group in groups)


def _by_load(deployments: Sequence[Measurement]) -> list[list[Measurement]]:
    groups: dict[str, list[Measurement]] = {}
    for each in deployments:
        groups.setdefault(str(each.load), []).append(each)
    return list(groups.values())


def _other_work(variant: Measurement, baseline: Measurement) -> str | None:
    reason = why_not_comparable(variant.work, baseline.work) if variant.work and baseline.work else None
    return reason and f"did other work: {reason}"


def _lost_accuracy(variant: Measurement, baseline: Measurement) -> str | None:
    ours, theirs = variant.accuracy, baseline.accuracy
    if not theirs or baseline.simulated:  # A mock worker's answers mean nothing.
        return None
    if not ours or not ours.has_questions_of(theirs):
        return "was not asked the baseline's accuracy questions"
    if theirs.score - ours.score > ours.noise_against(theirs):
        return f"lost accuracy: {ours.score:.0%} against {theirs.score:.0%}"
    return None


def _is_over(screenings: Sequence[Trial], pool: int) -> bool:
    """For a variant that has no baseline to be compared with. On this pool, that can still follow."""
    here = [each for each in screenings if each.pool == pool]
    has_failed = any(each.status == "failed" for each in screenings)
    return has_failed or any(each.measured for each in here) or sum(each.pod_removed for each in here) >= TRIES
