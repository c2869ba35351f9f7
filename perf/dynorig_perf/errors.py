"""The two failures that are shown to users as a message, with no traceback."""

from dataclasses import dataclass


class InputError(Exception):
    """A setting or a file cannot be used. The message names it and the next step. Exit code 2."""


class RunError(Exception):
    """The run failed or its result is not valid. The message gives the cause and the next step. Exit code 1."""


@dataclass(frozen=True)
class Problem:
    """One finding of an offline check."""

    key: str
    """The dotted config key as users write it, or a file and line."""
    message: str
    """The value and the limit that it breaks."""
    remedy: str
    warning: bool = False
    """A warning does not stop a run."""

    def __str__(self) -> str:
        return f"{self.key}: {self.message} {self.remedy}"
