"""What every workload format is read into."""

from typing import Any, NamedTuple


class Request(NamedTuple):
    row: dict[str, Any]
    """As AIPerf reads it."""
    input_tokens: int
    output_tokens: int


class RowError(Exception):
    """A row cannot be replayed as it is meant. The reader adds the file and the line."""
