"""What every workload format is read into."""

from collections.abc import Collection
from typing import Any, NamedTuple


class Request(NamedTuple):
    row: dict[str, Any]
    """As AIPerf reads it."""
    input_tokens: int
    """The whole prompt, with the earlier turns of its conversation."""
    output_tokens: int
    opens_conversation: bool = True
    changes: Collection[str] = ()
    """How the request differs from the file's row. Each is a sentence in which `{}` stands for a number of rows."""
    prompt_hash: int | None = None
    """Equal for literal prompts that are the same."""
    shared_tokens: int = 0
    """The start of the prompt that an earlier request had too, and that a prefix cache can skip."""


class RowError(Exception):
    """A row cannot be replayed as it is meant. The reader adds the file and the line."""


def unknown_keys(row: dict[str, Any], known: Collection[str]) -> list[str]:
    """A change for each key that has a value and is not replayed."""
    names = (repr(key[:40])[1:-1].replace("{}", "") for key in row if key not in known and row[key] is not None)
    return [f"`{name}` is ignored in {{}}." for name in names]
