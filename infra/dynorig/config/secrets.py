"""Rejects Hugging Face tokens and URLs with credentials while settings are read. `checks` rejects all others."""

import re
from collections.abc import Iterator

from dynorig_perf.errors import Problem
from dynorig_perf.secrets import HF_TOKEN, IN_URL

_TOKEN_NAME = re.compile(r"(?:\w+:|-*)(?:hf|hugging[_-]?face(?:[_-]?hub)?)[_-]?token(?:=.*)?", re.IGNORECASE)
TOKEN_REMEDY = (
    "Remove it, and export HF_TOKEN or run `pulumi config set --secret hfToken`. If it was ever committed, revoke it."
)


def in_text(key: str, text: str) -> Problem | None:
    if HF_TOKEN.search(text):
        return _plain_token(key)
    if IN_URL.search(text):
        remedy = "Results and pod specs show this address: use one that needs none, or a local file."
        return Problem(key, "holds credentials in a URL.", remedy)
    return None


def in_setting(key: str, name: str, value: object) -> Problem | None:
    """Finds a token by its pattern, or by the name of the variable or flag that receives it."""
    if value is not None and _TOKEN_NAME.fullmatch(name) and not key.startswith("serving.secretEnv."):
        return _plain_token(key)
    if isinstance(value, str) and value.startswith("-") and _TOKEN_NAME.fullmatch(value):
        return _plain_token(key)
    return in_text(key, name) or (in_text(key, value) if isinstance(value, str) else None)


def in_lines(name: str, text: str) -> Iterator[Problem]:
    """Finds tokens anywhere in a file, including its comments."""
    for number, line in enumerate(text.split("\n"), 1):
        if HF_TOKEN.search(line):
            yield _plain_token(f"{name}, line {number}")


def _plain_token(key: str) -> Problem:
    return Problem(key, "holds a Hugging Face token in plain text.", TOKEN_REMEDY)
