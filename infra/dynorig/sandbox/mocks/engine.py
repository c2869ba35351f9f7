"""What every mock does once it has read its engine's arguments: check the checkpoints, then load."""

import json
import os
import signal
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from .group import Group

FAULTS = ("crash", "oom", "follower-crash", "listed-but-failing", "short-answers")


@dataclass(frozen=True)
class MockEngine:
    model: Path
    """The folder with the tokenizer and config."""
    served_name: str
    context_length: int
    output_counts: bool
    """Whether the context length bounds prompt and answer together, or only the prompt."""
    max_batch_size: int
    max_batch_tokens: int
    prefix_caching: bool
    kv_events: bool
    role: str = "agg"
    """`agg`, `prefill` or `decode`."""
    tensor_parallel: int = 1
    gpus: int = 1
    """What its parallel sizes need, on all nodes together."""
    group: Group = field(default_factory=Group)
    cache_tokens: int | None = None
    """The size of the KV cache, if an option fixes it."""
    metric_names: str | None = None
    """The engine whose metrics it emits. None if its options do not turn them on."""


def role_of(disaggregation_mode: str) -> str:
    """Each engine has its own word for an aggregated worker."""
    if disaggregation_mode in ("", "null", "agg", "pd", "prefill_and_decode"):
        return "agg"
    if disaggregation_mode not in ("prefill", "decode"):
        sys.exit(f"The sandbox has no mock worker for --disaggregation-mode {disaggregation_mode}.")
    return disaggregation_mode


def model_context(folder: Path) -> int:
    return int(json.loads((folder / "config.json").read_text())["max_position_embeddings"])


def snapshot(model: str, revision: str = "main") -> Path:
    """Returns a checkpoint's folder. A real engine would download missing files, but here they are an error."""
    folder = Path(model)
    if not folder.is_absolute():
        home = Path(os.environ.get("HF_HOME") or Path.home() / ".cache/huggingface")
        repository = Path(os.environ.get("HF_HUB_CACHE") or home / "hub", f"models--{model.replace('/', '--')}")
        folder = repository / "snapshots" / revision
        try:
            if not folder.exists():
                folder = repository / "snapshots" / (repository / "refs" / revision).read_text().strip()
        except OSError as error:
            sys.exit(f"The checkpoint {model} is not in the cache: {error}")
    shards = [path for path in folder.glob("*.safetensors") if path.is_file()]
    complete = shards and all(path.stem.endswith(f"-of-{len(shards):05}") for path in shards if "-of-" in path.stem)
    if not complete or not (folder / "config.json").is_file():
        sys.exit(f"The checkpoint {model} is incomplete in the cache: {folder} lacks its config or weights")
    return folder.resolve()


def exit_on_sigterm() -> None:
    """A container's first process ignores any signal for which it has no handler."""
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))


def fault() -> str:
    chosen = os.environ.get("DYNORIG_MOCK_FAULT", "")
    if chosen not in ("", *FAULTS):
        sys.exit(f"DYNORIG_MOCK_FAULT is {chosen!r}. Use one of {', '.join(FAULTS)}.")
    return chosen


def load(engine: MockEngine, started: float) -> None:
    """Takes until DYNORIG_MOCK_LOAD_SECONDS after `started`, a `time.monotonic()`."""
    print(f"Simulated engine: {engine}")
    seconds = float(os.environ.get("DYNORIG_MOCK_LOAD_SECONDS", 0))
    while (elapsed := time.monotonic() - started) < seconds:
        print(f"Loading weights: {elapsed / seconds:.0%}")
        time.sleep(min(2, seconds - elapsed))
    if fault() == "crash":
        sys.exit("RuntimeError: simulated crash while loading the engine")
    if fault() == "follower-crash" and engine.group.rank:
        sys.exit(f"RuntimeError: simulated crash of the follower on node {engine.group.rank}")
    if fault() == "oom":
        print("Simulated out-of-memory kill while allocating the KV cache")
        sys.exit(137)
