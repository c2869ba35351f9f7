"""Mooncake traces: lengths, and hashes that say which blocks the prompts share."""

import json
from typing import Any

from dynorig_perf.workloads.request import Request, RowError

BLOCK_TOKENS = 512
LENGTH_LIMIT_TOKENS = 10_000_000


class TraceReader:
    """Keeps only lengths and hashes. A `timestamp` would make AIPerf ignore the concurrency and the request count."""

    def __init__(self) -> None:
        self._sessions: set[str] = set()

    def __call__(self, row: dict[str, Any]) -> Request:
        if "conversations" in row:
            raise RowError("this is a ShareGPT conversation. Set benchmark.workload.kind to sharegpt.")
        for key in ("text_input", "messages", "payload", "extra"):
            if row.get(key):
                raise RowError(
                    f"`{key}` would change what is sent, and a trace is replayed from its lengths and hash_ids alone. "
                    "Remove it, or use the kind sharegpt for literal prompts."
                )
        self._reject_later_turn(row.get("session_id"))
        input_tokens, output_tokens = _length(row, "input_length"), _length(row, "output_length")
        clean: dict[str, Any] = {"input_length": input_tokens, "output_length": output_tokens}
        if row.get("hash_ids") not in (None, []):
            clean["hash_ids"] = _hash_ids(row["hash_ids"], input_tokens)
        elif near := _near_miss(row, "hash_ids"):
            raise RowError(f"`{near}` would be ignored, and the prompts would share nothing. Name it `hash_ids`.")
        return Request(clean, input_tokens, output_tokens)

    def _reject_later_turn(self, session: object) -> None:
        if session is None:
            return
        if str(session) in self._sessions:
            raise RowError(
                f"session_id {_shown(session)} has several turns, whose prompts would grow beyond their input_length. "
                "Remove session_id, and give each row its whole length and hash_ids."
            )
        self._sessions.add(str(session))


def _length(row: dict[str, Any], key: str) -> int:
    if key not in row:
        near = _near_miss(row, key)
        remedy = f"Rename `{near}`." if near else "Each row needs input_length and output_length, in tokens."
        raise RowError(f"`{key}` is missing. {remedy}")
    value = _whole(row[key])
    if value is None or not 1 <= value <= LENGTH_LIMIT_TOKENS:
        raise RowError(f"`{key}` is {_shown(row[key])}. Give a whole number from 1 to {LENGTH_LIMIT_TOKENS:,}.")
    return value


def _hash_ids(value: object, input_tokens: int) -> list[int]:
    if isinstance(value, list) and set(map(type, value)) != {int}:
        value = [_whole(item) for item in value]
    if not isinstance(value, list) or None in value or min(value) < -(2**63) or max(value) >= 2**64:
        raise RowError("`hash_ids` is not a list of whole numbers of up to 64 bits. Number the blocks 0, 1, 2 and on.")
    needed = -(-input_tokens // BLOCK_TOKENS)
    if len(value) != needed:
        raise RowError(
            f"there are {len(value)} hash_ids, but an input_length of {input_tokens} needs {needed}. "
            f"Give one id for each block of {BLOCK_TOKENS} tokens, the last, shorter one included."
        )
    return value


def _whole(value: object) -> int | None:
    """Data tools also write 512 as 512.0 or "512"."""
    if type(value) is int:
        return value
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    if isinstance(value, str) and value.strip().isdecimal() and len(value) <= 20:
        return int(value)
    return None


def _near_miss(row: dict[str, Any], key: str) -> str | None:
    letters = key.replace("_", "")
    return next(
        (other for other in row if other != key and "".join(filter(str.isalpha, other.lower())) == letters), None
    )


def _shown(value: object) -> str:
    return json.dumps(value)[:40]
