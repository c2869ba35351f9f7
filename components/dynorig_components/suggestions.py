"""Finds the name that a user probably meant, for "Did you mean ...?"."""

import difflib
from collections.abc import Iterable

TYPO = 0.85
"""A name at least this similar to a known one is a typo."""


def closest(name: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Returns the most similar choice in any letter case, or None if none reaches `cutoff`."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(name[:200].lower().lstrip("-"), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[matches[0]] if matches else None


def closest_key(key: str, keys: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Like `closest`, for dotted keys. It also finds a key that is spelled correctly but nested in the wrong map."""
    parent, _, leaf = key.rpartition(".")
    split = {known: known.rpartition(".") for known in keys}
    siblings = {name: known for known, (above, _, name) in split.items() if above == parent}
    misplaced = [known for known, (_, _, name) in split.items() if name.lower() == leaf.lower()]
    if misplaced and not closest(leaf, siblings, TYPO):
        return min(misplaced, key=len)
    return siblings.get(closest(leaf, siblings, cutoff) or "")
