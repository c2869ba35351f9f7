"""Which deployments a search puts into one round, and when it keeps their workers."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynorig.tune.costs import Costs
from dynorig.tune.trials import Measurement, Trial
from dynorig.tune.verdicts import DeploymentSpread
from tests.infra.tune.rig import BASE, Rig, model


def screenings(rig):
    return [each for each in rig.rounds if each.stage == "screening"]


def test_a_round_holds_the_baseline_and_the_most_promising_variants_that_fit():
    rig = Rig(model())

    rig.search().run()

    favourites = [{"events": True, "batch": 32, "tp": tp} for tp in (2, 1)]
    assert [each.overrides for each in rig.rounds[0].candidates] == [{}, *favourites]
    assert len(screenings(rig)) <= 3


@given(st.sampled_from([0, 4, 6, 8, 16]), st.sets(st.sampled_from(list(BASE))), st.none() | st.integers(400, 900))
def test_rounds_fit_the_pool_and_workers_are_reused_only_where_they_were_kept_unchanged(gpus, workers, limit):
    rig = Rig(model(), False, gpus=gpus, workers={"tp", *workers}, limit=limit)

    rig.search().run()

    assert all(len(each.candidates) == 1 or sum(one.gpus for one in each.candidates) <= gpus for each in rig.rounds)
    assert not rig.rounds[0].reuses_workers
    for before, after in itertools.pairwise(screenings(rig)):
        if after.reuses_workers:
            kept = [each.workers for each in before.candidates if before.keeps_workers]
            assert [each.workers for each in after.candidates] == kept[: len(after.candidates)]
        assert limit or before.keeps_workers == after.reuses_workers
    assert len(rig.screened()) == len({str(each) for each in rig.screened()})
    assert limit or len(rig.screened()) == 11


@pytest.mark.parametrize("gpus", [0, 8])
def test_variants_that_keep_their_workers_cost_no_load_so_more_of_them_fit(gpus):
    kept, reloaded = (Rig(model(), False, gpus=gpus, workers=keys, limit=370) for keys in (["tp"], BASE))

    for rig in (kept, reloaded):
        rig.search(screening_is_capped=True).run()

    assert len(kept.screened()) > len(reloaded.screened())
    assert {each.expected_seconds for each in screenings(kept) if each.reuses_workers} == {10}
    assert not any(each.reuses_workers for each in kept.rounds if each.stage == "confirmation")


def test_a_budget_for_one_round_gives_variants_places_to_the_baseline():
    rig = Rig(model(), limit=255)

    found = rig.search().run()

    assert [bool(each.overrides) for each in rig.rounds[0].candidates] == [False, False, False, True]
    assert found.best.overrides == {"events": True, "batch": 32, "tp": 1}


@pytest.mark.parametrize(("gain", "deployments"), [(1, 1), (1.5, 3), (1.015, 5)])
def test_the_baseline_is_deployed_again_only_for_a_leader_and_most_often_for_a_narrow_one(gain, deployments):
    rig = Rig(lambda each: 100 * gain ** each["events"], False, gpus=0)

    rig.search().run()

    assert rig.asked.count(("screening", BASE)) == deployments


def baseline(score, **fields):
    measured = Measurement(output_tokens_per_second=score, replay_seconds=100, point_seconds=100, point_requests=10)
    return Trial(overrides={}, stage="screening", status="measured", measured=measured, **fields)


def test_the_spread_comes_from_separate_deployments_within_each_pool():
    one_pool = [baseline(score, pool=1) for score in (98, 100, 102)]
    noise = DeploymentSpread(one_pool).noise()

    assert noise == pytest.approx(1.086, abs=0.001)  # exp(2.92 * sqrt(2) * 0.02)
    assert DeploymentSpread([*one_pool, baseline(150, pool=2)]).noise() == noise
    assert DeploymentSpread([*one_pool, baseline(100, pool=1, kept_workers=True)]).noise() == noise
    assert DeploymentSpread([*one_pool[:2], baseline(100, pool=2)]).noise() == float("inf")


def test_neither_the_start_of_the_pool_nor_a_cold_screening_inflates_the_estimates():
    costs = Costs(pool_start=600, full_requests=1000, full_replay=2000, screening_is_capped=True)
    first_round = [baseline(100, pool=1, round=1, gpu_held_seconds=850)] * 2

    assert costs.of_screening(first_round) == pytest.approx(1.1 * 1000 + 100)
    assert costs.of_confirmation(first_round) == pytest.approx(1.1 * (1000 + 2000))
