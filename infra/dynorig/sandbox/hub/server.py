"""The routes of the Hugging Face Hub that a download uses, and the generated workloads."""

import json
import re
import socketserver
from collections.abc import Mapping
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, unquote, urlsplit

from dynorig.config import sandbox_workloads as workloads
from dynorig.sandbox.hub.repositories import File, Repositories, Repository

MOST_ROWS = 100_000
_REPOSITORY_ROUTES = (
    r"/api/models/(?P<id>[^/]+/[^/]+)(?:/(?P<route>revision|tree|auth-check)(?:/(?P<revision>[^/]+))?)?/?",
    r"/(?P<id>[^/]+/[^/]+)/(?P<route>resolve)/(?P<revision>[^/]+)/(?P<file>.+)",
)


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    query: Mapping[str, str]
    token: str | None
    byte_range: str

    @property
    def repository_route(self) -> re.Match[str] | None:
        return next(filter(None, (re.fullmatch(route, self.path) for route in _REPOSITORY_ROUTES)), None)


@dataclass(frozen=True)
class Response:
    body: bytes
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)


def _json(value: object) -> Response:
    return Response(json.dumps(value).encode(), headers={"Content-Type": "application/json"})


def error(status: int, message: str, code: str | None = None, **headers: str) -> Response:
    headers |= {"Content-Type": "application/json", "X-Error-Message": message} | (
        {"X-Error-Code": code} if code else {}
    )
    return Response(json.dumps({"error": message}).encode(), status, headers)


class Hub(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, address: tuple[str, int], repositories: Repositories) -> None:
        super().__init__(address, _HubHandler)
        self._repositories = repositories

    def respond(self, request: Request) -> Response:
        if request.path.startswith("/workloads/"):
            return _workload(request.path, request.query)
        if request.path == "/api/whoami-v2":
            user = {"type": "user", "name": "sandbox", "orgs": [], "auth": {"accessToken": {"role": "read"}}}
            return _json(user) if request.token else error(401, "Invalid username or password.")
        if not (found := request.repository_route):
            return error(404, "Sorry, we can't find the page you are looking for.")
        name, route = found["id"], found["route"]
        repository = self._repositories[name]
        commit = found["revision"] if re.fullmatch(r"[0-9a-f]{40}", found["revision"] or "") else repository.commit
        if route == "resolve":
            return _download(repository, unquote(found["file"]), commit, request.byte_range)
        if route == "auth-check":
            return Response(b"OK")
        entries = [_entry(path, file) for path, file in repository.files.items()]
        if route == "tree":
            return _json(entries)
        siblings = [_sibling(entry) if "blobs" in request.query else {"rfilename": entry["path"]} for entry in entries]
        return _json({"id": name, "sha": commit, "private": False, "gated": False, "siblings": siblings})


def _entry(path: str, file: File) -> dict[str, object]:
    size = len(file.content)
    lfs = {"lfs": {"oid": file.sha256, "size": size, "pointerSize": len(file.blob)}} if file.in_lfs else {}
    return {"type": "file", "path": path, "size": size, "oid": file.oid, **lfs}


def _sibling(entry: dict[str, object]) -> dict[str, object]:
    sibling = {"rfilename": entry["path"], "size": entry["size"], "blobId": entry["oid"]}
    if isinstance(lfs := entry.get("lfs"), dict):
        sibling["lfs"] = {"sha256": lfs["oid"], "size": lfs["size"], "pointerSize": lfs["pointerSize"]}
    return sibling


def _download(repository: Repository, name: str, commit: str, byte_range: str) -> Response:
    headers = {"X-Repo-Commit": commit}
    if name not in repository.files:
        return error(404, "Entry not found", "EntryNotFound", **headers)
    file = repository.files[name]
    content = file.content
    headers |= {"ETag": f'"{file.sha256 if file.in_lfs else file.oid}"', "Accept-Ranges": "bytes"}
    if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", byte_range)):
        return Response(content, 200, headers)
    first, last = int(wanted[1]), min(int(wanted[2] or len(content)), len(content) - 1)
    if first > last:
        return Response(b"", 416, {"Content-Range": f"bytes */{len(content)}"})
    return Response(content[first : last + 1], 206, headers | {"Content-Range": f"bytes {first}-{last}/{len(content)}"})


def _workload(path: str, query: Mapping[str, str]) -> Response:
    rows, shape = query.get("rows", str(workloads.ROWS)), query.get("shape", "small")
    if not re.fullmatch(r"[1-9]\d{0,5}", rows) or int(rows) > MOST_ROWS or shape not in workloads.SHAPES:
        return error(400, f"rows is 1 to {MOST_ROWS}, and shape is one of {', '.join(workloads.SHAPES)}")
    if path == "/workloads/trace.jsonl":
        return Response(workloads.trace(int(rows), shape))
    if path == "/workloads/sharegpt.json":
        return Response(workloads.sharegpt(int(rows)))
    if path == "/workloads/questions.jsonl":
        return Response(workloads.questions())
    return error(404, "The workloads are trace.jsonl, sharegpt.json and questions.jsonl")


class _HubHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Hub

    def do_GET(self) -> None:
        self.wfile.write(self._send_head())

    def do_HEAD(self) -> None:
        self._send_head()

    def _send_head(self) -> bytes:
        url = urlsplit(self.path)
        token = self.headers.get("Authorization", "").removeprefix("Bearer ") or None
        response = self.server.respond(
            Request(self.command, url.path, dict(parse_qsl(url.query)), token, self.headers.get("Range", ""))
        )
        self.send_response(response.status)
        for name, value in {**response.headers, "Content-Length": str(len(response.body))}.items():
            self.send_header(name, value)
        self.end_headers()
        return response.body

    def log_message(self, format: str, *args: object) -> None:
        """Requests would drown the node's log."""
