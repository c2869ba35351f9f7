"""Records the AIPerf exports in `fixtures/sandbox`: Dynamo's frontend and two mock workers, healthy and broken.

    dynorig run sandbox --keep --set serving.workers=2 --set serving.contextLength=8192 \\
        --set serving.env.DYNORIG_MOCK_SPEEDUP=0.3
    python -m tests.perf.record_sandbox_exports SANDBOX_FOLDER AIPERF

`SANDBOX_FOLDER` holds the kept sandbox's kubeconfig, and `AIPERF` is the command in the tool cache.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

FIXTURES = Path(__file__).parent / "fixtures"
MODEL = "nvidia/Gemma-4-31B-IT-NVFP4"
COMMON = (
    f"--tokenizer {MODEL} --endpoint-type chat --streaming --use-server-token-count --ui none --no-gpu-telemetry"
    " --no-server-metrics --workers-max 1 --record-processors 1 --concurrency 4 --extra-inputs ignore_eos:true"
)
TRACE = "--custom-dataset-type mooncake_trace --dataset-sampling-strategy sequential --input-file"
FIXED = "--isl 256 --isl-stddev 0 --osl 32 --osl-stddev 0 --num-dataset-entries 200"
CASES = {
    "clean": f"-m {MODEL} --request-count 24 {TRACE} trace.jsonl",
    "over-context": f"-m {MODEL} --request-count 24 {TRACE} long-rows.jsonl",
    "all-failed": f"-m absent --request-count 24 {TRACE} trace.jsonl",
    "fixed": f"-m {MODEL} --request-count 16 --warmup-request-count 4 {FIXED}",
    "time-capped": f"-m {MODEL} --request-count 200 --benchmark-duration 5 --benchmark-grace-period 0 {FIXED}",
    "worker-killed": f"-m {MODEL} --request-count 24 {TRACE} trace.jsonl",
    "frontend-killed": f"-m {MODEL} --request-count 24 {TRACE} trace.jsonl",
}


def write_traces(folder):
    """24 rows that ask for 30 to 53 tokens, 996 in all. In the second file, rows 5 and 17 exceed the context."""
    rows = [{"input_length": 1000, "output_length": 30 + row, "hash_ids": [0, row + 1]} for row in range(24)]
    long = {"input_length": 10_240, "hash_ids": list(range(100, 120))}
    for name, changed in {"trace.jsonl": (), "long-rows.jsonl": (5, 17)}.items():
        lines = (json.dumps(row | long if place in changed else row) + "\n" for place, row in enumerate(rows))
        (folder / name).write_text("".join(lines))


def keep(export, destination):
    """Copies the records and the summary, without this machine's paths."""
    destination.mkdir(parents=True, exist_ok=True)
    for name in ("profile_export.jsonl", "profile_export_aiperf.json"):
        if (export / name).exists():
            text = (export / name).read_text().replace(str(export.parent), "/results")
            (destination / name).write_text(json.dumps(json.loads(text)) + "\n" if name.endswith(".json") else text)


def kill_pod(sandbox, kubectl, role):
    pod = subprocess.check_output([*kubectl, "get", "pods", "-l", f"dynorig.io/role={role}", "-o", "name"], text=True)
    name = pod.split()[0].removeprefix("pod/")
    node = psutil.Process(int((sandbox / "node.lock").read_text()))
    found = [child for child in node.children(recursive=True) if child.environ().get("HOSTNAME") == name]
    assert found, f"no process of {name}"
    return lambda: [process.kill() for process in found]


def main(sandbox, aiperf):
    kubectl = ["kubectl", "--kubeconfig", sandbox / "kubeconfig", "-n", "dynorig-sandbox"]
    service = "service/gemma4-31b-agg-b200-agentic-frontend"
    (hub,) = sandbox.glob("volumes/*/hub")
    env = os.environ | {"HF_HUB_CACHE": str(hub), "HF_HUB_OFFLINE": "1", "AIPERF_RECORD_EXPORT_BATCH_SIZE": "1"}
    forward = subprocess.Popen([*kubectl, "port-forward", service, ":8000"], stdout=subprocess.PIPE, text=True)
    try:
        url = "http://" + re.search(r"127\.0\.0\.1:\d+", forward.stdout.readline())[0]
        with tempfile.TemporaryDirectory() as name:
            work = Path(name)
            write_traces(work)
            for seed, (case, flags) in enumerate(CASES.items()):
                kill = kill_pod(sandbox, kubectl, case.split("-")[0]) if case.endswith("-killed") else None
                arguments = f"profile {COMMON} {flags} --url {url} --random-seed {seed} --artifact-dir {work / case}"
                run = subprocess.Popen([aiperf, *arguments.split()], cwd=work, env=env, stdout=subprocess.DEVNULL)
                records = work / case / "profile_export.jsonl"
                while kill and run.poll() is None:
                    time.sleep(0.05)
                    if records.exists() and records.read_text().count("\n") >= 8:
                        time.sleep(0.3)  # Into the middle of the next answers.
                        kill()
                        break
                print(case, "exit", run.wait(), flush=True)
                keep(work / case, FIXTURES / "sandbox" / case)
    finally:
        forward.kill()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
