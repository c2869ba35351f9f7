"""The wait for a server whose GPUs are busy, on a clock that only the wait's own pauses move."""

import contextlib
from types import SimpleNamespace

import pytest

from dynorig_components.kube import serving
from dynorig_perf.endpoint import Endpoint, PodGroup, WatchedPods
from dynorig_perf.errors import RunError
from tests.perf.mock_cluster import HASHES, pod

BUSY = {
    "type": "PodScheduled",
    "status": "False",
    "reason": "Unschedulable",
    "message": "1 Insufficient nvidia.com/gpu",
}


@pytest.mark.parametrize(
    ("free_at", "fails_at", "said"),
    [(500, 560, "did not serve within 1 minutes"), (9999, 600, "no capacity within 10 min.*Insufficient")],
)
def test_the_start_timeout_begins_once_there_is_capacity(monkeypatch, capsys, free_at, fails_at, said):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(serving, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(serving, "pause", lambda seconds: setattr(clock, "now", clock.now + seconds))
    loading = pod("worker", ready=False)
    queued = loading | {"status": {"phase": "Pending", "conditions": [BUSY]}}
    api = SimpleNamespace(
        list=lambda plural, **_: [queued if clock.now < free_at else loading] if plural == "pods" else [],
        log=lambda *_, **__: "",
    )
    group = PodGroup(name="worker", role="aggregated", replicas=1, spec_hash=HASHES["worker"])
    endpoint = Endpoint(
        url="http://m", model="m", tokenizer="m", pods=WatchedPods(selector="", groups=[group], dynamo=False)
    )
    wait = serving.ServingWait(name="m", service="m", endpoint=endpoint, timeout_minutes=1, capacity_wait_seconds=600)

    with pytest.raises(RunError, match=said):
        serving._Wait(api, wait).run()

    assert clock.now == pytest.approx(fails_at, abs=3)
    assert "waits for capacity, 5 of 10 min: pod worker-" in capsys.readouterr().out


@pytest.mark.parametrize(("other", "is_refused"), [("m-1", True), ("m", False), ("other-m", False)])
def test_a_graph_does_not_serve_beside_one_whose_name_starts_with_its_own(monkeypatch, other, is_refused):
    monkeypatch.setattr(serving._Wait, "_poll", lambda _: ([], None))
    api = SimpleNamespace(list=lambda *_, **__: [{"metadata": {"labels": {serving.GRAPH_LABEL: other}}}])
    endpoint = Endpoint(url="http://m", model="m", tokenizer="m", pods=WatchedPods(selector="", groups=[], dynamo=True))
    wait = serving._Wait(api, serving.ServingWait(name="m", service="m", endpoint=endpoint, timeout_minutes=1))

    with pytest.raises(RunError, match="workers of m-1") if is_refused else contextlib.nullcontext():
        wait.run()
