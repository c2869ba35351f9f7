"""Pulumi's Kubernetes provider: found, downloaded, or built from its Go module."""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from dynorig.tools.cache import installed, run
from dynorig.tools.installers import conda_tool, pulumi_bin
from dynorig_perf.errors import RunError
from dynorig_perf.events import Printer

VERSION = "4.25.0"
PROGRAM = "pulumi-resource-kubernetes"
SOURCE = Path(__file__).parent / "kubernetes_plugin_source"
OLDEST_GO = (1, 25)
PROGRESS_SECONDS = 30
_SDK = "github.com/pulumi/pulumi-kubernetes/sdk/v4"
# The provider mostly waits for the API server, so optimizing it is wasted time. The standard library, which does its
# TLS and JSON work, stays optimized. Of two patterns that match a package, the later one applies.
_COMPILER_FLAGS = ("-gcflags=all=-N -l -dwarf=false", "-gcflags=std=-dwarf=false")
# The compiler collects garbage less often, until one process nears this soft limit.
_COMPILER_MEMORY = {"GOGC": "400", "GOMEMLIMIT": "3GiB"}


def kubernetes_plugin_bin(progress: Printer) -> Path:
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


def _download(folder: Path, progress: Printer) -> bool:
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


def _compile(folder: Path, progress: Printer) -> None:
    go = _go(progress)
    version = f"-X github.com/pulumi/pulumi-kubernetes/provider/v4/pkg/version.Version=v{VERSION}"
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        module = Path(scratch, "module")
        module.mkdir()
        for name in ("go.mod", "main.go"):
            shutil.copyfile(SOURCE / name, module / name)
        # Go's caches take gigabytes that nothing would use again, so they are deleted with the scratch folder.
        caches = {name: f"{scratch}/{name.lower()}" for name in ("GOCACHE", "GOMODCACHE", "GOPATH")}
        env = {"CGO_ENABLED": "0", "GOWORK": "off", "GOTMPDIR": scratch, **caches, **_COMPILER_MEMORY}
        flags = ["-mod=mod", "-modcacherw", "-trimpath", "-buildvcs=false"]
        progress("Downloading the provider's Go modules")
        _trim_sdk(go, module, env)
        listing = run([go, "list", *flags, "-deps"], cwd=module, env=env)
        packages = {line for line in listing.splitlines() if not line.startswith("go: ")}
        progress(f"Compiling the provider's {len(packages):,} Go packages: about 7 minutes on two cores")
        run(
            [go, "build", "-v", *flags, *_COMPILER_FLAGS, f"-ldflags=-s -w {version}", "-o", folder / PROGRAM],
            cwd=module,
            env=env,
            on_line=package_counter(packages, progress),
        )


def _trim_sdk(go: Path, module: Path, env: dict[str, str]) -> None:
    """Builds against a copy of the SDK that leaves out its typed resources. `kinds.go.txt` says why."""
    run([go, "mod", "download", "-modcacherw", _SDK], cwd=module, env=env)
    (downloaded,) = Path(env["GOMODCACHE"]).glob(f"{_SDK}@*")
    sdk = shutil.copytree(downloaded, module.parent / "sdk", copy_function=shutil.copyfile)
    shutil.copyfile(SOURCE / "kinds.go.txt", sdk / "go/kubernetes/yaml/v2/kinds.go")
    run([go, "mod", "edit", f"-replace={_SDK}=../sdk"], cwd=module, env=env)


def package_counter(packages: set[str], progress: Printer) -> Callable[[str], None]:
    """Returns a reader for the output of `go build -v`, which prints each package's name as it starts on it."""
    waiting, reported_at = set(packages), time.monotonic()

    def read(line: str) -> None:
        nonlocal reported_at
        waiting.discard(line)
        if time.monotonic() - reported_at >= PROGRESS_SECONDS:
            reported_at = time.monotonic()
            progress(f"Compiling the provider: package {len(packages) - len(waiting):,} of {len(packages):,}")

    return read


def _go(progress: Printer) -> Path:
    if go := shutil.which("go"):
        with suppress(RunError):
            found = re.search(r"go(\d+)\.(\d+)", run([go, "version"]))
            if found and (int(found[1]), int(found[2])) >= OLDEST_GO:
                return Path(go)
    return conda_tool("go", ["go-nocgo 1.26.*"], progress, what="Go") / "bin/go"
