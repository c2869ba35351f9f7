"""Asks Hugging Face what a checkpoint holds and whether this token may fetch it, and checks that the model fits."""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import invalidate_caches
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dynorig_perf.errors import RunError
from dynorig_perf.job.runtime import VOLUME, TransientError, on_volume, say, size_text, with_retries

CLIENT = "huggingface_hub==1.16.4"
_SET_TOKEN = "set it with `pulumi config set --secret dynorig:hfToken` or in HF_TOKEN"
_WEIGHT_FORMATS = (".safetensors", ".gguf", ".bin", ".pt")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")


@dataclass(frozen=True)
class HubFile:
    path: str
    size: int
    digest: str
    """SHA-256 of a large file's content, or the SHA-1 of a small one's Git blob."""


@dataclass(frozen=True)
class Listing:
    repository: str
    revision: str
    include: list[str]
    commit: str
    files: list[HubFile]
    parameters: int | None = None


def prepare_client() -> None:
    """Configures and, if needed, installs the client. Call it before the import, which reads the environment."""
    token = os.environ.pop("HF_TOKEN", "").strip()
    if token:
        os.environ["HF_TOKEN"] = token
        if not re.fullmatch(r"[!-~]+", token):
            raise RunError(f"The Hugging Face token holds a space or an odd character. Copy it again and {_SET_TOKEN}.")
    os.environ.pop("HF_HUB_OFFLINE", None)
    os.environ.update(
        HF_HUB_DISABLE_UPDATE_CHECK="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_HUB_DISABLE_PROGRESS_BARS="1",
        HF_HUB_DISABLE_SHARED_BLOBS="1",  # Keeps one cache layout, whichever release the image has.
        HF_HUB_VERBOSITY="error",
        HF_XET_CACHE=tempfile.mkdtemp(),
    )
    if find_spec("huggingface_hub") is None:
        say(f"Installing {CLIENT}")
        with_retries(_install_client)


def probe(repository: str, revision: str, include: list[str], kept: str | None = None) -> Listing:
    """Lists the files of `revision`, or of the commit `kept` that it resolved to before."""
    return with_retries(lambda: _probe(repository, revision, include, kept))


def fetch_config(listing: Listing, scratch: Path, name: str = "config.json") -> dict[str, Any]:
    """Downloads only one JSON file, into `scratch`. Returns no settings if the checkpoint does not have it."""
    from huggingface_hub import constants, hf_hub_download

    def fetch() -> Path:
        token = os.environ.get("HF_TOKEN") or False
        try:
            return Path(
                hf_hub_download(listing.repository, name, revision=listing.commit, cache_dir=scratch, token=token)
            )
        except Exception as error:
            raise _diagnosis(
                error, listing.repository, listing.commit, constants.ENDPOINT, has_token=bool(token)
            ) from None

    return read_config(with_retries(fetch)) if any(file.path == name for file in listing.files) else {}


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
    """Returns the language model's settings, which a multimodal model keeps in a section of config.json."""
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
    """Raises RunError if the weights or the context exceed `limits`. `size` counts the model and its draft models."""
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


def _install_client() -> None:
    folder = tempfile.mkdtemp()
    pip = subprocess.run([sys.executable, "-m", "pip", "install", "--target", folder, CLIENT], capture_output=True)
    if pip.returncode:
        reason = pip.stderr.decode(errors="replace").strip()[-300:]
        raise TransientError(f"pip cannot install {CLIENT}. Set download.image to an image that has it. {reason}")
    sys.path.insert(0, folder)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
    invalidate_caches()


def _probe(repository: str, revision: str, include: list[str], kept: str | None) -> Listing:
    from huggingface_hub import HfApi, RepoFile, get_hf_file_metadata, hf_hub_url
    from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

    token = os.environ.get("HF_TOKEN") or False
    api, asked = HfApi(token=token), revision
    try:
        info = api.model_info(repository, revision=revision, timeout=20)
        commit = str(info.sha)
        if kept and kept != commit:
            say(
                f"Keeping {repository} at commit {kept[:12]}, although {revision} has moved to {commit[:12]}. "
                "To follow it, raise download.refresh, or remove its pin from download.commits."
            )
            commit = asked = kept
        files = [
            HubFile(entry.path, entry.size, entry.lfs.sha256 if entry.lfs else entry.blob_id)
            for entry in api.list_repo_tree(repository, revision=commit, recursive=True)
            if isinstance(entry, RepoFile)
        ]
        wanted = list(filter_repo_objects(files, allow_patterns=include or None, key=lambda file: file.path))
        # The first pattern names what is needed. The others name companions that a repository may lack.
        if not any(filter_repo_objects([file.path for file in files], allow_patterns=include[:1] or None)):
            wanted = []
        if wanted:
            # A gated repository shows anyone its list and its README; only the weights prove access.
            largest = max(wanted, key=lambda file: file.size)
            get_hf_file_metadata(hf_hub_url(repository, largest.path, revision=commit), token=token)
    except Exception as error:  # Its HTTP library, and so the errors' types, differ between releases.
        raise _diagnosis(error, repository, asked, api.endpoint, has_token=bool(token)) from None
    if not wanted:
        held = ", ".join(file.path for file in files[:20]) or "nothing"
        raise RunError(f"{repository} has no file that matches {next(iter(include), '*')}. It holds: {held}.")
    if any(".." in name.split("/") or name.startswith("/") for name in [commit, *(file.path for file in wanted)]):
        raise RunError(f"{repository} lists a path outside itself. Check download.endpoint.")
    return Listing(repository, revision, include, commit, wanted, info.safetensors.total if info.safetensors else None)


def _diagnosis(error: Exception, repository: str, revision: str, endpoint: str, *, has_token: bool) -> RunError:
    response = getattr(error, "response", None)
    status = response.status_code if response is not None else None
    code = response.headers.get("X-Error-Code") if response is not None else None
    if status in (401, 403) and not has_token:
        # Without a token, Hugging Face does not reveal whether a private repository exists.
        doubt = "" if code == "GatedRepo" else " If the model is open, check the spelling of its name."
        return RunError(
            f"{repository} needs a Hugging Face token, and the token is missing. Create one and {_SET_TOKEN}.{doubt}"
        )
    if status == 401:
        return RunError(
            f"Hugging Face rejected the token for {repository} (HTTP 401): it is mistyped, expired or revoked. "
            f"Create a new one and {_SET_TOKEN}."
        )
    if status == 403:
        return RunError(
            f"The token is not approved for {repository} (HTTP 403). Accept the model's terms at "
            f"{endpoint}/{repository} with the token's account, and let the token read gated repositories."
        )
    if code == "RevisionNotFound":
        return RunError(
            f"{repository} has no revision {revision}. Name a branch, a tag or a commit that it has. "
            "If this commit was kept from an earlier download, raise download.refresh."
        )
    if status == 404:
        return RunError(
            f"{repository} was not found at {endpoint}. Check its spelling and, if it is private, the token's access."
        )
    cause = f"HTTP {status}" if status else f"{type(error).__name__}: {str(error)[:200]}"
    return TransientError(
        f"Hugging Face at {endpoint} does not answer for {repository} ({cause}). "
        "Check download.endpoint and the cluster's outbound network access, and run again: the download resumes."
    )
