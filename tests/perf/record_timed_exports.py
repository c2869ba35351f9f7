"""Records the AIPerf exports in `fixtures/timed`, against a server with 50 tok/s a request and a TTFT of 100 ms.

    python -m tests.perf.record_timed_exports AIPERF...

Each `AIPERF` is the command of one release. AIPerf 0.5.0 needs `pyarrow<22`.
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from dynorig.sandbox.hub.repositories import tokenizer_files
from dynorig.sandbox.toolbox import toolbox
from tests.perf.record_sandbox_exports import FIXTURES, keep
from tests.timed_server import TimedServer

PINNED = "0.11.0"
COMMON = (
    "-m timed/model --endpoint-type chat --streaming --use-server-token-count --ui-type none --no-gpu-telemetry"
    " --no-server-metrics --workers-max 1 --record-processors 1 --extra-inputs ignore_eos:true --random-seed 1"
    " --isl 32 --isl-stddev 0 --osl 40 --osl-stddev 0"
)


class Scripted(TimedServer):
    """Answers the requests in `odd`, counted from 0, in the way that it names."""

    def __init__(self, odd, **options):
        super().__init__(**options)
        self._odd, self._numbers = odd, itertools.count()

    def answer(self, body):
        tokens, way = super().answer(body), self._odd.get(next(self._numbers))
        time.sleep(60 if way == "hang" else 0)
        return {"short": tokens[:10], "too long": tokens * 1000}.get(way, tokens)


def cases(release):
    yield "closed-loop", Scripted({5: "too long"}), "--concurrency 4 --request-count 12 --warmup-request-count 1"
    yield "open-loop", Scripted({3: "short"}), "--request-rate 8 --request-count 20"
    if release == PINNED:
        yield "overloaded", TimedServer(slots=4), "--request-rate 8 --request-count 30"
        yield "chunked", TimedServer(tokens_per_chunk=20), "--concurrency 4 --request-count 12"
        capped = "--concurrency 4 --request-count 200 --benchmark-duration 6 --benchmark-grace-period 0"
        yield "hung", Scripted({4: "hang", 5: "hang"}), capped


def main(commands):
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        model = work / "hub/models--timed--model"
        for folder in ("refs", f"snapshots/{'0' * 40}"):
            (model / folder).mkdir(parents=True)
        (model / "refs/main").write_text("0" * 40)
        for file, content in tokenizer_files(toolbox(print).tokenizer).items():
            (model / "snapshots" / ("0" * 40) / file).write_bytes(content)
        env = os.environ | {"HF_HOME": name, "HF_HUB_OFFLINE": "1", "TRANSFORMERS_OFFLINE": "1"}
        for aiperf in commands:
            (installed,) = Path(aiperf).parents[1].glob("lib/*/site-packages/aiperf-*.dist-info")
            release = installed.stem.removeprefix("aiperf-")
            for case, server, flags in cases(release):
                export = work / f"{release}-{case}"
                with server:
                    arguments = f"profile {COMMON} {flags} --url {server.url} --artifact-dir {export}"
                    run = subprocess.run([aiperf, *arguments.split()], env=env, capture_output=True, text=True)
                print(export.name, (run.stdout + run.stderr)[-1500:] if run.returncode else "recorded", flush=True)
                keep(export, FIXTURES / "timed" / export.name)


if __name__ == "__main__":
    main(sys.argv[1:])
