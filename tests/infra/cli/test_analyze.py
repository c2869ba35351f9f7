import json

import pytest
import typer
from typer.testing import CliRunner

from dynorig.cli.results import analyze
from dynorig_perf import store
from dynorig_perf.errors import InputError, RunError
from dynorig_perf.report import page
from dynorig_perf.report.runs import name_runs
from tests.perf.exports import broken_point, in_a_row, record, result, write_export
from tests.perf.simulated_streams import Habits, recorded

app = typer.Typer()
app.command()(analyze)


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_a_valid_export_prints_its_metrics(tmp_path):
    outcome = run(write_export(tmp_path, in_a_row(10)), "--gpus", 8)

    assert outcome.exit_code == 0
    assert "Complete 10 of 10" in " ".join(outcome.stdout.split())
    assert "tok/s/GPU 12.5" in " ".join(outcome.stdout.split())
    assert "simulated" not in outcome.stdout


def test_an_export_that_is_not_valid_prints_its_point_and_fails(tmp_path):
    write_export(tmp_path, [*in_a_row(9), record(tokens=None)])

    outcome = run(tmp_path, "--gpus", 8, "--json")

    printed = json.loads(outcome.stdout)
    assert printed["requests"] == {"planned": 10, "complete": 9, "tooLong": 0, "failed": 0, "cutShort": 1}
    assert (printed["valid"], printed["outputTokensPerSecondPerGpu"]) == (False, None)
    assert isinstance(outcome.exception, RunError)
    assert "1 was cut short" in str(outcome.exception)
    assert run(tmp_path, "--gpus", 8, "--max-failed-percent", 10).exit_code == 0


@pytest.mark.parametrize("below", [".", "points/c8"])
def test_an_export_of_a_simulated_run_says_so(tmp_path, below):
    store.save(result(simulated=True), tmp_path)
    folder = write_export(tmp_path / below, in_a_row(3))

    assert "Metrics (simulated)" in run(folder, "--gpus", 1).stdout
    assert json.loads(run(folder, "--gpus", 1, "--json").stdout)["simulated"] is True


def test_another_tools_result_file_is_ignored(tmp_path):
    (write_export(tmp_path, in_a_row(3)) / "result.json").write_text('{"score": 3}')

    assert json.loads(run(tmp_path, "--gpus", 1, "--json").stdout)["simulated"] is None


def test_a_point_that_its_run_voided_stays_void(tmp_path):
    store.save(result(broken_point().model_copy(update={"folder": "c8"})), tmp_path)

    outcome = run(write_export(tmp_path / "c8", in_a_row(3)), "--gpus", 1)

    assert isinstance(outcome.exception, RunError)
    assert "A worker restarted." in str(outcome.exception)


def test_bad_input_is_rejected(tmp_path):
    outcome = run(tmp_path, "--gpus", 1)

    assert isinstance(outcome.exception, InputError)
    assert "profile_export.jsonl is missing" in str(outcome.exception)
    assert run(write_export(tmp_path, in_a_row(1)), "--gpus", 0).exit_code == 2


def test_answers_that_arrive_in_one_piece_flatter_no_metric_and_are_pointed_out(tmp_path):
    write_export(tmp_path, [record(second, tpot=0 if second < 6 else 20.0) for second in range(10)])

    printed = json.loads(run(tmp_path, "--gpus", 8, "--json").stdout)

    assert (printed["answersInOnePiece"], printed["tpotMsP50"], printed["userTokensPerSecondP50"]) == (6, None, None)
    assert "Of 10 answers, 6 arrived in one piece" in " ".join(run(tmp_path, "--gpus", 8).stdout.split())


def test_exports_become_a_priced_result_that_is_judged_by_the_slo_and_that_a_report_reads(tmp_path):
    slow = write_export(tmp_path / "c16", in_a_row(10, tpot=25.0), concurrency=16)
    fast = [write_export(tmp_path / name, in_a_row(10)) for name in ("c8", "again")]
    limits = ["--slo", "userTokensPerSecondP50=50,goodPercent=99", "--goodput", "TPOTMS=20", "--hourly-usd", 3.6]

    outcome = run(slow, *fast, "--gpus", 2, *limits, "--out", tmp_path / "mine")

    saved = store.load(tmp_path / "mine")
    rows = [(each.concurrency, each.repeat, each.slo_met, each.good_percent) for each in saved.points]
    assert (outcome.exit_code, rows) == (0, [(16, 1, False, 0), (8, 1, True, 100), (8, 2, True, 100)])
    html = page.render(name_runs([saved], [tmp_path / "mine"]))
    assert "mine reaches 50.0 tok/s/GPU at concurrency 8 within the SLO, for $10.00 per million output tokens." in html
    assert "only its percentiles" not in html
    assert "does not show what served it" in html


def test_an_analysis_moves_an_earlier_one_aside_and_never_replaces_the_result_of_a_run(tmp_path):
    folder = write_export(tmp_path / "export", [*in_a_row(9), record(9, tokens=None)])
    assert isinstance(run(folder, "--out", folder).exception, RunError)
    assert run(folder, "--out", folder, "--max-failed-percent", 10).exit_code == 0
    assert (store.load(folder).valid, store.load(folder / "earlier/1").valid) == (True, False)

    store.save(result(), tmp_path / "run")
    assert "holds the result of a run" in str(run(folder, "--out", tmp_path / "run").exception)
    assert store.load(tmp_path / "run") == result()


def test_an_analysis_keeps_the_earlier_ones_records_even_if_it_reads_them(tmp_path):
    first, second = (write_export(tmp_path / str(count), in_a_row(count)) for count in (3, 5))
    out = tmp_path / "out"
    run(first, "--out", out)

    run(second, out / "points/export-1", "--out", out)

    def rows(folder):
        files = [folder / point.folder / "profile_export.jsonl" for point in store.load(folder).points]
        return [file.read_text().count("\n") for file in files]

    assert (rows(out), rows(out / "earlier/1")) == ([5, 3], [3])


@pytest.mark.parametrize("below", [".", "points/c8"])
@pytest.mark.parametrize("text", ['{"format": 1, "simul', '{"format": 1}', ""])
def test_an_unreadable_result_beside_the_export_is_named(tmp_path, below, text):
    folder = write_export(tmp_path / below, in_a_row(3))
    (tmp_path / "result.json").write_text(text)

    outcome = run(folder, "--gpus", 1)

    assert isinstance(outcome.exception, InputError)
    assert str(tmp_path / "result.json") in str(outcome.exception)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--gpus", "9" * 401], "--gpus"),
        (["--hourly-usd", "1e308"], "--hourly-usd"),
        (["--hourly-usd", "nan"], "--hourly-usd"),
        (["--slo", "ttft=5"], "Use one of userTokensPerSecondP50"),
        (["--slo", "ttftMsP50=fast"], "--slo ttftMsP50=fast"),
        (["--slo", "ttftMsP50=1", "--slo", "ttftMsP50=2"], "twice"),
        (["--slo", "goodPercent=99"], "Add --goodput"),
    ],
)
def test_a_bad_option_gets_a_message(tmp_path, options, message):
    outcome = run(write_export(tmp_path, in_a_row(3)), *options)

    assert outcome.exit_code == 2 or isinstance(outcome.exception, InputError)
    assert message in outcome.output + str(outcome.exception)


@pytest.mark.parametrize(("source", "cut_short"), [({}, 1), ({"file": "trace.jsonl"}, 0)])
def test_an_early_release_shows_short_answers_by_its_one_length_or_says_that_it_cannot(tmp_path, source, cut_short):
    records = [record(0), record(1, tokens=60)]
    for each in records:
        del each["metrics"]["osl_mismatch_diff_pct"]
    source = source | {"extra": [["ignore_eos", True]], "prompt": {"output_tokens": {"mean": 100}}}
    summary = {"input_config": {"loadgen": {"request_count": 2}, "input": source}, "request_count": {"avg": 2}}
    (write_export(tmp_path, records) / "profile_export_aiperf.json").write_text(json.dumps(summary))

    printed = json.loads(run(tmp_path, "--json").stdout)

    assert printed["requests"]["cutShort"] == cut_short
    assert any("lengths that were forced" in note for note in printed["notes"]) != cut_short


def test_an_export_without_finish_reasons_says_what_it_cannot_show(tmp_path):
    theirs, ours = write_export(tmp_path / "a", in_a_row(1)), write_export(tmp_path / "b", [recorded(Habits(asked=8))])

    notes = [" ".join(json.loads(run(folder, "--json").stdout)["notes"]) for folder in (theirs, ours)]

    assert ["An aborted answer" in text for text in notes] == [True, False]


def test_exports_that_different_models_answered_under_one_name_are_not_averaged(tmp_path):
    folders = [write_export(tmp_path / name, [recorded(Habits(asked=8, model=name))]) for name in ("large", "small")]

    assert "different models: large, small" in str(run(*folders).exception)


def of_lengths(folder, count=10, prompt=1010, answer=100, **phase):
    records = in_a_row(count, tokens=answer, asked=answer)
    for row in records:
        row["metrics"]["input_sequence_length"]["value"] = prompt
    return write_export(folder, records, **phase)


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        ({"prompt": 266}, "the mean input is 1,010 tokens against 266"),
        ({"prompt": 266, "concurrency": 16, "count": 20}, "the mean input is 1,010 tokens against 266"),
        ({"answer": 150}, "the mean output is 100 tokens against 150"),
        ({"count": 20}, "10 requests against 20"),
        ({"prompt": 1000}, None),
        ({"concurrency": 16, "count": 20}, None),
    ],
)
def test_exports_of_different_work_are_neither_repeats_nor_a_sweep(tmp_path, other, reason):
    failure = run(of_lengths(tmp_path / "a"), of_lengths(tmp_path / "b", **other)).exception

    assert (isinstance(failure, InputError) and reason in str(failure)) if reason else failure is None


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_a_p99_limit_on_24_requests_says_that_the_sample_is_too_small(tmp_path, options):
    outcome = run(write_export(tmp_path, in_a_row(24)), "--slo", "ttftMsP99=500", *options)

    assert "24 requests, where 459 are needed. Its 95% interval is from 10.0 up" in " ".join(outcome.stdout.split())
