"""Stack files and recipes of the released commits resolve to the settings that they resolved to then.

Each `project` holds that commit's files and a user's own, and `plans.json` has what they resolved to.
"""

import json
import shutil

import pytest

from dynorig.checks.findings import check
from dynorig.config.load import load_plan
from tests.upgrade.releases import RELEASED, RELEASES, flatten, lost, stored

PLANS = {(release, stack): plan for release in RELEASES for stack, plan in stored(release, "plans.json").items()}
BUNDLED = [(release, stack) for (release, stack), plan in PLANS.items() if plan["recipe"] == stack]
PROSE = {"description"}
CORRECTED = {
    ("f459c88", "dgx-spark-q4"): {"published.note", "serving.model", "serving.revision"},
    **{(release, "l4"): {"deadline"} for release in RELEASES},
}
"""The keys that a bundled recipe has corrected since. A user's copy of the recipe keeps them."""
NEW_DEFAULTS = {
    "cluster.version": ("1.35", None),
    "hardware.gpuMemoryGi": (141, 140.4),
    "download.timeoutMinutes": (120, None),
}
"""From and to what a default has changed. An unset version is that of the running cluster, and an unset timeout
is at least the old one."""


def changed(release, stack, project):
    plan = load_plan(stack, cwd=project)
    now = json.loads(plan.model_dump_json().replace(str(project), "/project"))
    if release == "f459c88":  # It listed the sandbox's own changes among the overrides.
        now["overrides"] |= now["sandboxOverrides"]
    then, values = flatten(PLANS[release, stack]), flatten(now)
    expected = {key for key, change in NEW_DEFAULTS.items() if (then.get(key), values.get(key)) == change}
    return lost(PLANS[release, stack], now) - PROSE - expected


@pytest.fixture
def project(tmp_path, release):
    return shutil.copytree(RELEASED / release / "project", tmp_path / "project")


@pytest.mark.parametrize(("release", "stack"), PLANS)
def test_a_released_stack_file_resolves_as_it_did(project, release, stack):
    assert changed(release, stack, project) == CORRECTED.get((release, stack), set())


@pytest.mark.parametrize(("release", "stack"), BUNDLED)
def test_a_users_copy_of_a_released_recipe_resolves_as_it_did(project, release, stack):
    for file in [*project.glob("recipes/*.yaml"), *project.glob("stacks/*.yaml")]:
        # Without these paths, the names would find today's bundled recipes.
        text = file.read_text().replace(f"recipe: {stack}\n", f"recipe: recipes/{stack}.yaml\n")
        lines = (f"{line}.yaml" if line.startswith("extends: ") else line for line in text.splitlines())
        file.write_text("\n".join(lines) + "\n")

    assert changed(release, stack, project) == {"recipe"}


@pytest.mark.parametrize(("release", "stack"), PLANS)
def test_a_released_stack_still_passes_the_checks(project, stack):
    assert [str(found) for found in check(load_plan(stack, cwd=project)).problems if not found.warning] == []
