"""Mooncake traces: lengths, hashes that say which blocks the prompts share, and optional sessions and timing."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from dynorig_perf.specs import WorkloadSpec
from dynorig_perf.workloads.request import Request, RowError, unknown_keys

BLOCK_TOKENS = 512
LENGTH_LIMIT_TOKENS = 10_000_000

_KEYS = ("input_length", "output_length", "hash_ids", "session_id", "timestamp", "delay")
_UNIX_SECONDS = (1e9, 4e9)


class _Session(NamedTuple):
    """A conversation up to its latest turn."""

    name: str
    history_tokens: int = 0
    input_length: int = 0
    full_blocks: list[int] = []


class TraceReader:
    """Rows with one `session_id` are the turns of one chat. AIPerf sends each after the earlier prompts and answers."""

    def __init__(self, spec: WorkloadSpec) -> None:
        self._block_tokens = spec.block_tokens or BLOCK_TOKENS
        self._scheduled = spec.schedule == "timestamps"
        self._speedup = (spec.speedup or 1) if self._scheduled else 1
        self._sessions: dict[str, _Session] = {}

    def __call__(self, row: dict[str, Any]) -> Iterator[Request]:
        _check_keys(row)
        length, output_tokens = _length(row, "input_length"), _length(row, "output_length")
        clean: dict[str, Any] = {"input_length": length, "output_length": output_tokens}
        if row.get("hash_ids") not in (None, []):
            clean["hash_ids"] = _hash_ids(row["hash_ids"], length, self._block_tokens)
        changes, history_tokens = unknown_keys(row, _KEYS), 0
        if row.get("session_id") not in (None, ""):
            key, ids = str(row["session_id"]), clean.get("hash_ids", [])
            before = self._sessions.get(key) or _Session(f"s{len(self._sessions) + 1}")
            history_tokens, blocks = before.history_tokens, before.full_blocks
            if blocks and length > before.input_length and ids[: len(blocks)] == blocks:
                clean = {"input_length": max(1, length - history_tokens), "output_length": output_tokens}
                changes.append(
                    "In {}, hash_ids repeat those of the turn before, so input_length is read as the whole prompt, "
                    "not as the new turn alone."
                )
            clean["session_id"] = before.name
            total = history_tokens + clean["input_length"] + output_tokens
            self._sessions[key] = _Session(before.name, total, length, ids[: length // self._block_tokens])
        clean |= self._timing(row, changes, opens=not history_tokens)
        yield Request(clean, history_tokens + clean["input_length"], output_tokens, not history_tokens, changes)

    def _timing(self, row: dict[str, Any], changes: list[str], *, opens: bool) -> dict[str, float]:
        """AIPerf ignores the concurrency if a row has a `timestamp`, so it gets one only on request."""
        timing = {}
        if row.get("timestamp") is not None and not self._scheduled:
            changes.append("`timestamp` is ignored in {}. Set benchmark.workload.schedule to timestamps to use it.")
        elif row.get("timestamp") is not None:
            timing["timestamp"] = _milliseconds(row, "timestamp")
            if _UNIX_SECONDS[0] < timing["timestamp"] < _UNIX_SECONDS[1]:
                changes.append(
                    "In {}, `timestamp` looks like Unix time in seconds, but is read as milliseconds. "
                    "If it is in seconds, divide benchmark.workload.speedup by 1,000."
                )
        elif self._scheduled and opens:
            near = _near_miss(row, "timestamp")
            remedy = f"Rename `{near}`." if near else "Give it in milliseconds, or remove benchmark.workload.schedule."
            raise RowError(f"`timestamp` is missing. {remedy}")
        if row.get("delay") and (opens or timing):
            changes.append("`delay` is ignored in {}, because it applies only to a later turn that has no timestamp.")
        elif row.get("delay"):
            timing["delay"] = _milliseconds(row, "delay")
        return {key: value / self._speedup for key, value in timing.items()}


def _check_keys(row: dict[str, Any]) -> None:
    if "conversations" in row:
        raise RowError("this is a ShareGPT conversation. Set benchmark.workload.kind to sharegpt.")
    for key in ("text_input", "messages", "payload", "extra"):
        if row.get(key):
            raise RowError(
                f"`{key}` would change what is sent, and a trace is replayed from its lengths and hash_ids alone. "
                "Remove it, or use the kind sharegpt for literal prompts."
            )
    if row.get("hash_ids") in (None, []) and (near := _near_miss(row, "hash_ids")):
        raise RowError(f"`{near}` would be ignored, and the prompts would share nothing. Name it `hash_ids`.")


def _length(row: dict[str, Any], key: str) -> int:
    if key not in row:
        near = _near_miss(row, key)
        remedy = f"Rename `{near}`." if near else "Each row needs input_length and output_length, in tokens."
        raise RowError(f"`{key}` is missing. {remedy}")
    value = _whole(row[key])
    if value is None or not 1 <= value <= LENGTH_LIMIT_TOKENS:
        raise RowError(f"`{key}` is {_shown(row[key])}. Give a whole number from 1 to {LENGTH_LIMIT_TOKENS:,}.")
    return value


def _hash_ids(value: object, input_tokens: int, block_tokens: int) -> list[int]:
    if isinstance(value, list) and set(map(type, value)) != {int}:
        value = [_whole(item) for item in value]
    if not isinstance(value, list) or None in value or min(value) < -(2**63) or max(value) >= 2**64:
        raise RowError("`hash_ids` is not a list of whole numbers of up to 64 bits. Number the blocks 0, 1, 2 and on.")
    needed = -(-input_tokens // block_tokens)
    if len(value) != needed:
        fitting = [size for power in range(16) if -(-input_tokens // (size := 1 << power)) == len(value)]
        example = f": blocks of {fitting[0]} would fit this row" if fitting else ""
        raise RowError(
            f"there are {len(value)} hash_ids, but an input_length of {input_tokens} needs {needed}. "
            f"Give one id for each block of {block_tokens} tokens, the last, shorter one included, or set "
            f"benchmark.workload.blockTokens{example}."
        )
    return value


def _milliseconds(row: dict[str, Any], key: str) -> float:
    try:
        value = float(row[key])
    except (TypeError, ValueError, OverflowError):
        value = -1
    if isinstance(row[key], bool) or not 0 <= value < 1e14:
        raise RowError(f"`{key}` is {_shown(row[key])}. Give a number of milliseconds, 0 or more.")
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
