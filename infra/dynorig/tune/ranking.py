"""Corrects the predictions with every measurement so far, and says how much each variant may still achieve.

The logarithm of measured over predicted is modelled as the baseline's, plus one unknown error for each changed
setting, plus a small one for the variant itself. This is Bayesian linear regression. Once a variant shows that the
model is wrong about one setting, every other variant with that setting moves too.
"""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from dynorig.clusters import kind_of
from dynorig.tools.cache import Progress
from dynorig.tune.predict import predict_or_explain, unseen_in
from dynorig.tune.trials import Measured, Prediction
from dynorig.tune.variants import Space, Variant, describe
from dynorig_perf.errors import InputError
from dynorig_perf.report import words
from dynorig_perf.report.builder import Row, Table, build, changes, means
from dynorig_perf.report.runs import HEADLINE_METRICS
from dynorig_perf.result import METRICS, Metrics, PublishedPoint
from dynorig_perf.specs import SloSpec
from dynorig_perf.verdict import known_limits, missed_limits

# Standard deviations of the logarithm. They are assumptions, and were not fitted to any run.
_ERROR_OF_SEEN_SETTING = 0.10
_ERROR_OF_UNSEEN_SETTING = 0.30
_ERROR_OF_VARIANT = 0.02


@dataclass(frozen=True)
class Candidate:
    overrides: dict[str, Any]
    changed: tuple[str, ...] = ()
    """The keys in which it differs from the baseline."""
    unseen: tuple[str, ...] = ()
    """Those of `changed` that the prediction cannot see."""
    predicted: Prediction | None = None
    gpus: int = 0
    """Of its slice."""
    workers: int | None = None
    """Candidates with the same number can be screened on each other's workers."""
    slice_correction: float = 1
    """Turns its slice's lead over the baseline's into the lead at full size. It is predicted."""

    @property
    def name(self) -> str:
        return describe({key: self.overrides[key] for key in self.changed})

    @cached_property
    def settings(self) -> frozenset[tuple[str, str]]:
        """The changed keys with their values."""
        return frozenset((key, json.dumps(self.overrides[key], sort_keys=True)) for key in self.changed)

    @cached_property
    def unseen_settings(self) -> frozenset[tuple[str, str]]:
        return frozenset(setting for setting in self.settings if setting[0] in self.unseen)


@dataclass(frozen=True)
class Outlook:
    candidate: Candidate
    expected: float
    """Its score, in the baseline's unit."""
    optimistic: float
    """Two standard deviations above `expected`."""
    likely_meets_slo: bool
    needs_measuring: bool
    """No prediction covers it, or it has unseen settings that no measured variant has."""


def rank(
    waiting: Sequence[Candidate], measured: Sequence[tuple[Candidate, Measured]], slo: SloSpec | None = None
) -> list[Outlook]:
    """Returns the most promising first. `measured` starts with the baseline."""
    (baseline, reference), *others = measured
    if baseline.predicted:
        others = [(candidate, result) for candidate, result in others if candidate.predicted]

    def prior(candidate: Candidate) -> float:
        if not baseline.predicted or not candidate.predicted:
            return reference.score
        rate = "output_tokens_per_second_per_gpu"
        return reference.score * float(getattr(candidate.predicted, rate) / getattr(baseline.predicted, rate))

    known = [candidate for candidate, _ in others]
    errors = np.array([math.log(result.score / prior(candidate)) for candidate, result in others])

    def matrix(doubt: float) -> Any:
        return np.array([[_covariance(a, b, doubt) for b in known] for a in known]).reshape(len(known), len(known))

    # Errors that are larger than assumed show a worse model, so no setting's effect is then taken as known.
    doubt = max(1, errors @ np.linalg.solve(matrix(1), errors) / max(1, len(known)))
    inverse = np.linalg.inv(matrix(doubt))
    measured_unseen = {candidate.unseen_settings for candidate in [baseline, *known]}
    outlooks = []
    for candidate in waiting:
        shared = np.array([_covariance(candidate, other, doubt) for other in known])
        weights = inverse @ shared
        expected = prior(candidate) * math.exp(weights @ errors)
        spread = math.sqrt(_covariance(candidate, candidate, doubt) - weights @ shared)
        covered = baseline.predicted and candidate.predicted and candidate.unseen_settings in measured_unseen
        meets = not slo or _likely_meets(slo, candidate.predicted, baseline.predicted, reference)
        outlooks.append(Outlook(candidate, expected, expected * math.exp(2 * spread), meets, not covered))
    return sorted(outlooks, key=lambda outlook: (not outlook.likely_meets_slo, -outlook.optimistic))


def _covariance(one: Candidate, other: Candidate, doubt: float) -> float:
    shared = one.settings & other.settings
    errors = [_ERROR_OF_UNSEEN_SETTING if key in one.unseen else _ERROR_OF_SEEN_SETTING for key, _ in shared]
    return doubt * sum(error**2 for error in errors) + (_ERROR_OF_VARIANT**2 if one is other else 0)


def _likely_meets(slo: SloSpec, own: Prediction | None, baseline: Prediction | None, measured: Measured) -> bool:
    """Judges the predicted metrics, calibrated to the baseline. It only changes the order."""
    calibrated = Metrics()
    for name in METRICS:
        value, predicted, actual = (getattr(source, name, None) for source in (own, baseline, measured))
        if value and predicted and actual:
            calibrated = calibrated.model_copy(update={name: value * actual / predicted})
    return not missed_limits(calibrated, known_limits(slo, [calibrated]))


TIE_PERCENT = 5
_CHANGES_THE_RESULT = ("serving.", "hardware.", "benchmark.workload.")


@dataclass(frozen=True)
class Entry:
    variant: Variant
    prediction: Prediction
    rank: int | None = None
    """Entries within `TIE_PERCENT` of the best of a rank share it. An overloaded one has none."""

    @property
    def throughput(self) -> float:
        return self.prediction.output_tokens_per_second_per_gpu

    @property
    def published(self) -> PublishedPoint | None:
        """The row for these very settings, if there is one."""
        plan = self.variant.plan
        if kind_of(plan).simulated or any(key.startswith(_CHANGES_THE_RESULT) for key in plan.overrides):
            return None
        return next((row for row in plan.published.points if row.concurrency == self.prediction.concurrency), None)

    @property
    def errors_percent(self) -> dict[str, float]:
        """How far each predicted metric is from the published one, by field name."""
        own, theirs = self.prediction, self.published
        pairs = {name: (getattr(own, name), getattr(theirs, name, None)) for name in HEADLINE_METRICS}
        return {name: 100 * (new / old - 1) for name, (new, old) in pairs.items() if new and old}


@dataclass(frozen=True)
class Shortlist:
    entries: list[Entry]
    """Best first. Those that meet their SLO come before those that miss it, and the overloaded ones last."""
    unseen: list[str]
    left_out: list[dict[str, Any]]
    """The `stack`, `overrides` and `reason` of each variant that has no prediction."""

    def as_json(self) -> dict[str, Any]:
        predictions = [
            {
                "stack": entry.variant.plan.stack,
                "overrides": entry.variant.overrides,
                "baseline": not entry.variant.changed,
                "rank": entry.rank,
                "predicted": True,
                **entry.prediction.model_dump(exclude_none=True),
                "published": entry.published and entry.published.model_dump(exclude_none=True),
                "errorPercent": {Prediction.model_fields[k].alias: v for k, v in entry.errors_percent.items()},
            }
            for entry in self.entries
        ]
        return {"predictions": predictions, "unseen": self.unseen, "leftOut": self.left_out, "notes": self._notes()}

    def as_table(self) -> Table:
        rows = (row for entry in self.entries for row in _rows(entry))
        left_out = [
            f"Left out: {each['stack']}, {describe(each['overrides'])}: {each['reason']}" for each in self.left_out
        ]
        return build("Ranking", rows, "predicted", [*self._notes(), *left_out])

    def _notes(self) -> list[str]:
        notes = [
            f"These are predictions, for ranking only. A difference under {TIE_PERCENT}% is a tie. "
            "`dynorig tune` measures the promising variants."
        ]
        if any(entry.prediction.generated_trace for entry in self.entries):
            notes.append(
                "The published trace is not read offline, so a generated trace of its size and lengths was replayed. "
                "Set benchmark.workload.source to a local copy to replay the real one."
            )
        if self.unseen:
            notes.append(f"The prediction cannot see {', '.join(self.unseen)}. Only a measurement shows their effect.")
        return notes


def shortlist(spaces: Sequence[Space], progress: Progress) -> Shortlist:
    """Predicts every variant of each space. Raises InputError if none has a prediction."""
    variants = [variant for space in spaces for variant in _with_baseline(space)]
    outcomes = predict_or_explain([variant.plan for variant in variants], progress)
    left_out = [
        {"stack": space.baseline.plan.stack, "overrides": each.overrides, "reason": each.reason}
        for space in spaces
        for each in space.dropped
    ]
    entries = []
    for variant, outcome in zip(variants, outcomes, strict=True):
        if isinstance(outcome, Prediction):
            entries.append(Entry(variant, outcome))
        else:
            left_out.append({"stack": variant.plan.stack, "overrides": variant.overrides, "reason": f"{outcome}."})
    if not entries:
        raise InputError(
            f"{variants[0].plan.stack} has no prediction, because {outcomes[0]}. `dynorig tune` can still measure it."
        )
    unseen = dict.fromkeys(key for space in spaces for key in unseen_in(space))
    return Shortlist(ranked(entries), list(unseen), left_out)


def ranked(entries: Sequence[Entry]) -> list[Entry]:
    ordered: list[Entry] = []
    sustained = [entry for entry in entries if not entry.prediction.overloaded]
    leader = None
    for entry in sorted(sustained, key=lambda entry: (not entry.prediction.qualifies, -entry.throughput)):
        if (
            leader is None
            or entry.throughput * (1 + TIE_PERCENT / 100) <= leader.throughput
            or entry.prediction.qualifies != leader.prediction.qualifies
        ):
            leader = replace(entry, rank=len(ordered) + 1)
        ordered.append(replace(entry, rank=leader.rank))
    return [*ordered, *(entry for entry in entries if entry.prediction.overloaded)]


def _with_baseline(space: Space) -> list[Variant]:
    """The baseline first, with its values of the varied keys if it is one of the variants."""
    return [next((each for each in space.variants if not each.changed), space.baseline), *space.challengers]


def _rows(entry: Entry) -> Iterator[Row]:
    point, variant = entry.prediction, entry.variant
    labels = {"Rank": str(entry.rank or words.MISSING), "Variant": f"{variant.plan.stack}: {variant.label}"}
    limits = dict(variant.plan.benchmark.slo or ())
    figures = {"Load": words.load(point.load) if any(point.load) else "timestamps"}
    yield Row(labels, figures | means([point], HEADLINE_METRICS, limits), {"Verdict": words.load_verdict(point)})
    if entry.published and entry.errors_percent:
        yield Row({"Variant": "published"}, means([entry.published], HEADLINE_METRICS, limits), kind="published")
        errors = changes([point], [entry.published], HEADLINE_METRICS)
        yield Row({"Variant": "error of the prediction"}, errors, kind="difference")
