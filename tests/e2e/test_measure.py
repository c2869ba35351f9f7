"""`dynorig measure` with the real AIPerf, against a mock server whose timing is known."""

import json
import shlex
import signal

import psutil
import pytest

from tests.certificates import private_tls
from tests.e2e.harness import Project, eventually, leaks
from tests.perf.test_conversations import AGENT
from tests.perf.test_energy import scripted_nvidia_smi
from tests.perf.test_workloads import lines
from tests.timed_server import TimedServer

KEY = "sk-" + "Marker" * 4
UNNAMED = "sk-" + "Unnamed" * 4


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    project.env |= {"HF_HUB_OFFLINE": "1", "OPENAI_API_KEY": UNNAMED}
    return project


def command(server, options="", **benchmark):
    settings = json.dumps({"warmup": {"requests": 0}} | benchmark)
    return f"dynorig measure {server.url}/v1 {options} --set benchmark={shlex.quote(settings)}"


def measured(project, server, **benchmark):
    """The one point, and the requests that AIPerf sent for it."""
    project.sh(command(server, **benchmark))
    (result,) = project.results("model")
    (point,) = result["points"]
    return point, server.requests[-point["requests"]["planned"] :]


def test_from_a_wheel_in_an_empty_folder_it_counts_goodput_hides_the_key_and_keeps_a_point_on_ctrl_c(project):
    project.leave_the_clone()
    settings = {"concurrency": [8, 1], "goodput": {"ttftMs": 1500}, "workload": {"requests": 12, "outputTokens": 100}}

    with TimedServer(slots=4, api_key=KEY) as server:
        run = project.start(command(server, "--gpus 2 --hourly-usd 3.6 --api-key-env MINE", **settings), MINE=KEY)
        run.until("Point at concurrency 8")
        run.until("Measuring concurrency 1")
        listed = [process.info["cmdline"] for process in psutil.process_iter(["cmdline"])]
        run.process.send_signal(signal.SIGINT)
        output = run.ends(130)

    (result,) = project.results("model")
    stopped, point = result["points"]
    assert (result["valid"], stopped["valid"], point["valid"]) == (False, False, True)
    # A request holds its slot for 2.08 s, so only the first four get their first token in time.
    assert point["goodputRequestsPerSecond"] * point["durationSeconds"] == pytest.approx(4)
    assert point["outputTokens"] == 1200
    assert 100 < point["outputTokensPerSecond"] == 2 * point["outputTokensPerSecondPerGpu"] < 4 * 100 / 2.08
    assert point["usdPerMillionOutputTokens"] == pytest.approx(1000 / point["outputTokensPerSecond"])
    assert "cannot see restarts or other traffic" in result["notes"][0]
    assert leaks(KEY, output + str(listed), project.folder, project.home) == []
    assert eventually(lambda: not project.processes(), 10), project.processes()


def test_a_gateway_is_measured_and_its_query_is_in_no_file(project, tmp_path_factory):
    authority, tls = private_tls(tmp_path_factory.mktemp("tls"))
    query, seen = "?api-version=1&code=MarkerMarkerMarker%2FSigned%3D", []

    def refuse_one(handler):
        if handler.headers["User-Agent"].startswith("aiperf"):
            seen.append(handler.path)
            if len(seen) == 2:
                handler._reject(429, f"Too many for MarkerMarkerMarker/Signed= at {handler.path}.")
                return True
        return False

    settings = {"concurrency": 1, "maxFailedPercent": 50, "warmup": {"requests": 0}, "workload": {"requests": 4}}
    gateway = {"api_path": "/v3", "query": query, "api_key": KEY, "api_key_header": "api-key", "tls": tls}
    with TimedServer(intercept=refuse_one, **gateway) as server:
        options = f"--api-key-env MINE --api-key-header api-key --set benchmark={shlex.quote(json.dumps(settings))}"
        run = project.start(
            f"dynorig measure '{server.url}/v3{query}' {options}", MINE=KEY, SSL_CERT_FILE=str(authority)
        )
        output = run.ends(0)

    (result,) = project.results("model")
    assert (result["valid"], result["points"][0]["outputTokens"]) == (True, 3 * 64)
    assert seen == [f"/v3/chat/completions{query}"] * 4
    assert leaks("Too many for [query]", output, project.folder) != []
    assert leaks("MarkerMarkerMarker", output, project.folder, project.home) == []


def test_a_key_that_the_server_quotes_is_in_no_file_after_a_kill_and_follows_no_redirect(project):
    key, seen = "q7/Zx", []

    with TimedServer() as server, TimedServer() as elsewhere:

        def misbehave(handler):
            """Answers dynorig's own trials well. AIPerf gets a refusal, a redirect and an error event in turn."""
            seen.append((handler.headers["api-key"], handler.headers["Authorization"]))
            if handler.headers["User-Agent"] == "dynorig":
                return False
            error = json.dumps({"error": {"message": f"The key {key} has expired"}})
            replies = [
                f"401 Bad key {key}\r\n\r\n{error}",
                f"307 Moved\r\nLocation: {elsewhere.url}/v1/chat/completions\r\n\r\nMoved",
                f"200 OK\r\nContent-Type: text/event-stream\r\n\r\nevent: error\ndata: {error}\n\n",
            ]
            handler.wfile.write(f"HTTP/1.0 {replies[len(seen) % 3]}".encode())
            handler.close_connection = True
            return True

        server.intercept = misbehave
        options = "--api-key-env MINE --api-key-header api-key --out out"
        run = project.start(command(server, options, requestRate=5, workload={"requests": 200}), MINE=key)
        run.until("Measuring")
        records = eventually(lambda: list(project.folder.glob("out/points/*/profile_export.jsonl")), 60)[0]
        assert eventually(lambda: records.read_text().count("\n") >= 3, 60)
        inherited = [child.environ() for child in psutil.Process(run.process.pid).children()]
        run.process.kill()
        output = run.ends(-signal.SIGKILL)

    assert eventually(lambda: not project.processes(), 10), project.processes()
    assert "The key [key] has expired" in records.read_text()
    files = [file for folder in (project.folder / "out", project.home) for file in folder.rglob("*") if file.is_file()]
    assert [file for file in files if key.encode() in file.read_bytes()] == []
    assert key not in output
    assert (set(seen), elsewhere.requests) == ({(key, None)}, [])
    assert inherited
    assert UNNAMED not in str(inherited)


def test_a_server_that_hides_reasoning_and_sends_several_tokens_to_a_chunk_gets_no_user_rate(project):
    class Hiding(TimedServer):
        def answer(self, body):
            return ["" if place < 8 else " measurement" for place, _ in enumerate(super().answer(body))]

    with Hiding(tokens_per_second=200, tokens_per_chunk=4) as server:
        point, _ = measured(project, server, concurrency=2, workload={"requests": 4, "outputTokens": 128})

    assert (point["valid"], point["outputTokens"], point["userTokensPerSecondP50"]) == (True, 512, None)
    assert "starts with tokens that it does not stream" in point["nullMetrics"]["userTokensPerSecondP50"]


def test_a_request_rate_sends_prompts_that_share_a_prefix_to_a_model_whose_name_has_a_comma(project):
    workload = {"requests": 30, "inputTokens": 200, "sharedPrefixTokens": 150, "outputTokens": 4}
    with TimedServer(model="a, ${HOME}/model") as server:
        point, sent = measured(project, server, requestRate=7.5, workload=workload)

    prompts = [request["messages"][0]["content"] for request in sent]
    assert (point["concurrency"], point["requestRate"], point["overloaded"]) == (None, 7.5, False)
    assert (len({prompt[:300] for prompt in prompts}), len(set(prompts))) == (1, 30)
    (warning,) = project.results("model")[0]["provenance"]["warnings"]
    assert "random arrivals will be off by about 18%" in warning


def test_a_trace_in_blocks_of_16_replays_its_conversations_on_its_timestamps(project):
    first = {"input_length": 48, "output_length": 3}
    rows = [first | {"timestamp": 9000 + 4000 * at, "session_id": at, "hash_ids": [1, 2, 3 + at]} for at in range(3)]
    rows += [{"input_length": 10, "output_length": 3, "session_id": at, "delay": 200} for at in range(3)]
    (project.folder / "trace.jsonl").write_text(lines(rows))
    workload = {"kind": "trace", "source": "trace.jsonl", "schedule": "timestamps", "speedup": 2, "timeUnit": "ms"}

    with TimedServer() as server:
        point, sent = measured(project, server, workload=workload)

    assert (point["conversations"], point["requestRate"]) == (3, 1.5)
    assert 3.5 < point["durationSeconds"] < 8
    assert sorted(len(request["messages"]) for request in sent) == [1, 1, 1, 3, 3, 3]
    assert len({request["messages"][0]["content"][:40] for request in sent}) == 1


def test_whole_chats_are_sent_once_each_with_their_system_prompts_and_tools(project):
    short = {"messages": [{"role": "user", "content": "Hello"}]}
    (project.folder / "chats.jsonl").write_text(lines([short, AGENT]))

    with TimedServer() as server:
        workload = {"kind": "sharegpt", "source": "chats.jsonl", "turns": "all", "outputTokens": 3}
        point, sent = measured(project, server, concurrency=2, workload=workload)

    agent = [request for request in sent if "tools" in request]
    assert [request["messages"][1:] for request in agent] == [AGENT["messages"][1:end] for end in (2, 4, 6)]
    assert (point["requests"]["complete"], point["coldStart"]) == (4, "freshPrompts")
    (prefix,) = {request["messages"][0]["content"].removesuffix("Be brief.") for request in agent}
    assert agent[0]["tools"][0]["function"] == {"name": "weather", "description": prefix}


def test_it_records_the_servers_queue_the_clients_cpu_and_the_local_gpus_energy(project, tmp_path):
    project.env["PATH"] = f"{scripted_nvidia_smi(tmp_path / 'gpus', watts=250).partition(':')[0]}:{project.env['PATH']}"
    workload = {"requests": 12, "inputTokens": 16, "outputTokens": 50}

    with TimedServer(slots=2, metrics=True) as server:
        project.sh(command(server, "--local-gpus 0,1", concurrency=6, workload=workload))

    (result,) = project.results("model")
    (point,) = result["points"]
    summary = point["server"]
    assert (summary["engine"], summary["running"]["max"], summary["waiting"]["max"]) == ("vllm", 2, 4)
    assert summary["clientCpuCores"]["mean"] > 0
    assert point["gpuWatts"] == pytest.approx(500)
    assert point["joulesPerOutputToken"] == pytest.approx(500 * point["durationSeconds"] / 600)
    assert (result["provenance"]["gpus"], result["provenance"]["gpuDriver"]) == (2, "580.65.06")
    assert eventually(lambda: not project.processes(), 10), project.processes()
