"""The intervals, against scipy's own tests and published values."""

import random

import pytest
from scipy import stats

from dynorig_perf.metrics import percentile
from dynorig_perf.significance import Sample, difference, percentile_interval, requests_needed

OURS, THEIRS = [104.0, 109.0, 101.0], [100.0, 97.0]


def test_a_difference_has_students_interval():
    def found(**options):
        return difference(Sample.of(OURS), Sample.of(THEIRS), **options)

    test = stats.ttest_ind(OURS, THEIRS)
    one_sided = stats.ttest_ind(OURS, THEIRS, alternative="greater")

    assert (found().low, found().high) == pytest.approx(tuple(test.confidence_interval()))
    assert found(one_sided=True).low == pytest.approx(one_sided.confidence_interval().low)
    assert found(comparisons=5).low == pytest.approx(test.confidence_interval(0.99).low)


def test_a_single_run_is_judged_by_the_spread_of_the_others_or_else_by_an_assumed_one():
    assert difference(Sample.of([120]), Sample.of([99, 100, 101])).margin == pytest.approx(4.968, abs=1e-3)
    assert difference(Sample.of([99]), Sample.of([101])).margin == pytest.approx(13.86, abs=0.01)


def test_a_p99_limit_needs_as_many_requests_as_mlperf_asks_for():
    assert [requests_needed(percent) for percent in (50, 95, 99)] == [7, 90, 459]


@pytest.mark.parametrize(("percent", "size"), [(99, 1), (99, 24), (99, 450), (95, 24), (95, 89), (50, 6)])
def test_a_percentiles_interval_holds_the_true_value(percent, size):
    draw, held = random.Random(1), 0
    for _ in range(200):
        values = sorted(draw.random() for _ in range(size))
        low, high = percentile_interval(percent, size, {each: percentile(values, each) for each in (50, 95, 99)})
        held += (low or 0) <= percent / 100 <= (high or 1)

    assert held >= 190
