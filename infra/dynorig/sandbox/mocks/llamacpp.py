"""`llama-server`, where it would need a GPU."""

import sys
import time
from pathlib import Path

from .engine import MockEngine, exit_on_sigterm
from .flags import Flags
from .server import serve_http

TOKENIZER = Path("/opt/model")
"""A real GGUF file holds its own."""
_SHORT = {"m": "model", "a": "alias", "c": "ctx-size", "np": "parallel", "kvu": "kv-unified", "b": "batch-size"}


def read_flags(arguments: list[str]) -> Flags:
    return Flags(arguments, ["llamacpp"], _SHORT)


def engine_from(flags: Flags) -> MockEngine:
    model = Path(flags.text("model"))
    if not model.is_file():
        sys.exit(f"failed to load model '{model}': no such file in the cache")
    slots = flags.number("parallel", 0)
    shares = slots if slots and not flags.switch("kv-unified", False) else 1
    return MockEngine(
        model=TOKENIZER,
        served_name=flags.text("alias", model.name),
        context_length=flags.number("ctx-size", 262_144) // shares,
        output_counts=False,
        max_batch_size=slots or 4,
        max_batch_tokens=flags.number("batch-size", 2048),
        prefix_caching=flags.switch("cache-prompt", True),
        kv_events=False,
        metric_names="llamacpp" if flags.switch("metrics", False) else None,
    )


if __name__ == "__main__":
    started = time.monotonic()
    exit_on_sigterm()
    given = read_flags(sys.argv[1:])
    serve_http(engine_from(given), given.text("host", "127.0.0.1"), given.number("port", 8080), started)
