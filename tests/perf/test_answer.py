"""What a report says first."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynorig_perf.costs import priced
from dynorig_perf.errors import InputError
from dynorig_perf.quality import ProbeResult
from dynorig_perf.report import files, page, words
from dynorig_perf.report.answer import answer
from dynorig_perf.report.baseline import compare
from dynorig_perf.report.runs import name_runs
from dynorig_perf.result import Provenance, SearchOutcome
from dynorig_perf.specs import SloSpec
from dynorig_perf.verdict import meets
from tests.perf.exports import accuracy, broken_point, counts, point, result
from tests.perf.test_reports import HOSTILE, Page, from_csv, from_markdown, shown, squeezed

SLO = {"userTokensPerSecondP50": 50, "ttftMsP50": 5000}


def node(stack, hourly, *rows, slo=SLO, provenance=None, **fields):
    """Each row is a concurrency, tok/s/GPU and user tok/s, on 8 GPUs."""
    points = [
        point(load, 8 * speed, output_tokens_per_second_per_gpu=speed, user_tokens_per_second_p50=user)
        for load, speed, user in rows
    ]
    if slo:
        points = [each.model_copy(update={"slo_met": meets(each, SloSpec(**slo))}) for each in points]
    origin = Provenance(gpus=8, hourly_cost_usd=hourly, config={"benchmark": {"slo": slo}}, **provenance or {})
    return priced(result(*points, stack=stack, provenance=origin, **fields))


B200 = node("b200", 113.9328, (128, 900, 70), (192, 1096.75, 57.22), (256, 1200, 45))
GB200 = node("gb200", 84.656, (192, 1037.4, 49.98))
H200 = node("h200", 63.296, (32, 153.02, 63.02))


def opening(*results, slo=None):
    return answer(name_runs(results, slo=slo and SloSpec(**slo)))


def test_runs_that_share_no_concurrency_are_compared_at_their_best_point_within_the_slo():
    found = opening(H200, GB200, B200)

    assert found.sentence == (
        "b200 is the cheapest within the SLO: $3.61 per million output tokens at concurrency 192,"
        " against $14.36 for h200."
    )
    assert [row.cells for row in found.table.rows] == [
        ["b200", "192", "3.61", "1,096.8", "57.2", "120.0", "SLO met"],
        ["h200", "32", "14.36\n+298.2%", "153.0", "63.0", "120.0", "SLO met"],
        ["gb200", "192", "2.83", "1,037.4", "49.98", "120.0", "SLO missed"],
    ]
    assert "| h200 | best | -86.0% |" in files.as_markdown(name_runs([B200, H200]))


def test_every_format_opens_with_the_sentence_and_the_page_draws_the_slo_and_the_cost():
    results, sentence = [B200, GB200, H200], opening(B200, GB200, H200).sentence
    html = page.render(name_runs(results))

    assert squeezed(shown(*results)).startswith(sentence)
    assert from_markdown(*results).text.split("\n")[1] == sentence
    assert html.index(f"<h1>{sentence}</h1>") < html.index("<table") < html.index("Cost against user speed")
    assert (html.count(">SLO 50</text>"), html.count(">SLO P50 5,000</text>")) == (2, 1)


@pytest.mark.parametrize(
    ("results", "sentence"),
    [
        ([B200], "b200 reaches 1,096.8 tok/s/GPU at concurrency 192 within the SLO, for $3.61 per million"),
        ([GB200], "No point of gb200 meets the SLO."),
        ([GB200, H200], "h200 is the only run within the SLO"),
        ([H200, node("own", None, (8, 500, 60))], "own has the highest throughput within the SLO: 500.0 tok/s/GPU"),
        ([H200, node("bare", 1, (8, 500, 40), slo=None)], "h200 is the only run within the SLO"),
        ([H200, node("mock", 1, (8, 9000, 99), simulated=True)], "h200 is the only real run within the SLO"),
        ([H200, node("broken", 1, (8, 9000, 99), valid=False)], "h200 is the only run within the SLO"),
        ([result(broken_point()), result(points=[], valid=False)], "No run is valid."),
    ],
)
def test_only_a_valid_run_within_the_slo_can_win_and_never_a_simulated_one_over_a_real_one(results, sentence):
    assert opening(*results).sentence.startswith(sentence)


def test_another_slo_judges_the_points_again():
    assert opening(B200, GB200, slo={"userTokensPerSecondP50": 40}).sentence.startswith("gb200 is the cheapest")


def test_a_near_miss_shows_the_digits_and_the_limit():
    text = squeezed(shown(GB200))

    assert "49.98 120.0 48 of 48 SLO missed" in text
    assert "User tok/s P50 is 49.98, against 50." in text


@given(st.integers(1, 10**7), st.floats(-1, 1))
def test_a_number_is_never_rounded_onto_or_across_its_limit(hundredths, offset):
    limit = hundredths / 100
    value = limit + round(offset, 6)

    printed = float(words.number(value, limit).replace(",", ""))

    assert value == limit or (printed > limit, printed < limit) == (value > limit, value < limit)


def test_what_weakens_the_winner_stands_beside_the_sentence():
    probes = [ProbeResult(name="tools", status="failed", detail="The call is in the text.", request=HOSTILE)]
    provenance = {
        "warnings": ["Acceptance is faked."],
        "manifest_changes": ["Renamed the PVC."],
    }
    winner = node("w", 1, (8, 500, 60), slo={"ttftMsP50": 900}, probes=probes, provenance=provenance, notes=["Unseen."])

    cautions = opening(H200, winner).cautions
    html = Page(page.render(name_runs([winner])))

    assert cautions[:2] == ["w: Acceptance is faked.", "w failed a probe: tools."]
    assert "different SLOs" in cautions[2]
    for text in (squeezed(shown(winner)), from_markdown(winner).text, html.text):
        assert all(part in text for part in ("faked", "The call is in the text.", "changed 1 field.", "Unseen."))
    assert "Renamed the PVC." in html.text
    assert (HOSTILE in html.text, "img" in html.tags) == (True, False)


@pytest.mark.parametrize(("simulated", "cell"), [(False, "70.0%\n60-80%"), (True, "not judged")])
def test_probes_and_accuracy_stand_beside_speed(simulated, cell):
    probes = [ProbeResult(name=name, status=status) for name, status in [("chat", "passed"), ("json", "failed")]]
    run = result(accuracy=accuracy(140), probes=probes, simulated=simulated)

    table = opening(run).table

    assert dict(zip(table.columns[-3:-1], table.rows[0].cells[-3:-1], strict=True)) == {
        "Accuracy": cell,
        "Probes": "1 FAILED\n1 passed",
    }
    assert ("70.0%" in shown(run)) != simulated


def test_rate_points_have_rows_of_their_own_and_an_overloaded_one_is_never_the_best():
    def offered(rate, **fields):
        good = {"goodput_requests_per_second": rate * 0.9, "good_percent": 90}
        return point(None, rate * 100, request_rate=rate, achieved_request_rate=rate * 0.99, **good, **fields)

    search = SearchOutcome(best_request_rate=4, tried_rates=[8, 4, 0.5])
    run = result(offered(8, overloaded=True), offered(4), offered(4, repeat=2), offered(0.5), search=search)
    text = files.as_markdown(name_runs([run]))

    assert opening(run).sentence == "b200 reaches 400.0 tok/s/GPU at 4 req/s."
    assert "| 8 req/s | 800.0 | 55.5 | 120.0 | 7.20 | 90.0 | 48 of 48, sent 7.92 req/s | overloaded |" in text
    assert "| 4 req/s | 400.0 ± 0.00 |" in text
    assert "4 req/s is the best that meets the SLO" in text
    assert [row["requestRate"] for row in from_csv(run)] == ["0.5", "4.0", "4.0", "8.0"]
    assert ">0.5/s</text>" in page.render(name_runs([run]))


def test_the_plots_of_many_runs_show_the_best_eight_and_the_tables_all():
    html = page.render(name_runs([node(f"s{n}-", 100, (8, 100 + n, 60)) for n in range(30)]))

    legend = html[html.index('<ul class="legend">') :].partition("</ul>")[0]
    assert Page(legend).text == "".join(f"s{n}-" for n in range(22, 30))
    assert "the best 8 of the 30 runs" in html
    assert "s0-" in html


def repeated(stack, speeds):
    return result(*(point(8, speed, repeat=n) for n, speed in enumerate(speeds, 1)), stack=stack)


@pytest.mark.parametrize(
    ("speeds", "clear"),
    [
        ([[104], [100]], False),
        ([[120], [100]], True),
        ([[101, 102], [99, 100]], False),
        ([[110, 111], [99, 100]], True),
        ([[103, 104, 105], [99, 100, 101]], True),
        ([[108], [99, 100, 101]], True),
        ([[110, 111], [99, 100], [60, 130]], False),
    ],
)
def test_a_winner_is_named_only_if_its_lead_over_every_run_is_beyond_chance(speeds, clear):
    found = opening(*(repeated(f"s{n}", each) for n, each in enumerate(speeds)))

    assert found.sentence.startswith("s0 has the highest throughput" if clear else "No clear winner: s0 leads")
    assert (found.table.rows[0].kind == "winner") == clear


@pytest.mark.slow
@pytest.mark.parametrize(("runs", "repeats"), [(2, 2), (2, 3), (2, 5), (3, 1)])
def test_equal_set_ups_get_a_winner_about_one_time_in_twenty_at_most(runs, repeats):
    draw = random.Random(0)

    def sentence():
        speeds = [[draw.gauss(1000, 50) for _ in range(repeats)] for _ in range(runs)]
        return opening(*(repeated(f"s{n}", each) for n, each in enumerate(speeds))).sentence

    winners = sum(not sentence().startswith("No clear winner") for _ in range(1000))

    assert winners <= 64  # Two standard errors above 50.


def test_runs_at_one_request_rate_are_ranked_by_latency_and_not_by_the_luck_of_their_arrivals():
    lucky = result(point(None, 1100, request_rate=10, ttft_ms_p50=180), stack="lucky")
    quick = result(point(None, 1000, request_rate=10, ttft_ms_p50=28), stack="quick")

    assert opening(lucky, quick).sentence.startswith("quick answers soonest: a median 28.0 ms to the first token at 10")


def test_the_luck_of_the_arrivals_names_a_cheapest_run_one_time_in_twenty_at_most():
    draw = random.Random(0)

    def offered(stack, hourly):
        speed = 1000 * 48 / draw.gammavariate(48, 1)
        origin = Provenance(gpus=1, hourly_cost_usd=hourly)
        return priced(result(point(None, speed, request_rate=4), stack=stack, provenance=origin))

    sentences = [opening(offered("a", 2), offered("b", 2.001)).sentence for _ in range(300)]

    assert sum("cheapest" in sentence for sentence in sentences) <= 22  # Two standard errors above 15.


@pytest.mark.parametrize(
    ("rows", "sentence"),
    [
        ([(4, 150, 90), (16, 450, 60)], "No winner: loose leads strict only because their SLOs differ."),
        ([(16, 450, 60)], "No winner: loose leads strict only because their SLOs differ."),
        ([(4, 150, 90), (16, 200, 60)], "loose is the cheapest"),
        ([(4, 150, 90), (16, 450, 30)], "loose is the cheapest"),
    ],
)
def test_a_looser_slo_does_not_make_a_winner(rows, sentence):
    loose = node("loose", 1, (16, 300, 55), slo={"userTokensPerSecondP50": 50})

    found = opening(loose, node("strict", 1, *rows, slo={"userTokensPerSecondP50": 80}))

    assert found.sentence.startswith(sentence)
    assert (found.table.rows[0].kind == "winner") == ("cheapest" in sentence)


def test_shares_of_good_requests_by_different_limits_name_no_winner_and_pass_no_baseline():
    def judged(stack, speed, limit):
        origin = Provenance(gpus=1, config={"benchmark": {"slo": {"goodPercent": 99}, "goodput": {"ttftMs": limit}}})
        return result(point(8, speed, good_percent=100, slo_met=True), stack=stack, provenance=origin)

    loose, strict = name_runs([judged("loose", 300, 9000), judged("strict", 150, 100)])

    assert answer([loose, strict]).sentence.startswith("No winner: loose and strict have different limits")
    assert opening(judged("a", 300, 100), strict.result).sentence.startswith("a has the highest throughput")
    with pytest.raises(InputError, match=r"another benchmark\.goodput"):
        compare([loose], strict, 5)


@pytest.mark.parametrize("tried_more", [False, True])
def test_a_run_that_lost_only_because_it_was_offered_less_is_pointed_out(tried_more):
    beyond = [point(None, 1000, request_rate=12, overloaded=True)] * tried_more
    runs = result(point(None, 1200, request_rate=12)), result(point(None, 1000, request_rate=10), *beyond)

    assert any("never offered more than 10 req/s" in text for text in opening(*runs).cautions) != tried_more


def test_simulated_runs_of_different_models_get_their_caution_beside_a_real_run_too():
    simulated = [
        node(name, 1, (8, 500, 60), simulated=True, provenance={"models": {f"a/{name}": "1"}})
        for name in ("big", "small")
    ]

    cautions = " ".join(opening(B200, *simulated).cautions)

    assert "different models: a/big, a/small." in cautions


def test_a_run_with_no_gpu_count_leaves_the_others_in_their_order():
    small = result(point(8, 1000), stack="small")
    large = result(point(8, 2000, output_tokens_per_second_per_gpu=250), stack="large")
    unknown = result(point(8, 1500, output_tokens_per_second_per_gpu=None), stack="unknown")

    found = opening(unknown, large, small)

    assert found.sentence.startswith("small has the highest throughput of the 2 ranked runs: 1,000.0 tok/s/GPU")
    assert [row.cells[0] for row in found.table.rows] == ["small", "large"]
    assert "unknown has no GPU count" in found.apart.notes[0]


@pytest.mark.parametrize(("requests", "limit", "small"), [(24, 500, 1), (24, 350, 1), (458, 500, 1), (459, 500, 0)])
def test_every_format_says_when_a_percentile_limit_rests_on_too_few_requests(requests, limit, small):
    run = result(point(requests=counts(requests, requests), ttft_ms_p99=400))
    runs = name_runs([run], slo=SloSpec(ttftMsP99=limit))
    stored = result(*runs[0].points, provenance=Provenance(config={"benchmark": {"slo": {"ttftMsP99": limit}}}))
    said = f"{requests} requests, where 459 are needed. Its 95% interval is from 300.0 up, with no upper bound."

    texts = [squeezed(shown(stored)), from_markdown(stored).text, Page(page.render(runs)).text]

    assert [(said in text, "small sample" in text) for text in texts] == [(small, small)] * 3
    assert (said in from_csv(stored)[0]["smallSample"]) == small
