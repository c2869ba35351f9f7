"""The GGUF files that the bundled recipes use."""

from collections.abc import Iterator
from pathlib import Path

import yaml

RECIPES = Path(__file__).parents[1] / "recipes"


def gguf_files() -> list[str]:
    return sorted(_values("modelFile"))


def _values(key: str) -> set[str]:
    def walk(node: object) -> Iterator[str]:
        if isinstance(node, dict):
            for name, value in node.items():
                yield from [value] if name == key else walk(value)

    return {value for path in RECIPES.glob("*.yaml") for value in walk(yaml.safe_load(path.read_text()))}
