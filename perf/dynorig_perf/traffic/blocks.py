"""Numbers the blocks of prompts, so that prompts with the same start have the same first numbers."""

import hashlib
import secrets
import sqlite3
from array import array

BLOCK_TOKENS = 64
BYTES_PER_TOKEN = 4
_STEP_BYTES = 64


class Blocks:
    """A log gives a prompt's token count, but not where each block ends in its text.

    A prompt therefore takes over the blocks of the longest start that it shares with an earlier one, and its other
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
        hashes, full = self._hashes(model, prompt), tokens // BLOCK_TOKENS
        start, ids = self._longest_known(hashes)
        del ids[full:]
        shared = len(ids)
        new = -(-tokens // BLOCK_TOKENS) - shared
        ids.extend(range(self._next_id, self._next_id + new))
        self._next_id += new
        number = self._database.execute("INSERT INTO prompts VALUES (?)", [ids.tobytes()]).lastrowid or 0
        if hashes:
            steps_per_block = (len(hashes) - start) * BLOCK_TOKENS / max(1, tokens - shared * BLOCK_TOKENS)
            ends = (
                (hashes[min(start + max(1, int(count * steps_per_block)), len(hashes) - 1)], number, shared + count)
                for count in range(1, full - shared + 1)
            )
            self._database.executemany("REPLACE INTO ends VALUES (?, ?, ?)", ends)
        return number, shared * BLOCK_TOKENS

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
