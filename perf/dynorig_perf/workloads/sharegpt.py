"""ShareGPT files: the first human turn of each conversation is one prompt."""

from typing import Any

from dynorig_perf.workloads.request import Request, RowError

DEFAULT_OUTPUT_TOKENS = 256
CHARACTERS_PER_TOKEN = 4
"""The model's tokenizer is not available offline, so prompt lengths are estimates."""


def first_prompt(row: dict[str, Any], output_tokens: int) -> Request | None:
    """None for a conversation that has no usable prompt; the public file holds some."""
    if "input_length" in row:
        raise RowError("this is a row of a trace. Set benchmark.workload.kind to trace.")
    turns = row.get("conversations", row.get("messages"))
    for turn in turns if isinstance(turns, list) else []:
        if isinstance(turn, dict) and str(turn.get("from", turn.get("role"))).strip().lower() in ("human", "user"):
            text = turn.get("value", turn.get("content"))
            if not _is_sendable(text):
                return None
            return Request({"text": text}, -(-len(str(text)) // CHARACTERS_PER_TOKEN), output_tokens)
    return None


def _is_sendable(text: object) -> bool:
    try:
        return isinstance(text, str) and bool(text.strip().encode())
    except UnicodeEncodeError:  # Half of a surrogate pair, which AIPerf's JSON reader rejects.
        return False
