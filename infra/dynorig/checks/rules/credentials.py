"""Rejects a setting that holds a credential, or the mark that one left where it was hidden."""

from collections.abc import Iterator
from typing import Any

from dynorig.config.plan import Plan, Recipe
from dynorig_components.specs.deployment import MANIFEST_KEY
from dynorig_components.specs.serving import STACK_SECRET
from dynorig_perf.errors import Problem
from dynorig_perf.secrets import HIDDEN, SECRET_PREFIX, redact_written

_EXPORT = f"and export {SECRET_PREFIX}NAME. If it was ever committed, revoke it."
_IN_A_RECIPE = f"Pass it from a Secret: set serving.secretEnv.NAME to {STACK_SECRET}, {_EXPORT}"
_IN_A_MANIFEST = (
    f"Pass it from a Secret: give the variable NAME `valueFrom: {{secretKeyRef: {{name: {STACK_SECRET}, key: NAME}}}}`,"
    f" {_EXPORT}"
)


def problems(plan: Plan) -> Iterator[Problem]:
    settings = plan.model_dump(mode="json", include=set(Recipe.model_fields))
    for key, was_hidden in _hidden(settings, redact_written(settings), ""):
        remedy = _IN_A_RECIPE if key.startswith("serving.") else "Remove it."
        yield Problem(key, _message(was_hidden), _IN_A_MANIFEST if key.startswith(MANIFEST_KEY) else remedy)
    for each in plan.manifest_objects:
        for key, was_hidden in _hidden(each, redact_written(each), each["kind"]):
            yield Problem(MANIFEST_KEY, f"{key} {_message(was_hidden)}", _IN_A_MANIFEST)


def _message(was_hidden: bool) -> str:
    if was_hidden:
        return f"holds {HIDDEN}, which stands for a credential that was left out."
    return "holds a credential in plain text, which anyone who reads the pods would see."


def _hidden(written: Any, shown: Any, key: str) -> Iterator[tuple[str, bool]]:
    """Yields the key of each value that has the mark in `shown`, and whether it was written with the mark."""
    if isinstance(shown, dict):
        for value, (name, inner) in zip(written.values(), shown.items(), strict=False):
            yield from _hidden(value, inner, f"{key}.{name}".removeprefix("."))
    elif isinstance(shown, list):
        for value, inner in zip(written, shown, strict=True):
            named = isinstance(inner, dict) and "name" in inner
            yield from _hidden(value, inner, f"{key}[{inner['name']}]" if named else key)
    elif isinstance(shown, str) and HIDDEN in shown:
        yield key, written == shown
