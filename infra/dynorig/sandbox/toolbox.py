"""The programs that the node and its pods run."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from dynorig.tools.aiperf import generated_tokenizer
from dynorig.tools.cache import installed
from dynorig.tools.installers import (
    compile_standard_library,
    conda_install,
    conda_tool,
    dynamo_environment,
    node_tools,
    pins_file,
    pip_install,
    venv_tool,
)
from dynorig_perf.events import Printer

HOST_SCRIPTS = Path(__file__).parent / "scripts"


@dataclass(frozen=True)
class Toolbox:
    """Folders in the cache. Pods see them read-only, at the same paths."""

    node: Path
    slim_python: Path
    dynamo: Path
    aiperf: Path
    tokenizer: Path


def llama_cpp(progress: Printer) -> Path:
    return conda_tool("llama-cpp", ["llama.cpp ==9222 cpu*"], progress, what="llama.cpp")


def toolbox(progress: Printer) -> Toolbox:
    """Installs whatever is missing."""
    node = node_tools(progress)
    python = node / "bin/python3"
    with ThreadPoolExecutor() as pool:
        slim_python = pool.submit(_slim_python, progress)
        dynamo = pool.submit(dynamo_environment, progress)
        aiperf = venv_tool("aiperf", python, progress, what="AIPerf 0.11.0")
        return Toolbox(node, slim_python.result(), dynamo.result(), aiperf, generated_tokenizer(aiperf, progress, 4096))


def _slim_python(progress: Printer) -> Path:
    specs, pins = ["python 3.10.*"], pins_file("hub")

    def build(folder: Path) -> None:
        conda_install(folder, specs)
        pip_install(folder / "bin/python3", pins)
        compile_standard_library(folder)

    return installed("python", [*specs, pins.read_text()], build, progress, what="Python 3.10 and the hf command")
