import re

import pytest
import typer
from typer.testing import CliRunner

from dynorig.cli.results import report
from dynorig_perf import store
from dynorig_perf.errors import InputError, RunError
from dynorig_perf.quality import ProbeResult
from dynorig_perf.result import Provenance, SearchOutcome
from tests.perf.exports import accuracy, broken_point, point, result

app = typer.Typer()
app.command()(report)


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def against(tmp_path, now, baseline, *options):
    return run(store.save(now, tmp_path / "now"), "--baseline", store.save(baseline, tmp_path / "old"), *options)


def test_files_folders_and_folders_of_runs_are_each_reported_once(tmp_path):
    first = store.save(result(stack="b200"), tmp_path / "b200" / "r1")
    store.save(result(broken_point(), stack="h200"), tmp_path / "h200" / "r1")

    outcome = run(first, first.parent, tmp_path)

    assert outcome.exit_code == 0
    assert (outcome.stdout.count("b200, run r1"), outcome.stdout.count("h200, run r1")) == (1, 1)


def test_the_trials_of_a_search_are_left_out_with_a_notice_unless_its_folder_is_named(tmp_path):
    search = tmp_path / "b200" / "tune"
    store.save(result(stack="whole"), tmp_path / "b200" / "r1")
    store.save(result(stack="screened"), search / "trials" / "01")
    (search / "tune.json").touch()

    outcome = run(tmp_path)

    assert ("whole" in outcome.stdout, "screened" in outcome.stdout) == (True, False)
    assert f"The trials in {search} are left out" in outcome.stderr
    assert "screened" in run(search).stdout


@pytest.mark.parametrize(("name", "start"), [("r.html", "<!doctype"), ("r.md", "# Bench"), ("R.CSV", "stack,")])
def test_the_ending_picks_the_format(tmp_path, name, start):
    outcome = run(store.save(result(), tmp_path), "-o", tmp_path / "new" / name)

    assert (outcome.exit_code, outcome.stdout) == (0, "")
    assert (tmp_path / "new" / name).read_text().startswith(start)


@pytest.mark.parametrize(
    ("name", "mine"),
    [("index.html", "<!doctype html><p>Mine"), ("README.md", "# Benchmark report\n\nMine"), ("a.csv", "stack,cost\n")],
)
def test_a_report_replaces_an_empty_file_or_an_earlier_report_but_nothing_else(tmp_path, name, mine):
    file = tmp_path / name
    file.touch()
    for stack in ("first", "second"):
        assert run(store.save(result(stack=stack), tmp_path), "-o", file).exit_code == 0
        assert stack in file.read_text()
    file.write_text(mine)

    outcome = run(tmp_path, "-o", file)

    assert "exists and is not a dynorig report" in str(outcome.exception) + outcome.stderr
    assert file.read_text() == mine


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-o", "result.json"], "Use .html, .md or .csv"),
        (["-o", "result.json/report.md"], "cannot be written"),
        (["--tolerance", "3"], "Add --baseline"),
        (["--baseline", ".", "--tolerance", "inf"], "Give a percentage"),
        (["absent"], "absent does not exist"),
    ],
)
def test_bad_input_is_rejected_and_the_result_is_kept(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)

    outcome = run(store.save(result(), tmp_path), *options)

    assert isinstance(outcome.exception, InputError)
    assert message in str(outcome.exception)
    assert store.load(tmp_path) == result()


@pytest.mark.parametrize(
    ("now", "options"),
    [
        (result(point(rate=950)), []),
        (result(point(rate=2000, ttft_ms_p50=10)), []),
        (result(point(rate=800)), ["--tolerance", 20]),
        (result(point(rate=900), point(rate=1100, repeat=2), point(64, 1)), ["--tolerance", 0]),
    ],
)
def test_a_result_within_the_tolerance_passes(tmp_path, now, options):
    assert against(tmp_path, now, result(), *options).exit_code == 0


@pytest.mark.parametrize(
    ("now", "message"),
    [
        (result(point(rate=949)), "tok/s/GPU at concurrency 8 went from 1,000.0 to 949.0 (-5.1%)"),
        (result(point(ttft_ms_p50=127)), "TTFT P50 ms at concurrency 8"),
        (result(point(user_tokens_per_second_p50=None)), "User tok/s P50 at concurrency 8 is missing"),
        (result(point(), broken_point(16)), "is not valid"),
        (result(valid=False), "is not valid"),
        (result(point(16)), "no concurrency in common"),
    ],
)
def test_a_regression_or_an_invalid_result_fails_and_the_report_is_still_written(tmp_path, now, message):
    outcome = against(tmp_path, now, result(), "-o", tmp_path / "report.md")

    assert isinstance(outcome.exception, RunError)
    assert message in str(outcome.exception)
    assert "Against the baseline" in (tmp_path / "report.md").read_text()


def with_slo(*points, **slo):
    return result(*points, provenance=Provenance(config={"benchmark": {"slo": slo or None}}))


@pytest.mark.parametrize(
    ("now", "baseline", "message"),
    [
        (result(point(ttft_ms_p99=4000)), result(point(ttft_ms_p99=400)), "TTFT P99 ms at concurrency 8 went from 400"),
        (result(point(tpot_ms_p95=40)), result(point(tpot_ms_p95=20)), "TPOT P95 ms"),
        (result(point(ttft_ms_p95=599)), result(), None),
        (result(point(ttft_ms_p95=None)), result(), "TTFT P95 ms at concurrency 8 is missing"),
        (result(point(ttft_ms_p95=311)), with_slo(ttftMsP95=310), "misses the limit of 310 that the baseline met"),
        (with_slo(point(ttft_ms_p50=122), ttftMsP50=121), result(), "misses the limit of 121"),
        (result(point(ttft_ms_p95=311), point(repeat=2)), with_slo(ttftMsP95=310), "a repeat misses the limit"),
        (result(point(ttft_ms_p95=311)), with_slo(ttftMsP95=290), None),
        (result(point(8)), result(point(8), point(16), point(32)), "did not measure concurrency 32"),
        (result(point(None, request_rate=4, overloaded=True)), result(point(None, request_rate=4)), "is overloaded"),
        (result(point(8)), result(point(8), point(16), search=SearchOutcome(best_concurrency=8)), None),
        (result(point(8)), result(point(8), point(16), search=SearchOutcome(best_concurrency=16)), "did not measure"),
    ],
)
def test_a_doubled_tail_a_broken_slo_or_a_skipped_load_fails(tmp_path, now, baseline, message):
    failure = against(tmp_path, now, baseline).exception

    assert (isinstance(failure, RunError) and message in str(failure)) if message else failure is None


def test_a_search_that_ends_lower_is_a_regression(tmp_path):
    def searched(best):
        return result(point(8), point(16, 2000), search=SearchOutcome(best_concurrency=best, tried=[8, 16]))

    assert "best point went from 2,000.0 to 1,000.0" in str(against(tmp_path, searched(8), searched(16)).exception)


@pytest.mark.parametrize(
    ("now", "baseline", "message"),
    [
        (result(simulated=True), result(), "baseline b200: simulated against real"),
        (result(), result(simulated=True), "baseline b200: real against simulated"),
        (result(), result(broken_point()), "not a valid measurement"),
    ],
)
def test_a_baseline_must_be_valid_and_of_the_same_kind(tmp_path, now, baseline, message):
    outcome = against(tmp_path, now, baseline)

    assert isinstance(outcome.exception, InputError)
    assert message in str(outcome.exception)


def test_a_run_whose_workers_never_served_fails_the_baseline_and_is_not_called_real(tmp_path):
    outcome = against(tmp_path, result(points=[], valid=False), result(simulated=True))

    assert isinstance(outcome.exception, RunError)
    assert "b200 is not valid" in str(outcome.exception)


@pytest.mark.parametrize(
    ("now", "said", "fails"),
    [
        (accuracy(172), "-4.0 points ok", False),
        (accuracy(160), "accuracy went from 90.0% to 80.0%, beyond the noise of 7.0 points", True),
        (accuracy(100, sha256="other"), "asked other questions", False),
        (None, "did not measure it", False),
    ],
)
def test_only_an_accuracy_drop_beyond_the_noise_fails(tmp_path, now, said, fails):
    outcome = against(tmp_path, result(accuracy=now), result(accuracy=accuracy(180)))

    assert isinstance(outcome.exception, RunError) == fails
    assert said in " ".join(f"{outcome.stdout} {outcome.exception}".split())


def test_a_probe_that_passed_in_the_baseline_must_not_fail(tmp_path):
    now, before = (result(probes=[ProbeResult(name="tools", status=status)]) for status in ("failed", "passed"))

    assert "the tools probe passed in the baseline" in str(against(tmp_path, now, before).exception)
    assert against(tmp_path, now, now).exit_code == 0


def test_rate_points_are_compared_by_latency_and_a_rate_search_by_its_rate(tmp_path):
    def offered(best, tokens=1000, **fields):
        search = SearchOutcome(best_request_rate=best, tried_rates=[4, 8])
        return result(*(point(None, tokens, request_rate=rate, **fields) for rate in (4, 8)), search=search)

    assert against(tmp_path, offered(8, tokens=900), offered(8)).exit_code == 0
    assert "TTFT P50 ms at 4 req/s" in str(against(tmp_path, offered(8, ttft_ms_p50=200), offered(8)).exception)
    assert "best point went from 8.00 to 4.00" in str(against(tmp_path, offered(4), offered(8)).exception)


def test_more_gpus_for_the_same_request_rate_fail_unless_a_search_gains_as_much(tmp_path):
    def on(gpus, best=None):
        search = best and SearchOutcome(best_request_rate=best, tried_rates=[4, best])
        return result(point(None, request_rate=4), provenance=Provenance(gpus=gpus), search=search)

    assert "req/s/GPU at 4 req/s went from 1.00 to 0.50" in str(against(tmp_path, on(8), on(4)).exception)
    assert "best point went from 2.00 to 1.50" in str(against(tmp_path, on(8, 12), on(4, 8)).exception)
    assert against(tmp_path, on(8, 16), on(4, 8)).exit_code == 0
    assert against(tmp_path, on(2), on(4)).exit_code == 0


def test_a_change_just_beyond_the_tolerance_shows_the_digits(tmp_path):
    assert "(-5.02%)" in str(against(tmp_path, result(point(rate=949.8)), result()).exception)


@pytest.mark.parametrize("value", ["1e308", "1e-320", "9" * 401])
@pytest.mark.parametrize("key", ["ttftMsP50", "concurrency", "gpuHeldSeconds", "gpus", "hourlyCostUsd"])
def test_an_absurd_number_in_a_result_gets_a_message(tmp_path, key, value):
    path = store.save(result(), tmp_path)
    path.write_text(re.sub(f'"{key}": [^,]+', f'"{key}": {value}', path.read_text()))

    outcome = run(path, "-o", tmp_path / "report.html")

    assert isinstance(outcome.exception, InputError)
    assert key in str(outcome.exception)
