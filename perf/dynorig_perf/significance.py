"""What chance can explain: the 95% intervals of a mean, of a difference and of a percentile.

scipy is imported on first use, because most commands need none of this and start faster without it.
"""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import NamedTuple

FEW_ARRIVALS = 40
"""With fewer, a point is too short to be judged by what is still in flight at its end."""
_ASSUMED_DEVIATION = 0.05
"""A run's standard deviation as a share of its value, where no repeat shows it."""
_ERROR_RATE = 0.05
_TAIL_ERROR_RATE = 0.01
"""MLPerf Inference's, for a latency limit."""


class Sample(NamedTuple):
    mean: float
    stdev: float
    size: int

    @classmethod
    def of(cls, values: Sequence[float]) -> "Sample":
        return cls(fmean(values), stdev(values) if len(values) > 1 else 0, len(values))

    @classmethod
    def of_share(cls, hits: int, total: int) -> "Sample":
        """`total` values, of which `hits` are 1 and the rest 0."""
        share = hits / total
        return cls(share, math.sqrt(max(0, share * (1 - share)) * total / max(1, total - 1)), total)


class PooledDeviation(NamedTuple):
    """One run's standard deviation, and the degrees of freedom of that estimate."""

    deviation: float
    freedom: float

    @classmethod
    def within(cls, samples: Sequence[Sample]) -> "PooledDeviation":
        """Pools the deviations from each sample's own mean."""
        freedom = sum(each.size - 1 for each in samples)
        return cls(math.sqrt(sum((each.size - 1) * each.stdev**2 for each in samples) / max(1, freedom)), freedom)


class Interval(NamedTuple):
    estimate: float
    margin: float

    @property
    def low(self) -> float:
        return self.estimate - self.margin

    @property
    def high(self) -> float:
        return self.estimate + self.margin

    @property
    def excludes_zero(self) -> bool:
        return abs(self.estimate) > self.margin


def mean_interval(sample: Sample) -> Interval:
    """The t-interval of the mean of two or more values."""
    return Interval(sample.mean, _t(sample.size - 1, _ERROR_RATE / 2) * sample.stdev / math.sqrt(sample.size))


def difference(
    ours: Sample,
    theirs: Sample,
    *,
    one_sided: bool = False,
    comparisons: int = 1,
    arrivals: int | None = None,
    spread: PooledDeviation | None = None,
) -> Interval:
    """Student's t-interval of our mean less theirs. A difference is real only if the interval excludes zero.

    The variance is pooled, because equal set-ups share it. One side may therefore be a single run. If both are,
    `_ASSUMED_DEVIATION` stands in. With `one_sided`, read only the bound that was chosen beforehand. `comparisons` is
    how many such tests could each raise the claim; they share the error rate (Bonferroni). `arrivals` is how many
    requests a run sent at random times: their rate varies by 1/√N, which adds to the assumed deviation. A `spread` that
    other runs showed takes the place of the samples' own.
    """
    deviation, freedom = spread or PooledDeviation.within([ours, theirs])
    if not freedom:
        share = math.hypot(_ASSUMED_DEVIATION, 1 / math.sqrt(arrivals) if arrivals else 0)
        deviation, freedom = share * (abs(ours.mean) + abs(theirs.mean)) / 2, math.inf
    tail = _ERROR_RATE / comparisons / (1 if one_sided else 2)
    return Interval(ours.mean - theirs.mean, _t(freedom, tail) * deviation * math.sqrt(1 / ours.size + 1 / theirs.size))


def requests_needed(percent: int) -> int:
    """The fewest requests that can show a limit on this percentile to hold, if none exceeds it: 459 for P99."""
    return math.ceil(math.log(_TAIL_ERROR_RATE) / math.log(percent / 100))


def percentile_interval(percent: int, size: int, known: dict[int, float]) -> tuple[float | None, float | None]:
    """The bounds of a percentile of `size` values, from order statistics. None where the sample gives no bound.

    `known` holds the sample's percentiles. Each bound is widened to the nearest of them, so it needs no records.
    """
    from scipy.special import bdtr

    # The chance that the true percentile lies below the value at each place of the sorted sample.
    below = [float(bdtr(place, size, percent / 100)) for place in range(size)]
    places = [((size - 1) * other / 100, value) for other, value in known.items()]
    lows = [value for place, value in places if below[math.ceil(place)] <= _ERROR_RATE / 2]
    highs = [value for place, value in places if below[math.floor(place)] >= 1 - _ERROR_RATE / 2]
    return max(lows, default=None), min(highs, default=None)


def _t(freedom: float, tail: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 1 - tail))
