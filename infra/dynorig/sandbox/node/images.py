"""Nearly empty mocks of the images that recipes use, and the registry that serves them.

Their programs come from the host's /usr and the tool folders.
"""

import hashlib
import io
import json
import platform
import re
import shlex
import shutil
import socketserver
import tarfile
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import dynorig_components
from dynorig.sandbox.hub.repositories import CHAT_TEMPLATE, tokenizer_files
from dynorig.sandbox.support import program

PAUSE_IMAGE = "sandbox.invalid/pause:1"
ADDRESS = ("127.0.0.1", 5000)
_ROUTE = re.compile(r"/v2/(?P<repository>.+)/(?P<kind>manifests|blobs)/(?P<reference>[^/?]+)(\?.*)?")
_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
_MOCKS = Path(__file__).parents[1] / "mocks"
_OPTIONS = Path(dynorig_components.__file__).parent / "engines/options"  # Importing `engines` would slow each start.
_USER = 1000

# These packages come first on the path and replace only `__main__`, so Dynamo's argument parsers stay importable.
_ENGINE_PACKAGE = """import sysconfig
__version__ = "mock"
__path__.append(sysconfig.get_path("purelib") + "/" + __name__.replace(".", "/"))
"""
_ENGINE_IMAGES = {"tensorrtllm-runtime": "trtllm", "vllm-runtime": "vllm", "sglang-runtime": "sglang"}
# All pods share the host's few CPUs.
_ENV = ("PYTHONPATH=/opt/python", "PYTHONUNBUFFERED=1", "OPENBLAS_NUM_THREADS=1", "DYN_TOKENIZER=fastokens")
# Start scripts raise their limits, which nothing in a user namespace may do. bash imports this function.
_ULIMIT = 'BASH_FUNC_ulimit%%=() { builtin ulimit "$@" 2>/dev/null || true; }'


@dataclass(frozen=True)
class Image:
    programs: str | None
    """The tool folder whose `bin` is on PATH."""
    user: int = 0
    working_dir: str = "/"
    files: Mapping[str, bytes] = field(default_factory=dict)
    env: tuple[str, ...] = ()
    entrypoint: tuple[str, ...] = ()


def mock_image(name: str, tag: str, tools: Mapping[str, str]) -> Image | None:
    """Returns the mock for the last part of a repository's name, or None if it is not a known image."""
    if name == "pause":
        # A pod's first container gets no mounts, so its program is a static one.
        pause = {"opt/bin/pause": Path(program("catatonit")).read_bytes()}
        return Image(None, files=pause, entrypoint=("/opt/bin/pause", "-P"))
    if name == "python":
        return Image(tools["slim_python"])
    if name == "aiperf":
        return Image(tools["aiperf"], _USER, "/app")
    if name == "llama.cpp" and "cuda" not in tag and "llama_cpp" in tools:
        real = {"app/llama-server": _script(f"{tools['llama_cpp']}/bin/llama-server")}
        return Image(None, 0, "/app", real, (), ("/app/llama-server",))
    return _engine_image(name, tools)


def _engine_image(name: str, tools: Mapping[str, str]) -> Image | None:
    files = {f"opt/python/mocks/{path.name}": path.read_bytes() for path in sorted(_MOCKS.glob("*.py"))}
    files |= {f"opt/model/{file}": content for file, content in tokenizer_files(Path(tools["tokenizer"])).items()}
    files |= {f"opt/options/{path.name}": path.read_bytes() for path in sorted(_OPTIONS.glob("*.txt"))}
    files["opt/bin/nvidia-smi"] = _script("python3", "-m", "mocks.nvidia_smi")
    if name in ("vllm-openai", "vllm-runtime"):
        files["opt/bin/vllm"] = _script("python3", "-m", "mocks.vllm")
    if name in ("sglang", "sglang-runtime"):
        files["opt/bin/sglang"] = _script("python3", "-m", "mocks.sglang")
        files["opt/python/sglang/launch_server.py"] = b"from mocks.sglang import server\nserver()\n"
    if engine := _ENGINE_IMAGES.get(name):
        files[f"opt/python/dynamo/{engine}/__init__.py"] = _ENGINE_PACKAGE.encode()
        files[f"opt/python/dynamo/{engine}/__main__.py"] = f"from mocks.{engine} import worker\nworker()\n".encode()
        files["workspace/examples/chat_templates/gemma4_tool.jinja"] = CHAT_TEMPLATE.encode()
    if engine == "trtllm":
        files |= {f"opt/bin/{name}": _script("python3", "-m", "mocks.mpi", name) for name in ("mpirun", "sshd")}
        files["opt/bin/trtllm-llmapi-launch"] = _script("env", "TLLM_SPAWN_PROXY_PROCESS=1")
    env = (*_ENV, _ULIMIT)
    if engine or name == "dynamo-frontend":
        return Image(tools["dynamo"], _USER, "/workspace", files, env)
    if name == "vllm-openai":
        return Image(tools["dynamo"], 0, "/vllm-workspace", files, env, ("vllm", "serve"))
    if name == "sglang":
        return Image(tools["dynamo"], 0, "/sgl-workspace", files, env)
    if name == "llama.cpp":
        files["app/llama-server"] = _script("python3", "-m", "mocks.llamacpp")
        return Image(tools["dynamo"], 0, "/app", files, env, ("/app/llama-server",))
    return None


def _script(*command: str) -> bytes:
    return f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n'.encode()


def config(image: Image, layer_digest: str) -> bytes:
    path = ["/opt/bin", *([f"{image.programs}/bin"] if image.programs else []), "/usr/bin"]
    document = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        "config": {
            "User": str(image.user),
            "WorkingDir": image.working_dir,
            "Entrypoint": image.entrypoint,
            "Env": [f"PATH={':'.join(path)}", "LANG=C.UTF-8", *image.env],
        },
        "rootfs": {"type": "layers", "diff_ids": [layer_digest]},
    }
    return json.dumps(document).encode()


def layer(image: Image) -> bytes:
    # With no /etc/profile, a login shell keeps the image's PATH.
    files = {
        "etc/passwd": f"root:x:0:0::/root:/bin/sh\napp:x:{_USER}:{_USER}::/home/app:/bin/sh\n".encode(),
        "etc/group": f"root:x:0:\napp:x:{_USER}:\n".encode(),
        **image.files,
    }
    owners = {"home/app": _USER, image.working_dir.lstrip("/"): image.user}
    folders = {"tmp", "usr", "var", "run", "root", "home", "etc/alternatives", *owners}
    folders |= {str(parent) for name in files for parent in Path(name).parents}
    links = {name: f"usr/{name}" for name in ("bin", "sbin", "lib", "lib64")} | {"var/run": "../run"}
    # Debian's /usr/bin/awk is a link into /etc.
    links |= {
        f"etc/alternatives/{name}": str(Path(path).resolve())
        for name in ("awk", "which")
        if (path := shutil.which(name))
    }
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for name in sorted(folders - {"", "."}):
            entry = tarfile.TarInfo(name)
            entry.type, entry.mode, entry.uid = tarfile.DIRTYPE, 0o1777 if name == "tmp" else 0o755, owners.get(name, 0)
            archive.addfile(entry)
        for name, target in links.items():
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, target
            archive.addfile(entry)
        for name, data in files.items():
            _add(archive, name, data)
    return content.getvalue()


def _add(archive: tarfile.TarFile, name: str, data: bytes) -> None:
    entry = tarfile.TarInfo(name)
    entry.size, entry.mode = len(data), 0o755
    archive.addfile(entry, io.BytesIO(data))


def _digest(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


class Registry(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, tools: Mapping[str, str], address: tuple[str, int] = ADDRESS) -> None:
        super().__init__(address, _RegistryHandler)
        self._tools = tools
        self._by_digest: dict[str, bytes] = {}
        self._lock = threading.Lock()

    def find(self, repository: str, reference: str) -> bytes | None:
        """Returns a manifest by its tag, or a manifest or a blob by its digest."""
        with self._lock:
            if reference in self._by_digest:
                return self._by_digest[reference]
            image = mock_image(repository.rpartition("/")[2], reference, self._tools)
            manifest = self._publish(image) if image else None
            # A mock does not depend on its tag, so a digest from an earlier sandbox run matches. A real one cannot.
            return self._by_digest.get(reference) if ":" in reference else manifest

    def _publish(self, image: Image) -> bytes:
        def store(media_type: str, content: bytes) -> dict[str, object]:
            self._by_digest[_digest(content)] = content
            return {"mediaType": media_type, "digest": _digest(content), "size": len(content)}

        stored_layer = store("application/vnd.oci.image.layer.v1.tar", layer(image))
        stored_config = store("application/vnd.oci.image.config.v1+json", config(image, str(stored_layer["digest"])))
        manifest = json.dumps(
            {"schemaVersion": 2, "mediaType": _MANIFEST, "config": stored_config, "layers": [stored_layer]}
        )
        store(_MANIFEST, manifest.encode())
        return manifest.encode()


class _RegistryHandler(BaseHTTPRequestHandler):
    server: Registry

    def do_GET(self) -> None:
        self.wfile.write(self._send_head())

    def do_HEAD(self) -> None:
        self._send_head()

    def _send_head(self) -> bytes:
        route = _ROUTE.fullmatch(self.path)
        content = (route and self.server.find(route["repository"], route["reference"])) or b""
        self.send_response(200 if content else 404)
        if route and content:
            self.send_header("Content-Type", _MANIFEST if route["kind"] == "manifests" else "application/octet-stream")
            self.send_header("Docker-Content-Digest", _digest(content))
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def log_message(self, format: str, *args: object) -> None:
        """Requests would drown the node's log."""
