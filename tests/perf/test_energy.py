import math
import os
import sys
import time

import pytest

from dynorig_perf.telemetry.gpus import local_gpus, read_rows
from dynorig_perf.telemetry.samples import Source, Telemetry, TimedSample
from dynorig_perf.telemetry.summary import with_telemetry
from dynorig_perf.verdict import judge
from tests.perf.exports import START_NS, in_a_row, write_export
from tests.perf.test_telemetry import wait_for

START, SECONDS, TOKENS = START_NS / 1e9, 30, 3000
ROW = "GPU-a, 580.65.06, 612.50, 97, 139000, 0x0000000000000004"


def scripted_nvidia_smi(folder, watts=250):
    """Gives a PATH on which nvidia-smi has GPUs 0 and 1, and records its process id."""
    folder.mkdir(exist_ok=True)
    (folder / "nvidia-smi").write_text(f"""#!{sys.executable} -IS
import os, sys, time
open({str(folder / "pid")!r}, "w").write(str(os.getpid()))
ids = next((each[5:] for each in sys.argv if each.startswith("--id=")), "0,1").split(",")
while True:
    for each in {{"0", "1"}} & set(ids):
        print(f"GPU-{{each}}, 580.65.06, {watts}, 97, 139000, 0x0")
    time.sleep(1)
""")
    (folder / "nvidia-smi").chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"


def power(seconds):
    """Idle outside the point. Inside, a ramp and a swing whose integral is known."""
    return 400 + 10 * seconds + 80 * math.sin(2 * math.pi * seconds / 10) if 0 <= seconds <= SECONDS else 90


def readings(gpu, phase=0.3, missing=()):
    times = (second + phase for second in range(-2, SECONDS + 2) if second not in missing)
    return [(Source(gpu, "gpu"), TimedSample(START + at, {"watts": power(at)})) for at in times]


@pytest.fixture
def point(tmp_path):
    return judge(write_export(tmp_path, in_a_row(SECONDS)), gpus=2)


@pytest.mark.parametrize("phase", [0, 0.3, 0.95])
def test_joules_per_token_are_within_2_percent_of_scripted_power(point, phase):
    joules = 2 * (400 * SECONDS + 10 * SECONDS**2 / 2)

    found = with_telemetry(point, Telemetry.of(readings("a", phase) + readings("b", phase, missing=[7])), gpus=2)

    assert found.joules_per_output_token == pytest.approx(joules / TOKENS, rel=0.02)
    assert found.gpu_watts == pytest.approx(joules / SECONDS, rel=0.02)


@pytest.mark.parametrize(
    "others",
    [
        pytest.param([], id="a missing GPU"),
        pytest.param(readings("b", missing=range(10, 13)), id="a gap"),
        pytest.param(readings("b", missing=range(4)), id="a late start"),
        pytest.param(readings("b", missing=range(26, 30)), id="an early end"),
        pytest.param(readings("b") + readings("c"), id="a GPU too many"),
        pytest.param(
            [(source, TimedSample(each.at, {"utilization": 1})) for source, each in readings("b")], id="no power"
        ),
    ],
)
def test_energy_is_null_unless_every_gpu_was_sampled_throughout(point, others):
    found = with_telemetry(point, Telemetry.of(readings("a") + others), gpus=2)

    assert (found.valid, found.gpu_watts, found.joules_per_output_token) == (True, None, None)


def test_a_capped_points_power_ends_at_the_cap_like_its_throughput(point):
    found = with_telemetry(point.model_copy(update={"capped": True}), Telemetry.of(readings("a")), 1, cap_seconds=10)

    assert found.gpu_watts == pytest.approx(450, rel=0.02)


def test_only_fresh_numbers_are_taken_from_nvidia_smi():
    rows = [
        (0.5, ROW),
        (0, "GPU-b, 580.65.06, [N/A], [Not Supported], nan, 0x0000000000000040"),
        (9, ROW.replace("GPU-a", "GPU-stalled")),
        (0, "Unable to determine the device handle for GPU0000:53:00.0: Unknown Error"),
    ]

    assert {(source.name, source.driver): sample.values for source, sample in read_rows(rows).items()} == {
        ("GPU-a", "580.65.06"): {"watts": 612.5, "utilization": 0.97, "memoryMib": 139000, "throttled": 0}
        | {"powerCapped": 1},
        ("GPU-b", "580.65.06"): {"throttled": 1, "powerCapped": 0},
    }
    assert next(iter(read_rows([(2, ROW)]).values())).at <= time.time() - 2


def test_only_the_named_local_gpus_are_sampled_and_nvidia_smi_is_ended(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", scripted_nvidia_smi(tmp_path))

    with local_gpus(["1"]) as sampler:
        wait_for(sampler)
        assert {source.name: sample.values["watts"] for source, sample in sampler().items()} == {"GPU-1": 250}

    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)
