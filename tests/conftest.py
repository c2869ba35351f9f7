import os

import pytest
from hypothesis import settings

os.environ.update(
    PULUMI_SKIP_UPDATE_CHECK="true",
    PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION="true",
    AWS_EC2_METADATA_DISABLED="true",
    GOGC="400",  # Bare Pulumi collects garbage as seldom as it does in a scratch stack.
)
# Without bytecode, each process that runs a checkout or a wheel would compile it again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")

SLOW = (
    "tests/e2e/test_faults.py",
    "tests/e2e/",
    "tests/infra/aws/test_commands.py",
    "tests/infra/aws/test_lifecycle.py",
    "tests/infra/aws/test_scarcity.py",
    "tests/infra/aws/test_provider.py",
    "tests/infra/aws/test_tune.py",
    "tests/upgrade/test_eks.py",
    "tests/infra/tune/test_command.py",
    "tests/infra/preview/test_branches.py",
    "tests/infra/preview/test_workflows.py",
    "tests/infra/config/test_pulumi_agrees.py",
    "tests/perf/test_aiperf_hooks.py",
    "tests/infra/cli/test_render.py",
)
"""Paths whose tests all get the marker `slow`, the slowest first."""


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects by marker.
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith(SLOW) or "gateway" in item.fixturenames:  # That fixture runs moto.
            item.add_marker(pytest.mark.slow)
    # Workers take whole files in this order. With the short files last, they finish together.
    items.sort(key=lambda item: [not item.nodeid.startswith(path) for path in (*SLOW, "tests/upgrade/")])
