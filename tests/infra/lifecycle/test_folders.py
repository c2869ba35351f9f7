"""No command overwrites what another wrote."""

import contextlib
from pathlib import Path
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from dynorig.cli.main import app
from dynorig.lifecycle.down import down
from dynorig.lifecycle.folders import locked, prepare_out
from dynorig.lifecycle.interrupts import Interrupts
from dynorig.measure import run as measuring
from dynorig.tune import predict, tuner
from dynorig.tune.prepare import prepare
from dynorig.tune.variants import expand
from dynorig_components.kube import results
from dynorig_perf import store
from dynorig_perf.errors import InputError, RunError
from dynorig_perf.job.inputs import Context
from tests.perf.exports import in_a_row, result, write_export
from tests.timed_server import TimedServer

RUN = ["result.json", "points/c1/records", "warmups/1/records", "accuracy/answers.jsonl", "logs/pod", "report.html"]


def fill(folder, names, text):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(folder):
    return {str(file.relative_to(folder)): file.read_text() for file in folder.rglob("*") if file.is_file()}


def test_all_of_an_earlier_run_moves_to_a_new_folder_and_the_users_files_stay(tmp_path):
    fill(tmp_path, ["earlier/2/result.json", "notes.txt"], "kept")
    fill(tmp_path, RUN, "finished")
    prepare_out(tmp_path, print)
    fill(tmp_path, ["accuracy/answers.jsonl"], "killed")
    prepare_out(tmp_path, print)
    prepare_out(tmp_path, pytest.fail)

    assert contents(tmp_path) == {
        "notes.txt": "kept",
        "earlier/2/result.json": "kept",
        **{f"earlier/3/{name}": "finished" for name in RUN},
        "earlier/4/accuracy/answers.jsonl": "killed",
    }


@pytest.mark.parametrize("command", ["measure 127.0.0.1:1", "run b200 --sandbox", "tune b200 --sandbox", "analyze in"])
def test_a_folder_that_another_command_is_writing_to_is_refused_untouched(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    for module in ("lifecycle.run", "tune.tuner"):
        monkeypatch.setattr(f"dynorig.{module}.open_for_deploying", lambda *_, **__: pytest.fail("It deployed."))
    write_export(tmp_path / "in", in_a_row(3))
    fill(tmp_path / "out", RUN, "first")
    Path("link").symlink_to("out")

    with locked(tmp_path / "out"):
        refusal = CliRunner().invoke(app, [*command.split(), "--out", "link"]).exception

    assert isinstance(refusal, InputError)
    assert "Another dynorig command is writing to" in str(refusal)
    assert contents(tmp_path / "out") == dict.fromkeys(RUN, "first")


def test_down_releases_the_gpus_but_keeps_the_volume_while_its_folder_is_in_use(world, tmp_path):
    world.up()
    fill(tmp_path / "out", RUN, "first")

    with locked(tmp_path / "out"), pytest.raises(RunError, match=r"(?s)Another dynorig command.*GPUs are released"):
        down("b200", world.progress, Interrupts(), out=tmp_path / "out")
    assert ("release" in world.calls, "destroy" in world.calls) == (True, False)

    down("b200", world.progress, Interrupts(), out=tmp_path / "out")
    assert contents(tmp_path / "out/earlier/1") == dict.fromkeys(RUN, "first")
    assert store.load(tmp_path / "out").run_id == "job-1"


def test_fetching_a_kept_run_again_moves_aside_another_result_that_took_its_folder(tmp_path, monkeypatch):
    kept, other = (result().model_copy(update={"run_id": name}) for name in ("kept", "other"))
    volume = SimpleNamespace(read=lambda _: kept.model_dump_json(), download=lambda *_, **__: None)
    monkeypatch.setattr(results, "Volume", lambda *_: volume)
    collection = results.ResultLocation(
        job="j", uid="u", access="a", folder=tmp_path, run_folders=False, context=Context()
    )
    store.save(other, tmp_path)

    for _ in range(2):
        results.collect(None, collection)

    assert store.load(tmp_path).run_id == "kept"
    assert [store.load(folder) for folder in tmp_path.glob("earlier/*")] == [other]


def test_a_new_search_moves_aside_what_its_folder_held(world, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(predict, "predict", lambda plans, _: [None] * len(plans))
    monkeypatch.setattr(tuner, "open_for_deploying", lambda *_, **__: contextlib.nullcontext(world.stack))
    held = ["best.yaml", "report.html", "trials/01/result.json"]
    fill(tmp_path / "out", held, "first")
    prepared = prepare(expand("b200", sandbox=True), tmp_path / "out", world.progress)

    tuner.tune(prepared, tmp_path / "out", world.progress, Interrupts())

    assert contents(tmp_path / "out/earlier/1") == dict.fromkeys(held, "first")


def test_measure_leaves_no_copy_of_a_local_file(tmp_path, monkeypatch):
    fill(tmp_path, ["chats.jsonl"], '{"messages": [{"role": "user", "content": "Private words"}]}\n')
    fill(tmp_path, ["questions.jsonl"], '{"question": "Private words?", "answer": 42}\n')
    (tmp_path / "tools/tmp").mkdir(parents=True)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tools/tmp"))
    monkeypatch.setattr(measuring, "cache_folder", lambda: tmp_path / "tools")
    copies = []

    def stop_after_staging(log):
        copies.extend(text for text in contents(tmp_path / "tools").values() if "Private words" in text)
        raise KeyboardInterrupt

    monkeypatch.setattr(measuring.aiperf, "aiperf_environment", stop_after_staging)
    sets = ["benchmark.workload={kind: sharegpt, source: chats.jsonl}", "benchmark.accuracy={source: questions.jsonl}"]
    sets.append("benchmark.concurrency=1")

    with TimedServer(tokens_per_second=10_000, ttft_seconds=0) as server, pytest.raises(KeyboardInterrupt):
        measuring.measure(measuring.MeasureRequest(server.url, sets=sets, cwd=tmp_path), print)

    assert (len(copies), contents(tmp_path / "tools")) == (2, {})
