"""What `dynorig tune` finds and spends, beside measuring every variant, and whether its gain on llama.cpp is real."""

import contextlib
import itertools
import json
import os
import random
import subprocess
import sys
from pathlib import Path

from bench.commands import DYNORIG
from bench.pair import Pair
from dynorig.lifecycle.folders import locked
from dynorig.lifecycle.interrupts import Interrupts
from dynorig.lifecycle.rounds import RunRequest
from dynorig.lifecycle.run import run_in_turn
from dynorig.lifecycle.stacks import StackRef
from dynorig.progress import Progress
from dynorig.tune import tuner
from dynorig.tune.prepare import prepare
from dynorig.tune.trials import Tuning, measured_of
from dynorig.tune.variants import Overrides, Space, expand
from dynorig_perf import store
from dynorig_perf.errors import RunError
from dynorig_perf.result import Timeline

_CONCURRENCY, _TURNS, _WAVES = 16, 8, 4
# Short prompts and slow steps keep eight mock workers within two cores. Their timing is not the predictor's.
_SETS = [
    "serving.engineConfig.max_batch_size=1",
    "serving.env={DYNORIG_MOCK_LOAD_SECONDS: '21', DYNORIG_MOCK_SPEEDUP: '0.55'}",
    f"benchmark={{concurrency: {_CONCURRENCY}, processes: 1, probes: [], warmup: {{requests: 0}}}}",
    "benchmark.workload.source=trace.jsonl",
]
_VARY = [
    "serving.kvEvents=[false, true]",
    "serving.engineConfig.max_batch_size=[1, 2, 4]",
    "layout=[{serving.workers: 8, serving.gpusPerWorker: 1}, {serving.workers: 4, serving.gpusPerWorker: 2}]",
]


def against_all(folder: Path) -> list[Pair]:
    os.environ["XDG_STATE_HOME"] = str(folder / "state")
    (folder / "trace.jsonl").write_text(_trace())
    with contextlib.chdir(folder):
        space = expand("b200", sets=_SETS, sandbox=True, vary=_VARY)
        side_by_side = _search(folder / "side-by-side", space, side_by_side=True)
        in_turn = _search(folder / "rounds-of-one", space, side_by_side=False)
        measured = _measure_all(folder, space)
    scores = [score for score, _ in measured]
    held = sum(timeline.gpu_held_seconds for _, timeline in measured)

    def of(overrides: Overrides) -> tuple[float, Timeline]:
        matches = [each.overrides == overrides if overrides else not each.changed for each in space.variants]
        return measured[matches.index(True)]

    (choice, _), (_, baseline) = of(side_by_side.best.overrides), of({})
    predicted = [(each.predicted, each.overrides) for each in side_by_side.trials if each.predicted]
    favourite = max(predicted, key=lambda pair: pair[0].output_tokens_per_second_per_gpu)[1]
    print(f"The prediction alone would choose {of(favourite)[0]:.1f} tok/s/GPU (simulated).", file=sys.stderr)
    load, replay, spent = baseline.worker_start_seconds, baseline.replay_seconds, side_by_side.gpu_held_seconds
    return [
        Pair(f"The best of all {len(scores)} (simulated)", [max(scores)], "tune's choice", [choice], 1.03, "tok/s/GPU"),
        Pair("GPU time of tune (simulated)", [spent], "measuring all", [held], 0.38),
        Pair("GPU time of tune (simulated)", [spent], "tune in rounds of one", [in_turn.gpu_held_seconds], 1),
        # A short load would flatter the search, which loads often and replays little.
        Pair("The baseline's full replay (simulated)", [replay], "its workers' load", [load], 1.1),
    ]


def _trace() -> str:
    """Waves of conversations, one for each request in flight. A turn repeats three blocks and adds part of one."""
    chance, fresh, lines = random.Random(0), itertools.count(), []
    for _ in range(_WAVES):
        histories = [[next(fresh) for _ in range(3)] for _ in range(_CONCURRENCY)]
        for _ in range(_TURNS):
            for history in chance.sample(histories, len(histories)):
                lengths = {"input_length": 3 * 512 + chance.randint(100, 400), "output_length": chance.randint(24, 40)}
                lines.append(json.dumps(lengths | {"hash_ids": [*history, next(fresh)]}))
    return "\n".join(lines) + "\n"


def _search(out: Path, space: Space, *, side_by_side: bool) -> Tuning:
    progress = Progress()
    with locked(out):
        tuned = tuner.tune(prepare(space, out, progress, side_by_side=side_by_side), out, progress, Interrupts())
    tuned.summary.raise_failures()
    tuning = tuned.tuning
    if not tuning.finished:
        raise RunError(tuning.conclusion)
    trials = sum(bool(trial.stage) for trial in tuning.trials)
    print(
        f"{out.name} (simulated): {trials} trials in {tuning.gpu_held_seconds:.0f} s. {tuning.conclusion}",
        file=sys.stderr,
    )
    return tuning


def _measure_all(folder: Path, space: Space) -> list[tuple[float, Timeline]]:
    """Each variant's score and times, at full size and on the full workload."""
    variants = space.variants
    requests = [RunRequest(each.plan, folder / f"all/{at}", title=each.label) for at, each in enumerate(variants)]
    summary = run_in_turn(StackRef.of(space.settings), requests, Progress(), Interrupts())
    summary.raise_failures()
    measured = [(_score(path), store.load(path).timeline) for path in summary.folders]
    for variant, (score, timeline) in zip(variants, measured, strict=True):
        print(
            f"{variant.label} (simulated): {score:.1f} tok/s/GPU in {timeline.gpu_held_seconds:.0f} s, with a load of"
            f" {timeline.worker_start_seconds:.0f} s and a replay of {timeline.replay_seconds:.0f} s",
            file=sys.stderr,
        )
    return measured


def on_cpus(folder: Path) -> list[Pair]:
    tuning = _tune(folder, "cpu")
    for name, stack in (("best", "tuned/best.yaml"), ("baseline", "cpu")):
        subprocess.run([DYNORIG, "run", stack, "--sandbox", "--out", name], cwd=folder, stdout=2, check=True)
    against = f"`run best.yaml`: {json.dumps(tuning.best.overrides)}"
    goal = 1 / (1 + (tuning.noise_percent or 0) / 100)
    return [Pair("`run cpu`", [_score(folder / "baseline")], against, [_score(folder / "best")], goal, "tok/s")]


def _tune(folder: Path, stack: str) -> Tuning:
    subprocess.run([DYNORIG, "tune", stack, "--sandbox", "--out", "tuned"], cwd=folder, stdout=2, check=True)
    return Tuning.model_validate_json((folder / "tuned/tune.json").read_bytes())


def _score(folder: Path) -> float:
    measured = measured_of(store.load(folder))
    assert measured
    return measured.score
