"""Programs that follow the released docs still run. `signatures.json` holds the names that those docs show."""

import importlib
import inspect
import json

import pydantic
import pytest

from dynorig.offline.mocks import declare
from tests.upgrade.releases import RELEASED, stored_text

SIGNATURES = json.loads((RELEASED / "signatures.json").read_text())


def test_the_program_in_the_released_docs_declares_its_resources_in_order():
    source = stored_text("f459c88", "program.py.txt")

    names = [each.name for each in declare(lambda: exec(source, {}), "mine", {})]

    expected = ["storage-claim", "download-wait", "server-deployment", "server-wait", "benchmark-wait"]
    assert [name for name in names if name in expected] == expected


@pytest.mark.parametrize("name", SIGNATURES)
def test_every_released_call_is_still_accepted(name):
    module, _, attribute = name.rpartition(".")
    released, public = SIGNATURES[name], getattr(importlib.import_module(module), attribute)
    if inspect.isclass(public) and issubclass(public, pydantic.BaseModel):
        assert {*released["required"]} <= public.model_fields.keys()
        assert {key for key, field in public.model_fields.items() if field.is_required()} <= {*released["required"]}
        return
    signature = inspect.signature(public)

    signature.bind(**dict.fromkeys(released["required"]))
    signature.bind(**dict.fromkeys(released["required"] + released["optional"]))
    assert list(signature.parameters)[: len(released["positional"])] == released["positional"]
    outputs = {output for base in getattr(public, "__mro__", ()) for output in inspect.get_annotations(base)}
    assert set(released["outputs"]) <= outputs | set(dir(public))
