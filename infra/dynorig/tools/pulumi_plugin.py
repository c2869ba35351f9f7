"""Pulumi's Kubernetes provider: found, downloaded, or built from its Go module."""

import os
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from dynorig.tools.cache import Progress, installed, run
from dynorig.tools.installers import conda_tool
from dynorig.tools.programs import pulumi_bin
from dynorig_perf.errors import RunError

VERSION = "4.25.0"
PROGRAM = "pulumi-resource-kubernetes"
SOURCE = Path(__file__).parent / "kubernetes_plugin_source"
OLDEST_GO = (1, 25)


def kubernetes_plugin_bin(progress: Progress) -> Path:
    """A folder that holds `pulumi-resource-kubernetes`."""
    if on_path := shutil.which(PROGRAM):
        return Path(on_path).absolute().parent
    pulumi_home = Path(os.environ.get("PULUMI_HOME") or Path.home() / ".pulumi")
    if (_plugin_folder(pulumi_home) / PROGRAM).exists():
        return _plugin_folder(pulumi_home)

    def build(folder: Path) -> None:
        if not _download(folder, progress):
            _compile(folder, progress)

    pins = [VERSION, *((SOURCE / name).read_text() for name in ("go.mod", "main.go"))]
    return installed("kubernetes-plugin", pins, build, progress, what=f"Pulumi's Kubernetes provider {VERSION}")


def _plugin_folder(pulumi_home: Path) -> Path:
    return pulumi_home / "plugins" / f"resource-kubernetes-v{VERSION}"


def _download(folder: Path, progress: Progress) -> bool:
    if os.environ.get("PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION", "").lower() not in ("", "0", "false"):
        return False
    with tempfile.TemporaryDirectory(dir=folder) as home:
        try:
            run(
                [pulumi_bin(progress) / "pulumi", "plugin", "install", "resource", "kubernetes", VERSION],
                env={"PULUMI_HOME": home, "PULUMI_SKIP_UPDATE_CHECK": "true"},
            )
        except RunError:
            progress("Pulumi could not download the provider")
            return False
        (_plugin_folder(Path(home)) / PROGRAM).rename(folder / PROGRAM)
    return True


def _compile(folder: Path, progress: Progress) -> None:
    go = _go(progress)
    progress("Building the provider from its Go module: about 10 minutes on two cores")
    version = f"-X github.com/pulumi/pulumi-kubernetes/provider/v4/pkg/version.Version=v{VERSION}"
    with tempfile.TemporaryDirectory(dir=folder) as module:
        for name in ("go.mod", "main.go"):
            shutil.copyfile(SOURCE / name, Path(module, name))
        run(
            [
                go,
                "build",
                "-mod=mod",
                "-trimpath",
                "-buildvcs=false",
                f"-ldflags=-s -w {version}",
                "-o",
                folder / PROGRAM,
            ],
            cwd=Path(module),
            env={"CGO_ENABLED": "0", "GOWORK": "off"},
        )


def _go(progress: Progress) -> Path:
    if go := shutil.which("go"):
        with suppress(RunError):
            found = re.search(r"go(\d+)\.(\d+)", run([go, "version"]))
            if found and (int(found[1]), int(found[2])) >= OLDEST_GO:
                return Path(go)
    return conda_tool("go", ["go-nocgo 1.26.*"], progress, what="Go") / "bin/go"
