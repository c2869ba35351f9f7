"""`python -m sglang.launch_server`, `sglang serve` and `python -m dynamo.sglang`."""

import json
import sys
import time
from pathlib import Path

import yaml

from .engine import MockEngine, exit_on_sigterm, model_context, role_of, snapshot
from .flags import Flags
from .group import Group
from .mocker import serve
from .server import serve_http


def worker() -> None:
    started = time.monotonic()
    exit_on_sigterm()
    flags = _read(sys.argv[1:], ["sglang", "dynamo", "dynamo-sglang"])
    if flags.text("tool-call-parser") and flags.text("dyn-tool-call-parser"):
        sys.exit("Cannot use both --tool-call-parser and --dyn-tool-call-parser.")
    serve(engine_from(flags), started)


def server() -> None:
    started = time.monotonic()
    exit_on_sigterm()
    flags = _read(sys.argv[1:], ["sglang"])
    serve_http(engine_from(flags), flags.text("host", "127.0.0.1"), flags.number("port", 30000), started)


def _read(arguments: list[str], lists: list[str]) -> Flags:
    """The command line takes precedence over the --config file."""
    from_file = []
    if path := Flags(arguments, lists, {}, abbreviations=True).text("config"):
        try:
            settings = yaml.safe_load(Path(path).read_text()) or {}
        except (OSError, yaml.YAMLError) as error:
            sys.exit(f"Cannot read the config file: {error}")
        for name, value in settings.items():
            if value is not False:
                from_file.append(f"--{name}={value if isinstance(value, str) else json.dumps(value)}")
    return Flags([*from_file, *arguments], lists, {}, abbreviations=True)


def engine_from(flags: Flags) -> MockEngine:
    model = flags.text("model-path")
    folder = snapshot(model, flags.text("revision", "main"))
    if draft := flags.text("speculative-draft-model-path"):
        snapshot(draft, flags.text("speculative-draft-model-revision", "main"))
    prefix_caching = not flags.switch("disable-radix-cache", False)
    events = json.loads(flags.text("kv-events-config", "{}")).get("publisher", "null") != "null"
    # Data-parallel attention divides the tensor-parallel GPUs, and needs no more.
    copies = 1 if flags.switch("enable-dp-attention", False) else flags.number("dp-size", 1)
    leader, _, port = flags.text("dist-init-addr", "127.0.0.1:29500").rpartition(":")
    return MockEngine(
        model=folder,
        served_name=flags.text("served-model-name", model),
        context_length=flags.number("context-length", model_context(folder)),
        output_counts=True,
        max_batch_size=flags.number("max-running-requests", 256),
        max_batch_tokens=flags.number("chunked-prefill-size", 8192),
        prefix_caching=prefix_caching,
        kv_events=prefix_caching and events,
        metric_names="sglang" if flags.switch("enable-metrics", False) else None,
        role=role_of(flags.text("disaggregation-mode")),
        tensor_parallel=flags.number("tp-size", 1),
        gpus=flags.number("tp-size", 1) * flags.number("pp-size", 1) * copies,
        group=Group(flags.number("nnodes", 1), flags.number("node-rank", 0), leader, int(port)),
    )


if __name__ == "__main__":
    server()
