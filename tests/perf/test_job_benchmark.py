import json
import threading
import time
import uuid
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from dynorig_perf.errors import RunError
from dynorig_perf.events import EventKind, parse
from dynorig_perf.job import watched_server
from dynorig_perf.job.inputs import BenchmarkInput
from dynorig_perf.job.stage import stage_questions
from dynorig_perf.job.watched_server import WatchedServer
from dynorig_perf.runner import aiperf_run, points
from dynorig_perf.runner.aiperf_command import point_command, warmup_command
from dynorig_perf.runner.aiperf_run import PreparedRuns
from dynorig_perf.runner.benchmark import BenchmarkRunner
from dynorig_perf.runner.kept import KeptPoints, point_key
from dynorig_perf.store import load
from tests.perf import exports, mock_cluster
from tests.perf.mock_cluster import HASHES, MODEL, Cluster
from tests.perf.test_telemetry import VLLM, metrics_server, wait_for

GPUS_IDLE = "The workers are no longer needed for this benchmark. [dynorig:gpus-idle]"
FIXED = {"kind": "fixed", "inputTokens": 1000, "outputTokens": 100, "requests": 10}


def job_input(url="http://frontend", *, deployment="first", endpoint=(), **benchmark):
    benchmark = {"workload": FIXED, "warmup": {"requests": 0}} | benchmark
    usual = {"url": url, "model": MODEL, "tokenizer": MODEL, "contextLength": 4096, "gpus": 2}
    groups = [
        {"name": "worker", "role": "aggregated", "replicas": 2, "specHash": HASHES["worker"]},
        {"name": "frontend", "role": "frontend", "replicas": 1, "specHash": HASHES["frontend"]},
    ]
    usual["pods"] = {"selector": "", "groups": groups, "dynamo": True}
    staged = None if benchmark["workload"]["kind"] == "fixed" else {"path": "clean.jsonl", "sha256": "ab", "rows": 10}
    return BenchmarkInput(
        stack="b200",
        benchmark=benchmark,
        endpoint=usual | dict(endpoint),
        workload=staged,
        deployment_id=deployment,
        start_timeout_minutes=1,
    )


@pytest.fixture
def cluster():
    with Cluster() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture
def run(cluster, tmp_path, monkeypatch):
    """Runs one Job, and returns its result. Its folder and its error are left on the function."""
    monkeypatch.setattr(aiperf_run, "SCRIPT", str(Path(__file__).with_name("mock_aiperf.py")))
    monkeypatch.setattr(WatchedServer, "restart_lag_seconds", 0.02)
    monkeypatch.setattr(points, "_TICK_SECONDS", 0.02)
    monkeypatch.setattr(points, "_WATCH_SECONDS", 0.1)

    def job(log=print, efa_traffic=None, **settings):
        wanted = job_input(cluster.url, **settings)
        if accuracy := wanted.benchmark.accuracy:
            (tmp_path / "questions").write_text('{"question": "What is 6 x 7?", "answer": 42}\n')
            accuracy = accuracy.model_copy(update={"source": str(tmp_path / "questions")})
            wanted = wanted.model_copy(update={"questions": stage_questions(accuracy, tmp_path, print)})
        if wanted.workload:
            (tmp_path / "clean.jsonl").write_text('{"messages": [{"role": "user", "content": "Hello"}]}\n' * 10)
            staged = wanted.workload.model_copy(update={"path": str(tmp_path / "clean.jsonl")})
            wanted = wanted.model_copy(update={"workload": staged})
        job.folder, job.error = tmp_path / "perf/runs" / uuid.uuid4().hex, None
        cluster.runs.clear()
        try:
            server = WatchedServer(wanted.endpoint, cluster, tmp_path, 1, efa_traffic=efa_traffic)
            kept = KeptPoints(wanted, job.folder, tmp_path)
            BenchmarkRunner(wanted, server, job.folder, log=log, kept=kept).run()
        except RunError as error:
            job.error = str(error)
        result = load(job.folder)
        assert result.valid == (job.error is None), job.error
        return result

    return job


def measured(cluster):
    return [Path(flags["artifact-dir"]).name for flags in cluster.runs]


@pytest.mark.parametrize(("scheduled_at", "gives_up_at"), [(0, 60), (500, 560), (9999, 660)])
def test_the_jobs_start_timeout_begins_once_the_workers_have_nodes(
    cluster, tmp_path, monkeypatch, scheduled_at, gives_up_at
):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(watched_server, "time", SimpleNamespace(time=lambda: clock.now, sleep=lambda _: None))
    loading = [mock_cluster.pod("worker", ready=False) for _ in range(2)]
    pods = SimpleNamespace(list=lambda: loading if clock.now >= scheduled_at else loading[:1])
    server = WatchedServer(job_input(cluster.url).endpoint, pods, tmp_path, 1, capacity_wait_seconds=600)

    with pytest.raises(RunError, match="did not serve"):
        server.wait_until_serving(lambda: setattr(clock, "now", clock.now + 10))

    assert clock.now == pytest.approx(gives_up_at, abs=10)


def test_a_sweep_warms_up_once_and_gives_each_point_fresh_prompts(run, cluster, capsys):
    cluster.failing_completions, cluster.failing_lists = 5, 1

    result = run(concurrency=[2, 4], repeats=2, warmup={}, slo={"ttftMsP50": 30})

    assert measured(cluster) == ["warmup-1", "c2-r1", "c4-r1", "c2-r2", "c4-r2"]
    assert all(flags["served"] for flags in cluster.runs)
    assert len({flags["random-seed"] for flags in cluster.runs}) == 5
    assert [(point.concurrency, point.slo_met) for point in result.points] == [(2, True)] * 2 + [(4, False)] * 2
    assert {(point.cold_start, point.output_tokens_per_second_per_gpu) for point in result.points} == {
        ("freshPrompts", 50)
    }
    assert [summary.repeats for summary in result.repeats] == [2, 2]
    assert result.simulated
    assert result.provenance.images == {"engine:1": "sha256:ab"}
    assert not list(run.folder.rglob("inputs.json"))
    printed = capsys.readouterr().out.splitlines()
    assert [event.kind for line in printed if (event := parse(line))].count(EventKind.POINT_FINISHED) == 4
    assert printed.count(GPUS_IDLE) == 1
    assert printed.index(GPUS_IDLE) > printed.index("Measuring concurrency 4, repeat 2")


@pytest.mark.parametrize(
    ("component", "backend", "is_measured"),
    [("backend", "UCX", False), ("backend", "LIBFABRIC", True), ("mocker", "UCX", True)],
)
def test_a_real_run_without_proof_of_efa_ends_after_the_warm_up(run, cluster, capsys, component, backend, is_measured):
    cluster.component, cluster.lines = component, [f"NIXL INFO Backend {backend} was instantiated"]

    result = run(efa_traffic={"worker": ["kv"]}, concurrency=[2], warmup={})

    assert measured(cluster) == ["warmup-1", *["c2-r1"] * is_measured]
    assert (result.valid, "`Backend UCX was instantiated`" in " ".join(result.problems)) == (
        is_measured,
        not is_measured,
    )
    assert GPUS_IDLE in capsys.readouterr().out


def test_a_point_has_its_pods_telemetry_also_when_it_is_kept_and_stays_valid_without_it(run, cluster, monkeypatch):
    monkeypatch.setattr(points, "Poller", partial(points.Poller, interval_seconds=0.02))

    def replay(flags):
        monkeypatch.setattr(exports, "START_NS", time.time_ns())
        asked = len(seen)
        wait_for(lambda: len(seen) > asked + 2)
        return cluster.record(flags)

    with metrics_server(VLLM) as (url, seen), metrics_server("", 500) as (failing, _):
        for pod, address in zip(cluster.pods[1:], (url, failing), strict=True):
            pod["status"]["podIP"] = "127.0.0.1"
            pod["spec"]["containers"][0]["ports"] = [{"name": "system", "containerPort": urlsplit(address).port}]
        cluster.replay = replay
        (first,) = run(concurrency=2).points
    (kept,) = run(concurrency=2).points
    (run.folder / kept.folder / "telemetry.jsonl").write_text("damaged")
    without = run(concurrency=2)

    assert [(each.name, each.waiting.max) for each in first.server.workers] == [
        (cluster.pods[1]["metadata"]["name"], 5)
    ]
    assert (kept.reused, kept.server) == (True, first.server)
    assert (without.valid, without.points[0].reused, without.points[0].server) == (True, True, None)
    assert any("telemetry.jsonl cannot be read" in note for note in without.notes)


def test_literal_prompts_are_new_in_each_point_of_each_run_even_if_the_engines_cache_is_off(run, cluster):
    sent = []

    def replay(flags):
        if "input-file" in flags:
            rows = Path(flags["input-file"]).read_text().splitlines()
            sent.extend({json.loads(row)["messages"][0]["content"] for row in rows})
        return cluster.record(flags)

    cluster.component, cluster.replay = "backend", replay
    first = run(concurrency=[1, 2], workload={"kind": "sharegpt"}, warmup={})

    assert [point.cold_start for point in first.points] == ["freshPrompts"] * 2
    assert measured(cluster) == ["warmup-1", "c1-r1", "c2-r1"]
    assert not first.simulated

    run(concurrency=3, workload={"kind": "sharegpt"})
    uncached = run(concurrency=4, workload={"kind": "sharegpt"}, endpoint={"prefixCaching": False})

    assert len(sent) == len({prompt[:8] for prompt in sent}) == 4
    assert "Hello" not in sent
    assert uncached.points[0].cold_start == "noPrefixCache"


def test_a_concurrency_that_the_workload_cannot_reach_is_not_measured(run, cluster):
    assert run(concurrency=[2, 64], workload={"kind": "trace"}).points == []
    assert "is 64, but the workload can have only 10 requests in flight" in run.error


def test_adding_a_point_runs_only_it_and_a_new_deployment_measures_afresh(run, cluster):
    run(concurrency=2)
    added = run(concurrency=[1, 2], slo={"ttftMsP50": 15})

    assert measured(cluster) == ["c1-r1"]
    assert [(point.reused, point.slo_met) for point in added.points] == [(False, True), (True, False)]
    assert all(point.diagnosis for point in added.points)
    assert (run.folder / "points/c2-r1/profile_export.jsonl").exists()

    for change in ({"deployment": "second"}, {"deployment": "second", "rerun": "again"}):
        run(concurrency=2, **change)
        assert measured(cluster) == ["c2-r1"]


@pytest.mark.parametrize("workload", [FIXED, {"kind": "trace"}, {"kind": "sharegpt"}])
def test_a_trial_on_kept_workers_measures_again_with_other_prompts(run, cluster, workload):
    seeds = []
    for rerun in ("afresh-1", "afresh-2"):
        (point,) = run(concurrency=2, workload=workload, rerun=rerun).points
        (flags,) = cluster.runs
        assert (point.reused, point.cold_start) == (False, "freshPrompts")
        seeds.append(flags["random-seed"])

    assert seeds[0] != seeds[1]


def test_a_broken_point_ends_the_run_and_loses_no_finished_one(run, cluster):
    cluster.replay = lambda flags: cluster.record(flags, tokens=None if flags["concurrency"] == "2" else 100)
    broken = run(concurrency=[1, 2])

    assert [point.valid for point in broken.points] == [True, False]
    assert "10 planned, 0 complete, 0 too long, 0 failed, 10 cut short" in run.error

    cluster.replay = cluster.record
    assert run(concurrency=[1, 2], deployment="second").valid
    assert measured(cluster) == ["c2-r1"]

    run(concurrency=1, deployment="third")
    assert measured(cluster) == ["c1-r1"]


@pytest.mark.parametrize("hangs", [True, False], ids=["during the point", "as it ends"])
def test_a_restart_voids_a_point_whose_records_look_perfect(run, cluster, capsys, hangs):
    def replay(flags):
        cluster.record(flags)
        cluster.pods[1]["status"]["containerStatuses"][0] |= {
            "restartCount": 1,
            "lastState": {"terminated": {"reason": "OOMKilled", "exitCode": 137}},
        }
        cluster.closing.wait(60 * hangs)
        return 0

    cluster.replay = replay
    result = run(concurrency=[1, 2] if hangs else 1)

    assert f"{cluster.pods[1]['metadata']['name']} restarted (OOMKilled, exit code 137)" in run.error
    assert [(point.valid, point.output_tokens_per_second) for point in result.points] == [(False, None)]
    assert (run.folder / "points/c1-r1/profile_export.jsonl").exists()
    assert measured(cluster) == ["c1-r1"]
    assert GPUS_IDLE in capsys.readouterr().out


def give_readiness_probes(cluster):
    for pod in cluster.pods:
        pod["status"]["podIP"] = "127.0.0.1"
        pod["spec"]["containers"][0] |= {
            "ports": [{"name": "system", "containerPort": cluster.server_port}],
            "readinessProbe": {"httpGet": {"path": f"/ready/{pod['metadata']['name']}", "port": "system"}},
        }


def test_pods_that_answer_are_released_without_waiting_for_a_late_report(run, cluster, monkeypatch):
    monkeypatch.setattr(WatchedServer, "restart_lag_seconds", 3600)
    give_readiness_probes(cluster)

    assert run(concurrency=1).valid


def test_a_worker_that_the_next_point_crashes_at_once_leaves_the_finished_point_valid(run, cluster, monkeypatch):
    def replay(flags):
        cluster.pods[1]["status"]["containerStatuses"][0]["restartCount"] = int(flags["concurrency"] == "2")
        return cluster.record(flags)

    monkeypatch.setattr(WatchedServer, "restart_lag_seconds", 3600)
    give_readiness_probes(cluster)
    cluster.replay = replay

    assert [point.valid for point in run(concurrency=[1, 2]).points] == [True, False]


@pytest.mark.parametrize("has_probe", [True, False])
def test_a_worker_that_died_and_is_reported_late_voids_the_point(run, cluster, monkeypatch, has_probe):
    monkeypatch.setattr(WatchedServer, "restart_lag_seconds", 10)
    give_readiness_probes(cluster)
    worker, is_alive = cluster.pods[1], WatchedServer.is_alive
    if has_probe:
        cluster.dead.add(f"/ready/{worker['metadata']['name']}")
    else:
        del worker["spec"]["containers"][0]["readinessProbe"]

    def report_late(server):
        alive = is_alive(server)
        worker["status"]["containerStatuses"][0]["restartCount"] = 0 if alive else 1
        return alive

    monkeypatch.setattr(WatchedServer, "is_alive", report_late)

    assert not run(concurrency=1).points[0].valid
    assert "restarted" in run.error


@pytest.mark.parametrize("fails", [False, True])
def test_probes_end_before_the_first_point_even_if_they_overlap_the_warm_up(run, cluster, monkeypatch, fails):
    def probe(job, writer):
        writer.log("Probed")
        if fails:
            raise RunError("A probe failed.")

    def take_when_prepared(prepared, folder, take=PreparedRuns.take):
        while not (taken := take(prepared, folder)):
            time.sleep(0.01)
        return taken

    monkeypatch.setattr(PreparedRuns, "take", take_when_prepared)
    monkeypatch.setattr(points, "probe_server", probe)
    lines, expected = [], ["Warming up", "Probed", "Measuring concurrency 1, repeat 1"]

    run(probes=["chat"], log=lines.append, concurrency=1, warmup={})

    assert [line for line in lines if line in expected] == expected[: 2 if fails else 3]
    assert run.error == ("A probe failed." if fails else None)


@pytest.mark.parametrize(("cpus", "beside_a_point", "in_a_gap"), [(1, "", "b"), (2, "", "bc"), (8, "b", "bc")])
def test_two_runs_are_prepared_at_once_but_on_few_cpus_none_beside_a_point(monkeypatch, cpus, beside_a_point, in_a_gap):
    runs, running = {}, set()

    def new_run(command, name, *_):
        signals = {"pause": partial(running.discard, name), "resume": partial(running.add, name), "discard": print}
        return runs.setdefault(name, SimpleNamespace(command=command, prepared=False, exit_code=None, **signals))

    def preparing(*, measuring):
        prepared.advance(measuring=measuring, used_bytes=0)
        return "".join(sorted(name for name in running if not runs[name].prepared))

    monkeypatch.setattr(aiperf_run, "AiperfRun", new_run)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cpus), raising=False)
    prepared = PreparedRuns(job_input(cpus=8).benchmark, "python")
    prepared.expect(dict.fromkeys("abcd", SimpleNamespace(memory_bytes=1)))

    assert preparing(measuring=False) == "ab"[:cpus]
    runs["a"].prepared = True
    assert prepared.take("a")
    assert (preparing(measuring=True), preparing(measuring=False)) == (beside_a_point, in_a_gap)
    prepared.close()


def test_a_point_that_has_lost_too_many_requests_is_not_sat_out(run, cluster, monkeypatch):
    monkeypatch.setattr(points, "_PROGRESS_SECONDS", 0.1)
    cluster.replay = lambda flags: cluster.record(flags, error={"code": 500}) + cluster.closing.wait(60)

    assert run().points[0].requests.failed == 10
    assert "was stopped, because 10 requests had failed" in run.error


def test_an_api_outage_is_ridden_out_and_pods_may_vanish_once_the_gpus_are_idle(run, cluster):
    def replay(flags):
        cluster.failing_lists = 5
        return cluster.record(flags)

    cluster.replay = replay

    assert run(log=lambda line: line == GPUS_IDLE and cluster.pods.clear()).valid
    assert (cluster.failing_lists, cluster.pods) == (0, [])


def test_an_aiperf_that_never_exits_voids_its_point(run, cluster, monkeypatch):
    monkeypatch.setattr(points, "_EXPORT_SECONDS", 0.2)
    cluster.replay = lambda flags: cluster.record(flags) or "hang"

    assert not run(concurrency=1).valid
    assert "AIPerf hung" in run.error


@pytest.mark.parametrize(("rows", "tokens", "valid"), [(10, 100, True), (9, 100, False), (10, 50, False)])
def test_a_crash_as_aiperf_exits_leaves_the_verdict_to_the_records(run, cluster, rows, tokens, valid):
    def replay(flags):
        cluster.record(flags | {"request-count": rows}, tokens=tokens)
        Path(flags["artifact-dir"], "profile_export_aiperf.json").unlink()
        return "crash"

    cluster.replay = replay

    assert run(concurrency=1).valid == valid


def test_aiperf_failing_is_named(run, cluster):
    assert run(endpoint={"tokenizer": "absent"}).points == []
    assert "Tokenizer 'absent' is not present" in run.error

    cluster.replay = lambda flags: 3
    assert not run().points[0].valid
    assert "AIPerf exited with code 3" in run.error


@pytest.mark.parametrize(("ceiling", "expected"), [(45, 4), (5, None)])
def test_a_search_finds_the_best_concurrency_or_says_that_none_meets_the_slo(run, cluster, ceiling, expected):
    def replay(flags):
        tokens = 100 * int(flags["concurrency"])
        return cluster.record(flags, tokens=tokens, asked=tokens)

    cluster.replay = replay
    result = run(search={"min": 1, "max": 8}, slo={"ttftMsP50": ceiling})

    assert result.valid
    assert result.search.best_concurrency == expected
    assert measured(cluster) == [f"c{concurrency}-r1" for concurrency in result.search.tried]
    assert len(list((run.folder / "points").iterdir())) == len(result.points) <= 4


def test_each_workload_gets_the_flags_that_make_it_sound():
    def flags(workload, concurrency=4):
        return " ".join(point_command(job_input(workload=workload), concurrency).arguments)

    assert "--num-dataset-entries 10 --extra-inputs ignore_eos:true" in flags(FIXED)
    assert "mooncake_trace --extra-inputs ignore_eos:true" in flags({"kind": "trace"})
    assert "mooncake_trace --benchmark-duration 900 --benchmark-grace-period 610" in flags(
        {"kind": "sharegpt", "timeCapSeconds": 900}
    )
    assert "ignore_eos" not in flags({"kind": "sharegpt"})
    assert int(point_command(job_input(), 512).env["AIPERF_HTTP_CONNECTION_LIMIT"]) > 512


def test_the_warm_up_is_shortened_to_fit_the_context():
    assert "--isl 3632 --isl-stddev 0 --osl 400" in " ".join(warmup_command(job_input(warmup={})).arguments)


def test_a_restart_during_the_questions_leaves_no_score_even_if_it_is_reported_late(run, cluster, monkeypatch):
    run(concurrency=1)
    monkeypatch.setattr(WatchedServer, "restart_lag_seconds", 10)

    def report_late(server):
        cluster.pods[1]["status"]["containerStatuses"][0]["restartCount"] = 1
        return False

    monkeypatch.setattr(WatchedServer, "is_alive", report_late)
    result = run(concurrency=1, accuracy={})

    assert ([point.reused for point in result.points], result.accuracy) == ([True], None)
    assert "restarted" in run.error


def test_a_low_score_makes_the_run_invalid_and_keeps_its_points_and_its_search(run, cluster):
    cluster.component, cluster.reply = "backend", lambda: "#### 41"

    result = run(accuracy={"min": 0.5}, search={"min": 1, "max": 1}, slo={"ttftMsP50": 99})

    assert [problem[:20] for problem in result.problems] == ["The accuracy is 0.0%"]
    assert [point.valid for point in result.points] == [True]
    assert result.search.best_concurrency == 1


def test_a_failed_probe_ends_the_run_before_any_point_unless_it_only_warns(run, cluster, capsys):
    cluster.component = "backend"  # Not a mock worker, and with no /v1/responses.

    stopped = run(probes=["responses"])
    assert (stopped.valid, measured(cluster)) == (False, [])
    assert "Request: POST /v1/responses" in run.error
    assert "Reply: HTTP 200" in run.error
    assert GPUS_IDLE in capsys.readouterr().out

    warned = run(probes=["responses"], onProbeFailure="warn")
    assert (warned.valid, measured(cluster)) == (True, ["c1-r1"])
    assert [(probe.name, probe.status) for probe in warned.probes] == [("responses", "failed")]
    assert "Warning: Probe responses: failed" in capsys.readouterr().out


@pytest.mark.parametrize("settings", [{"concurrency": 1}, {"search": {"min": 1, "max": 1}, "slo": {"ttftMsP50": 99}}])
def test_probes_and_questions_come_once_around_the_points_and_before_the_gpus_are_released(run, cluster, settings):
    expected = ["Probes:", "Measuring concurrency 1, repeat 1", "Measuring accuracy", GPUS_IDLE, "Accuracy:"]

    for wanted in (expected, [expected[0], *expected[2:]]):  # The second run reuses its point.
        lines = []
        assert run(probes=["chat"], accuracy={}, log=lines.append, **settings).accuracy.correct == 1
        assert [start for line in lines for start in expected if line.startswith(start)] == wanted


def test_a_hook_that_misses_is_named_in_the_log_and_the_result(run, capsys):
    notes = run().notes  # The mock AIPerf has only a controller.

    assert sum("its threads may garble a prompt" in note for note in notes) == 1
    assert capsys.readouterr().out.count(notes[0]) == 1


def test_a_kept_point_is_found_only_for_the_same_server_and_the_same_requests():
    def key(**settings):
        return point_key(job_input(**settings), points.PlannedPoint(4, 2))

    def pods(**frontend):
        usual = job_input().endpoint.pods.model_dump()
        return {"pods": usual | {"groups": [usual["groups"][0], usual["groups"][1] | frontend]}}

    servers = [pods(), pods(replicas=2), pods(specHash="f2"), {"gpus": 4}]
    keys = [*(key(endpoint=each) for each in servers), key(warmup={}), key(workload=FIXED | {"outputTokens": 99})]

    assert len(set(keys)) == len(keys)
    assert key(slo={"ttftMsP50": 1}, maxFailedPercent=5, endpoint={"apiKey": {"value": "sk-another"}}) == keys[0]


def test_a_rate_search_finds_the_highest_rate_within_the_slo(run, cluster):
    cluster.replay = lambda flags: cluster.record(flags | {"concurrency": 1}, ttft=10 * float(flags["request-rate"]))

    result = run(search={"over": "requestRate", "min": 0.5, "max": 1.5, "step": 0.5}, slo={"ttftMsP50": 12})

    assert (result.search.best_request_rate, result.search.tried_rates) == (1, [1, 1.5])
    assert measured(cluster) == ["rate1-r1", "rate1.5-r1"]
    assert [point.reused for point in run(requestRate=[1, 2]).points] == [True, False]
