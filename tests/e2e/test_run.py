"""`dynorig run` and `ladder` on the sandbox, from nothing back to nothing."""

import contextlib
import json
import re
import socket
import sys

import psutil
import pytest

from dynorig_components.kube.api import Connection, KubeApi
from dynorig_perf.telemetry.samples import read_telemetry
from tests.e2e.harness import ROOT, TOKEN, eventually, leaks


def test_the_demo_from_a_wheel_in_an_empty_folder_measures_b200_and_leaves_only_its_result(project, tmp_path):
    empty, site = tmp_path / "empty", tmp_path / "site"
    empty.mkdir()
    project.sh(f"cd {ROOT} && {sys.executable} -m hatchling build -t wheel -d {tmp_path}")
    project.sh(f"{sys.executable} -m zipfile -e {tmp_path}/*.whl {site}")
    installed = project.sh(f"cd {empty} && python -c 'import dynorig; print(dynorig.__file__)'", PYTHONPATH=str(site))
    assert installed.stdout.startswith(str(site))

    run = project.sh(f"cd {empty} && dynorig run B200 --sandbox", PYTHONPATH=str(site), HF_TOKEN=TOKEN)

    (file,) = empty.glob("results/b200/*/result.json")
    result = json.loads(file.read_text())
    (point,) = result["points"]
    assert (result["valid"], result["simulated"], point["concurrency"]) == (True, True, 192)
    assert point["requests"] == {"planned": 240, "complete": 240, "tooLong": 0, "failed": 0, "cutShort": 0}
    assert point["outputTokensPerSecondPerGpu"] * 8 == point["outputTokensPerSecond"] > 0
    assert set(result["provenance"]["models"]) == {"nvidia/Gemma-4-31B-IT-NVFP4", "google/gemma-4-31B-it-assistant"}
    timeline = result["timeline"]
    assert timeline["gpusReleased"]
    assert timeline["gpuHeldSeconds"] > timeline["workerStartSeconds"] + timeline["replaySeconds"]
    assert (file.parent / point["folder"] / "profile_export.jsonl").exists()
    server = point["server"]
    # As in the published recipe, TensorRT-LLM emits no metrics of its own.
    assert (server["engine"], server["waiting"], len(server["workers"])) == (None, None, 8), server
    assert 0 < server["inFlight"]["max"] <= 192
    assert all(worker["requests"]["max"] for worker in server["workers"])
    assert server["clientCpuCores"]["mean"] > 0
    gpus = read_telemetry(file.parent / point["folder"]).with_role("gpu")
    assert ([gpu.mean("watts") for gpu in gpus], result["provenance"]["gpuDriver"]) == ([100] * 8, "mock")
    assert not list(empty.rglob("inputs.json"))
    logs = [path.name for path in file.parent.glob("logs/*.log") if path.stat().st_size]
    assert len({name.partition(".")[0] for name in logs}) == 9, logs  # Eight workers and the frontend.
    stages = ["Downloading the model", "Starting the workers", "Measuring concurrency", "Removing the model cache"]
    assert re.findall("|".join(stages), run.stderr) == stages
    assert not re.search(r"\d (created|deleted) ", run.stderr)
    assert "simulated" in run.stdout
    assert "240 of 240" in run.stdout
    assert "1,096" not in run.stdout
    assert leaks(TOKEN, run.output, empty, project.home) == []
    assert eventually(lambda: not project.processes(), 10), project.processes()
    project.sh(f"dynorig report {file} -o {tmp_path}/report.html", PYTHONPATH=str(site))


@contextlib.contextmanager
def frozen(ancestor, *commands):
    stopped = []
    for process in psutil.Process(ancestor).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if any(command in " ".join(process.cmdline()) for command in commands):
                process.suspend()
                stopped.append(process)
    try:
        yield
    finally:
        for process in stopped:
            process.resume()


def test_a_ladder_runs_llama_cpp_then_vllm_on_one_cache_and_a_capped_point_is_valid(project):
    sets = "--set benchmark.warmup.requests=0 --set benchmark.workload.timeCapSeconds=5 --set benchmark.concurrency=4"

    ladder = project.start(f"dynorig ladder dgx-spark-q4 dgx-spark --sandbox {sets} -o reports/ladder.md")

    # With the export and the update frozen, only the early release can end the workers.
    ladder.until("no longer needed")
    with frozen(ladder.process.pid, "dynorig_perf.job.benchmark", "--non-interactive up"):
        assert eventually(lambda: "No worker of" in ladder.output, 60), ladder.output
    output = ladder.ends(0)

    results = [*project.results("dgx-spark-q4"), *project.results("dgx-spark")]
    assert [(result["valid"], result["points"][0]["capped"]) for result in results] == [(True, True)] * 2
    assert all(result["simulated"] for result in results)
    servers = [result["points"][0]["server"] for result in results]
    assert [(each["engine"], each["running"]["max"] > 0) for each in servers] == [("llamacpp", True), ("vllm", True)]
    assert output.count("Setting up the model cache") == 1
    assert len(re.findall(r"\d+ of \d+, capped", (project.folder / "reports/ladder.md").read_text())) == 2
    assert not list(project.home.rglob("kubeconfig*"))


def test_the_cpu_stack_measures_a_real_model_and_counts_as_llama_cpp_does(project):
    # At temperature 0, every smoke test has the same answer.
    sets = "--set benchmark.warmup.requests=0 --set serving.engineConfig.temp=0"
    over_two_slots = "--set benchmark.concurrency=8 --set benchmark.workload.requests=8"

    run = project.sh(f"dynorig run cpu --sandbox --keep --out out {sets} {over_two_slots}")

    (kubeconfig,) = project.home.rglob("cpu/kubeconfig")
    api = KubeApi(Connection(namespace="dynorig-cpu", kubeconfig=str(kubeconfig)))

    def predicted():
        counters = api.request("GET", api.path("services", "smollm2-135m-cpu:8000/proxy/metrics")).text
        return float(re.search(r"^llamacpp:tokens_predicted_total (\S+)", counters, re.MULTILINE)[1])

    after_run = predicted()
    assert "hello" in project.sh("dynorig smoke cpu --sandbox").stdout.lower()
    smoke_tests = 2 * (predicted() - after_run)  # The program's and the Job's.
    result = json.loads((project.folder / "out/result.json").read_text())
    assert (result["valid"], result["simulated"], "simulated" in run.output) == (True, False, False)
    assert result["points"][0]["outputTokens"] == pytest.approx(after_run - smoke_tests, rel=0.02)
    diagnosis = result["points"][0]["diagnosis"]
    assert (diagnosis["cause"], diagnosis["advice"]) == ("batchLimit", "Try raising `serving.engineConfig.parallel`.")
    export = json.loads(
        (project.folder / "out" / result["points"][0]["folder"] / "profile_export_aiperf.json").read_text()
    )
    assert export["input_config"]["endpoint"]["connection_reuse"] == "never"

    probed = project.sh("dynorig smoke cpu --sandbox --probe chat --prompt 'Say hello.'").stdout
    assert "hello" in probed.lower()
    assert probed.endswith("Probe chat: passed.\n")

    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    printed = re.search(r"on localhost: (.*) 8000:8000", run.output)[1]
    tunnel = project.start(f"{printed} {port}:8000")
    tunnel.until("Forwarding from")
    project.sh(f"dynorig measure 127.0.0.1:{port} --like cpu --out measured {over_two_slots}")
    tunnel.process.terminate()
    (measured,) = json.loads((project.folder / "measured/result.json").read_text())["points"]
    assert (measured["valid"], measured["requests"]["complete"]) == (True, 8)
    diagnosis = measured["diagnosis"]
    assert (diagnosis["cause"], diagnosis["advice"]) == ("batchLimit", "Try raising `--parallel`.")

    assert not re.search(
        r" (Setting up|Downloading|Checking the images|Preparing|Starting the workers)",
        project.sh("dynorig park cpu --sandbox").stderr,
    )
    assert "no worker is running" in project.sh("dynorig status cpu --sandbox").stdout
    assert len(api.list("persistentvolumeclaims")) == 1
    project.sh("dynorig down cpu --sandbox")
    assert eventually(lambda: not project.processes(), 10), project.processes()
