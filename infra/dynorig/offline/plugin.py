"""The mock providers as Pulumi plugins. They create nothing, so they must never meet a real stack's state."""

import shlex
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

_SDKS = {"aws": "pulumi-aws", "kubernetes": "pulumi-kubernetes", "pulumi-python": "pulumi"}


def plugins(folder: Path, program: Sequence[str] = ("-m", "dynorig.offline.provider")) -> Path:
    """Writes the plugins' launchers into `folder`, and returns it. Put it first on PATH.

    Each gives `program` the package, its version and `folder`. Under `preview --base`, that is the base's own module.
    """
    folder = folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    for package, sdk in _SDKS.items():
        command = shlex.join([sys.executable, "-P", *program, package, version(sdk), str(folder)])
        launcher = folder / f"pulumi-resource-{package}"
        launcher.write_text(f"#!/bin/sh\nexec {command}\n")
        launcher.chmod(0o755)
    return folder
