import json
import signal

import psutil
import pytest

from tests.e2e.harness import SMALL, write_trace


def test_prefill_and_decode_serve_a_folder_of_weights_and_a_killed_prefill_worker_invalidates_the_point(project):
    write_trace(project.folder / "trace.jsonl", 40, output_tokens=60)
    project.write_stack(
        "split",
        recipe="b200",
        serving={
            "engine": "sglang",
            "image": "nvcr.io/nvidia/ai-dynamo/sglang-runtime:1.5.0",
            "modelPath": "models/ours",
            "env": {"DYNORIG_MOCK_SPEEDUP": "0.25"},
            "workers": 1,
            "prefill": {"workers": 2, "gpusPerWorker": 2},
        },
        benchmark=SMALL
        | {"concurrency": [20, 1], "probes": [], "workload": {"kind": "trace", "source": "trace.jsonl"}},
    )
    run = project.start("dynorig run split --sandbox --out out")
    run.until("Measuring concurrency 1,")

    workers = [
        each for each in psutil.Process(run.process.pid).children(recursive=True) if "dynamo.sglang" in _command(each)
    ]
    next(each for each in workers if "prefill" in _command(each)).send_signal(signal.SIGKILL)

    output = run.ends(1)
    result = json.loads((project.folder / "out/result.json").read_text())
    broken, whole = result["points"]  # Sorted by concurrency.
    assert (whole["valid"], whole["requests"]["complete"], result["simulated"]) == (True, 40, True), output
    assert whole["outputTokensPerSecondPerGpu"] == pytest.approx(whole["outputTokensPerSecond"] / 5)
    assert (result["valid"], broken["valid"], broken["outputTokensPerSecond"]) == (False, False, None)
    assert "prefill" in " ".join(broken["problems"])


def _command(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []
