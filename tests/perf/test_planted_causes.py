"""Replays points from mock workers with a planted bottleneck. `python -m bench.diagnosis` records them."""

import gzip
import json
from collections import Counter
from pathlib import Path

import pytest

from dynorig_perf.records import RequestOutcome, RequestRecord
from dynorig_perf.result import Point
from dynorig_perf.telemetry.diagnosis import diagnose
from dynorig_perf.telemetry.samples import TELEMETRY, ServerSettings, Telemetry, read_telemetry

RECORDINGS = {
    file.name.removesuffix(".json.gz"): json.loads(gzip.decompress(file.read_bytes()))
    for file in sorted(Path(__file__).with_name("fixtures").glob("planted/*.json.gz"))
}
PLANTED = {name: each["planted"] for name, each in RECORDINGS.items() if each["planted"]}


@pytest.fixture
def replay(tmp_path):
    def diagnosed(name, without=(), settings=None):
        recording = RECORDINGS[name]
        (tmp_path / TELEMETRY).write_text(recording["telemetry"])
        series = [each for each in read_telemetry(tmp_path).series if each.source.role not in without]
        requests = [
            RequestRecord(**each | {"outcome": RequestOutcome[each["outcome"]]}) for each in recording["requests"]
        ]
        settings = settings or ServerSettings.model_validate(recording["settings"])
        return diagnose(Point.model_validate(recording["point"]), requests, Telemetry(series), settings)

    return diagnosed


def test_six_causes_were_each_planted_twice_on_mock_workers():
    causes = ("batchLimit", "kvCache", "prefill", "imbalance", "client", "spareCapacity")

    assert Counter(PLANTED.values()) == dict.fromkeys(causes, 2)
    assert all(each["simulated"] for each in RECORDINGS.values())
    assert not any('"running"' in each["telemetry"] for name, each in RECORDINGS.items() if "trtllm" in name)


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_cause_is_named(replay, name):
    assert replay(name).cause == PLANTED[name]


@pytest.mark.parametrize("name", ["trtllm-batch", "trtllm-cache", "trtllm-prefill", "trtllm-idle"])
def test_the_frontends_metrics_and_the_records_are_enough(replay, name):
    assert replay(name, without={"aggregated", "client", "gpu"}).cause == PLANTED[name]


@pytest.mark.parametrize("settings", [None, ServerSettings()], ids=["run", "measure"])
@pytest.mark.parametrize(
    "without", [(), ("aggregated",), ("frontend", "router"), ("client",), ("aggregated", "frontend", "router")], ids=str
)
def test_with_less_to_go_on_no_cause_is_named_wrongly(replay, without, settings):
    named = {name: replay(name, without, settings).cause for name in PLANTED}

    assert {name: cause for name, cause in named.items() if cause not in (PLANTED[name], "unknown")} == {}


@pytest.mark.parametrize("name", ["vllm-more-cache", "trtllm-more-slots"])
def test_raising_the_advised_key_removes_the_cause_and_raises_the_throughput(replay, name):
    first, key = RECORDINGS[name]["follows"]
    before, after = (RECORDINGS[each]["point"]["outputTokensPerSecond"] for each in (first, name))

    assert replay(first).advice.startswith(f"Try raising `{key}`.")
    assert replay(name).cause != PLANTED[first]
    assert after > 1.1 * before
