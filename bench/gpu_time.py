"""How long `dynorig run` holds simulated GPUs, beside the floor: one model load and the requests."""

import json
import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bench.commands import DYNORIG
from bench.pair import ROUNDS, Pair
from bench.pod_record import recording
from dynorig.config.load import load_plan
from dynorig.config.sandbox_layer import HUB
from dynorig.lifecycle.stacks import HELD
from dynorig.sandbox import launch
from dynorig.sandbox.handle import Sandbox
from dynorig.tools.cache import kept_sandboxes

# At a quarter of its speed the mock engine replays the trace in a minute. The warm-up shrinks as much, and so lasts
# as long as it does in the demo.
_SLOW_WORKERS = [
    'serving.env={DYNORIG_MOCK_LOAD_SECONDS: "60", DYNORIG_MOCK_SPEEDUP: "0.25"}',
    "benchmark.warmup={inputTokens: 2000, outputTokens: 100}",
]
_SHAREGPT = f"benchmark.workload={{kind: sharegpt, source: '{HUB}/workloads/sharegpt.json', sha256: null}}"
_FLOOR = "worker start + warm-up + replay"


@dataclass(frozen=True)
class Run:
    held: float
    floor: float
    timeline: float


def one_point(folder: Path) -> list[Pair]:
    with _bench(folder) as bench:
        runs = [bench.run([192]) for _ in range(ROUNDS)]
    held = [run.held for run in runs]
    return [
        Pair("GPU time, one point (simulated)", held, _FLOOR, [run.floor for run in runs], 1.02),
        Pair("`timeline.gpuHeldSeconds`", [run.timeline for run in runs], "Kubernetes' record", held, 1.03),
        Pair("Kubernetes' record", held, "`timeline.gpuHeldSeconds`", [run.timeline for run in runs], 1.03),
    ]


def sweep(folder: Path) -> list[Pair]:
    with _bench(folder) as bench:
        run = bench.run([128, 160, 192, 224])
    return [Pair("GPU time, four points (simulated)", [run.held], _FLOOR, [run.floor], 1.02)]


def sharegpt_sweep(folder: Path) -> list[Pair]:
    # Short prompts decode quickly, so more requests in flight would be limited by the machine's cores.
    with _bench(folder) as bench:
        run = bench.run([16, 24, 32, 48], _SHAREGPT, "benchmark.workload.outputTokens=256")
    return [Pair("GPU time, four points of `sharegpt` (simulated)", [run.held], _FLOOR, [run.floor], 1.05)]


class _Bench:
    def __init__(self, folder: Path, sandbox: Sandbox) -> None:
        self._folder = folder
        self._kubectl = [str(sandbox.kubectl_bin / "kubectl"), "--kubeconfig", str(sandbox.kubeconfig)]

    def run(self, concurrencies: Sequence[int], *more_sets: str) -> Run:
        sets = [*_SLOW_WORKERS, f"benchmark.concurrency={list(concurrencies)}", *more_sets]
        words = [DYNORIG, "run", "b200", "--sandbox", "--out", "out", *(f"--set={each}" for each in sets)]
        with recording(self._kubectl) as record:
            subprocess.run(words, cwd=self._folder, stdout=2, check=True)
        out = self._folder / "out"
        timeline = json.loads((out / "result.json").read_text())["timeline"]
        exports = [*out.glob("warmups/*/profile_export.jsonl"), *out.glob("points/*/profile_export.jsonl")]
        return Run(record.held_seconds, record.start_seconds + sum(map(_span, exports)), timeline["gpuHeldSeconds"])


@contextmanager
def _bench(folder: Path) -> Iterator[_Bench]:
    """A sandbox that outlives the runs, placed where `dynorig run` finds it."""
    os.environ["XDG_STATE_HOME"] = str(folder / "state")
    hardware = load_plan("b200", cwd=folder).hardware
    with launch.start(kept_sandboxes(folder) / "b200", hardware=hardware, progress=lambda _: None) as sandbox:
        (sandbox.folder / HELD).touch()
        yield _Bench(folder, sandbox)


def _span(records: Path) -> float:
    """From the first request's start to the last one's end."""
    requests = [json.loads(line)["metadata"] for line in records.read_text().splitlines()]
    return (
        float(max(each["request_end_ns"] for each in requests) - min(each["request_start_ns"] for each in requests))
        / 1e9
    )
