"""The fields in which two values differ, looking inside JSON and YAML text."""

import difflib
import json
import re
from dataclasses import dataclass
from typing import Any

import yaml

from dynorig.diffs.trees import Keys, are_maps, diff


@dataclass(frozen=True)
class Field:
    path: str
    old: Any
    new: Any
    """None where the field is not set."""


class _Name(str):
    """The name of an entry in a Kubernetes list."""


def differences(old: Any, new: Any) -> list[Field]:
    return [Field(_path(keys), before, after) for keys, before, after in diff(old, new, _unfolded)]


def changed_lines(old: str, new: str) -> tuple[int, int]:
    """The numbers of added and of removed lines."""
    before, after = old.splitlines(keepends=True), new.splitlines(keepends=True)
    kept = sum(block.size for block in difflib.SequenceMatcher(None, before, after).get_matching_blocks())
    return len(after) - kept, len(before) - kept


def changed_words(old: list[str], new: list[str]) -> tuple[list[str], list[str]]:
    """The parts in which two command lines differ, with one word of context on each side."""
    before: list[str] = []
    after: list[str] = []
    for group in difflib.SequenceMatcher(None, old, new, autojunk=False).get_grouped_opcodes(1):
        before += ["…", *old[group[0][1] : group[-1][2]]]
        after += ["…", *new[group[0][3] : group[-1][4]]]
    return before, after


def _unfolded(old: Any, new: Any, keys: Keys) -> tuple[Any, Any]:
    before, after = (_parsed(value, keys) if isinstance(value, str) else _by_name(value) for value in (old, new))
    return (before, after) if before and after else (old, new)


def _parsed(text: str, keys: Keys) -> dict[Any, Any] | None:
    try:
        value = yaml.safe_load(text) if keys and str(keys[-1]).endswith(".yaml") else json.loads(text)
    except (ValueError, RecursionError, yaml.YAMLError):
        return None
    return value if isinstance(value, dict) else None


def _by_name(value: Any) -> dict[Any, Any] | None:
    """Keys a list such as `env` by name, so that one new entry does not shift all the others."""
    if not are_maps(value) or not all(isinstance(item.get("name"), str) for item in value):
        return None
    named = {_Name(item["name"]): item for item in value}
    return named if len(named) == len(value) else None


def _path(keys: Keys) -> str:
    parts = (f".{key}" if type(key) is str and re.fullmatch(r"[\w-]+", key) else f"[{key}]" for key in keys)
    return "".join(parts).removeprefix(".")
