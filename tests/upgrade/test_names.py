"""Names that users' stored files refer to."""

import importlib

import pytest


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("dynorig_components.steps", "_StepProvider"),  # Pickled in every stack's state.
        ("dynorig.program", "main"),  # Called by a project's `__main__.py`, and by `preview --base` in either commit.
    ],
)
def test_a_stored_name_still_imports(module, name):
    assert callable(getattr(importlib.import_module(module), name))
