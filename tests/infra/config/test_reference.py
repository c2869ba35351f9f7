import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator

from dynorig.config.recipes import BUNDLED
from scripts.schema import recipe_schema, stack_schema

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def stack():
    return Draft7Validator(stack_schema())


def test_the_committed_reference_and_schemas_match_the_models(project):
    shutil.copytree(ROOT / "docs", project.root / "docs")
    command, env = [sys.executable, "-m", "scripts.config_reference"], os.environ | {"PYTHONPATH": str(ROOT)}
    names = subprocess.check_output(command, cwd=project.root, env=env, text=True)

    stale = [name for name in names.split() if (ROOT / name).read_text() != (project.root / name).read_text()]
    assert names
    assert not stale, "Run `python -m scripts.config_reference`."


def test_the_schemas_accept_every_bundled_file(stack):
    recipe = Draft7Validator(recipe_schema())
    for validator, paths in ((recipe, BUNDLED.glob("*.yaml")), (stack, ROOT.glob("stacks/*.yaml"))):
        validator.check_schema(validator.schema)
        for path in paths:
            validator.validate(yaml.safe_load(path.read_text()))


@pytest.mark.parametrize(
    ("config", "valid"),
    [
        ({"aws:profile": "lab", "serving": {"env": None}, "dynorig:hfToken": {"secure": "v1:a"}}, True),
        ({"dynorig:servng": {}}, False),
        ({"serving": {"wrokers": 1}}, False),
        ({"dynorig:serving": {"workers": 0}}, False),
        ({"dynorig:cluster": {"kind": "gke"}}, False),
        ({"dynorig:hfToken": "plain"}, False),
    ],
)
def test_an_editor_marks_mistakes_and_nothing_else(stack, config, valid):
    assert stack.is_valid({"config": config}) == valid
