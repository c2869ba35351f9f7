"""The permissions that a call to AWS needs, and whether docs/iam-policy.json grants them."""

import json
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from botocore.stub import Stubber

ADMINISTRATOR = "administrator"
"""The access key with which tests arrange an account. Its calls are not checked."""

_ROLE_ARN = re.compile(r"arn:aws:iam::\d{12}:role/[\w+=,.@/-]+")
_ROLE_FIELDS = re.compile(rf'"(?:roleArn|RoleArn|nodeRole|serviceAccountRoleArn)": ?"({_ROLE_ARN.pattern})"')
_TAGGING = {"ec2": "CreateTags", "eks": "TagResource", "elasticfilesystem": "TagResource", "iam": "TagRole"}


class Permission(NamedTuple):
    action: str
    resource: str = "*"
    """Known only for roles. For the rest, only a statement about every resource counts."""


def documented_policy():
    return json.loads((Path(__file__).parents[3] / "docs/iam-policy.json").read_text())


def needed(service, operation, form, body):
    """The call's own action, and those that AWS also checks when a call passes a role or tags what it creates."""
    if (service, operation) == ("sts", "GetCallerIdentity"):
        return set()
    resource = f"arn:aws:iam::123456789012:role/{form['RoleName']}" if "RoleName" in form else "*"
    found = {Permission(f"{service}:{operation}", resource)}
    found |= {Permission("iam:PassRole", role) for role in _ROLE_FIELDS.findall(body)}
    if (
        operation.startswith("Create")
        and service in _TAGGING
        and re.search(r'(?i)"tags"|&Tag(s|Specification)\.', body)
    ):
        found.add(Permission(f"{service}:{_TAGGING[service]}", resource))
    return found


def note_stubbed_calls(permissions, patch):
    """Adds to `permissions` the action of each call that a test scripts with a Stubber, which never reaches moto."""

    def noting(script):
        def scripted(stubber, method, *args, **kwargs):
            meta = stubber.client.meta
            permissions.update(needed(meta.service_model.signing_name, meta.method_to_api_mapping[method], {}, ""))
            return script(stubber, method, *args, **kwargs)

        return scripted

    for name in ("add_response", "add_client_error"):
        patch.setattr(Stubber, name, noting(getattr(Stubber, name)))


def denied(permissions, policy):
    """Those that no statement allows."""
    for statement in policy["Statement"]:
        assert statement["Effect"] == "Allow", f"Only Allow is evaluated: {statement}"
        assert statement.keys() <= {"Sid", "Effect", "Action", "Resource"}, f"A key is not evaluated: {statement}"
    return sorted(each for each in permissions if not any(_allows(one, each) for one in policy["Statement"]))


def _allows(statement, permission):
    return _matches(permission.action, statement["Action"]) and _matches(permission.resource, statement["Resource"])


def _matches(text, patterns):
    return any(fnmatchcase(text, each) for each in ([patterns] if isinstance(patterns, str) else patterns))
