"""Mooncake traces: lengths, hashes that say which blocks the prompts share, and optional sessions and timing."""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from statistics import median
from typing import Any, NamedTuple

from dynorig_perf.specs import WorkloadSpec
from dynorig_perf.workloads.rows import RowError, WorkloadRequest, unknown_keys

BLOCK_TOKENS = 512
LENGTH_LIMIT_TOKENS = 10_000_000
UNIX_SECONDS = (1e9, 4e9)

_KEYS = ("input_length", "output_length", "hash_ids", "session_id", "timestamp", "delay")
_NO_SESSION = ("", "nan", "none", "null", "n/a", "<na>", "-1")
"""How data tools write a missing value."""
_UNIT_KEY = "benchmark.workload.timeUnit"
_UNITS = {"s": (1000, "seconds"), "ms": (1, "milliseconds"), "us": (0.001, "microseconds")}
_LIKELY_RATE = 50
_LIKELY_RATE_WITH_FRACTIONS = 10
"""In requests per second. Timestamps in seconds give 1,000 times their true rate, and often have fractions."""
_LONGEST_LIKELY_DELAY_SECONDS = 1000
_LENGTH_SLACK = 1.05
_MOST_KNOWN_BLOCKS = 2_000_000
_ROWS_TO_FIND_BLOCK_SIZE = 1000


class _Session(NamedTuple):
    """A conversation up to its latest turn."""

    name: str
    history_tokens: int = 0
    input_length: int = 0
    full_blocks: list[int] = []


class TraceReader:
    """Turns rows into requests. Rows with one `session_id` are a chat, whose turns AIPerf sends with their history."""

    def __init__(self, spec: WorkloadSpec) -> None:
        self._block_tokens = spec.block_tokens or BLOCK_TOKENS
        self._scheduled = spec.schedule == "timestamps"
        self._speedup = (spec.speedup or 1) if self._scheduled else 1
        self._unit = spec.time_unit
        self._sessions: dict[str, _Session] = {}
        self._known_blocks: set[int] = set()

    def __call__(self, row: dict[str, Any]) -> Iterator[WorkloadRequest]:
        _check_keys(row)
        length, output_tokens = token_count(row, "input_length"), token_count(row, "output_length")
        clean: dict[str, Any] = {"input_length": length, "output_length": output_tokens}
        if row.get("hash_ids") not in (None, []):
            clean["hash_ids"] = _hash_ids(row["hash_ids"], length, self._block_tokens)
        changes, history_tokens = unknown_keys(row, _KEYS), 0
        if (key := _session_key(row.get("session_id"), changes)) is not None:
            ids = clean.get("hash_ids", [])
            before = self._sessions.get(key) or _Session(f"s{len(self._sessions) + 1}")
            history_tokens, blocks = before.history_tokens, before.full_blocks
            if blocks and length > before.input_length and ids[: len(blocks)] == blocks:
                if history_tokens > length * _LENGTH_SLACK:
                    raise RowError(
                        f"`input_length` is {length:,}, but the earlier turns of its session and their answers already "
                        f"hold {history_tokens:,} tokens. Remove `session_id`: the hash_ids keep the sharing."
                    )
                clean = {"input_length": max(1, length - history_tokens), "output_length": output_tokens}
                changes.append(
                    "In {}, hash_ids repeat those of the turn before, so input_length is read as the whole prompt, "
                    "not as the new turn alone."
                )
            clean["session_id"] = before.name
            total = history_tokens + clean["input_length"] + output_tokens
            self._sessions[key] = _Session(before.name, total, length, ids[: length // self._block_tokens])
        clean |= self._timing(row, changes, opens=not history_tokens)
        if "hash_ids" in clean and (rest := length % self._block_tokens):
            clean["hash_ids"] = [*clean["hash_ids"][:-1], _partial_block(clean["hash_ids"][-1], rest)]
        yield WorkloadRequest(
            clean,
            history_tokens + clean["input_length"],
            output_tokens,
            not history_tokens,
            changes,
            shared_tokens=history_tokens or min(length, self._shared_tokens(clean.get("hash_ids", []))),
        )

    def _shared_tokens(self, ids: list[int]) -> int:
        """The length of the leading blocks that an earlier row had too."""
        shared = next((at for at, block in enumerate(ids) if block not in self._known_blocks), len(ids))
        if len(self._known_blocks) < _MOST_KNOWN_BLOCKS:
            self._known_blocks.update(ids[shared:])
        return shared * self._block_tokens

    def _timing(self, row: dict[str, Any], changes: list[str], *, opens: bool) -> dict[str, float]:
        """AIPerf ignores the concurrency if a row has a `timestamp`, so it gets one only on request."""
        timing = {}
        if row.get("timestamp") is not None and not self._scheduled:
            changes.append("`timestamp` is ignored in {}. Set benchmark.workload.schedule to timestamps to use it.")
        elif row.get("timestamp") is not None:
            timing["timestamp"] = _milliseconds(row, "timestamp", self._unit)
        elif self._scheduled and opens:
            near = _near_miss(row, "timestamp")
            remedy = f"Rename `{near}`." if near else "Give it one, or remove benchmark.workload.schedule."
            raise RowError(f"`timestamp` is missing. {remedy}")
        if row.get("delay") and (opens or timing):
            changes.append("`delay` is ignored in {}, because it applies only to a later turn that has no timestamp.")
        elif row.get("delay"):
            timing["delay"] = _milliseconds(row, "delay", self._unit)
            if not self._unit:
                changes.append(f"`delay` is read as milliseconds in {{}}. Set {_UNIT_KEY} to confirm or change that.")
        return {key: value / self._speedup for key, value in timing.items()}


def smaller_block_tokens(rows: Iterable[dict[str, Any]]) -> int | None:
    """The block size that the first row with several ids has, if that is a power of two below the usual one.

    Too few ids prove no larger size, because they may stand for the prompt's start alone.
    """
    for row in islice(rows, _ROWS_TO_FIND_BLOCK_SIZE):
        ids, length = row.get("hash_ids"), _whole(row.get("input_length"))
        if isinstance(ids, list) and len(ids) > 1 and length:
            return next((size for size in _fitting_sizes(length, len(ids)) if size < BLOCK_TOKENS), None)
    return None


def look_like_seconds(starts: Sequence[float]) -> bool:
    """Whether timestamps that were read as milliseconds may well be seconds."""
    first, last = min(starts), max(starts)
    rate = (len(starts) - 1) * 1000 / (last - first)
    has_fractions = any(abs(start - round(start)) > 1e-3 for start in starts)
    is_unix_time = UNIX_SECONDS[0] < first < UNIX_SECONDS[1]
    return is_unix_time or rate > (_LIKELY_RATE_WITH_FRACTIONS if has_fractions else _LIKELY_RATE)


def delays_look_like_seconds(delays: Sequence[float]) -> bool:
    """Whether pauses that were read as milliseconds would, as seconds, also suit a user or a tool."""
    return median(delays) < _LONGEST_LIKELY_DELAY_SECONDS


def token_count(row: dict[str, Any], key: str) -> int:
    if key not in row:
        near = _near_miss(row, key)
        remedy = f"Rename `{near}`." if near else "Each row needs input_length and output_length, in tokens."
        raise RowError(f"`{key}` is missing. {remedy}")
    value = _whole(row[key])
    if value is None or not 1 <= value <= LENGTH_LIMIT_TOKENS:
        raise RowError(f"`{key}` is {_shown(row[key])}. Give a whole number from 1 to {LENGTH_LIMIT_TOKENS:,}.")
    return value


def _fitting_sizes(input_tokens: int, blocks: int) -> list[int]:
    return [size for power in range(16) if -(-input_tokens // (size := 1 << power)) == blocks]


def _session_key(value: object, changes: list[str]) -> str | None:
    """None for a row that stands alone. Data tools also write the session 7 as 7.0 or "7"."""
    if isinstance(value, bool | list | dict) or (isinstance(value, float) and abs(value) >= 2**53):
        raise RowError(f"`session_id` is {_shown(value)}. Give a text or a whole number, or remove it.")
    key = str(value if not isinstance(value, float) or math.isnan(value) or value % 1 else int(value)).strip()
    if key.lower() not in _NO_SESSION:
        return key
    if value not in (None, ""):
        changes.append("`session_id` is a missing value, such as NaN or -1, in {}, so each is sent on its own.")
    return None


def _partial_block(block: int, tokens: int) -> int:
    """AIPerf keeps one text for each id, so a block that is cut short needs an id for each of its lengths."""
    return int.from_bytes(hashlib.blake2b(f"{block}:{tokens}".encode(), digest_size=7).digest())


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


def _hash_ids(value: object, input_tokens: int, block_tokens: int) -> list[int]:
    if isinstance(value, list) and set(map(type, value)) != {int}:
        value = [_whole(item) for item in value]
    if not isinstance(value, list) or None in value or min(value) < -(2**63) or max(value) >= 2**64:
        raise RowError("`hash_ids` is not a list of whole numbers of up to 64 bits. Number the blocks 0, 1, 2 and on.")
    needed = -(-input_tokens // block_tokens)
    if len(value) != needed:
        fitting = _fitting_sizes(input_tokens, len(value))
        example = f": blocks of {fitting[0]} would fit this row" if fitting else ""
        raise RowError(
            f"there are {len(value)} hash_ids, but an input_length of {input_tokens} needs {needed}. "
            f"Give one id for each block of {block_tokens} tokens, the last, shorter one included, or set "
            f"benchmark.workload.blockTokens{example}."
        )
    return value


def _milliseconds(row: dict[str, Any], key: str, unit: str | None) -> float:
    factor, name = _UNITS[unit or "ms"]
    try:
        value = float(row[key]) * factor
    except (TypeError, ValueError, OverflowError):
        value = -1
    if isinstance(row[key], bool) or not 0 <= value < 1e14:
        raise RowError(f"`{key}` is {_shown(row[key])}. Give a number of {name}, 0 or more, or set {_UNIT_KEY}.")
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
