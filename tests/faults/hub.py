"""The sandbox's mock hub, with gated repositories and broken files."""

import json
from dataclasses import dataclass, field, replace

from dynorig.sandbox.hub.server import Hub, error


@dataclass(frozen=True)
class HubRule:
    """How the hub treats one repository."""

    token: str | None = field(default=None, repr=False)
    """Gates its files behind this token. Once any rule has a token, the hub rejects tokens that no rule has."""
    approved: bool = True
    """If false, even a valid token has not been granted access."""
    missing: bool = False
    """The repository does not exist."""
    corrupt_file: str | None = None
    """This file has the right size and the wrong bytes."""
    claimed_bytes: int | None = None
    """The listing gives each weight file this size."""


class FaultyHub(Hub):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.requests, self._rules = [], {}

    def set_rules(self, rules):
        self._rules = rules

    def respond(self, request):
        self.requests.append((request.method, request.path))
        known = {rule.token for rule in self._rules.values() if rule.token}
        if request.token and known and request.token not in known:
            return error(401, "Invalid credentials in Authorization header")
        found = request.repository_route
        if not found or not (rule := self._rules.get(found["id"])):
            return super().respond(request)
        if rule.missing:
            return error(404, "Repository not found", "RepoNotFound")
        # As on the real hub, anyone may list a gated repository.
        gated = bool(rule.token) or not rule.approved
        if gated and found["route"] in ("resolve", "auth-check"):
            restricted = f"Access to model {found['id']} is restricted"
            if not request.token:
                return error(401, f"{restricted}. Please log in.", "GatedRepo")
            if not rule.approved or request.token != rule.token:
                return error(403, f"{restricted} and you are not authorized.", "GatedRepo")
        response = super().respond(request)
        if found["route"] == "resolve":
            return replace(response, body=bytes(len(response.body))) if found["file"] == rule.corrupt_file else response
        if found["route"] == "auth-check":
            return response

        def edit(entry):
            if "lfs" in entry and rule.claimed_bytes:
                entry["size"] = entry["lfs"]["size"] = rule.claimed_bytes
            return entry | {"gated": "manual"} if gated and "gated" in entry else entry

        return replace(response, body=json.dumps(json.loads(response.body, object_hook=edit)).encode())
