import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from dynorig_perf.client import NoReplyError
from dynorig_perf.endpoint import Endpoint
from dynorig_perf.job.watched_server import pod_samplers
from dynorig_perf.telemetry.gpus import PodGpus
from tests.infra.graphs.test_as_written import COMMAND, in_worker, pods
from tests.perf.test_energy import scripted_nvidia_smi
from tests.perf.test_job_readiness import member, watched
from tests.perf.test_telemetry import wait_for

IN_A_SHELL = (COMMAND, """command: [/bin/sh, -c, 'exec python3 -m dynamo.vllm "$@"', sh]""")


def worker(graph, *edits):
    return pods(graph.use("beta", *edits))["VllmDecodeWorker"]["containers"][0]


def run_hook(container, path):
    """As the kubelet does, this waits until the hook has closed its streams."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [*container["lifecycle"]["postStart"]["exec"]["command"][:-1], str(port)]
    subprocess.run(command, env={"PATH": path}, capture_output=True, timeout=20, check=True)
    return PodGpus(f"http://127.0.0.1:{port}")


@pytest.mark.slow
@pytest.mark.parametrize("edits", [[], [IN_A_SHELL]], ids=["python", "shell"])
def test_a_workers_hook_ends_at_once_and_leaves_its_gpus_readable(graph, tmp_path, edits):
    path = f"{Path(sys.executable).parent}:{scripted_nvidia_smi(tmp_path / 'gpus')}"
    sampler, found = run_hook(worker(graph, *edits), path), {}

    def has_both():
        with suppress(NoReplyError):
            found.update(sampler())
        return len(found) == 2

    try:
        wait_for(has_both)
    finally:
        os.killpg(psutil.Process(int((tmp_path / "gpus/pid").read_text())).ppid(), signal.SIGKILL)
    assert {source.name: sample.values["watts"] for source, sample in found.items()} == {"GPU-0": 250, "GPU-1": 250}


@pytest.mark.slow
def test_the_hook_succeeds_in_an_image_without_python(graph, tmp_path):
    sampler = run_hook(worker(graph, IN_A_SHELL), str(tmp_path))

    with pytest.raises(NoReplyError):
        sampler()


@pytest.mark.parametrize(
    ("edits", "port"),
    [
        ([], 19400),
        ([in_worker("ports: [{name: one, containerPort: 19400}, {name: two, containerPort: 19401}]")], 19402),
        ([(COMMAND, "command: [python3, -m, dynamo.vllm, --data-parallel-rpc-port=19400]")], 19401),
    ],
)
def test_the_readings_leave_a_port_that_the_pod_names_to_its_owner(graph, edits, port):
    container = worker(graph, *edits)
    pod = member(0)
    pod["status"]["podIP"], pod["spec"]["containers"] = "127.0.0.1", [container]

    samplers = pod_samplers(Endpoint(url="", model="m", tokenizer="m", pods=watched(1, nodes=2)), [pod])

    assert samplers[-1] == PodGpus(f"http://127.0.0.1:{port}")


@pytest.mark.slow
def test_only_a_worker_without_a_hook_of_its_own_gets_one_and_keeps_its_command(graph):
    made = pods(graph.use("beta"))
    own = worker(graph, in_worker("lifecycle: {postStart: {exec: {command: [mine]}}}"))

    assert [name for name, pod in made.items() if "lifecycle" in pod["containers"][0]] == ["VllmDecodeWorker"]
    assert made["VllmDecodeWorker"]["containers"][0]["command"] == ["python3", "-m", "dynamo.vllm"]
    assert own["lifecycle"] == {"postStart": {"exec": {"command": ["mine"]}}}
