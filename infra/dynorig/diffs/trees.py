"""The places in which two JSON values differ."""

from collections.abc import Callable, Iterator
from typing import Any

Keys = tuple[Any, ...]
Unfold = Callable[[Any, Any, Keys], tuple[Any, Any]]
"""Turns two differing values, such as texts that contain JSON, into two dictionaries to compare instead."""


def diff(old: Any, new: Any, unfold: Unfold | None = None, keys: Keys = ()) -> Iterator[tuple[Keys, Any, Any]]:
    """Yields the keys that lead to each difference, and its old and new value. A missing key is the same as None."""
    if _same(old, new):
        return
    before, after = unfold(old, new, keys) if unfold else (old, new)
    if are_maps(before) and are_maps(after) and len(before) == len(after):
        before, after = dict(enumerate(before)), dict(enumerate(after))
    inside = []
    if isinstance(before, dict) and isinstance(after, dict):
        for key in sorted(before | after, key=lambda key: (isinstance(key, int) and key, str(key))):
            inside += list(diff(before.get(key), after.get(key), unfold, (*keys, key)))
    yield from inside or [(keys, old, new)]


def are_maps(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _same(old: Any, new: Any) -> bool:
    """Unlike `==`, it tells true from 1."""
    if isinstance(old, dict) and isinstance(new, dict):
        return all(_same(old.get(key), new.get(key)) for key in old.keys() | new.keys())
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_same, old, new))
    return bool(old == new) and isinstance(old, bool) == isinstance(new, bool)
