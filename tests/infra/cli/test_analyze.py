import json

import pytest
import typer
from typer.testing import CliRunner

from dynorig.cli.analyze import analyze
from dynorig_perf import store
from dynorig_perf.errors import InputError, RunError
from tests.perf.exports import broken_point, in_a_row, record, result, write_export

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

    assert (printed["answersInOnePiece"], printed["tpotMsP50"], printed["userTokensPerSecondP50"]) == (6, 20, 50)
    assert "6 of 10 answers arrived in one piece" in " ".join(run(tmp_path, "--gpus", 8).stdout.split())
