"""The programs that the node and its pods run."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from dynorig.tools.aiperf import generated_tokenizer
from dynorig.tools.cache import Progress, installed, run
from dynorig.tools.installers import conda_install, conda_tool, pins_file, pip_install, venv_tool

NODE_PACKAGES = [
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
HOST_SCRIPTS = Path(__file__).parent / "scripts"


@dataclass(frozen=True)
class Toolbox:
    """Folders in the cache. Pods see them read-only, at the same paths."""

    node: Path
    slim_python: Path
    dynamo: Path
    aiperf: Path
    tokenizer: Path


def node_tools(progress: Progress) -> Path:
    def build(folder: Path) -> None:
        conda_install(folder, NODE_PACKAGES)
        (folder / "kubectl-only").mkdir()
        (folder / "kubectl-only/kubectl").symlink_to("../bin/kubectl")
        _compile_standard_library(folder)

    return installed("node", NODE_PACKAGES, build, progress, what="Kubernetes 1.34")


def llama_cpp(progress: Progress) -> Path:
    return conda_tool("llama-cpp", ["llama.cpp ==9222 cpu*"], progress, what="llama.cpp")


def dynamo_environment(progress: Progress) -> Path:
    return venv_tool("dynamo", node_tools(progress) / "bin/python3", progress, what="Dynamo 1.6.1")


def toolbox(progress: Progress) -> Toolbox:
    """Installs whatever is missing."""
    node = node_tools(progress)
    python = node / "bin/python3"
    with ThreadPoolExecutor() as pool:
        slim_python = pool.submit(_slim_python, progress)
        dynamo = pool.submit(dynamo_environment, progress)
        aiperf = venv_tool("aiperf", python, progress, what="AIPerf 0.11.0")
        return Toolbox(node, slim_python.result(), dynamo.result(), aiperf, generated_tokenizer(aiperf, progress, 4096))


def _slim_python(progress: Progress) -> Path:
    specs, pins = ["python 3.10.*"], pins_file("hub")

    def build(folder: Path) -> None:
        conda_install(folder, specs)
        pip_install(folder / "bin/python3", pins)
        _compile_standard_library(folder)

    return installed("python", [*specs, pins.read_text()], build, progress, what="Python 3.10 and the hf command")


def _compile_standard_library(prefix: Path) -> None:
    library = next(path for path in (prefix / "lib").glob("python3.*") if not path.is_symlink())
    run([prefix / "bin/python3", "-I", "-m", "compileall", "-q", "-x", "/(tests?|lib2to3|idlelib)/", library])
