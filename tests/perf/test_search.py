import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynorig_perf.search import best, likely_next, next_concurrency, next_rate
from dynorig_perf.specs import BenchmarkSpec, SearchSpec


def search(spec, sweep):
    measured = {}
    while (concurrency := next_concurrency(spec, measured)) is not None:
        assert concurrency not in measured
        measured[concurrency] = sweep[concurrency]
    return measured


def curve(count, peak, meeting, fall):
    """Rises to `peak`, then falls or stays flat. Only the first `meeting` candidates meet the SLO."""
    return {
        8 * (at + 1): 1000 + min(at, peak) - fall * max(0, at - peak) if at < meeting else None for at in range(count)
    }


@pytest.mark.parametrize("fall", [0, 0.3, 5])
def test_the_search_ends_within_one_step_of_a_full_sweep_in_half_its_points(fall):
    for count in range(4, 33):
        spec = SearchSpec(min=8, max=8 * count, step=8)
        for meeting in range(count + 1):
            for peak in range(max(1, meeting)):  # A later peak gives the same curve.
                sweep = curve(count, peak, meeting, fall)

                measured = search(spec, sweep)

                assert len(measured) <= count / 2, (count, peak, meeting)
                assert best(measured) is None if not meeting else abs(best(measured) - best(sweep)) <= 8


@given(st.integers(14, 1000), st.data())
def test_in_a_wide_range_the_search_is_exact_and_short(count, data):
    sweep = curve(count, data.draw(st.integers(0, count)), data.draw(st.integers(0, count)), 1)

    measured = search(SearchSpec(min=8, max=8 * count + 3, step=8), sweep)

    assert best(measured) == best(sweep)
    assert len(measured) <= 16


@given(st.lists(st.none() | st.floats(1, 100), min_size=1, max_size=30))
def test_whatever_is_measured_the_search_ends_and_gives_up_only_after_the_lowest(outcomes):
    measured = search(SearchSpec(min=1, max=len(outcomes)), dict(enumerate(outcomes, 1)))

    assert best(measured) is not None or 1 in measured


def test_both_ways_on_are_foreseen():
    spec = SearchSpec(min=1, max=16)
    first = next_concurrency(spec, {})

    benchmark = BenchmarkSpec(search=spec, workload={"kind": "fixed"})

    assert likely_next(benchmark, {}, first) == [next_concurrency(spec, {first: outcome}) for outcome in (5.0, None)]


@given(st.integers(1, 200), st.integers(0, 201))
def test_a_rate_search_finds_the_highest_rate_within_the_slo(count, tenths):
    spec, measured = SearchSpec(min=0.1, max=count / 10, step=0.1), {}
    while (rate := next_rate(spec, measured)) is not None:
        measured[rate] = rate if rate <= tenths / 10 else None

    assert best(measured) == (min(count, tenths) / 10 or None)
    assert len(measured) <= count.bit_length()
