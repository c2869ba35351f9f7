"""What each released commit stored. `released/COMMIT` was written by that commit, so never regenerate it.

A state is the output of `pulumi stack export --show-secrets`, less the Jobs' code, `managedFields`, source positions
and the secrets provider. Local paths have become `/project` and `/state`.
"""

import gzip
import json
from pathlib import Path

RELEASED = Path(__file__).parent / "released"
RELEASES = ["f459c88", "2441231"]
LATEST = RELEASES[-1]


def stored_text(release, name):
    file = RELEASED / release / name
    return (gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()).decode()


def stored(release, name):
    return json.loads(stored_text(release, name))


def flatten(tree, prefix=""):
    if not isinstance(tree, dict | list) or not tree:
        return {prefix.removesuffix("."): tree}
    children = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {key: value for name, child in children for key, value in flatten(child, f"{prefix}{name}.").items()}


def lost(then, now):
    """The dotted keys of `then` that `now` lacks or gives another value. New keys are allowed."""
    values = flatten(now)
    return {key for key, value in flatten(then).items() if values.get(key, "gone") != value}
