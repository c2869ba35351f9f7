"""Names that stored state and older commits refer to."""

import importlib

import pytest


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("dynorig_components.steps", "_StepProvider"),
        ("dynorig.preview.side", "examine"),
        ("dynorig.offline.provider", "main"),
        ("dynorig.program", "deploy"),
        ("dynorig.program", "main"),
        ("dynorig.config.load", "load_plan"),
    ],
)
def test_a_released_name_still_imports(module, name):
    assert callable(getattr(importlib.import_module(module), name))
