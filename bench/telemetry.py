"""What telemetry costs: `dynorig measure` against a mock server of known speed, with every sampler on and off."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from bench.pair import ROUNDS, Pair
from dynorig.measure import discovery
from dynorig.tools.aiperf import aiperf_environment
from tests.timed_server import TimedServer

_WORKERS, _SLOTS, _TOKENS = 8, 16, 100
_HISTOGRAMS = "".join(f'vllm:latency_{n // 25}_bucket{{model_name="m",le="{n % 25}"}} {n}\n' for n in range(1000))
_MEASURE = "from dynorig.cli.main import main; main()"
_NO_POLLING = "from dynorig_perf.telemetry.poller import Poller; Poller._poll = lambda *_: None; "
_NVIDIA_SMI = f"""#!/bin/sh
while :; do printf 'GPU-%s, 1.0, 700, 100, 80000, 0x4\\n' {" ".join(map(str, range(_WORKERS)))}; sleep 1; done
"""


class _Worker(TimedServer):
    def metrics_page(self) -> str:
        return f"vllm:num_requests_running 2\nvllm:num_requests_waiting 0\n{_HISTOGRAMS}"


def cost(folder: Path) -> list[Pair]:
    files = discovery.generic_tokenizer(aiperf_environment(print), folder / "tokenizer", print)
    (folder / "nvidia-smi").write_text(_NVIDIA_SMI)
    (folder / "nvidia-smi").chmod(0o755)
    env = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"}
    # With no request waiting for a slot, any delay in the client lowers the throughput.
    workload = {"requests": 4 * _SLOTS, "inputTokens": 32, "outputTokens": _TOKENS}
    settings = {"concurrency": _SLOTS, "repeats": ROUNDS, "warmup": {"requests": 0}, "workload": workload}
    times = []
    with ExitStack() as servers:
        server = servers.enter_context(TimedServer(slots=_SLOTS))
        pages = [f"--metrics={servers.enter_context(_Worker(metrics=True)).url}" for _ in range(_WORKERS)]
        options = [f"--tokenizer={files}", f"--out={folder / 'out'}", f"--set=benchmark={json.dumps(settings)}", *pages]
        for polls in (True, False):
            gpus = [f"--local-gpus={','.join(map(str, range(_WORKERS)))}"] if polls else []
            program = _MEASURE if polls else _NO_POLLING + _MEASURE
            command = [sys.executable, "-c", program, "measure", server.url, *options, *gpus]
            subprocess.run(command, env=env, stdout=subprocess.DEVNULL, check=True)
            points = json.loads((folder / "out/result.json").read_text())["points"]
            for point in points:
                sampled = len(point["server"]["workers"]) if point["server"] and point["gpuWatts"] else 0
                if sampled != _WORKERS * polls:
                    raise SystemExit(f"{sampled} workers were sampled with their GPUs, not {_WORKERS * polls}.")
            times.append([1e6 / point["outputTokensPerSecond"] for point in points])
    return [Pair("Time per output token, with telemetry", times[0], "without it", times[1], 1.01, "µs")]
