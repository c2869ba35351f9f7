"""The two failures that are shown to users as a message, with no traceback."""

import os
from dataclasses import dataclass

from dynorig_perf.secrets import redact

KEY_ADVICE = (
    "Check --api-key-env NAME, the variable that holds this server's key: no key is sent without it. "
    "If the server wants it in a header such as `api-key`, add --api-key-header."
)
TOKENIZER_CODE_ADVICE = (
    "The tokenizer needs its own Python code. If you trust that code, set benchmark.trustTokenizerCode."
)


class InputError(Exception):
    """A setting or a file cannot be used. The message names it and the next step. Exit code 2."""


class RunError(Exception):
    """The run failed or its result is not valid. The message gives the cause and the next step. Exit code 1."""


def explain(error: BaseException) -> str:
    """A message for any error that ends a Job or a benchmark."""
    if isinstance(error, InputError | RunError):
        message = str(error)
    elif isinstance(error, KeyboardInterrupt):
        message = "The run was stopped before it had finished. What it finished is kept."
    elif isinstance(error, OSError) and error.strerror:
        message = (
            f"{error.filename or 'A file'}: {error.strerror}, as uid {os.getuid()}. "
            "Check the permissions and the free space."
        )
    else:
        message = f"The run failed unexpectedly, with {type(error).__name__}: {error}. Please report this."
    return redact(message)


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


@dataclass(frozen=True)
class Advice(Problem):
    """A warning that the result need not repeat, such as one about whether the run will start."""

    warning: bool = True
