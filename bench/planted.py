"""Bottlenecks that are planted on mock workers, and the Jobs that measure them. No Pulumi update runs."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import yaml

from bench.commands import DYNORIG
from dynorig.config.load import load_plan
from dynorig.config.plan import Plan
from dynorig.sandbox import launch
from dynorig.sandbox.handle import Sandbox
from dynorig_components.kube.api import Connection, KubeApi
from dynorig_components.kube.volume import Volume
from dynorig_components.manifests.pods import SERVING_LABEL
from dynorig_perf.job.inputs import as_annotations, from_annotations
from dynorig_perf.job.runtime import RUNS

Manifest = dict[str, Any]

_STACK = "l4"
_POINT_SECONDS = 10
_PATIENCE_SECONDS = 180
_COMMON = {
    "hardware.instanceType": "p6-b200.48xlarge",
    "serving.contextLength": 2560,
    # Slow enough that two CPUs carry every token, so that the client is the limit only where that is planted.
    "serving.env": {"DYNORIG_MOCK_SPEEDUP": "0.15"},
    "benchmark.processes": 1,
    "benchmark.warmup.requests": 0,
}
_VLLM_CACHE = "serving.engineConfig.num-gpu-blocks-override"
_VLLM = {
    "serving.workers": 2,
    "serving.router": "round-robin",
    "serving.engineConfig.max-num-seqs": 6,
    "serving.engineConfig.max-num-batched-tokens": 512,
    _VLLM_CACHE: 48,
}
_TRTLLM_BATCH = "serving.engineConfig.max_batch_size"
_TRTLLM = {
    "serving.workers": 3,
    "serving.engine": "trtllm",
    "serving.image": "nvcr.io/nvidia/ai-dynamo/tensorrtllm-runtime:1.5.0",
    "serving.engineConfig.max-num-seqs": None,
    "serving.engineConfig.gpu-memory-utilization": None,
    _TRTLLM_BATCH: 8,
    "serving.engineConfig.max_num_tokens": 1024,
    "serving.engineConfig.enable_chunked_prefill": True,
    "serving.engineConfig.kv_cache_config.max_tokens": 4096,
}
# The sandbox enforces no CPU limit, so this wraps the Job and starves AIPerf during its point. `limit` stops it for
# most of each period, as a CPU limit does. `neighbour` leaves it a small share of one core, beside a busy loop.
_STARVE = """
import os, signal, subprocess, sys, threading, time, psutil
job, ended = subprocess.Popen(sys.argv[2:], stdout=subprocess.PIPE, text=True), threading.Event()
def limit(aiperf):
    while not ended.is_set():
        for number, seconds in ((signal.SIGSTOP, 0.24), (signal.SIGCONT, 0.01)):
            os.killpg(aiperf.pid, number)
            time.sleep(seconds)
def neighbour(aiperf):
    core = {max(os.sched_getaffinity(0))}
    os.setpriority(os.PRIO_PGRP, aiperf.pid, min(19, os.nice(0) + 11))
    for thread in [thread for each in (aiperf, *aiperf.children(recursive=True)) for thread in each.threads()]:
        os.sched_setaffinity(thread.id, core)
    os.sched_setaffinity(0, core)
    while not ended.is_set():
        pass
for line in job.stdout:
    print(line, end="")
    if "Measuring" in line:
        threading.Thread(target=globals()[sys.argv[1]], args=psutil.Process(job.pid).children(), daemon=True).start()
    elif "no longer needed" in line:
        ended.set()
sys.exit(job.wait())
"""


@dataclass(frozen=True)
class Deployment:
    sets: dict[str, Any]
    slow_worker_speedup: float | None = None
    """The speed of the first worker to start."""

    @property
    def overrides(self) -> list[str]:
        return [f"{key}={json.dumps(value)}" for key, value in (_COMMON | self.sets).items()]

    def plan(self, folder: Path) -> Plan:
        return load_plan(_STACK, sets=self.overrides, cwd=folder)


@dataclass(frozen=True)
class Case:
    name: str
    deployment: Deployment
    concurrency: int
    input_tokens: int
    output_tokens: int
    cause: str | None = None
    """What was planted."""
    starved_by: str | None = None
    follows: tuple[str, str] | None = None
    """The case whose advice this one follows, and the key that it raises."""


_SMALL, _LARGE = Deployment(_VLLM), Deployment(_TRTLLM)
_MORE_CACHE, _MORE_SLOTS = Deployment(_VLLM | {_VLLM_CACHE: 4096}), Deployment(_TRTLLM | {_TRTLLM_BATCH: 16})
CASES = [
    Case("vllm-batch", _SMALL, 20, 32, 48, "batchLimit"),
    Case("vllm-cache", _SMALL, 10, 700, 96, "kvCache"),
    Case("vllm-client", _SMALL, 10, 32, 8, "client", starved_by="limit"),
    Case("vllm-idle", _SMALL, 2, 64, 32, "spareCapacity"),
    Case("vllm-more-cache", _MORE_CACHE, 10, 700, 96, follows=("vllm-cache", _VLLM_CACHE)),
    Case("vllm-prefill", _MORE_CACHE, 8, 2000, 4, "prefill"),
    Case("vllm-slow-worker", Deployment(_VLLM, 0.04), 10, 32, 24, "imbalance"),
    Case("trtllm-batch", _LARGE, 42, 32, 64, "batchLimit"),
    Case("trtllm-cache", _LARGE, 21, 800, 128, "kvCache"),
    Case("trtllm-client", _LARGE, 20, 32, 8, "client", starved_by="neighbour"),
    Case("trtllm-idle", _LARGE, 6, 64, 32, "spareCapacity"),
    Case("trtllm-prefill", _LARGE, 15, 1200, 2, "prefill"),
    Case("trtllm-more-slots", _MORE_SLOTS, 42, 32, 64, follows=("trtllm-batch", _TRTLLM_BATCH)),
    Case("trtllm-slow-worker", Deployment(_TRTLLM, 0.03), 18, 32, 24, "imbalance"),
]


def measure(cases: Sequence[Case], folder: Path) -> Iterator[tuple[Case, Path]]:
    """Each case with the folder of its result. Neighbours share their deployment."""
    hardware = _SMALL.plan(folder).hardware
    with launch.start(folder / "sandbox", hardware=hardware, progress=lambda _: None) as sandbox:
        cluster = _Cluster(sandbox)
        for index, (deployment, sharing) in enumerate(groupby(cases, lambda case: case.deployment)):
            objects = _render(deployment, folder)
            if not index:
                cluster.prepare(objects)
            template = cluster.serve(objects, deployment)
            for case in sharing:
                cluster.run(template, case, folder / case.name)
                yield case, folder / case.name


class _Cluster:
    def __init__(self, sandbox: Sandbox) -> None:
        namespace = f"dynorig-{_STACK}"
        self._command = [str(sandbox.kubectl_bin / "kubectl"), f"--kubeconfig={sandbox.kubeconfig}", "-n", namespace]
        self._api = KubeApi(Connection(namespace=namespace, kubeconfig=str(sandbox.kubeconfig)))
        self._volume = Volume(self._api, "volume-access")

    def prepare(self, objects: list[Manifest]) -> None:
        self._apply(*(each for each in objects if each["kind"] not in ("Job", "DynamoGraphDeployment")))
        self._complete(_named(objects, "Job", "model-download"))

    def serve(self, objects: list[Manifest], deployment: Deployment) -> Manifest:
        """Replaces the deployment, and returns its benchmark Job, which waits for the workers."""
        (graph,) = [each for each in objects if each["kind"] == "DynamoGraphDeployment"]
        if speedup := deployment.slow_worker_speedup:
            command = graph["spec"]["components"][-1]["podTemplate"]["spec"]["containers"][0]["command"]
            command[2] = f"mkdir /model-cache/slow-{speedup} && export DYNORIG_MOCK_SPEEDUP={speedup}; {command[2]}"
        self._kubectl("delete", "dynamographdeployments", "--all")
        _wait_until(lambda: not self._api.list("pods", labelSelector=SERVING_LABEL), "The last deployment")
        self._apply(*(each for each in objects if each["kind"] == "ConfigMap"), graph)
        return _named(objects, "Job", "bench")

    def run(self, template: Manifest, case: Case, out: Path) -> None:
        job = deepcopy(template)
        job["metadata"]["name"] = case.name
        (container,) = job["spec"]["template"]["spec"]["containers"]
        metadata = job["spec"]["template"]["metadata"]
        order = from_annotations(metadata["annotations"])
        order["benchmark"] |= {"concurrency": [case.concurrency], "rerun": case.name}
        order["benchmark"]["workload"] |= {
            "inputTokens": case.input_tokens,
            "outputTokens": case.output_tokens,
            "requests": 400,
            "timeCapSeconds": _POINT_SECONDS,
        }
        metadata["annotations"] = as_annotations(order)
        if case.starved_by:
            container["command"][:0] = ["python3", "-c", _STARVE, case.starved_by]
        self._volume.download(RUNS / self._complete(job), out, exclude=set())

    def _complete(self, job: Manifest) -> str:
        """Returns the Job's uid."""
        name = job["metadata"]["name"]
        self._apply(job)
        counts = {"succeeded", "failed"}  # A Job's first condition appears before its pod is counted.
        _wait_until(lambda: counts & (self._api.get("jobs", name) or {})["status"].keys(), f"The Job {name}")
        ended = self._api.get("jobs", name) or {}
        if not ended["status"].get("succeeded"):
            print(f"{name} failed:\n{self._kubectl('logs', f'job/{name}')}", file=sys.stderr)
        return str(ended["metadata"]["uid"])

    def _apply(self, *objects: Manifest) -> None:
        self._kubectl("apply", "--server-side", "-f", "-", given=yaml.safe_dump_all(objects))

    def _kubectl(self, *words: str, given: str = "") -> str:
        command = [*self._command, *words]
        return subprocess.run(command, input=given, stdout=subprocess.PIPE, text=True, check=True).stdout


def _render(deployment: Deployment, folder: Path) -> list[Manifest]:
    sets = [word for each in deployment.overrides for word in ("--set", each)]
    command = [DYNORIG, "render", _STACK, "--sandbox", *sets]
    rendered = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout
    return list(yaml.load_all(rendered, yaml.CSafeLoader))


def _wait_until(has_ended: Callable[[], object], what: str) -> None:
    give_up = time.monotonic() + _PATIENCE_SECONDS
    while not has_ended():
        if time.monotonic() > give_up:
            raise SystemExit(f"{what} did not end within {_PATIENCE_SECONDS} s.")
        time.sleep(0.3)


def _named(objects: list[Manifest], kind: str, name: str) -> Manifest:
    return next(each for each in objects if (each["kind"], each["metadata"]["name"]) == (kind, name))
