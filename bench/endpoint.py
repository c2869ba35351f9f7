"""`dynorig measure` against a mock server of known timing, beside the truth and beside plain AIPerf commands."""

import json
import subprocess
import time
from pathlib import Path
from typing import Any

from bench.commands import DYNORIG
from bench.pair import ROUNDS, Pair
from dynorig.measure import discovery
from dynorig.tools.aiperf import aiperf_environment
from tests.timed_server import TimedServer

_CONCURRENCIES, _REQUESTS, _SLOTS, _TOKENS = [2, 4, 8], 8, 4, 50


class _WatchedServer(TimedServer):
    first_request_at = 0.0

    def answer(self, body: dict[str, Any]) -> Any:
        is_trial = len(str(body["messages"])) < 200  # dynorig tries the server's features with short prompts.
        if not self.first_request_at and body.get("max_completion_tokens") == _TOKENS and not is_trial:
            self.first_request_at = time.monotonic()
        return super().answer(body)


def sweep(folder: Path) -> list[Pair]:
    aiperf = aiperf_environment(print)
    files = discovery.generic_tokenizer(aiperf, folder / "tokenizer", print)
    workload = {"requests": _REQUESTS, "inputTokens": 256, "outputTokens": _TOKENS}
    ours, plain, starts, user_errors, total_errors = [], [], [], [], []
    for _ in range(ROUNDS):
        with _WatchedServer(slots=_SLOTS) as server:
            began = time.monotonic()
            result = _measure(server, folder, files, concurrency=_CONCURRENCIES, workload=workload)
            ours.append(time.monotonic() - began)
            starts.append(server.first_request_at - began)
            began = time.monotonic()
            for concurrency in _CONCURRENCIES:
                _plain_aiperf(aiperf, server, folder, files, concurrency)
            plain.append(time.monotonic() - began)
        points, per_slot = result["points"], _TOKENS / server.request_seconds(_TOKENS)
        user_errors.append(max(_error(point["userTokensPerSecondP50"], server.tokens_per_second) for point in points))
        totals = ((point["outputTokensPerSecond"], min(point["concurrency"], _SLOTS) * per_slot) for point in points)
        total_errors.append(max(_error(*pair) for pair in totals))
    return [
        Pair("`measure`, three points", ours, "three AIPerf commands", plain, 0.6),
        Pair("its first request", starts, "the limit", [30], 1),
        Pair("its worst error in user tok/s", user_errors, "the limit", [3], 1, "%"),
        Pair("its worst error in total tok/s", total_errors, "the limit", [3], 1, "%"),
    ]


def capacity(folder: Path) -> list[Pair]:
    files = discovery.generic_tokenizer(aiperf_environment(print), folder / "tokenizer", print)
    search, tokens = {"over": "requestRate", "min": 8, "max": 40, "step": 4}, 25
    workload = {"requests": 300, "inputTokens": 32, "outputTokens": tokens}
    with TimedServer(slots=16) as server:
        result = _measure(server, folder, files, search=search, slo={"ttftMsP50": 400}, workload=workload)
    true, found = server.slots / server.request_seconds(tokens), result["search"]["bestRequestRate"] or 0
    title = f"The rate search's distance from the capacity ({found:g} against {true:.1f} req/s)"
    return [Pair(title, [abs(found - true)], "one step", [4], 1, "req/s")]


def _measure(server: TimedServer, folder: Path, files: Path, **benchmark: object) -> Any:
    settings = json.dumps({"warmup": {"requests": 0}} | benchmark)
    out = folder / "measure"
    _run([DYNORIG, "measure", server.url, "--tokenizer", files, "--out", out, "--set", f"benchmark={settings}"])
    return json.loads((out / "result.json").read_text())


def _plain_aiperf(aiperf: Path, server: TimedServer, folder: Path, files: Path, concurrency: int) -> None:
    """The same requests, with the flags that an expert would use to make AIPerf start and end quickly."""
    flags = f"""profile --model {server.model} --url {server.url} --endpoint-type chat --streaming --ui none
        --use-server-token-count --no-gpu-telemetry --no-server-metrics --isl 256 --isl-stddev 0 --osl {_TOKENS}
        --osl-stddev 0 --extra-inputs ignore_eos:true --request-count {_REQUESTS} --num-dataset-entries {_REQUESTS}
        --concurrency {concurrency}"""
    _run([aiperf / "bin/aiperf", *flags.split(), "--tokenizer", files, "--artifact-dir", folder / "plain"])


def _run(command: list[str | Path]) -> None:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stdout}{done.stderr}")


def _error(measured: float, true: float) -> float:
    return abs(measured / true - 1) * 100
