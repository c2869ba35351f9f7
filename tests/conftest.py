import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.update(
    PULUMI_SKIP_UPDATE_CHECK="true",
    PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION="true",
    AWS_EC2_METADATA_DISABLED="true",
)
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def reference():
    """Finds reference material that lies beside the checkout, and skips the test in a clone without it."""

    def find(relative):
        path = Path(__file__).parents[2] / "shared" / relative
        if not path.exists():
            pytest.skip(f"the reference material {relative} is not beside this clone")
        return path

    return find
