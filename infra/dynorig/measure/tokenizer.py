"""Finds the tokenizer with which AIPerf builds prompts. The server's own counts go into the result."""

import re
import subprocess
from pathlib import Path

from dynorig.tools.aiperf import generated_tokenizer
from dynorig.tools.cache import Progress
from dynorig_perf.errors import InputError
from dynorig_perf.secrets import redact

_FILES = ("tokenizer*", "config.json", "special_tokens_map.json", "vocab.*", "merges.txt", "*.model", "*.jinja")
_DOWNLOAD = "import sys, huggingface_hub as hub; print(hub.snapshot_download(sys.argv[1], allow_patterns=sys.argv[2:]))"
_GUESS_SECONDS = 15
_GENERIC_CONFIG = '{"tokenizer_class": "PreTrainedTokenizerFast"}'


def chosen_tokenizer(name: str, aiperf: Path) -> Path:
    """The folder of the tokenizer that `--tokenizer` names."""
    path = Path(name).expanduser().absolute()
    if path.exists():
        return _require_tokenizer(path if path.is_dir() else path.parent, name)
    return _download(name, aiperf, (*_FILES, "*.py"), None)


def models_tokenizer(repository: str, aiperf: Path) -> Path | None:
    """The folder of the served model's tokenizer, if Hugging Face or its local cache has one under that name."""
    if re.fullmatch(r"[\w.-]+/[\w.-]+", repository):
        try:
            folder = _download(repository, aiperf, _FILES, _GUESS_SECONDS)
        except (InputError, subprocess.TimeoutExpired):
            return None
        config = folder / "tokenizer_config.json"
        needs_code = config.is_file() and b'"auto_map"' in config.read_bytes()
        return None if needs_code else folder
    return None


def generic_tokenizer(aiperf: Path, folder: Path, progress: Progress) -> Path:
    folder.mkdir()
    (folder / "tokenizer.json").symlink_to(generated_tokenizer(aiperf, progress, 16_384) / "tokenizer.json")
    (folder / "tokenizer_config.json").write_text(_GENERIC_CONFIG)
    return folder


def _download(repository: str, aiperf: Path, files: tuple[str, ...], seconds: float | None) -> Path:
    command = [str(aiperf / "bin/python"), "-I", "-c", _DOWNLOAD, repository, *files]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=seconds)
    if done.returncode:
        causes = re.findall(r"^[\w.]+Error: (.*)", done.stderr, re.MULTILINE) or [done.stderr[-300:]]
        raise InputError(
            f"--tokenizer: {repository} is not a folder, and Hugging Face does not give it ({redact(causes[-1])}). "
            "Check the name, and set HF_TOKEN for a gated model."
        )
    return _require_tokenizer(Path(done.stdout.splitlines()[-1]), repository)


def _require_tokenizer(folder: Path, name: str) -> Path:
    if not any(folder.glob("tokenizer*")):
        raise InputError(f"--tokenizer: {name} has no tokenizer files. For a GGUF, name the model it was made from.")
    return folder
