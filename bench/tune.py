"""What `dynorig tune` finds and spends, beside measuring every variant, and whether its gain on llama.cpp is real."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

from bench.commands import DYNORIG
from bench.pair import Pair
from dynorig.cli.progress import Progress
from dynorig.lifecycle.interrupts import Interrupts
from dynorig.lifecycle.run import run_in_turn
from dynorig.lifecycle.runner import RunRequest
from dynorig.lifecycle.stacks import StackRef
from dynorig.sandbox.hub.workloads import trace
from dynorig.tune.trials import Tuning, measured_of
from dynorig.tune.variants import Overrides, expand
from dynorig_perf import store

_REQUESTS = 640
# Four GPUs keep the mock workers within two cores. Their timing is in sandbox/mocks/timing.py, not the predictor's.
_SETS = [
    "serving.workers=4",
    "serving.engineConfig.max_batch_size=1",
    "benchmark={concurrency: 8, processes: 1, probes: [], warmup: {requests: 0}}",
    "benchmark.workload.source=trace.jsonl",
]
_VARY = [
    "serving.kvEvents=[false, true]",
    "serving.engineConfig.max_batch_size=[1, 2, 4]",
    "layout=[{serving.workers: 4, serving.gpusPerWorker: 1}, {serving.workers: 2, serving.gpusPerWorker: 2}]",
]


def against_all(folder: Path) -> list[Pair]:
    os.environ["XDG_STATE_HOME"] = str(folder / "state")
    (folder / "trace.jsonl").write_bytes(trace(_REQUESTS))
    flags = [word for flag, values in (("--set", _SETS), ("--vary", _VARY)) for each in values for word in (flag, each)]
    tuning = _tune(folder, "b200", *flags)
    with contextlib.chdir(folder):
        space = expand("b200", sets=_SETS, sandbox=True, vary=_VARY)
        variants = space.variants
        requests = [
            RunRequest(each.plan, folder / f"all/{number}", title=each.label) for number, each in enumerate(variants)
        ]
        summary = run_in_turn(StackRef.of(space.settings), requests, Progress(), Interrupts())
    summary.raise_failures()
    scores = [_score(path) for path in summary.folders]
    held = sum(store.load(path).timeline.gpu_held_seconds for path in summary.folders)

    def score_of(overrides: Overrides) -> float:
        matches = [each.overrides == overrides if overrides else not each.changed for each in variants]
        return scores[matches.index(True)]

    predicted = [(each.predicted.output_tokens_per_second_per_gpu, each) for each in tuning.trials if each.predicted]
    favourite = max(predicted, key=lambda pair: pair[0])[1]
    best, unit = f"the best of all {len(variants)}", "tok/s/GPU"
    return [
        Pair(
            f"{best.capitalize()} (simulated)",
            [max(scores)],
            "tune's choice",
            [score_of(tuning.best.overrides)],
            1.03,
            unit,
        ),
        Pair("GPU time of tune (simulated)", [tuning.gpu_held_seconds], "measuring all", [held], 0.35),
        Pair(
            "The prediction's favourite (simulated)", [score_of(favourite.overrides)], best, [max(scores)], 0.97, unit
        ),
    ]


def on_cpus(folder: Path) -> list[Pair]:
    tuning = _tune(folder, "cpu")
    for name, stack in (("best", "tuned/best.yaml"), ("baseline", "cpu")):
        subprocess.run([DYNORIG, "run", stack, "--sandbox", "--out", name], cwd=folder, stdout=2, check=True)
    against = f"`run best.yaml`: {json.dumps(tuning.best.overrides)}"
    goal = 1 / (1 + (tuning.noise_percent or 0) / 100)
    return [Pair("`run cpu`", [_score(folder / "baseline")], against, [_score(folder / "best")], goal, "tok/s")]


def _tune(folder: Path, stack: str, *flags: str) -> Tuning:
    subprocess.run([DYNORIG, "tune", stack, "--sandbox", "--out", "tuned", *flags], cwd=folder, stdout=2, check=True)
    return Tuning.model_validate_json((folder / "tuned/tune.json").read_bytes())


def _score(folder: Path) -> float:
    measured = measured_of(store.load(folder))
    assert measured
    return measured.score
