"""Writes a log's requests as a trace, in the order of their arrival, with the blocks that their prompts share."""

import hashlib
import itertools
import json
import math
import random
import secrets
import sqlite3
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from dynorig_perf.errors import InputError, RunError
from dynorig_perf.traffic.logs import Columns, LoggedRequest, TimeReader, read_log
from dynorig_perf.workloads.rows import RowError
from dynorig_perf.workloads.trace import BLOCK_TOKENS, LENGTH_LIMIT_TOKENS

Tokenize = Callable[[str], list[int]]
_MOST_LOST_REUSE = 0.01
"""The share of all prompt tokens whose reuse may be lost to blocks of the usual size."""
_TICKS = {60_000: "minute", 1000: "second"}
"""The steps of a coarse clock, in milliseconds."""
_SMALL_BLOCK_TOKENS = 64
_BYTES_PER_TOKEN = 4
_STEP_BYTES = 64


@dataclass
class Shape:
    """What a trace holds."""

    requests: int = 0
    seconds: float = 0
    input_lengths: Counter[int] = field(default_factory=Counter)
    output_lengths: Counter[int] = field(default_factory=Counter)
    block_tokens: int = BLOCK_TOKENS
    reuse: float | None = None
    """The share of prompt tokens that a perfect prefix cache would skip. None if the log holds no prompts."""
    left_out: Counter[str] = field(default_factory=Counter)
    estimated: Counter[str] = field(default_factory=Counter)


def import_log(
    log: Path,
    trace: Path,
    *,
    columns: Columns | None = None,
    time_unit: str | None = None,
    tokenize: Tokenize | None = None,
    on_row: Callable[[int], object] = lambda _: None,
) -> Shape:
    """Writes the log as a trace. `trace` must be a new file. `on_row` is given the number of rows read so far."""
    if not log.is_file():
        raise InputError(f"{log} is not a file. Check the path, or save the log to a file first.")
    if trace.exists() or trace.is_symlink():
        raise InputError(f"{trace} exists, and is never overwritten. Remove it, or give -o another name.")
    try:
        # With no name, SQLite spills to a file that it has already unlinked, so memory does not grow with the log.
        with closing(sqlite3.connect("")) as database:
            draft = _Draft(database, TimeReader(time_unit), tokenize)
            for count, (place, request) in enumerate(read_log(log, columns or Columns()), 1):
                try:
                    draft.add(request)
                except RowError as error:
                    raise InputError(f"{place}: {error}") from None
                on_row(count)
            if not draft.shape.requests:
                causes = "".join(f" Left out: {count:,} {why}." for why, count in draft.shape.left_out.items())
                raise InputError(
                    f"{log} holds no usable request.{causes} Each needs `usage`, or a prompt and `max_tokens`. "
                    "Name other keys with --input-column and --output-column."
                )
            _write(draft.rows(), trace)
    except sqlite3.OperationalError as error:
        raise RunError(f"The temporary file failed: {error}. Set TMPDIR to a folder with free space.") from None
    return draft.shape


class _Draft:
    """Collects requests in a database, because a log is often in the order in which they ended."""

    def __init__(self, database: sqlite3.Connection, times: TimeReader, tokenize: Tokenize | None) -> None:
        self.shape = Shape()
        self._database, self._blocks, self._times, self._tokenize = database, Blocks(database), times, tokenize
        self._timed: bool | None = None
        self._shared_tokens: Counter[int] = Counter()
        """For each size of block."""
        self._step_ms = 0
        """The largest of which every time is a multiple."""
        database.execute("CREATE TABLE requests (time REAL, input INT, output INT, prompt INT)")
        database.execute("CREATE TABLE named (id INT, copy INT, counted INT, PRIMARY KEY (id, copy)) WITHOUT ROWID")

    def add(self, request: LoggedRequest) -> None:
        output = request.output_limit if request.output_tokens is None else request.output_tokens
        if why := _why_left_out(request, output) or self._repeats(request):
            self.shape.left_out[why] += 1
            return
        if self._timed not in (None, timed := request.time is not None):
            raise RowError("only some of the requests have a time. Give each one a time, or remove those without.")
        self._timed, time = timed, self._times(request.time) if timed else None
        self._step_ms = math.gcd(self._step_ms, round((time or 0) * 1000))
        prompt = request.prompt.encode(errors="replace")
        if self._tokenize:
            prompt = array("I", self._tokenize(prompt.decode())).tobytes()
        tokens = request.input_tokens or max(1, -(-len(prompt) // _BYTES_PER_TOKEN))
        if request.input_tokens is None:
            how = "by the tokenizer, without the chat template" if self._tokenize else "at 4 bytes per token"
            self.shape.estimated[f"input lengths, {how}"] += 1
        if request.output_tokens is None:
            self.shape.estimated["output lengths, as the request's limit"] += 1
        elif request.several_answers:
            self.shape.estimated["output lengths, as the sum of the answers that `n` asked for"] += 1
        number = None
        if prompt:
            number, shared = self._blocks.add(request.model, prompt, tokens)
            self._shared_tokens.update({size: shared - shared % size for size in (_SMALL_BLOCK_TOKENS, BLOCK_TOKENS)})
        self._database.execute("INSERT INTO requests VALUES (?, ?, ?, ?)", [time, tokens, output, number])
        self.shape.requests += 1
        self.shape.input_lengths[tokens] += 1
        self.shape.output_lengths[output or 0] += 1

    def _repeats(self, request: LoggedRequest) -> str | None:
        """Exports that overlap hold a row twice. A retry has the same id, but a time of its own."""
        if request.request_id in (None, "", "-"):
            return None
        name, copy, counted = hash(str(request.request_id)), hash(repr(request)), request.output_tokens is not None
        before = self._database.execute("SELECT counted FROM named WHERE id = ? LIMIT 1", [name]).fetchone()
        if before and before[0] != counted:
            raise RowError(
                "an earlier row has this request's id, and only one of the two has `usage`, so it would count twice. "
                "Join each request and its response into one row."
            )
        added = self._database.execute("INSERT OR IGNORE INTO named VALUES (?, ?, ?)", [name, copy, counted])
        return None if added.rowcount else "that repeat an earlier row"

    def _arrivals(self) -> Iterator[tuple[int | None, int, int, int | None]]:
        """The requests in order, each with its milliseconds since the first.

        Those within one tick of a coarse clock did not arrive together, and replaying them so would inflate TTFT.
        """
        first, last = self._database.execute("SELECT min(time), max(time) FROM requests").fetchone()
        requests = self._database.execute("SELECT * FROM requests ORDER BY time, rowid")
        tick = next((each for each in _TICKS if first != last and self._step_ms % each == 0), None)
        chance = random.Random(0)
        for time, group in itertools.groupby(requests, key=lambda request: request[0]):
            start = None if time is None else round((time - first) * 1000)
            if start is None or tick is None:
                yield from ((start, tokens, output, number) for _, tokens, output, number in group)
                continue
            tied = list(group)
            offsets = [0] if len(tied) == 1 else sorted(chance.randrange(tick) for _ in tied)
            if time == first:
                offsets[0] = 0
            if len(tied) > 1:
                self.shape.estimated[f"arrival times, at random within the {_TICKS[tick]} that they share"] += len(tied)
            yield from ((start + offset, *request[1:]) for offset, request in zip(offsets, tied, strict=True))

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yields the trace, and completes `shape`."""
        shape, shared = self.shape, self._shared_tokens
        total = sum(length * count for length, count in shape.input_lengths.items())
        if shared[_SMALL_BLOCK_TOKENS] - shared[BLOCK_TOKENS] > _MOST_LOST_REUSE * total:
            shape.block_tokens = _SMALL_BLOCK_TOKENS
        shape.reuse = shared[shape.block_tokens] / total if shared else None
        stride = shape.block_tokens // _SMALL_BLOCK_TOKENS
        for time, tokens, output, number in self._arrivals():
            row: dict[str, Any] = {}
            if time is not None:
                row["timestamp"], shape.seconds = time, time / 1000
            row |= {"input_length": tokens, "output_length": output}
            if number is not None:
                # An id stands for the whole prompt up to there, so a large block takes that of its last small one.
                ids = self._blocks.ids(number)
                row["hash_ids"] = [ids[min(at + stride, len(ids)) - 1] for at in range(0, len(ids), stride)]
            yield row


class Blocks:
    """Numbers the blocks of each prompt, although a log does not say where they end in its text.

    A prompt takes over the blocks of the longest start that it shares with an earlier one, and its other
    tokens are spread evenly over the rest. The database sees only hashes, whose key is never stored.
    """

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._key = secrets.token_bytes(32)
        self._next_id = 0
        database.execute("CREATE TABLE prompts (ids BLOB)")
        database.execute("CREATE TABLE ends (hash BLOB PRIMARY KEY, prompt INT, blocks INT) WITHOUT ROWID")

    def add(self, model: str, prompt: bytes, tokens: int) -> tuple[int, int]:
        """Returns the prompt's number, and how many of its tokens are in blocks that an earlier prompt had."""
        hashes, full = self._hashes(model, prompt), tokens // _SMALL_BLOCK_TOKENS
        start, ids = self._longest_known(hashes)
        del ids[full:]
        shared = len(ids)
        new = -(-tokens // _SMALL_BLOCK_TOKENS) - shared
        ids.extend(range(self._next_id, self._next_id + new))
        self._next_id += new
        number = self._database.execute("INSERT INTO prompts VALUES (?)", [ids.tobytes()]).lastrowid or 0
        if hashes:
            steps_per_block = (
                (len(hashes) - start) * _SMALL_BLOCK_TOKENS / max(1, tokens - shared * _SMALL_BLOCK_TOKENS)
            )
            ends = (
                (hashes[min(start + max(1, int(count * steps_per_block)), len(hashes) - 1)], number, shared + count)
                for count in range(1, full - shared + 1)
            )
            self._database.executemany("REPLACE INTO ends VALUES (?, ?, ?)", ends)
        return number, shared * _SMALL_BLOCK_TOKENS

    def ids(self, number: int) -> "array[int]":
        return array("q", self._database.execute("SELECT ids FROM prompts WHERE rowid = ?", [number]).fetchone()[0])

    def _hashes(self, model: str, prompt: bytes) -> list[bytes]:
        """A hash of everything up to the end of each step. Models share no cache."""
        state, hashes = hashlib.blake2b(ascii(model).encode(), key=self._key, digest_size=12), []
        for at in range(0, len(prompt), _STEP_BYTES):
            state.update(prompt[at : at + _STEP_BYTES])
            hashes.append(state.digest())
        return hashes

    def _longest_known(self, hashes: list[bytes]) -> tuple[int, "array[int]"]:
        """The last step at which a known block ends, and the blocks up to there."""
        for step in reversed(range(len(hashes))):
            end = self._database.execute("SELECT prompt, blocks FROM ends WHERE hash = ?", [hashes[step]]).fetchone()
            if end:
                return step, self.ids(end[0])[: end[1]]
        return 0, array("q")


def load_tokenizer(name: str) -> Tokenize:
    """Loads a tokenizer without its own code. `name` is the file, its folder or a Hugging Face repository."""
    path = Path(name).expanduser()
    file = path / "tokenizer.json" if path.is_dir() else path
    try:
        tokenizer = (Tokenizer.from_file(file) if path.exists() else Tokenizer.from_pretrained(name)).compile()
    except Exception as error:  # The Hub's client raises its HTTP library's errors too.
        raise InputError(
            f"--tokenizer: {name} gives no usable tokenizer.json ({error}). "
            "Check the path or the name, and set HF_TOKEN for a gated model."
        ) from None
    return lambda text: tokenizer.encode(text, add_special_tokens=False, padding=None, truncation=None).ids


def _why_left_out(request: LoggedRequest, output: int | None) -> str | None:
    if request.failed:
        return "that failed"
    if request.input_tokens == 0 or not (request.input_tokens or request.prompt):
        return "with no prompt or input length"
    if not output or output > LENGTH_LIMIT_TOKENS:
        return "with no output length"
    return None


def _write(rows: Iterator[dict[str, Any]], trace: Path) -> None:
    trace.parent.mkdir(parents=True, exist_ok=True)
    file = trace.open("x", encoding="utf-8")
    try:
        with file:
            file.writelines(json.dumps(row, separators=(",", ":")) + "\n" for row in rows)
    except BaseException:
        trace.unlink()
        raise
