"""The routes of the Hugging Face hub that a download uses, and the generated workloads."""

import json
import re
import socketserver
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, unquote, urlsplit

from dynorig.sandbox.hub import workloads
from dynorig.sandbox.hub.repositories import File, Repositories, Repository
from dynorig.sandbox.hub.rules import HubRule

MOST_ROWS = 100_000
_REPOSITORY_ROUTES = (
    r"/api/models/(?P<id>[^/]+/[^/]+)(?:/(?P<route>revision|tree|auth-check)(?:/(?P<revision>[^/]+))?)?/?",
    r"/(?P<id>[^/]+/[^/]+)/(?P<route>resolve)/(?P<revision>[^/]+)/(?P<file>.+)",
)


@dataclass(frozen=True)
class Answer:
    body: bytes
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)


def _json(value: object) -> Answer:
    return Answer(json.dumps(value).encode(), headers={"Content-Type": "application/json"})


def _error(status: int, message: str, code: str | None = None, **headers: str) -> Answer:
    headers |= {"Content-Type": "application/json", "X-Error-Message": message} | (
        {"X-Error-Code": code} if code else {}
    )
    return Answer(json.dumps({"error": message}).encode(), status, headers)


class Hub(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, address: tuple[str, int], repositories: Repositories) -> None:
        super().__init__(address, _Handler)
        self.requests: deque[tuple[str, str]] = deque(maxlen=100_000)
        self._repositories = repositories
        self._rules: Mapping[str, HubRule] = {}

    def set_rules(self, rules: Mapping[str, HubRule]) -> None:
        self._rules = rules

    def answer(self, path: str, query: Mapping[str, str], token: str | None, byte_range: str) -> Answer:
        if path.startswith("/workloads/"):
            return _workload(path, query)
        known = {rule.token for rule in self._rules.values() if rule.token}
        if token and known and token not in known:
            return _error(401, "Invalid credentials in Authorization header")
        if path == "/api/whoami-v2":
            user = {"type": "user", "name": "sandbox", "orgs": [], "auth": {"accessToken": {"role": "read"}}}
            return _json(user) if token else _error(401, "Invalid username or password.")
        found = next(filter(None, (re.fullmatch(route, path) for route in _REPOSITORY_ROUTES)), None)
        if not found:
            return _error(404, "Sorry, we can't find the page you are looking for.")
        name, route = found["id"], found["route"]
        rule = self._rules.get(name, HubRule())
        if rule.missing:
            return _error(404, "Repository not found", "RepoNotFound")
        gated = bool(rule.token) or not rule.approved
        # As on the real hub, anyone may list a gated repository.
        if gated and route in ("resolve", "auth-check"):
            if not token:
                return _error(401, f"Access to model {name} is restricted. Please log in.", "GatedRepo")
            if not rule.approved or token != rule.token:
                return _error(403, f"Access to model {name} is restricted and you are not authorized.", "GatedRepo")
        repository = self._repositories[name]
        commit = found["revision"] if re.fullmatch(r"[0-9a-f]{40}", found["revision"] or "") else repository.commit
        if route == "resolve":
            return _download(repository, unquote(found["file"]), commit, rule, byte_range)
        if route == "auth-check":
            return Answer(b"OK")
        entries = [_entry(path, file, rule) for path, file in repository.files.items()]
        if route == "tree":
            return _json(entries)
        siblings = [_sibling(entry) if "blobs" in query else {"rfilename": entry["path"]} for entry in entries]
        return _json({"id": name, "sha": commit, "private": False, "gated": gated and "manual", "siblings": siblings})


def _entry(path: str, file: File, rule: HubRule) -> dict[str, object]:
    size = (file.in_lfs and rule.claimed_bytes) or len(file.content)
    lfs = {"lfs": {"oid": file.sha256, "size": size, "pointerSize": len(file.blob)}} if file.in_lfs else {}
    return {"type": "file", "path": path, "size": size, "oid": file.oid, **lfs}


def _sibling(entry: dict[str, object]) -> dict[str, object]:
    sibling = {"rfilename": entry["path"], "size": entry["size"], "blobId": entry["oid"]}
    if isinstance(lfs := entry.get("lfs"), dict):
        sibling["lfs"] = {"sha256": lfs["oid"], "size": lfs["size"], "pointerSize": lfs["pointerSize"]}
    return sibling


def _download(repository: Repository, name: str, commit: str, rule: HubRule, byte_range: str) -> Answer:
    headers = {"X-Repo-Commit": commit}
    if name not in repository.files:
        return _error(404, "Entry not found", "EntryNotFound", **headers)
    if name == rule.unavailable_file:
        return _error(503, "Service Unavailable")
    file = repository.files[name]
    content = bytes(len(file.content)) if name == rule.corrupt_file else file.content
    headers |= {"ETag": f'"{file.sha256 if file.in_lfs else file.oid}"', "Accept-Ranges": "bytes"}
    if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", byte_range)):
        return Answer(content, 200, headers)
    first, last = int(wanted[1]), min(int(wanted[2] or len(content)), len(content) - 1)
    if first > last:
        return Answer(b"", 416, {"Content-Range": f"bytes */{len(content)}"})
    return Answer(content[first : last + 1], 206, headers | {"Content-Range": f"bytes {first}-{last}/{len(content)}"})


def _workload(path: str, query: Mapping[str, str]) -> Answer:
    rows, shape = query.get("rows", str(workloads.ROWS)), query.get("shape", "small")
    if not re.fullmatch(r"[1-9]\d{0,5}", rows) or int(rows) > MOST_ROWS or shape not in ("small", "real"):
        return _error(400, f"rows is 1 to {MOST_ROWS}, and shape is small or real")
    if path == "/workloads/trace.jsonl":
        return Answer(workloads.trace(int(rows), shape))
    if path == "/workloads/sharegpt.json":
        return Answer(workloads.sharegpt(int(rows)))
    return _error(404, "The workloads are trace.jsonl and sharegpt.json")


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Hub

    def do_GET(self) -> None:
        self.wfile.write(self._send_head())

    def do_HEAD(self) -> None:
        self._send_head()

    def _send_head(self) -> bytes:
        url = urlsplit(self.path)
        self.server.requests.append((self.command, url.path))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ") or None
        answer = self.server.answer(url.path, dict(parse_qsl(url.query)), token, self.headers.get("Range", ""))
        self.send_response(answer.status)
        for name, value in {**answer.headers, "Content-Length": str(len(answer.body))}.items():
            self.send_header(name, value)
        self.end_headers()
        return answer.body

    def log_message(self, format: str, *args: object) -> None:
        """`requests` is the log."""
