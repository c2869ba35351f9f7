import random

import pytest

from dynorig_perf import store
from dynorig_perf.errors import InputError, RunError
from dynorig_perf.quality import ProbeResult
from dynorig_perf.report.canvas import COLORS, OUTSIDE_SLO
from dynorig_perf.report.history import follow
from dynorig_perf.report.runs import Run
from dynorig_perf.result import Provenance, SearchOutcome
from tests.infra.cli.test_report import run
from tests.perf.exports import accuracy, broken_point, point, result
from tests.perf.test_reports import HOSTILE, Page, squeezed

FALL = [1] * 9 + [0.79 ** (step / 5) for step in range(1, 6)]


def night(day, *points, tag="1.0", tokens=256, **fields):
    image = f"example.com/engine:{tag}"
    config = {"serving": {"image": image}, "benchmark": {"workload": {"kind": "fixed", "outputTokens": tokens}}}
    provenance = Provenance(gpus=1, git_commit=f"c0ffee{day % 10}", config=config, images={image: "sha256:abcdef012"})
    return result(*points, **{"run_id": f"202603{day:02}-020000-ab12", "provenance": provenance} | fields)


def nights(levels, noise=0.01, seed=0):
    """Each metric has noise of its own. The image changes on the tenth night."""
    draw = random.Random(seed).gauss
    return [
        night(
            day,
            point(
                8,
                1000 * level * draw(1, noise),
                user_tokens_per_second_p50=55 * draw(1, noise),
                ttft_ms_p50=120 * draw(1, noise),
            ),
            tag="1.0" if day < 10 else "1.1",
        )
        for day, level in enumerate(levels, 1)
    ]


def saved(folder, results):
    """In folders whose order is not that of the dates."""
    return [store.save(each, folder / f"{99 - place}") for place, each in enumerate(results)]


def marked(results):
    entries = follow([Run("b200", each) for each in results], 5)
    return [day for day, each in enumerate(entries, 1) if each.worse]


def test_a_slow_fall_is_marked_within_two_nights_with_what_changed_and_fails_the_baseline(tmp_path):
    saved(tmp_path / "runs", nights(FALL))

    outcome = run(tmp_path / "runs", "--history", "--baseline", tmp_path / "runs", "-o", tmp_path / "history.html")

    assert marked(nights(FALL))[-4:] == [11, 12, 13, 14]
    assert marked(nights(FALL))[0] >= 10
    for text in (squeezed(outcome.stdout), Page((tmp_path / "history.html").read_text()).text):
        assert "The latest run of b200 is worse than usual: tok/s/GPU -2" in text
        assert "serving.image from example.com/engine:1.0 to example.com/engine:1.1" in text
        assert all(part in text for part in ("c0ffee4", "1.1 abcdef0", "WORSE", "median of 13 runs"))
    assert isinstance(outcome.exception, RunError)


def test_a_page_details_the_latest_run_alone_and_a_csv_has_all(tmp_path):
    saved(tmp_path / "runs", nights(FALL))

    for name in ("h.md", "h.csv"):
        run(tmp_path / "runs", "--history", "-o", tmp_path / name)

    assert "Each run at its best point" not in (tmp_path / "h.md").read_text()
    assert (tmp_path / "h.csv").read_text().count("-020000-ab12") == 14


def test_the_last_night_passes_against_the_night_before_but_not_against_all(tmp_path):
    *earlier, last = saved(tmp_path, nights(FALL, noise=0))

    assert run(last, "--baseline", earlier[-1]).exit_code == 0
    for baseline in (["--baseline", tmp_path], [each for path in earlier for each in ("--baseline", path)]):
        assert "went from 1,000.0 to 790.0 (-21.0%)" in str(run(last, *baseline).exception)


@pytest.mark.slow
@pytest.mark.parametrize(("noise", "caught", "false_marks"), [(0.01, 1, 0.001), (0.02, 0.95, 0.02), (0.05, 0.2, 0.05)])
def test_falls_are_caught_and_steady_nights_are_seldom_marked(noise, caught, false_marks):
    seeds = range(100)
    falls = [bool({10, 11, 12} & set(marked(nights(FALL, noise, seed)))) for seed in seeds]
    steady = [len(marked(nights([1] * 14, noise, seed))) for seed in seeds]

    assert sum(falls) / len(seeds) >= caught
    assert sum(steady) / (11 * len(seeds)) <= false_marks


@pytest.mark.parametrize(("noise", "caught"), [(0, 1), (0.01, 0.95), (0.02, 0.6)])
def test_a_drift_of_one_percent_a_night_is_marked_within_two_weeks(noise, caught):
    drift = [0.99**day for day in range(14)]

    assert sum(bool(marked(nights(drift, noise, seed))) for seed in range(20)) / 20 >= caught


def test_more_gpus_for_the_same_request_rate_are_marked_and_still_fail_on_the_second_night(tmp_path):
    def on(day, gpus):
        served = point(None, request_rate=4, output_tokens_per_second_per_gpu=1000 / gpus)
        return night(day, served, provenance=Provenance(gpus=gpus))

    results = [on(day, 1 if day < 6 else 2) for day in range(1, 8)]
    saved(tmp_path, results)

    assert marked(results) == [6, 7]
    assert "req/s/GPU at 4 req/s went from 4.00 to 2.00" in str(run(tmp_path, "--baseline", tmp_path).exception)


def test_a_lasting_step_becomes_the_usual():
    days = marked(nights([1] * 5 + [0.7] * 23, noise=0))

    assert days == list(range(6, days[-1] + 1))
    assert 15 < days[-1] < 21


def test_other_work_and_invalid_nights_are_listed_but_never_compared(tmp_path):
    steady = [night(day) for day in range(1, 5)]
    saved(tmp_path, [*steady, night(5, broken_point()), night(6, point(8, 300), tokens=999), night(7)])

    outcome = run(tmp_path, "--history", "--baseline", tmp_path)

    text = squeezed(outcome.stdout)
    assert (outcome.exit_code, "WORSE" in text, "NOT VALID" in text) == (0, False, True)
    assert "2026-03-06 02:00: this run did other work than the one before" in text
    assert "leaves out 2 of its 6 runs" in text


def test_each_stack_has_a_history_of_its_own_and_cannot_share_a_baseline(tmp_path):
    slow = [night(day, point(8, 150), stack="h200", simulated=True) for day in range(5, 10)]
    paths = saved(tmp_path, [*(night(day) for day in range(1, 5)), *slow])

    text = run(tmp_path, "--history").stdout
    error = run(paths[0], "--baseline", tmp_path).exception

    assert ("History of b200\n" in text, "History of h200 (simulated)" in text, "WORSE" in text) == (True, True, False)
    assert isinstance(error, InputError)
    assert "several stacks: b200, h200" in str(error)


def test_runs_with_names_of_their_own_are_one_history_only_on_one_server(tmp_path):
    other = night(5, stack="h200", provenance=Provenance(gpus=1, node_type="p5en.48xlarge"))
    saved(tmp_path, [*(night(day, stack=f"night-{day}") for day in range(1, 5)), other])

    text = run(tmp_path, "--history").stdout

    assert ("History of night-1 to night-4\n" in text, "History of h200\n" in text) == (True, True)


def test_at_a_request_rate_the_arrivals_are_not_marked_but_a_lower_sustained_rate_is():
    def at(day, rate, tokens):
        return night(day, point(None, tokens, request_rate=rate))

    steady = [at(day, 4, 1000) for day in range(1, 8)]

    assert marked([*steady, at(8, 4, 850)]) == []
    assert marked([*steady, *(at(day, 2, 500) for day in range(8, 14))]) == list(range(8, 14))


def test_a_search_that_ends_at_a_lower_load_is_marked_and_fails(tmp_path):
    def search(day, load):
        return night(day, point(load, 100 * load), search=SearchOutcome(best_concurrency=load, tried=[load]))

    results = [*(search(day, 16) for day in range(1, 5)), search(5, 8), search(6, 8)]
    saved(tmp_path, results)

    assert marked(results) == [5, 6]
    assert "search's best point went from 1,600.0 to 800.0" in str(run(tmp_path, "--baseline", tmp_path).exception)


def test_a_probe_or_accuracy_that_broke_last_night_still_fails_tonight(tmp_path):
    def checked(day, status, correct):
        return night(day, probes=[ProbeResult(name="tools", status=status)], accuracy=accuracy(correct))

    saved(tmp_path, [checked(day, *(("passed", 180) if day < 4 else ("failed", 120))) for day in range(1, 6)])

    error = str(run(tmp_path, "--baseline", tmp_path).exception)

    assert ("tools probe" in error, "accuracy went from" in error) == (True, True)


def test_undated_runs_with_hostile_names_stay_text(tmp_path):
    saved(tmp_path / "runs", [night(day, stack=HOSTILE, run_id=HOSTILE, tag="<img>") for day in (1, 2)])

    assert run(tmp_path / "runs", "--history", "-o", tmp_path / "r.html").exit_code == 0
    page = Page((tmp_path / "r.html").read_text())
    assert ("img" in page.tags, f"undated {HOSTILE}" in page.text) == (False, True)


def test_the_page_plots_each_night_and_colours_those_that_fell(tmp_path):
    saved(tmp_path / "runs", [*nights([1] * 9 + [0.8] * 3, noise=0), night(13, broken_point())])

    run(tmp_path / "runs", "--history", "-o", tmp_path / "h.html")

    plot = (tmp_path / "h.html").read_text().partition("Trend of b200")[2].partition("<svg")[2].partition("</svg>")[0]
    assert (plot.count(f"fill: {OUTSIDE_SLO}"), plot.count(f"fill: {COLORS[0]}")) == (3, 9 + 12 + 12)
    assert all(f">{text}</text>" in plot for text in ("Mar 13", "tok/s/GPU", "TTFT P50 ms"))


@pytest.mark.parametrize(("first", "failed"), [(point(8, 1000), False), (broken_point(), True)])
def test_a_first_night_is_not_compared_with_itself(tmp_path, first, failed):
    saved(tmp_path, [night(1, first)])

    outcome = run(tmp_path, "--history", "--baseline", tmp_path)

    assert "The baseline holds no other run." in outcome.stdout
    assert (isinstance(outcome.exception, RunError), outcome.exit_code, "+0.0%" in outcome.stdout) == (
        failed,
        failed,
        False,
    )


def test_the_headline_says_so_when_a_fall_within_the_usual_range_fails_the_baseline(tmp_path):
    saved(tmp_path, nights([1 - day / 200 for day in (0, 9, 3, 12, 6, 15, 9, 18, 12, 24)], noise=0))

    said = squeezed(run(tmp_path, "--history", "--baseline", tmp_path).stdout)

    assert said.startswith("The latest run of b200 is within its usual range. The baseline is not met.")


def test_a_value_just_outside_its_range_does_not_read_as_its_end(tmp_path):
    saved(tmp_path, nights([1] * 6 + [0.94998], noise=0))

    assert "was 949.98, outside its usual 950.0 to" in squeezed(run(tmp_path, "--history").stdout)
