"""Single programs from conda-forge."""

import shutil
from pathlib import Path

from dynorig.tools.cache import Progress, installed
from dynorig.tools.installers import conda_install, conda_tool

PULUMI_VERSION = "3.125.0"


def pulumi_bin(progress: Progress) -> Path:
    """A folder that holds only the Pulumi CLI and its Python plugins."""
    specs = [f"pulumi-core =={PULUMI_VERSION}", f"pulumi-sdk-python =={PULUMI_VERSION}"]

    def build(folder: Path) -> None:
        # The packages bring a Python of their own, which must not shadow the user's.
        conda_install(folder / "packages", specs)
        (folder / "bin").mkdir()
        for program in (folder / "packages/bin").glob("pulumi*"):
            program.rename(folder / "bin" / program.name)
        shutil.rmtree(folder / "packages")

    return installed("pulumi", specs, build, progress, what=f"the Pulumi CLI {PULUMI_VERSION}") / "bin"


def actionlint_bin(progress: Progress) -> Path:
    """A folder that holds `actionlint`, the `shellcheck` that it calls, and the `jq` that the workflows call."""
    specs = ["actionlint ==1.7.12", "shellcheck ==0.11.0", "jq ==1.8.2"]
    return conda_tool("actionlint", specs, progress, what="actionlint") / "bin"
