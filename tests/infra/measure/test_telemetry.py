import threading

import pytest

from dynorig.measure import settings
from dynorig.measure.settings import gpu_ids, metrics_pages, metrics_url
from dynorig_perf.endpoint import ApiKey, Endpoint, Query
from dynorig_perf.errors import InputError
from tests.perf.test_energy import scripted_nvidia_smi
from tests.perf.test_telemetry import FRONTEND, LLAMACPP, metrics_server

KEY = "sk-" + "Marker" * 4


def endpoint(url):
    secrets = {"api_key": ApiKey(value=KEY), "query": Query(value=f"code={KEY}")}
    return Endpoint(url=url.removesuffix("/metrics"), model="m", tokenizer="t", **secrets)


def test_the_key_and_the_query_go_to_the_servers_own_page_and_to_no_other_port_or_path():
    notes = []
    with metrics_server(LLAMACPP) as (gateway, at_gateway), metrics_server(LLAMACPP) as (worker, at_worker):
        root = gateway.removesuffix("/metrics")
        given = [worker, f"{root}/team-b/metrics", f"{root}/team/../team-b/metrics", f"{root}/team/metrics"]

        pages = metrics_pages(endpoint(f"{root}/team"), given, notes.append)

    assert ([page.url for page in pages if page.api_key], len(pages), notes) == ([f"{root}/team/metrics"], 4, [])
    (trusted,) = [each for each in at_gateway + at_worker if KEY in str(each)]
    assert (trusted["path"], trusted["Authorization"]) == (f"/team/metrics?code={KEY}", f"Bearer {KEY}")
    assert len({page.name for page in pages}) == 4


@pytest.mark.parametrize(("status", "reason"), [(404, "HTTP 404"), (200, "no metric of vLLM")])
def test_a_server_without_metrics_is_asked_once_and_a_named_page_is_still_polled(status, reason):
    notes = []
    with metrics_server("<html>", status) as (url, seen), metrics_server("", status) as (named, _):
        assert (metrics_pages(endpoint(url), [], notes.append), len(seen)) == ([], 1)
        assert [page.url for page in metrics_pages(endpoint(url), [named], notes.append)] == [named]

    assert [(reason in note, named in note) for note in notes] == [(True, False), (True, True)]


@pytest.mark.parametrize(
    ("own_page", "named_page", "is_polled"),
    [(LLAMACPP, LLAMACPP, False), (FRONTEND, FRONTEND, False), (FRONTEND, LLAMACPP, True), (LLAMACPP, "", True)],
)
def test_a_replica_behind_the_measured_url_does_not_count_twice(own_page, named_page, is_polled):
    with metrics_server(own_page) as (own, _), metrics_server(named_page) as (named, _):
        pages = metrics_pages(endpoint(own), [named], [].append)

    assert [page.url for page in pages] == ([own, named] if is_polled else [named])


def test_a_page_that_never_ends_does_not_hold_up_the_run(monkeypatch):
    notes, release = [], threading.Event()
    monkeypatch.setattr(settings, "TIMEOUT_SECONDS", 0.01)
    monkeypatch.setattr(settings.MetricsUrl, "__call__", lambda _: release.wait(20))

    assert metrics_pages(endpoint("http://127.0.0.1:1"), [], notes.append) == []
    assert "does not answer within 0.01 s" in notes[0]
    release.set()


@pytest.mark.parametrize("text", ["http://Worker:9090", "http://worker:9090/", " http://worker:9090/metrics"])
def test_a_metrics_url_needs_no_path(text):
    assert metrics_url(text) == "http://worker:9090/metrics"


@pytest.mark.parametrize(
    "text",
    ["worker:9090", "file:///metrics", "http://w:port", "http://[", f"http://u:{KEY}@w", f"http://w?key={KEY}", ""],
)
def test_a_bad_metrics_url_is_refused_without_being_quoted(text):
    with pytest.raises(InputError, match="--metrics takes") as refusal:
        metrics_url(text)

    assert KEY not in str(refusal.value)


def test_local_gpus_are_a_list_and_need_nvidia_smi(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="needs nvidia-smi"):
        gpu_ids("0")

    monkeypatch.setenv("PATH", scripted_nvidia_smi(tmp_path))
    assert (gpu_ids(None), gpu_ids("0, 1,0,GPU-ab-12")) == ([], ["0", "1", "GPU-ab-12"])
    for text in ("", "all", "0-3", "0,", "--help"):
        with pytest.raises(InputError, match="such as 0,1"):
            gpu_ids(text)
