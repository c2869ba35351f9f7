"""A container registry that serves a mock for any tag of a known image. containerd uses it as every host's mirror."""

import hashlib
import json
import re
import socketserver
import threading
from collections.abc import Mapping
from http.server import BaseHTTPRequestHandler

from dynorig.sandbox.node import images

ADDRESS = ("127.0.0.1", 5000)
_ROUTE = re.compile(r"/v2/(?P<repository>.+)/(?P<kind>manifests|blobs)/(?P<reference>[^/?]+)(\?.*)?")
_MANIFEST = "application/vnd.oci.image.manifest.v1+json"


def _digest(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


class Registry(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, tools: Mapping[str, str], address: tuple[str, int] = ADDRESS) -> None:
        super().__init__(address, _Handler)
        self._tools = tools
        self._by_digest: dict[str, bytes] = {}
        self._lock = threading.Lock()

    def find(self, repository: str, reference: str) -> bytes | None:
        """Returns a manifest by its tag, or a manifest or a blob by its digest."""
        with self._lock:
            if reference in self._by_digest:
                return self._by_digest[reference]
            image = images.mock_image(repository.rpartition("/")[2], reference, self._tools)
            manifest = self._publish(image) if image else None
            # A mock does not depend on its tag, so a digest from an earlier sandbox run matches. A real one cannot.
            return self._by_digest.get(reference) if ":" in reference else manifest

    def _publish(self, image: images.Image) -> bytes:
        def store(media_type: str, content: bytes) -> dict[str, object]:
            self._by_digest[_digest(content)] = content
            return {"mediaType": media_type, "digest": _digest(content), "size": len(content)}

        layer = store("application/vnd.oci.image.layer.v1.tar", images.layer(image))
        config = store("application/vnd.oci.image.config.v1+json", images.config(image, str(layer["digest"])))
        manifest = json.dumps({"schemaVersion": 2, "mediaType": _MANIFEST, "config": config, "layers": [layer]})
        store(_MANIFEST, manifest.encode())
        return manifest.encode()


class _Handler(BaseHTTPRequestHandler):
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
