import pytest

from dynorig.tools import pulumi_plugin
from dynorig.tools.cache import installed, run
from dynorig_perf.errors import RunError


def test_a_tool_is_installed_once_for_its_pins_and_again_after_a_failure(tmp_path, monkeypatch):
    monkeypatch.setenv("DYNORIG_CACHE", str(tmp_path))
    said = []

    def install(pin, script):
        return installed("tool", [pin], lambda folder: run(["sh", "-c", script], cwd=folder), said.append, what="it")

    with pytest.raises(RunError, match=r"(?s)Could not install it .*no network.*DYNORIG_CACHE"):
        install("1", "touch half; echo no network >&2; exit 1")
    first = install("1", "touch whole")

    assert [path.name for path in first.glob("[!.]*")] == ["whole"]
    assert install("1", "exit 1") == first != install("2", "true")
    assert said == ["Installing it (once)"] * 3


def test_the_provider_build_reports_its_progress_while_it_runs(monkeypatch):
    monkeypatch.setattr(pulumi_plugin, "PROGRESS_SECONDS", 0)
    said = []

    run(
        ["sh", "-c", "echo a >&2; echo go: noise >&2; echo c >&2"],
        on_line=pulumi_plugin.package_counter({"a", "b", "c"}, said.append),
    )

    assert [line.rpartition("package ")[2] for line in said] == ["1 of 3", "1 of 3", "2 of 3"]
