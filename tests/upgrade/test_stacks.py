"""Stack files and recipes of the released commit resolve to the settings that they resolved to then.

`released/project` holds that commit's files and a user's own. `released/plans.json` was written by that commit.
"""

import json
import shutil
from pathlib import Path

import pytest

from dynorig.checks.findings import check
from dynorig.config.load import load_plan

RELEASED = Path(__file__).parent / "released"
PLANS = json.loads((RELEASED / "plans.json").read_text())
PROSE = {"description"}
CORRECTED = {
    "dgx-spark-q4": {"published.note", "serving.model", "serving.revision"},
}
"""By stack, the keys that its bundled recipe has corrected since. A user's copy of the recipe keeps them."""


def flatten(tree, prefix=""):
    if not isinstance(tree, dict | list) or not tree:
        return {prefix.removesuffix("."): tree}
    children = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {key: value for name, child in children for key, value in flatten(child, f"{prefix}{name}.").items()}


def changed(stack, plan):
    """The released keys that are gone or have another value. New keys are allowed."""
    settings = plan.model_dump(mode="json")
    # The released commit listed the sandbox's own changes among the overrides.
    now = flatten(settings | {"overrides": plan.overrides | plan.sandbox_overrides})
    return {key for key, value in flatten(PLANS[stack]).items() if now.get(key, "gone") != value} - PROSE


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(RELEASED / "project", tmp_path / "project")


@pytest.mark.parametrize("stack", PLANS)
def test_a_released_stack_file_resolves_as_it_did(project, stack):
    assert changed(stack, load_plan(stack, cwd=project)) == CORRECTED.get(stack, set())


@pytest.mark.parametrize("stack", sorted(PLANS.keys() - {"mine", "sandbox"}))
def test_a_users_copy_of_a_released_recipe_resolves_as_it_did(project, stack):
    for file in [*project.glob("recipes/*.yaml"), *project.glob("stacks/*.yaml")]:
        # Without these paths, the names would find today's bundled recipes.
        text = file.read_text().replace(f"recipe: {stack}\n", f"recipe: recipes/{stack}.yaml\n")
        lines = (f"{line}.yaml" if line.startswith("extends: ") else line for line in text.splitlines())
        file.write_text("\n".join(lines) + "\n")

    assert changed(stack, load_plan(stack, cwd=project)) == {"recipe"}


@pytest.mark.parametrize("stack", PLANS)
def test_a_released_stack_still_passes_the_checks(project, stack):
    assert [str(found) for found in check(load_plan(stack, cwd=project)).problems if not found.warning] == []
