"""Every command names the same best load, and never an overloaded one."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from dynorig.checks.comparison import published_cost
from dynorig.cli.main import app
from dynorig.config.load import load_plan
from dynorig.tune import predict
from dynorig.tune.trials import Prediction, measured_of
from dynorig_perf import store
from dynorig_perf.report.answer import answer
from dynorig_perf.report.runs import name_runs
from dynorig_perf.result import METRICS, Provenance, SearchOutcome
from dynorig_perf.search import best_load
from dynorig_perf.specs import SloSpec
from dynorig_perf.verdict import meets
from tests.perf.exports import broken_point, point, result
from tests.perf.test_reports import shown, squeezed

FIXED = "benchmark.workload={kind: fixed, requests: 64, inputTokens: 1000, outputTokens: 100}"
SLO = {"ttftMsP50": 200}


def measured(points, slo):
    judged = [each.model_copy(update={"slo_met": meets(each, SloSpec(**slo))}) if slo else each for each in points]
    return result(*judged, provenance=Provenance(gpus=1, config={"benchmark": {"slo": slo}}))


def offered(rate, **fields):
    return point(None, 100 * rate, request_rate=rate, **fields)


@pytest.fixture
def listed(tmp_path, monkeypatch):
    def best_rate(run):
        store.save(run, tmp_path / "results/b200/r1")
        (row,) = json.loads(CliRunner().invoke(app, ["list", "results", "--json"]).stdout)["results"]
        return row["bestOutputTokensPerSecond"]

    monkeypatch.chdir(tmp_path)
    return best_rate


@pytest.mark.parametrize(
    ("rows", "load", "rate"),
    [
        pytest.param([(8, 800, 100), (16, 1600, 150), (32, 2000, 900)], 16, 1600, id="the fastest misses the SLO"),
        pytest.param([(8, 800, 900), (16, 1600, 250), (32, 2000, 400)], 16, 1600, id="all miss, and one comes closest"),
        pytest.param([(8, 900, 100), (16, 1000, 100), (16, 600, 100)], 8, 900, id="one repeat is lucky"),
        pytest.param([(8, 900, 100), (16, 2000, 100), (16, 2000, 210)], 8, 900, id="one repeat misses the SLO"),
        pytest.param([(16, 900, 100), (8, 900, 100)], 8, 900, id="a tie"),
    ],
)
def test_every_command_names_the_same_load(listed, monkeypatch, tmp_path, rows, load, rate):
    points = [point(concurrency, tokens, ttft_ms_p50=ttft) for concurrency, tokens, ttft in rows]
    run = measured(points, SLO)
    published = [each.model_dump(include={"concurrency", *METRICS}, exclude_none=True) for each in points]
    settings = {"benchmark.concurrency": [row[0] for row in rows], "benchmark.slo": SLO, "published.points": published}
    plan = load_plan("b200", sets=[FIXED, *(f"{key}={json.dumps(value)}" for key, value in settings.items())])
    # A prediction has no repeats, so each load gets its last.
    replayed = {each.concurrency: Prediction(**each.model_dump()) for each in run.points}
    monkeypatch.setattr(predict, "dynamo_environment", lambda _: tmp_path)
    monkeypatch.setattr(predict._Replay, "_point", lambda _self, _python, load: replayed[load])

    named = {
        "report": int(answer(name_runs([run])).table.rows[0].cells[1]),
        "tune": measured_of(run).load["concurrency"],
        "check": published_cost(plan).as_json()["concurrency"],
        "predict": predict.predict([plan], lambda _: None)[0].concurrency,
    }

    assert named == dict.fromkeys(named, load)
    assert listed(run) == rate


@pytest.mark.parametrize("slo", [None, SLO, {"ttftMsP50": 130}], ids=["no SLO", "within it", "closest to it"])
def test_an_overloaded_load_is_never_the_best(listed, slo):
    run = measured([offered(2, ttft_ms_p50=150), offered(4, ttft_ms_p50=140), offered(8, overloaded=True)], slo)

    assert answer(name_runs([run])).table.rows[0].cells[1] == "4 req/s"
    assert (measured_of(run).load, measured_of(run).overloaded) == ({"requestRate": 4}, False)
    assert listed(run) == 400


@pytest.mark.parametrize("slo", [None, SLO])
def test_a_run_that_is_overloaded_at_every_load_has_no_best(listed, slo):
    run = measured([offered(8, overloaded=True), offered(16, overloaded=True)], slo)

    assert answer(name_runs([run])).table.rows[0].cells == ["b200", "-", "overloaded"]
    assert measured_of(run).shortfall == "overloaded"
    assert listed(run) is None


def test_a_run_that_is_not_valid_has_no_best(listed):
    assert listed(result(point(8), broken_point(16))) is None


def test_a_search_that_ended_elsewhere_is_no_second_best_load():
    run = result(point(8), point(16, 2000), search=SearchOutcome(best_concurrency=8, tried=[8, 16]))

    text = squeezed(shown(run))

    assert text.startswith("b200 reaches 2,000.0 tok/s/GPU at concurrency 16")
    assert "The search ended at concurrency 8" in text


@given(
    st.lists(st.tuples(st.integers(1, 4), st.integers(1, 9), st.sampled_from([100, 300]), st.booleans())),
    st.sampled_from([None, SloSpec(**SLO)]),
)
def test_the_best_load_is_sustained_and_none_within_the_slo_is_faster(rows, slo):
    points = [point(None, speed, request_rate=at, ttft_ms_p50=ttft, overloaded=over) for at, speed, ttft, over in rows]
    sustained = {at for at, *_ in rows} - {at for at, _, _, over in rows if over}
    within = sustained - {at for at, _, ttft, _ in rows if slo and ttft > 200}

    def speed(load):
        speeds = [speed for at, speed, *_ in rows if at == load]
        return sum(speeds) / len(speeds)

    best = best_load(points, slo)

    assert bool(best) == bool(sustained)
    if best:
        assert best == [each for each in points if each.load == best[0].load]
        assert best[0].request_rate in (within or sustained)
        assert all(speed(best[0].request_rate) >= speed(load) for load in within)
