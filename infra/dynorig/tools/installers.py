"""Installs tools from conda-forge and PyPI."""

import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from dynorig.tools.cache import installed, run
from dynorig_perf.events import Printer

_NODE_PACKAGES = [
    "kubernetes-server ==1.34.3",
    "kubernetes-client ==1.34.3",
    "etcd ==3.4.16",
    "runc ==1.4.1",
    "cni-plugins ==1.3.0",
    "coredns ==1.8.4",
    "util-linux ==2.42.2",
    "openssl 3.*",
    "python 3.11.*",
]


def conda_install(prefix: Path, specs: Sequence[str]) -> None:
    """Runs in a process of its own, which Ctrl-C ends at once and whose threads cannot outlive it."""
    run([sys.executable, "-m", "dynorig.tools.conda_forge", prefix, *specs])


def conda_tool(name: str, specs: Sequence[str], progress: Printer, *, what: str) -> Path:
    return installed(name, specs, lambda folder: conda_install(folder, specs), progress, what=what)


def pins_file(name: str) -> Path:
    """Every package of one environment with its version, as `uv pip compile` lists them."""
    return Path(__file__).parent / "pins" / f"{name}.txt"


def pip_install(python: Path, pins: Path) -> None:
    # Pods see environments read-only, so what is not compiled now is compiled at every start.
    _uv("pip", "install", "--python", python, "--no-deps", "--compile-bytecode", "--requirement", pins)


def venv_tool(name: str, python: Path, progress: Printer, *, what: str) -> Path:
    pins = pins_file(name)

    def build(folder: Path) -> None:
        _uv("venv", "--python", python, "--no-project", folder)
        pip_install(folder / "bin/python", pins)

    return installed(name, [str(python), pins.read_text()], build, progress, what=what)


def _uv(*arguments: str | Path) -> None:
    # The system's certificates, as pip and conda use them: company proxies are trusted there.
    run([sys.executable, "-m", "uv", *arguments], cwd=Path("/"), env={"UV_NATIVE_TLS": "true"})


PULUMI_VERSION = "3.125.0"


def pulumi_bin(progress: Printer) -> Path:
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


def actionlint_bin(progress: Printer) -> Path:
    """A folder that holds `actionlint`, the `shellcheck` that it calls, and the `jq` that the workflows call."""
    specs = ["actionlint ==1.7.12", "shellcheck ==0.11.0", "jq ==1.8.2"]
    return conda_tool("actionlint", specs, progress, what="actionlint") / "bin"


def node_tools(progress: Printer) -> Path:
    """The Kubernetes programs of the sandbox, and the Python on which its environments are built."""

    def build(folder: Path) -> None:
        conda_install(folder, _NODE_PACKAGES)
        (folder / "kubectl-only").mkdir()
        (folder / "kubectl-only/kubectl").symlink_to("../bin/kubectl")
        compile_standard_library(folder)

    return installed("node", _NODE_PACKAGES, build, progress, what="Kubernetes 1.34")


def dynamo_environment(progress: Printer) -> Path:
    return venv_tool("dynamo", node_tools(progress) / "bin/python3", progress, what="Dynamo 1.6.1")


def compile_standard_library(prefix: Path) -> None:
    library = next(path for path in (prefix / "lib").glob("python3.*") if not path.is_symlink())
    run([prefix / "bin/python3", "-I", "-m", "compileall", "-q", "-x", "/(tests?|lib2to3|idlelib)/", library])
