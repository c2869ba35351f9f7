"""The places in which two JSON values differ, also inside JSON and YAML text."""

import difflib
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import yaml

Keys = tuple[Any, ...]
Unfold = Callable[[Any, Any, Keys], tuple[Any, Any]]
"""Turns two differing values, such as texts that contain JSON, into two dictionaries to compare instead."""


@dataclass(frozen=True)
class Field:
    path: str
    old: Any
    new: Any
    """None where the field is not set."""


class _Name(str):
    """The name of an entry in a Kubernetes list."""


def diff(old: Any, new: Any, unfold: Unfold | None = None, keys: Keys = ()) -> Iterator[tuple[Keys, Any, Any]]:
    """Yields the keys that lead to each difference, and its old and new value. A missing key is the same as None."""
    if _same(old, new):
        return
    before, after = unfold(old, new, keys) if unfold else (old, new)
    if _are_maps(before) and _are_maps(after) and len(before) == len(after):
        before, after = dict(enumerate(before)), dict(enumerate(after))
    inside = []
    if isinstance(before, dict) and isinstance(after, dict):
        for key in sorted(before | after, key=lambda key: (isinstance(key, int) and key, str(key))):
            inside += list(diff(before.get(key), after.get(key), unfold, (*keys, key)))
    yield from inside or [(keys, old, new)]


def differences(old: Any, new: Any) -> list[Field]:
    """Like `diff`, but it also looks inside JSON and YAML text, and matches the entries of a list by name."""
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


def _are_maps(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _same(old: Any, new: Any) -> bool:
    """Compares like `==`, but tells true from 1."""
    if isinstance(old, dict) and isinstance(new, dict):
        return all(_same(old.get(key), new.get(key)) for key in old.keys() | new.keys())
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_same, old, new))
    return bool(old == new) and isinstance(old, bool) == isinstance(new, bool)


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
    if not _are_maps(value) or not all(isinstance(item.get("name"), str) for item in value):
        return None
    named = {_Name(item["name"]): item for item in value}
    return named if len(named) == len(value) else None


def _path(keys: Keys) -> str:
    parts = (f".{key}" if type(key) is str and re.fullmatch(r"[\w-]+", key) else f"[{key}]" for key in keys)
    return "".join(parts).removeprefix(".")
