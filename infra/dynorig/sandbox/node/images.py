"""Nearly empty images under the real names. Their programs come from the host's /usr and the tool folders."""

import hashlib
import io
import json
import platform
import shlex
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from dynorig.sandbox.hub.repositories import CHAT_TEMPLATE, tokenizer_files
from dynorig.sandbox.support import program
from dynorig_components import engines

PAUSE_IMAGE = "sandbox.invalid/pause:1"
_MOCKS = Path(__file__).parents[1] / "mocks"
_OPTIONS = Path(engines.__file__).parent / "options"
_USER = 1000

# These packages come first on the path and replace only `__main__`, so Dynamo's argument parsers stay importable.
_ENGINE_PACKAGE = """import sysconfig
__version__ = "mock"
__path__.append(sysconfig.get_path("purelib") + "/" + __name__.replace(".", "/"))
"""


@dataclass(frozen=True)
class Image:
    programs: str | None
    """The tool folder whose `bin` is on PATH."""
    user: int = 0
    working_dir: str = "/"
    files: Mapping[str, bytes] = field(default_factory=dict)
    env: tuple[str, ...] = ()
    entrypoint: tuple[str, ...] = ()


def mock_image(name: str, tools: Mapping[str, str]) -> Image:
    repository, _, tag = name.rpartition("/")[2].partition(":")
    if repository == "python":
        return Image(tools["slim_python"])
    if repository == "aiperf":
        return Image(tools["aiperf"], _USER, "/app")
    files = {f"opt/python/mocks/{path.name}": path.read_bytes() for path in _MOCKS.glob("*.*")}
    files |= {f"opt/model/{file}": content for file, content in tokenizer_files(Path(tools["tokenizer"])).items()}
    files |= {f"opt/options/{path.name}": path.read_bytes() for path in _OPTIONS.glob("*.txt")}
    # All pods share the host's few CPUs.
    env = ("PYTHONPATH=/opt/python", "PYTHONUNBUFFERED=1", "OPENBLAS_NUM_THREADS=1", "DYN_TOKENIZER=fastokens")
    if engine := {"tensorrtllm-runtime": "trtllm", "vllm-runtime": "vllm"}.get(repository):
        files[f"opt/python/dynamo/{engine}/__init__.py"] = _ENGINE_PACKAGE.encode()
        files[f"opt/python/dynamo/{engine}/__main__.py"] = f"from mocks.{engine} import worker\nworker()\n".encode()
        files["workspace/examples/chat_templates/gemma4_tool.jinja"] = CHAT_TEMPLATE.encode()
        return Image(tools["dynamo"], _USER, "/workspace", files, env)
    if repository == "vllm-openai":
        files["opt/bin/vllm"] = _script("python3", "-m", "mocks.vllm")
        return Image(tools["dynamo"], 0, "/vllm-workspace", files, env, ("vllm", "serve"))
    if repository == "llama.cpp":
        if "cuda" not in tag and "llama_cpp" in tools:
            real = {"app/llama-server": _script(f"{tools['llama_cpp']}/bin/llama-server")}
            return Image(None, 0, "/app", real, (), ("/app/llama-server",))
        files["app/llama-server"] = _script("python3", "-m", "mocks.llamacpp")
        return Image(tools["dynamo"], 0, "/app", files, env, ("/app/llama-server",))
    raise ValueError(f"A bundled recipe names the image {name}, for which the sandbox has no mock.")


def write_archive(path: Path, names: list[str], tools: Mapping[str, str]) -> None:
    """Writes the images in the format of `docker save`."""
    images = {name: mock_image(name, tools) for name in names}
    # A pod's first container gets no mounts, so its program is a static one.
    pause = {"opt/bin/pause": Path(program("catatonit")).read_bytes()}
    images[PAUSE_IMAGE] = Image(None, files=pause, entrypoint=("/opt/bin/pause", "-P"))
    manifest = []
    with tarfile.open(path, "w") as archive:
        for number, (name, image) in enumerate(images.items()):
            layer = _layer(image)
            _add(archive, f"{number}.tar", layer)
            _add(archive, f"{number}.json", _config(name, image, layer))
            manifest.append({"Config": f"{number}.json", "RepoTags": [name], "Layers": [f"{number}.tar"]})
        _add(archive, "manifest.json", json.dumps(manifest).encode())


def _script(*command: str) -> bytes:
    return f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n'.encode()


def _config(name: str, image: Image, layer: bytes) -> bytes:
    path = ["/opt/bin", *([f"{image.programs}/bin"] if image.programs else []), "/usr/bin"]
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        "config": {
            "User": str(image.user),
            "WorkingDir": image.working_dir,
            "Entrypoint": image.entrypoint,
            "Env": [f"PATH={':'.join(path)}", "LANG=C.UTF-8", *image.env],
            "Labels": {"dynorig.io/mock-of": name},
        },
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    return json.dumps(config).encode()


def _layer(image: Image) -> bytes:
    # With no /etc/profile, a login shell keeps the image's PATH.
    files = {
        "etc/passwd": f"root:x:0:0::/root:/bin/sh\napp:x:{_USER}:{_USER}::/home/app:/bin/sh\n".encode(),
        "etc/group": f"root:x:0:\napp:x:{_USER}:\n".encode(),
        **image.files,
    }
    owners = {"home/app": _USER, image.working_dir.lstrip("/"): image.user}
    folders = {"tmp", "usr", "var", "run", "root", "home", *owners}
    folders |= {str(parent) for name in files for parent in Path(name).parents}
    links = {name: f"usr/{name}" for name in ("bin", "sbin", "lib", "lib64")} | {"var/run": "../run"}
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as layer:
        for name in sorted(folders - {"", "."}):
            entry = tarfile.TarInfo(name)
            entry.type, entry.mode, entry.uid = tarfile.DIRTYPE, 0o1777 if name == "tmp" else 0o755, owners.get(name, 0)
            layer.addfile(entry)
        for name, target in links.items():
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, target
            layer.addfile(entry)
        for name, data in files.items():
            _add(layer, name, data)
    return content.getvalue()


def _add(archive: tarfile.TarFile, name: str, data: bytes) -> None:
    entry = tarfile.TarInfo(name)
    entry.size, entry.mode = len(data), 0o755
    archive.addfile(entry, io.BytesIO(data))
