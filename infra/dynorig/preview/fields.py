"""The fields in which two values differ, looking inside JSON and YAML text."""

import difflib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml


@dataclass(frozen=True)
class Field:
    path: str
    old: Any
    new: Any
    """None where the field is not set."""


def differences(old: Any, new: Any, path: str = "") -> Iterator[Field]:
    if _same(old, new):
        return
    if isinstance(old, str) and isinstance(new, str):
        before, after = _parsed(old, path), _parsed(new, path)
        inside = list(differences(before, after, path)) if before and after else []
        yield from inside or [Field(path, old, new)]
    elif isinstance(old, dict) and isinstance(new, dict):
        for key in sorted(old.keys() | new.keys(), key=str):
            yield from differences(old.get(key), new.get(key), _joined(path, str(key)))
    elif (before := _by_name(old)) and (after := _by_name(new)) and not _same(before, after):
        for name in before | after:
            yield from differences(before.get(name), after.get(name), f"{path}[{name}]")
    elif _are_maps(old) and _are_maps(new) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(pair[0], pair[1], f"{path}[{index}]")
    else:
        yield Field(path, old, new)


def changed_lines(old: str, new: str) -> tuple[int, int]:
    """How many were added, and how many removed."""
    before, after = old.splitlines(keepends=True), new.splitlines(keepends=True)
    kept = sum(block.size for block in difflib.SequenceMatcher(None, before, after).get_matching_blocks())
    return len(after) - kept, len(before) - kept


def changed_words(old: list[str], new: list[str]) -> tuple[list[str], list[str]]:
    """Of two command lines, the parts that differ, each between the words beside it."""
    before: list[str] = []
    after: list[str] = []
    for group in difflib.SequenceMatcher(None, old, new, autojunk=False).get_grouped_opcodes(1):
        before += ["…", *old[group[0][1] : group[-1][2]]]
        after += ["…", *new[group[0][3] : group[-1][4]]]
    return before, after


def _same(old: Any, new: Any) -> bool:
    """In Python, true equals 1."""
    if isinstance(old, dict) and isinstance(new, dict):
        return all(_same(old.get(key), new.get(key)) for key in old.keys() | new.keys())
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_same, old, new))
    return bool(old == new) and isinstance(old, bool) == isinstance(new, bool)


def _parsed(text: str, path: str) -> dict[Any, Any] | None:
    try:
        value = yaml.safe_load(text) if path.endswith(".yaml]") else json.loads(text)
    except (ValueError, RecursionError, yaml.YAMLError):
        return None
    return value if isinstance(value, dict) else None


def _are_maps(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _by_name(value: Any) -> dict[Any, Any] | None:
    """Kubernetes' lists, such as `env`, so that one new entry does not shift all the others."""
    if not _are_maps(value) or not all(isinstance(item.get("name"), str) for item in value):
        return None
    named = {item["name"]: item for item in value}
    return named if len(named) == len(value) else None


def _joined(path: str, key: str) -> str:
    return f"{path}.{key}".removeprefix(".") if re.fullmatch(r"[\w-]+", key) else f"{path}[{key}]"
