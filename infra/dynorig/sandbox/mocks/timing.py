"""How long a mock worker's steps take. The numbers are made up: they only have to rise and fall as a GPU's do."""

import os
import tempfile
from importlib import import_module

_PREFILL_MS = {0: 5, 1 << 20: 5 + 0.08 * (1 << 20)}
"""By the number of prompt tokens that are not cached."""
_DECODE_STEP_MS = {0: 4, 10_000: 5, 100_000: 110, 4 << 20: 250, 1 << 30: 250}
"""By the number of tokens in the batch's KV cache.

Full batches are slow on purpose. The frontend, AIPerf and every worker share a few CPUs, and if the workers produced
tokens faster than those CPUs can pass them on, whole answers would arrive in one piece.
"""
_TENSOR_PARALLEL_EXPONENT = 0.7
"""Twice the GPUs make a worker 1.6 times as fast."""


def speedup(tensor_parallel: int) -> float:
    return float(float(os.environ.get("DYNORIG_MOCK_SPEEDUP", 1)) * tensor_parallel**_TENSOR_PARALLEL_EXPONENT)


def write_timing_table() -> str:
    """Writes the table in the format of the mocker's --planner-profile-data, and returns its path."""
    numpy = import_module("numpy")  # Only the images have it.
    arrays = {
        "prefill_isl": list(_PREFILL_MS),
        "prefill_ttft_ms": list(_PREFILL_MS.values()),
        "decode_active_kv_tokens": list(_DECODE_STEP_MS),
        "decode_context_length": [0, 1 << 24],
        "decode_itl": [[step, step] for step in _DECODE_STEP_MS.values()],
    }
    with tempfile.NamedTemporaryFile(suffix=".npz", delete=False) as file:
        numpy.savez(file, **{name: numpy.array(values, dtype=float) for name, values in arrays.items()})
    return file.name
