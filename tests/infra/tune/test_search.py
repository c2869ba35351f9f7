"""The search's decisions, with a table of true scores in place of GPUs."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynorig.tune.costs import Costs
from dynorig.tune.ranking import Candidate
from dynorig.tune.search import Search
from dynorig.tune.trials import Measured, Prediction, Trial, measured_of
from dynorig_perf.comparable import Work
from dynorig_perf.errors import RunError
from dynorig_perf.quality import Accuracy
from dynorig_perf.result import Provenance
from tests.perf.exports import result

BASE = {"events": False, "batch": 24, "tp": 1}
SPACE = [dict(zip(BASE, values, strict=True)) for values in itertools.product([False, True], [16, 24, 32], [1, 2])]


def model(events=1.3, tp=1.25):
    batch = {16: 0.85, 24: 1, 32: 1.1}
    return lambda each: 100 * events ** each["events"] * batch[each["batch"]] * tp ** (each["tp"] - 1)


class Rig:
    """Loading takes 10 s, a screening point 10 s, and the full workload 80 s."""

    def __init__(self, truth, predicted=None, *, unseen=(), limit=None, noise=2):
        self.truth, self.noise, self.limit, self.asked = truth, noise, limit, []
        self.requests = []
        self.full = self.fails = self.misses_slo = self.overloaded = lambda *_: None
        predicted = model() if predicted is None else predicted

        def candidate(settings):
            changed = tuple(key for key in BASE if settings[key] != BASE[key])
            prediction = Prediction(output_tokens_per_second_per_gpu=predicted(settings)) if predicted else None
            return Candidate(settings if changed else {}, changed, tuple(set(changed) & set(unseen)), prediction)

        self.baseline, self.challengers = candidate(BASE), [candidate(each) for each in SPACE if each != BASE]

    def search(self, trials=(), **options):
        costs = Costs(limit=self.limit, full_requests=800)
        return Search(self.baseline, self.challengers, self.measure, costs=costs, trials=trials, **options)

    def measure(self, request):
        settings, screening = BASE | request.candidate.overrides, request.stage == "screening"
        self.asked.append((request.stage, settings))
        trial = {"overrides": request.candidate.overrides, "stage": request.stage, "load": request.load}
        trial["pool"] = request.pool
        self.requests.append(request)
        if self.fails(settings):
            return Trial(**trial, status="failed", reason="Out of memory.", gpu_held_seconds=10)
        replay = (30 if settings == BASE else 10) if screening else 80
        if request.limit_seconds and 10 + replay > request.limit_seconds:
            return Trial(**trial, status="interrupted", gpu_held_seconds=request.limit_seconds)
        measured = Measured(
            output_tokens_per_second=(not screening and self.full(settings)) or self.truth(settings),
            slo_met=not self.misses_slo(settings, request),
            overloaded=bool(self.overloaded(settings, request)),
            load=request.load or {"concurrency": 64},
            fallback_load={"concurrency": 32},
            noise_percent=self.noise if screening and settings == BASE else None,
            point_seconds=10 if screening else 80,
            point_requests=100 if screening else 800,
            replay_seconds=replay,
        )
        return Trial(**trial, status="measured", measured=measured, gpu_held_seconds=10 + replay)

    def screened(self):
        return [settings for stage, settings in self.asked if stage == "screening"]


def test_it_measures_the_baseline_then_the_favourite_and_confirms_the_winner_against_the_baseline():
    rig, best = Rig(model()), {"events": True, "batch": 32, "tp": 2}

    found = rig.search().run()

    assert rig.asked[:2] == [("screening", BASE), ("screening", best)]
    assert rig.asked[-2:] == [("confirmation", best), ("confirmation", BASE)]
    assert (found.best.overrides, found.best.gain_percent) == (best, pytest.approx(78.75))
    assert len(rig.screened()) <= 4
    assert len(found.skipped) == 12 - len(rig.screened())


def test_a_wrong_favourite_is_found_out_without_measuring_everything():
    rig = Rig(model(tp=0.6))

    found = rig.search().run()

    assert rig.screened()[1]["tp"] == 2
    assert found.best.overrides == {"events": True, "batch": 32, "tp": 1}
    assert len(rig.screened()) <= 6


def test_a_setting_that_the_model_cannot_see_is_measured_and_with_no_model_everything_is():
    blind = Rig(model(tp=0.5), model(tp=0.5), unseen=["tp"])
    blind.search().run()
    assert any(settings["tp"] == 2 for settings in blind.screened())

    unpredicted = Rig(model(), False)
    assert unpredicted.search().run().best.overrides == {"events": True, "batch": 32, "tp": 2}
    assert len(unpredicted.screened()) == 12


def test_a_gain_within_the_noise_is_not_claimed_and_costs_no_confirmation():
    rig = Rig(lambda each: 100 + 4 * each["events"], noise=5)

    found = rig.search().run()

    assert (found.best.overrides, found.best.gain_percent) == ({}, 0)
    assert found.text.startswith("The baseline is still the best.")
    assert all(stage == "screening" for stage, _ in rig.asked)


def test_a_gain_that_the_full_workload_does_not_show_is_not_claimed():
    rig = Rig(model())
    rig.full = lambda each: 100 + each["events"]

    found = rig.search().run()

    assert found.best.overrides == {}
    assert "differs by +1.0%" in found.text


def test_a_crashing_variant_is_a_recorded_trial_and_the_search_goes_on():
    rig = Rig(model())
    rig.fails = lambda each: each["batch"] == 32 and each["tp"] == 2
    search = rig.search()

    found = search.run()

    assert (search.trials[1].status, search.trials[1].reason) == ("failed", "Out of memory.")
    assert found.best.overrides == {"events": True, "batch": 24, "tp": 2}


def test_a_failed_baseline_ends_the_search_and_is_tried_again_on_resuming():
    rig = Rig(model())
    rig.fails = lambda each: True
    first = rig.search()
    with pytest.raises(RunError, match=r"baseline failed.*Out of memory"):
        first.run()

    assert len(rig.asked) == 1
    assert Rig(model()).search(first.trials).run().best.overrides


def test_the_winner_meets_the_slo_on_the_full_workload_if_need_be_at_a_lower_load():
    rig = Rig(model())
    rig.misses_slo = lambda each, request: each["tp"] == 2 or (each != BASE and request.load == {"concurrency": 64})

    best = rig.search().run().best

    assert (best.overrides, best.load) == ({"events": True, "batch": 32, "tp": 1}, {"concurrency": 32})


@pytest.mark.parametrize("stages", [["screening", "confirmation"], ["confirmation"]])
def test_an_overloaded_variant_cannot_win_though_there_is_no_slo(stages):
    rig = Rig(model())
    rig.overloaded = lambda each, request: each != BASE and request.stage in stages

    found = rig.search().run()

    assert (found.best.overrides, found.best.load) == ({}, {"concurrency": 64})


def test_an_overloaded_baseline_loses_to_a_variant_that_keeps_up_and_otherwise_names_no_load():
    rig = Rig(model(tp=0.5))
    rig.overloaded = lambda each, _: each["tp"] == 1
    assert rig.search().run().best.overrides == {"events": True, "batch": 32, "tp": 2}

    rig.overloaded = lambda *_: True
    found = rig.search().run()
    assert (found.best.overrides, found.best.load) == ({}, {})
    assert found.text == "Neither the baseline nor any measured variant keeps up with its load."


def test_a_budget_ends_the_screening_early_enough_to_confirm_the_leader():
    rig = Rig(model(), False, limit=310)

    found = rig.search().run()

    assert 1 < len(rig.screened()) < 12
    assert [stage for stage, _ in rig.asked[-2:]] == ["confirmation"] * 2
    assert "The budget ended the search" in found.text


@given(st.integers(41, 700), st.sampled_from([0.5, 1, 1.4]))
def test_no_budget_is_exceeded_and_no_gain_is_claimed_without_both_confirmations(limit, tp):
    search = Rig(model(tp=tp), limit=limit).search()

    found = search.run()

    assert sum(trial.gpu_held_seconds for trial in search.trials) <= limit
    confirmed = [trial.overrides for trial in search.trials if trial.stage == "confirmation" and trial.measured]
    assert not found.best.overrides or confirmed == [found.best.overrides, {}]


@pytest.mark.parametrize("speed", [0.7, 1, 1.11])
def test_a_search_resumed_after_any_trial_on_a_faster_or_slower_pool_ends_the_same_and_screens_no_variant_twice(speed):
    truth = model(tp=0.6)
    whole = Rig(truth)
    search = whole.search()
    expected = search.run()

    for done in range(len(search.trials) + 1):
        rest = Rig(lambda each: speed * truth(each))
        found = rest.search(search.trials[:done], screens_full_workload=True).run()
        assert (found.best, found.text) == (expected.best, expected.text)
        left = [settings for stage, settings in whole.asked[done:] if stage == "screening" and settings != BASE]
        assert rest.screened() == ([BASE, *left] if left else [])
    assert rest.asked == []


def test_an_equal_variant_gains_nothing_from_a_faster_pool():
    first = Rig(lambda _: 100, False).search()
    first.run()

    found = Rig(lambda _: 111, False).search(first.trials[:1]).run()

    assert found.text.startswith("The baseline is still the best. No variant beat it in the screening")


@pytest.mark.parametrize(
    ("same_workload", "factor", "warned"), [(True, 1.5, True), (True, 1.01, False), (False, 1.5, False)]
)
def test_a_baseline_that_moves_between_two_trials_of_one_workload_is_named(same_workload, factor, warned):
    rig = Rig(model())
    rig.full = lambda settings: factor * rig.truth(settings)

    found = rig.search(screens_full_workload=same_workload).run()

    assert "beats the baseline" in found.text
    assert ("The baseline itself moved by" in found.text) == warned


def rig_with(changes, predicted=None):
    """A rig whose trials have the fields that `changes` returns for their settings and stage."""
    rig = Rig(model(), predicted)
    measure = rig.measure

    def changed(request):
        trial = measure(request)
        fields = changes(BASE | request.candidate.overrides, request.stage)
        return trial.model_copy(update={"measured": trial.measured.model_copy(update=fields)})

    rig.measure = changed
    return rig


WORK = Work(settings={"kind": "trace"}, requests=24, ended=24, output_tokens=100)


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        ({"unanswered": 9}, "9 of 24 against 0 of 24"),
        ({"settings": {"kind": "trace", "outputTokens": 8}}, "workload.outputTokens is 8 against unset"),
        ({"output_tokens": 10}, "the mean output is 10 tokens against 100"),
    ],
)
@pytest.mark.parametrize("stages", [["screening", "confirmation"], ["confirmation"]])
def test_a_variant_that_did_other_work_than_the_baseline_cannot_win(stages, other, reason):
    odd = WORK.model_copy(update=other)
    rig = rig_with(lambda each, stage: {"work": odd if each["tp"] == 2 and stage in stages else WORK}, predicted=False)

    found = rig.search().run()

    assert found.best.overrides == {"events": True, "batch": 32, "tp": 1}
    assert reason in found.text


def test_the_cap_that_the_search_puts_on_a_screening_is_not_other_work():
    capped = WORK.model_copy(update={"capped": True, "time_cap_seconds": 16, "ended": 20})
    rig = rig_with(lambda each, stage: {"work": capped if each != BASE and stage == "screening" else WORK})

    assert rig.search().run().best.overrides == {"events": True, "batch": 32, "tp": 2}


def test_the_conclusion_says_when_the_winner_met_its_slo_on_too_few_requests():
    slo = Provenance(config={"benchmark": {"slo": {"ttftMsP95": 500}}})
    few = measured_of(result(provenance=slo)).small_samples

    found = rig_with(lambda *_: {"small_samples": few}).search().run()

    assert "too small to judge TTFT P95 ms against 500: 48 requests, where 90 are needed" in found.text


def accuracy(correct, sha256="a"):
    return Accuracy(task="gsm8k", sha256=sha256, score=correct / 100, low=0, high=1, correct=correct, total=100)


@pytest.mark.parametrize(
    ("own", "said"),
    [
        (accuracy(12), "lost accuracy: 12% against 92%"),
        (accuracy(92, sha256="b"), "was not asked the baseline's accuracy questions"),
        (None, "was not asked the baseline's accuracy questions"),
        (accuracy(90), None),
    ],
)
def test_a_leader_that_loses_accuracy_gives_way_to_the_runner_up_on_the_same_pool(own, said):
    leader, runner_up = ({"events": True, "batch": batch, "tp": 2} for batch in (32, 24))
    rig = rig_with(lambda each, _: {"accuracy": own if each == leader else accuracy(92)}, predicted=False)

    found = rig.search().run()

    assert found.best.overrides == (runner_up if said else leader)
    assert (said or "beats the baseline") in found.text
    assert [each for stage, each in rig.asked if stage == "confirmation"] == [leader, BASE, *[runner_up] * bool(said)]
    assert not any(request.last for request in rig.requests[:-1])


def test_the_conclusion_names_the_deadline_where_that_is_the_limit():
    rig = Rig(model(), False)
    costs = Costs(limit=310, limited_by="deadline", full_requests=800)

    found = Search(rig.baseline, rig.challengers, rig.measure, costs=costs).run()

    assert "The deadline ended the search" in found.text


def test_an_earlier_winner_is_kept_if_a_new_leader_gains_less_on_the_full_workload():
    first = Rig(model(), False)
    first.challengers = [each for each in first.challengers if each.changed == ("events",)]
    search = first.search()
    winner = search.run().best
    second = Rig(model(), False)
    second.full = lambda each: 100 if each == BASE else 110

    assert second.search(search.trials).run().best == winner
    assert second.asked[-2] == ("confirmation", {"events": True, "batch": 32, "tp": 2})
