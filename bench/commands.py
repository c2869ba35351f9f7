"""The time and memory of the offline commands."""

import json
import os
import random
import subprocess
import sys
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from bench.agent_log import agent_log
from bench.pair import ROUNDS, Pair
from dynorig.automation.workspace import scratch_stack
from dynorig.config.sandbox_workloads import trace
from dynorig.config.stack_file import read_stack
from dynorig.offline.provider import plugins
from dynorig.tools.installers import pulumi_bin
from dynorig_perf import store
from dynorig_perf.result import Metrics, Phase, Point, Provenance, RequestCounts, Result, Timeline
from dynorig_perf.telemetry.poller import CLIENT
from dynorig_perf.telemetry.samples import Series, Signal, Source, Telemetry, TimedSample, write_telemetry

ROOT = Path(__file__).parent.parent
DYNORIG = str(Path(sys.executable).with_name("dynorig"))
_ROWS = 3541
_START_SECONDS = 10**9
_WORKERS = 8
# A child's peak memory starts at its parent's size, so this small process stands between.
_STOPWATCH = """
import os, resource, sys, time
began = time.perf_counter()
code = os.spawnv(os.P_WAIT, sys.argv[1], sys.argv[1:])
print(code, time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
_DIAGNOSE = """
import sys
from pathlib import Path
from dynorig_perf import export, verdict
from dynorig_perf.telemetry import diagnosis, samples, summary

folder, workers = Path(sys.argv[1]), int(sys.argv[2])
telemetry, records = samples.read_telemetry(folder), export.find_records(folder)
point = summary.with_telemetry(verdict.judge(folder, gpus=workers), telemetry, workers)
requests = list(export.read_requests(records, export.read_summary(records)))
found = diagnosis.diagnose(point, requests, telemetry, samples.ServerSettings())
assert point.gpu_watts and len(point.server.workers) == workers, point
assert found.evidence.startswith("No single limit"), found  # So every rule has run.
"""
_SMALLEST_PROGRAM = """
import dynorig.clusters.eks.resources, dynorig.program, pulumi_aws, pulumi_kubernetes
from dynorig.clusters.eks.steps import start_clock
from dynorig_components.steps import Step

# The SDKs load a module on its first use. These are the others that the b200 stack uses.
pulumi_aws.efs.FileSystem, pulumi_aws.iam.Role, pulumi_aws.scheduler.Schedule, pulumi_aws.servicequotas.ServiceQuota
k8s = pulumi_kubernetes
k8s.apiextensions.CustomResource, k8s.apps.v1.Deployment, k8s.batch.v1.Job, k8s.helm.v3.Release, k8s.rbac.v1.Role

pulumi_aws.ec2.Vpc("vpc", cidr_block="10.0.0.0/16")
pulumi_kubernetes.core.v1.Namespace("namespace")
Step("step", start_clock, {}, key="")
"""


class Command(NamedTuple):
    words: Sequence[str]
    cwd: Path | str = ROOT
    env: Mapping[str, str] = {}


class Usage(NamedTuple):
    seconds: list[float]
    megabytes: list[float]


def check_start(_: Path) -> list[Pair]:
    imports = "from pydantic import BaseModel; import typer, yaml, rich.console"
    ours, bare = _in_turn(Command([DYNORIG, "check", "b200"]), Command([sys.executable, "-c", imports]))
    return [Pair("`dynorig check b200`", ours.seconds, "importing its libraries", bare.seconds, 1.7)]


def preview(folder: Path) -> list[Pair]:
    commands = []
    for name in ("ours", "smallest"):
        stack = scratch_stack(folder / name, read_stack("b200", ROOT), root=ROOT, path=[plugins(folder / "plugins")])
        words = [str(pulumi_bin(print) / "pulumi"), "preview", "-s", "b200", "--non-interactive"]
        commands.append(Command(words, stack.workspace.work_dir, stack.workspace.env_vars))
    Path(commands[1].cwd, "__main__.py").write_text(_SMALLEST_PROGRAM)
    ours, smallest = _in_turn(*commands)
    return [Pair("`pulumi preview -s b200`", ours.seconds, "one resource per provider", smallest.seconds, 1.3)]


def scale(folder: Path) -> list[Pair]:
    checks, analyses = [], []
    for rows in (10 * _ROWS, _ROWS):
        file = folder / f"trace-{rows}.jsonl"
        file.write_bytes(trace(rows, "real"))
        sets = [f"benchmark.workload.source={file}", "deadline=24h", "benchmark.timeoutMinutes=1200"]
        checks.append(Command([DYNORIG, "check", "b200", *(word for each in sets for word in ("--set", each))]))
        analyses.append(Command([DYNORIG, "analyze", str(_export(folder / f"export-{rows}", rows)), "--gpus", "8"]))
    pairs = []
    for name, commands in (("check", checks), ("analyze", analyses)):
        large, small = _in_turn(*commands)
        pairs += _tenfold(f"`{name}` on 35,410 rows", large, "3,541 rows", small)
    return pairs + _scale_telemetry(folder)


def _scale_telemetry(folder: Path) -> list[Pair]:
    """Both points have the same few requests, so that only the samples grow."""
    commands = []
    for minutes in (60, 6):
        point = _export(folder / f"point-{minutes}", 290, slowdown=minutes * 60 // 36)  # 290 rows take 36 s.
        write_telemetry(_telemetry(minutes * 60), point)
        commands.append(Command([sys.executable, "-c", _DIAGNOSE, str(point), str(_WORKERS)]))
    long, short = _in_turn(*commands)
    return _tenfold("Summary and diagnosis of an hour's telemetry", long, "6 minutes'", short)


def import_log(folder: Path) -> list[Pair]:
    usages = []
    for requests in (10_000, 1_000):
        log = folder / f"{requests}.jsonl"
        with log.open("w") as file:
            file.writelines(json.dumps(row) + "\n" for row, _ in agent_log(requests))
        seconds, megabytes = _run(Command([DYNORIG, "import", str(log), "-o", f"{log}.trace"]))
        usages.append(Usage([seconds], [megabytes]))
    return _tenfold("`import` of 10,000 requests", usages[0], "1,000 requests", usages[1])


def report(folder: Path) -> list[Pair]:
    commands = []
    for count in (500, 50):
        for number in range(count):
            store.save(_result(number), folder / str(count) / str(number))
        commands.append(Command([DYNORIG, "report", str(folder / str(count)), "-o", str(folder / f"{count}.html")]))
    many, few = _in_turn(*commands)
    return _tenfold("`report` of 500 results to HTML", many, "50 results", few)


def _tenfold(measure: str, large: Usage, against: str, small: Usage) -> list[Pair]:
    return [
        Pair(measure, large.seconds, against, small.seconds, 11),
        Pair("its peak memory", large.megabytes, against, small.megabytes, 2, "MB"),
    ]


def _result(number: int) -> Result:
    """A priced sweep of three points, with a timeline and an override of its own."""
    counts = RequestCounts(planned=240, complete=240, too_long=0, failed=0, cut_short=0)
    points = [
        Point.model_validate(
            dict.fromkeys(Metrics.model_fields, load + number)
            | {"concurrency": load, "valid": True, "requests": counts}
        )
        for load in (8, 16, 32)
    ]
    began = datetime(2026, 1, 1, tzinfo=UTC)
    phases = [Phase(name=name, started_at=began, seconds=60, gpu_held=True) for name in ("start", "warm-up", "replay")]
    return Result(
        stack="b200",
        run_id=str(number),
        simulated=True,
        valid=True,
        points=points,
        timeline=Timeline(phases=phases),
        provenance=Provenance(gpus=8, overrides={"serving.workers": number}),
    )


def _export(folder: Path, rows: int, slowdown: int = 1) -> Path:
    """Records of AIPerf's shape and size, for answers of 400 tokens. `slowdown` stretches every time."""
    folder.mkdir()
    values = {
        "request_latency": 7000.0 * slowdown,
        "time_to_first_token": 3000.0 * slowdown,
        "inter_token_latency": 10.0 * slowdown,
        "output_token_throughput_per_user": 100.0 / slowdown,
        "input_sequence_length": 64000,
        "output_sequence_length": 400,
        "inter_chunk_latency": [10.012345 * slowdown] * 399,
    }
    metrics = {name: {"value": value, "unit": "ms"} for name, value in values.items()}
    with (folder / "profile_export.jsonl").open("w") as file:
        for row in range(rows):
            start = _START_SECONDS * 10**9 + row * 10**8 * slowdown
            times = {"request_start_ns": start, "request_end_ns": start + 7 * 10**9 * slowdown}
            metadata = {"session_num": row, "benchmark_phase": "profiling", **times}
            print(json.dumps({"metadata": metadata, "metrics": metrics}), file=file)
    summary = {
        "input_config": {"phases": [{"name": "profiling", "requests": rows, "concurrency": 70}]},
        "request_count": {"avg": rows},
    }
    (folder / "profile_export_aiperf.json").write_text(json.dumps(summary))
    return folder


def _telemetry(seconds: int) -> Telemetry:
    """A sample each second of Dynamo's frontend, the client, and one-GPU vLLM workers that are evenly loaded."""
    draw = random.Random(0).uniform

    def series(source: Source, gauges: Mapping[Signal, float], counters: Sequence[Signal] = ()) -> Series:
        samples = []
        for second in range(seconds):
            values: dict[str, float] = {name: level * draw(0.9, 1.1) for name, level in gauges.items()}
            values |= {name: 1000 * (second + draw(0, 1)) for name in counters}
            samples.append(TimedSample(_START_SECONDS + second, values))
        return Series(source, samples)

    frontend = {Signal.IN_FLIGHT: 64, Signal.BEFORE_FIRST_TOKEN: 27, Signal.BATCH_LIMIT: 32, Signal.KV_BLOCKS: 90_000}
    client = {Signal.CPU_CORES: 2, Signal.CPU_BUSIEST: 0.3, Signal.CPU_WAITING: 0.01}
    worker = {Signal.IN_FLIGHT: 8, Signal.RUNNING: 8, Signal.WAITING: 0, Signal.KV_USAGE: 0.8, Signal.PREEMPTIONS: 0}
    counters = [Signal.REQUESTS, Signal.REQUEST_SECONDS, Signal.PREFIX_HITS, Signal.PREFIX_QUERIES]
    router = {Signal.DECODE_BLOCKS: 50_000, Signal.PREFILL_TOKENS: 200_000}
    gpu = {Signal.WATTS: 700, Signal.UTILIZATION: 0.9, Signal.MEMORY_MIB: 170_000}
    gpu |= {Signal.THROTTLED: 0, Signal.POWER_CAPPED: 0}
    found = [series(Source("frontend", "frontend"), frontend, [Signal.OUTPUT_TOKENS]), series(CLIENT, client)]
    for name in map(str, range(_WORKERS)):
        found.append(series(Source(name, "aggregated", "vllm"), worker, counters))
        found += [series(Source(name, "router"), router), series(Source(name, "gpu"), gpu)]
    return Telemetry(found)


def _in_turn(*commands: Command) -> list[Usage]:
    """A first round fills the caches and is not counted."""
    usages = [Usage([], []) for _ in commands]
    for round_ in range(ROUNDS + 1):
        for command, usage in zip(commands, usages, strict=True):
            seconds, megabytes = _run(command)
            if round_:
                usage.seconds.append(seconds)
                usage.megabytes.append(megabytes)
    return usages


def _run(command: Command) -> tuple[float, float]:
    done = subprocess.run(
        [sys.executable, "-S", "-c", _STOPWATCH, *command.words],
        cwd=command.cwd,
        env={**os.environ, **command.env},
        capture_output=True,
        text=True,
        check=True,
    )
    code, seconds, kilobytes = done.stdout.split()[-3:]
    if code != "0":
        raise SystemExit(f"{' '.join(command.words)} failed:\n{done.stdout}{done.stderr}")
    return float(seconds), int(kilobytes) / 1024
