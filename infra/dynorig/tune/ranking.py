"""Corrects the predictions with every measurement so far, and says how much each variant may still achieve.

The logarithm of measured over predicted is modelled as the baseline's, plus one unknown error for each changed
setting, plus a small one for the variant itself. This is Bayesian linear regression. Once a variant shows that the
model is wrong about one setting, every other variant with that setting moves too.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dynorig.tune.trials import Measurement, Prediction
from dynorig.tune.variants import describe
from dynorig_perf.result import METRICS, Metrics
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
class ScoreEstimate:
    candidate: Candidate
    expected: float
    """Its score, in the baseline's unit."""
    optimistic: float
    """Two standard deviations above `expected`."""
    likely_meets_slo: bool
    needs_measuring: bool
    """No prediction covers it, or it has unseen settings that no measured variant has."""


def rank(
    waiting: Sequence[Candidate], measured: Sequence[tuple[Candidate, Measurement]], slo: SloSpec | None = None
) -> list[ScoreEstimate]:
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
    estimates = []
    for candidate in waiting:
        shared = np.array([_covariance(candidate, other, doubt) for other in known])
        weights = inverse @ shared
        expected = prior(candidate) * math.exp(weights @ errors)
        spread = math.sqrt(_covariance(candidate, candidate, doubt) - weights @ shared)
        covered = baseline.predicted and candidate.predicted and candidate.unseen_settings in measured_unseen
        meets = not slo or _likely_meets(slo, candidate.predicted, baseline.predicted, reference)
        estimates.append(ScoreEstimate(candidate, expected, expected * math.exp(2 * spread), meets, not covered))
    return sorted(estimates, key=lambda estimate: (not estimate.likely_meets_slo, -estimate.optimistic))


def _covariance(one: Candidate, other: Candidate, doubt: float) -> float:
    shared = one.settings & other.settings
    errors = [_ERROR_OF_UNSEEN_SETTING if key in one.unseen else _ERROR_OF_SEEN_SETTING for key, _ in shared]
    return doubt * sum(error**2 for error in errors) + (_ERROR_OF_VARIANT**2 if one is other else 0)


def _likely_meets(slo: SloSpec, own: Prediction | None, baseline: Prediction | None, measured: Measurement) -> bool:
    """Judges the predicted metrics, calibrated to the baseline. It only changes the order."""
    calibrated = Metrics()
    for name in METRICS:
        value, predicted, actual = (getattr(source, name, None) for source in (own, baseline, measured))
        if value and predicted and actual:
            calibrated = calibrated.model_copy(update={name: value * actual / predicted})
    return not missed_limits(calibrated, known_limits(slo, [calibrated]))
