"""The operator's validating webhook. While it is down, the API server rejects every create and update."""

import base64
import json
import re
import ssl
import threading
from collections import Counter
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from lightkube.models.core_v1 import PodTemplateSpec
from msgspec import inspect

from dynorig.sandbox.cluster import Object
from dynorig.sandbox.operator import objects, versions

_POD_TEMPLATE = inspect.type_info(PodTemplateSpec)


def serve_webhook(host: str, certificate: Path, key: Path, authority: Path) -> Object:
    """Returns the configuration that points the API server at it."""
    server = ThreadingHTTPServer((host, 0), _Handler)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    threading.Thread(target=server.serve_forever, args=[None], daemon=True).start()
    rule = {
        "apiGroups": ["nvidia.com"],
        "apiVersions": ["*"],
        "operations": ["CREATE", "UPDATE"],
        "resources": ["dynamographdeployments", "dynamocomponentdeployments"],
    }
    webhook = {
        "name": "vdynamographdeployment.kb.io",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "failurePolicy": "Fail",
        "rules": [rule],
        "clientConfig": {
            "url": f"https://{host}:{server.server_port}/validate",
            "caBundle": base64.b64encode(authority.read_bytes()).decode(),
        },
    }
    return {
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "ValidatingWebhookConfiguration",
        "metadata": {"name": "dynamo-operator-validating"},
        "webhooks": [webhook],
    }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = review.pop("request")
        found = list(errors(request["object"], request.get("oldObject")))
        review["response"] = {"uid": request["uid"], "allowed": not found, "status": {"message": "; ".join(found)}}
        body = json.dumps(review).encode()
        self.send_response_only(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def errors(graph: Object, old: Object | None) -> Iterator[str]:
    spec = graph["spec"]
    if graph["kind"] != objects.GRAPH or (old and versions.normalized(old["spec"]) == versions.normalized(spec)):
        return
    # Both versions share one schema here, so that no conversion webhook is needed.
    own, other = ("services", "envs", "pvcs"), ("components", "env")
    if graph["apiVersion"].endswith("v1beta1"):
        own, other = other, own  # type: ignore[assignment]
    yield from (f"spec.{key}: field not declared in schema" for key in other if key in spec)
    if not spec.get(own[0]):
        yield f"spec.{own[0]}: must have at least one entry"
        return
    if "restart" in spec and not old:
        yield "spec.restart: must not be set at creation"
    components = versions.components(spec)
    if old and {each["name"] for each in versions.components(old["spec"])} != {each["name"] for each in components}:
        yield "components cannot be added, removed or renamed"
    for component in components:
        yield from (f"spec.{own[0]}[{component['name']}].{error}" for error in _component_errors(component))


def _component_errors(component: Object) -> Iterator[str]:
    main = versions.main_container(component)
    if "image" not in main:
        yield "podTemplate: the container main needs an image"
    elif objects.runtime_version(component) is None:
        yield "runtimeVersionOverride: is required when the image tag is not a semantic version"
    if not re.fullmatch(objects.VERSION, component.get("runtimeVersionOverride", "1.0.0")):
        yield "runtimeVersionOverride: must be MAJOR.MINOR.PATCH, with no leading zeros"
    for name, count in Counter(variable["name"] for variable in main["env"]).items():
        if count > 1:
            yield f'podTemplate: duplicate entries for key [name="{name}"]'
    for path in _unknown_fields(component["podTemplate"], _POD_TEMPLATE, "podTemplate"):
        yield f"{path}: field not declared in schema"


def _unknown_fields(value: object, kind: inspect.Type, path: str) -> Iterator[str]:
    if isinstance(kind, inspect.UnionType):
        for each in kind.types:
            yield from _unknown_fields(value, each, path)
    elif isinstance(kind, inspect.ListType) and isinstance(value, list):
        for index, item in enumerate(value):
            yield from _unknown_fields(item, kind.item_type, f"{path}[{index}]")
    elif isinstance(kind, inspect.StructType) and isinstance(value, dict):
        fields = {field.encode_name: field.type for field in kind.fields}
        for name, item in value.items():
            yield from _unknown_fields(item, fields[name], f"{path}.{name}") if name in fields else [f"{path}.{name}"]
