"""Runs Dynamo's offline replay. This is a script for Dynamo's own environment, so it imports nothing of dynorig.

Its one argument is a folder with `trace.jsonl` and `arguments.json`. It writes `outcome.json` there.
"""

import json
import sys
from importlib import import_module
from pathlib import Path

_REQUEST_FIELDS = ("arrival_time_ms", "ttft_ms", "itl_ms", "e2e_latency_ms", "input_length", "output_length")


def main(folder: Path) -> None:
    arguments = json.loads((folder / "arguments.json").read_text())
    for name in [name for name in arguments if name.endswith("_engine_args")]:
        table = folder / f"{name}.npz"
        import_module("numpy").savez(table, **arguments[name]["timing_model"])
        timing = {"type": "external", "provider": "dynamo_profile", "config": {"path": str(table)}}
        engine = arguments[name] | {"timing_model": timing}
        arguments[name] = import_module("dynamo.mocker.config").normalize_mocker_config({"engine": engine})
    if "router_config" in arguments:
        arguments["router_config"] = import_module("dynamo.llm").KvRouterConfig(**arguments["router_config"])
    report = import_module("dynamo.replay").run_trace_replay(
        str(folder / "trace.jsonl"), capture_per_request=True, **arguments
    )
    completed = [request for request in report.per_request if request["terminal_status"] == "completed"]
    requests = [[request[field] for field in _REQUEST_FIELDS] for request in completed]
    (folder / "outcome.json").write_text(json.dumps({"summary": report.summary, "requests": requests}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
