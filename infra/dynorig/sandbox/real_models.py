"""The real model that the mock hub can serve, and the GGUF files of it that the bundled recipes use."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import yaml

from dynorig.sandbox.toolbox import HOST_SCRIPTS, llama_cpp
from dynorig.tools.cache import installed, run
from dynorig.tools.installers import node_tools, venv_tool
from dynorig_components.specs.deployment import ModelDeployment
from dynorig_components.specs.download import Checkpoint
from dynorig_perf.events import Printer

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
_GGUF = "model-Q4_K_M.gguf"


def real_models_for(deployment: ModelDeployment) -> list[Checkpoint]:
    """The checkpoints to serve for real: none, unless llama.cpp runs the small model in Q4_K_M on CPUs."""
    wanted = f"{SOURCE.partition('/')[2]}-Q4_K_M.gguf"
    file = deployment.weights.get(deployment.repository or "") or ""
    return list(deployment.checkpoints) if file.lower() == wanted.lower() and not deployment.gpus else []


def real_repositories(wanted: Sequence[Checkpoint], progress: Printer) -> dict[str, dict[str, str]]:
    """Each repository's files: the real tokenizer, and the converted model under the name that is asked for."""
    if not wanted:
        return {}
    folder = _converted(progress)
    tokenizer = {path.name: str(path) for path in (folder / "tokenizer").iterdir()}
    return {
        checkpoint.repository: tokenizer
        | {name: str(folder / _GGUF) for name in checkpoint.include if name.endswith(".gguf")}
        for checkpoint in wanted
    }


def _converted(progress: Printer) -> Path:
    script = HOST_SCRIPTS / "convert_model.py"

    def build(folder: Path) -> None:
        converter = venv_tool("gguf", node_tools(progress) / "bin/python3", progress, what="the GGUF converter")
        unquantized = folder / "unquantized.gguf"
        run([converter / "bin/python", "-I", script, SOURCE, unquantized, folder / "tokenizer"])
        run([llama_cpp(progress) / "bin/llama-quantize", unquantized, folder / _GGUF, "Q4_K_M"])
        unquantized.unlink()

    return installed("smollm2", [SOURCE, script.read_text()], build, progress, what=f"{SOURCE} in Q4_K_M")


RECIPES = Path(__file__).parents[1] / "recipes"


def gguf_files() -> list[str]:
    return sorted(_values("modelFile"))


def _values(key: str) -> set[str]:
    def walk(node: object) -> Iterator[str]:
        if isinstance(node, dict):
            for name, value in node.items():
                yield from [value] if name == key else walk(value)

    return {value for path in RECIPES.glob("*.yaml") for value in walk(yaml.safe_load(path.read_text()))}
