import math
import random
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dynorig_perf.errors import InputError
from dynorig_perf.telemetry.poller import CLIENT, ClientCpu, MetricsUrl, Poller
from dynorig_perf.telemetry.prometheus import ENGINES, read_page
from dynorig_perf.telemetry.samples import (
    TELEMETRY,
    Series,
    Signal,
    Source,
    Telemetry,
    TimedSample,
    read_telemetry,
    write_telemetry,
)
from dynorig_perf.telemetry.summary import summarize_server

VLLM = """\
# TYPE vllm:num_requests_running gauge
vllm:num_requests_running{engine="0",model_name="m"} 3.0
vllm:num_requests_running{engine="1",model_name="m"} 4.0
vllm:num_requests_waiting{engine="0",model_name="m"} 5.0
vllm:num_requests_waiting_by_reason{reason="capacity"} 5.0
vllm:kv_cache_usage_perc{engine="0"} 0.25
vllm:kv_cache_usage_perc{engine="1"} 0.75
# TYPE vllm:num_preemptions_total counter
vllm:num_preemptions_total{engine="0"} 2.0
dynamo_component_inflight_requests{dynamo_endpoint="generate"} 12
dynamo_component_inflight_requests{dynamo_endpoint="clear_kv_blocks"} 1
"""
SGLANG = """\
sglang:num_running_reqs{tp_rank="0",pp_rank="0"} 7
sglang:num_running_reqs{tp_rank="1",pp_rank="0"} 7
sglang:kv_transfer_latency_ms_sum{tp_rank="0"} 1500
sglang:token_usage{tp_rank="0"} NaN
"""
TRTLLM = "trtllm_kv_cache_reused_blocks_total 30\r\ntrtllm_kv_cache_missed_blocks_total 70\r\n"
LLAMACPP = "llamacpp:requests_processing 2\nllamacpp:requests_deferred 6\n"
FRONTEND = """\
dynamo_frontend_active_requests{model="org/m"} 9
dynamo_frontend_active_requests{model="other"} 100
dynamo_frontend_stage_requests{stage="route",phase=""} 1
dynamo_frontend_stage_requests{stage="dispatch",phase=""} 2
dynamo_frontend_worker_active_decode_blocks{worker_id="17",dp_rank="0"} 40
dynamo_frontend_worker_active_decode_blocks{worker_id="18",dp_rank="0"} 50
"""


@contextmanager
def metrics_server(page, status=200):
    """Gives its URL, and the path and headers of each request that it gets."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(dict(self.headers) | {"path": self.path})
            self.send_response(status)
            self.end_headers()
            self.wfile.write(page.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/metrics", seen
        server.shutdown()


def wait_for(condition):
    deadline = time.time() + 20
    while not condition():
        assert time.time() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("page", "engine", "values"),
    [
        (VLLM, "vllm", {"running": 7, "waiting": 5, "kvUsage": 0.5, "preemptions": 2, "inFlight": 12}),
        (SGLANG, "sglang", {"running": 7, "kvTransferSeconds": 1.5}),
        (TRTLLM, "trtllm", {"prefixHits": 30, "prefixQueries": 100}),
        (LLAMACPP, "llamacpp", {"running": 2, "waiting": 6}),
        ('dynamo_component_inflight_requests{dynamo_endpoint="generate"} 3', None, {"inFlight": 3}),
    ],
)
def test_each_engines_metrics_get_the_common_names(page, engine, values):
    assert read_page(page.splitlines(keepends=True), "w") == {Source("w", "aggregated", engine): values}


def test_a_frontend_gives_its_own_models_requests_and_each_workers_load():
    assert read_page(FRONTEND.splitlines(), "f", model="Org/M") == {
        Source("f", "frontend"): {"inFlight": 9, "beforeFirstToken": 3},
        Source("17", "router"): {"decodeBlocks": 40},
        Source("18", "router"): {"decodeBlocks": 50},
    }


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.text(alphabet='{}=",\\ a1.e+-#NInf\t', max_size=20))
def test_a_broken_line_costs_no_other_line(rest):
    [values] = read_page([f"llamacpp:requests_deferred{rest}", "llamacpp:requests_processing 2"], "w").values()

    assert values["running"] == 2
    assert all(map(math.isfinite, values.values()))


def test_a_source_that_hangs_or_fails_costs_no_other_source():
    release = threading.Event()
    with metrics_server(LLAMACPP) as (good, _), metrics_server("", 501) as (refusing, refused):
        poller = Poller([release.wait, MetricsUrl(refusing), MetricsUrl(good, "w")], interval_seconds=0.01)
        wait_for(lambda: refused and any(len(each.samples) > 2 for each in poller.between(0, math.inf).series))
        poller.stop()

    [series] = poller.between(0, math.inf).series
    assert (series.source.name, series.mean(Signal.WAITING)) == ("w", 6)
    release.set()


def test_a_counter_that_starts_again_still_gives_its_increase():
    samples = [TimedSample(at, {"preemptions": count}) for at, count in enumerate([10, 14, 1, 3])]

    assert Series(Source("w", "decode"), samples).increase(Signal.PREEMPTIONS) == 7


def test_the_counters_of_replicas_that_answer_in_turn_give_no_increase():
    samples = [TimedSample(at, {"preemptions": count}) for at, count in enumerate([900, 1000, 900, 1000, 900])]

    assert summarize_server(Telemetry([Series(Source("w", "decode"), samples)])).preemptions is None


def test_a_page_that_is_costly_to_read_is_polled_less_often(monkeypatch):
    clock, polls = threading.local(), {0: 0, 10: 0}

    def costing(cpu_seconds):
        def sampler():
            clock.used = time.thread_time() + cpu_seconds
            polls[cpu_seconds] += 1
            return {}

        return sampler

    monkeypatch.setattr(time, "thread_time", lambda: getattr(clock, "used", 0))
    poller = Poller(map(costing, polls), interval_seconds=0.001)
    wait_for(lambda: polls[0] > 20 and polls[10] > 1)
    poller.stop()

    assert polls[10] == 2


def test_the_summary_adds_up_workers_and_leaves_null_what_none_emitted():
    def worker(name, *rows):
        signals = ["running", "waiting", "kvUsage", "preemptions", "prefixHits", "prefixQueries", "drafts"]
        values = [dict(zip([*signals, "acceptedTokens"], row, strict=True)) for row in rows]
        return [(Source(name, "aggregated", "vllm"), TimedSample(at, each)) for at, each in enumerate(values)]

    first = worker("a", [2, 0, 0.1, 5, 100, 100, 10, 10], [4, 6, 0.3, 8, 130, 200, 20, 30])
    second = worker("b", [1, 0, 0.5, 0, 0, 0, 0, 0], [3, 0, 0.9, 1, 20, 100, 10, 10])

    summary = summarize_server(Telemetry.of(first + second)).model_dump(exclude_none=True)

    assert [each["requests"] for each in summary.pop("workers")] == [{"mean": 6, "max": 10}, {"mean": 2, "max": 3}]
    assert summary == {
        "engine": "vllm",
        "running": {"mean": 5, "max": 7},
        "waiting": {"mean": 3, "max": 6},
        "kvUsagePercent": {"mean": 45, "max": 90},
        "preemptions": 4,
        "prefixHitPercent": 25,
        "acceptanceLength": 2.5,
    }


@pytest.mark.parametrize(("title", "counts"), [("aiperf worker_1", True), ("aiperf record_processor_1", False)])
def test_a_busy_client_process_shows_unless_it_only_analyzes_records(title, counts):
    start = f"import subprocess, sys; subprocess.run([{title!r}, '-c', sys.argv[1]], executable='/bin/sh')"
    busy = "echo; while kill -0 $PPID; do :; done"
    with subprocess.Popen([sys.executable, "-IS", "-c", start, busy], stdout=subprocess.PIPE) as root:
        root.stdout.readline()
        sampler = ClientCpu(lambda: root.pid)
        first = sampler()
        time.sleep(0.5)
        values = sampler()[CLIENT].values
        root.kill()

    assert not first
    assert values["cpuCores"] > 0
    assert (values["cpuBusiest"] > values["cpuCores"] / 2) == counts


def test_samples_read_back_as_they_were_written(tmp_path):
    worker = Source('pod "1"', "prefill", "vllm")
    telemetry = Telemetry.of(
        [
            (worker, TimedSample(1e9 + 1.5, {"running": 2, "kvUsage": 0.125})),
            (worker, TimedSample(1e9 + 0.25, {"running": 1})),
        ]
    )

    assert read_telemetry(tmp_path) == Telemetry()
    write_telemetry(telemetry, tmp_path)
    assert read_telemetry(tmp_path) == telemetry


@pytest.mark.parametrize("line", ["[1,", "[1,2]", "{}", "7"])
def test_a_damaged_file_is_refused_by_line(tmp_path, line):
    (tmp_path / TELEMETRY).write_text(f'{{"format":1,"startedAt":5}}\n{line}\n')

    with pytest.raises(InputError, match="Line 2 of"):
        read_telemetry(tmp_path)


def test_an_hour_of_eight_workers_with_every_signal_is_under_5_mb(tmp_path):
    draw = random.Random(1)
    samples = []
    for second in range(3600):
        at, tokens, requests = 1.8e9 + second + draw.random(), 50_000 * second, 9 * second
        worker = dict.fromkeys(["waiting", "running", "inFlight"], 128) | {"kvUsage": draw.random()}
        worker |= {"prefixHits": tokens, "prefixQueries": tokens, "drafts": tokens // 50, "preemptions": second}
        worker |= {"acceptedTokens": tokens // 20, "requests": requests, "requestSeconds": requests * math.pi}
        worker |= {"kvTransfers": requests, "kvTransferSeconds": second / 7}
        gpu = {"watts": 687.35, "utilization": 0.97, "memoryMib": 139_000, "throttled": 0, "powerCapped": 1}
        frontend = {"inFlight": 1024, "beforeFirstToken": 512, "outputTokens": tokens, "batchLimit": 128}
        rows = {Source("frontend", "frontend"): frontend | {"kvBlocks": 65_536}}
        rows[Source("aiperf", "client")] = dict.fromkeys(["cpuCores", "cpuBusiest", "cpuWaiting"], draw.random())
        for index in map(str, range(8)):
            rows[Source(index, "aggregated", "vllm")], rows[Source(index, "gpu")] = worker, gpu
            rows[Source(index, "router")] = {"decodeBlocks": 65_536, "prefillTokens": 250_000}
        samples += [(source, TimedSample(at, values)) for source, values in rows.items()]
    assert {reading.signal for reading in ENGINES["vllm"]} <= worker.keys()

    write_telemetry(Telemetry.of(samples), tmp_path)

    assert (tmp_path / TELEMETRY).stat().st_size < 5_000_000
