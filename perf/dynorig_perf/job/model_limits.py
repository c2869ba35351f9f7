"""Checks a model's size and context against the workers that will load it. Runs on Python 3.10, without pydantic."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dynorig_perf.errors import RunError
from dynorig_perf.job.layout import VOLUME
from dynorig_perf.job.runtime import on_volume, size_text

_WEIGHT_FORMATS = (".safetensors", ".gguf", ".bin", ".pt")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")


def weight_bytes(sizes: Mapping[str, int]) -> int:
    """Returns the size of the files that an engine loads. A repository may hold the same weights in several forms."""
    for suffix in _WEIGHT_FORMATS:
        found = {
            path: size
            for path, size in sizes.items()
            if path.endswith(suffix) and (suffix == ".gguf" or "/" not in path)
        }
        if found:
            sharded = [size for path, size in found.items() if not path.startswith("consolidated")]
            return sum(sharded or found.values())
    return 0


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """A multimodal model keeps its language model's settings in a section of config.json."""
    inner: dict[str, Any] = next(
        (config[key] for key in ("text_config", "llm_config") if isinstance(config.get(key), dict)), {}
    )
    return {**config, **inner}


def max_context(config: Mapping[str, Any]) -> int | None:
    """Returns the longest context that config.json allows, with its RoPE scaling."""
    text = text_config(config)
    positions: int | None = next((text[key] for key in _CONTEXT_KEYS if isinstance(text.get(key), int)), None)
    rope = text.get("rope_scaling") or text.get("rope_parameters")
    if positions is None or not isinstance(rope, dict) or not isinstance(rope.get("factor"), (int, float)):
        return positions
    if str(text.get("model_type")).startswith("gemma3"):  # Its positions are already scaled.
        return positions
    original = rope.get("original_max_position_embeddings") or positions
    return int(max(positions, original * rope["factor"]))


def read_config(path: Path) -> dict[str, Any]:
    """Returns no settings for a file that is missing or is not a JSON object, as beside a GGUF file."""
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return config if isinstance(config, dict) else {}


def folder_weight_bytes(folder: str) -> int:
    """Returns the size of the weights in a folder on the volume. Raises RunError if they are not there."""
    path = on_volume(VOLUME / folder)
    size = weight_bytes({file.name: file.stat().st_size for file in path.glob("*") if file.is_file()})
    if not size or not (read_config(path / "config.json") or any(path.glob("*.gguf"))):
        fault = "has no weights or no config.json" if path.is_dir() else "does not exist"
        raise RunError(
            f"The model folder {folder} {fault} on the PVC. Copy the checkpoint there, or set cluster.claim to the PVC "
            "that has it. The path starts at the PVC's root."
        )
    return size


def require_fit(name: str, size: int, config: Mapping[str, Any], limits: Mapping[str, Any]) -> None:
    """`size` counts the model and its draft models."""
    problems = []
    if (room := limits.get("weightBytes")) and size > room:
        problems.append(
            f"The weights of {name} take {size_text(size)}, but one worker's GPUs have room for {size_text(room)}. "
            "Use a smaller checkpoint, more GPUs for each worker, or larger GPUs."
        )
    if (context := limits.get("contextLength")) and context > (most := max_context(config) or context):
        problems.append(
            f"The context length is {context:,}, but the config.json of {name} allows {most:,}. "
            f"Set it to {most} or less."
        )
    if problems:
        raise RunError("\n".join(problems))
