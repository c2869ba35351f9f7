"""Streams the objects of a JSON array or of a JSON Lines file, in bounded memory."""

import json
import re
from collections.abc import Iterator
from typing import Any

from dynorig_perf.errors import InputError

ROW_LIMIT_CHARACTERS = 16 << 20
_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # Joining files that each have a BOM leaves some inside.
_DECODER = json.JSONDecoder()


def json_rows(pieces: Iterator[str], name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object, with the line on which it starts."""
    scanner = _Scanner(pieces, name)
    if not scanner.take("["):
        while scanner.peek():
            yield scanner.row()
        return
    while not scanner.take("]"):
        yield scanner.row()
        if not scanner.take(",") and scanner.peek() != "]":
            raise scanner.unexpected("a comma or `]`")
    if scanner.peek():
        raise scanner.unexpected("the end of the file")


class _Scanner:
    def __init__(self, pieces: Iterator[str], name: str) -> None:
        self._pieces = pieces
        self._name = name
        self._text = ""
        self._at = 0
        self._line = 1

    def peek(self) -> str:
        """The next character that is not a space; empty at the end of the file."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found.group()

    def take(self, character: str) -> bool:
        if self.peek() != character:
            return False
        self._at += 1
        return True

    def row(self) -> tuple[int, dict[str, Any]]:
        if self.peek() != "{":
            raise self.unexpected("a JSON object")
        line = self._line
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # An error near the end of what has been read, or an open string, may be only a row read in part.
                if error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated"):
                    if len(self._text) - self._at > ROW_LIMIT_CHARACTERS:
                        raise self._refusal(f"a row is longer than {ROW_LIMIT_CHARACTERS:,} characters") from None
                    if self._read_more():
                        continue
                raise self._refusal(f"the row that starts here is not valid JSON ({error.msg})") from None
            except (RecursionError, ValueError):
                raise self._refusal("the row is nested too deeply, or holds an absurdly long number") from None
            self._move_to(end)
            return line, value

    def unexpected(self, expected: str) -> InputError:
        found = repr(self._text[self._at : self._at + 30].partition("\n")[0]) if self.peek() else "the end of the file"
        return self._refusal(f"expected {expected}, found {found}")

    def _refusal(self, cause: str) -> InputError:
        return InputError(
            f"{self._name}, line {self._line}: {cause}. A workload is one JSON object a line, or a JSON array of "
            "objects. Mend that line, or fetch the file again if it was cut short."
        )

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        """At least doubles what is unread, so that a long row is parsed only a few times."""
        parts = [self._text[self._at :]]
        added = 0
        for piece in self._pieces:
            parts.append(piece)
            added += len(piece)
            if added > len(parts[0]):
                break
        self._text, self._at = "".join(parts), 0
        return added > 0
