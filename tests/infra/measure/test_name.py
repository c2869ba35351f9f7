import pytest
from typer.testing import CliRunner

from dynorig.cli.main import app
from dynorig.measure import run as measuring
from dynorig_perf.errors import InputError
from tests.timed_server import TimedServer


@pytest.mark.parametrize("name", ["", "..", "../up", "a/b", "two words", "-x", "n" * 64, "nightly\n"])
def test_a_name_that_suits_no_folder_is_rejected(name):
    with pytest.raises(InputError, match="--name"):
        measuring.MeasureRequest("localhost:8000", name=name)


def test_the_name_replaces_the_recipes_in_results(tmp_path, monkeypatch):
    folders = []

    def stop(folder, remedy):
        folders.append(folder)
        raise InputError("Far enough.")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(measuring, "require_writable", stop)

    with TimedServer(tokens_per_second=10_000, ttft_seconds=0) as server:
        CliRunner().invoke(app, ["measure", server.url, "--like", "cpu", "--name", "nightly"])

    assert folders == [tmp_path / "results" / "nightly"]
