"""moto behind a front that notes the permissions that each call needs, and answers the calls that moto lacks."""

import io
import json
import threading
from urllib.parse import parse_qsl

from moto.core.request import Request
from moto.core.routing import get_service_router
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from werkzeug import Response
from werkzeug.serving import make_server

from tests.infra.aws.permissions import ADMINISTRATOR, needed

_MODELS = {"elasticfilesystem": "efs"}


class Gateway:
    def __init__(self):
        self.permissions = set()
        self.stubs = {}
        """From an action to a function. It gets the request's parameters, and returns the reply or None for a 404."""
        self._moto = DomainDispatcherApplication(create_backend_app)
        self._server = make_server("127.0.0.1", 0, self, threaded=True)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def stop(self):
        self._server.shutdown()

    def __call__(self, environ, start_response):
        _, _, scope = environ.get("HTTP_AUTHORIZATION", "").partition("Credential=")
        if not scope or scope.startswith(f"{ADMINISTRATOR}/"):
            return self._moto(environ, start_response)
        service = scope.split("/")[3]
        body = environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        environ["wsgi.input"] = io.BytesIO(body)
        form, in_path = dict(parse_qsl(body.decode())), {}
        operation = form.get("Action") or environ.get("HTTP_X_AMZ_TARGET", "").rpartition(".")[2]
        if not operation:
            request = Request(environ | {"wsgi.input": io.BytesIO(body)})
            model, in_path = get_service_router(_MODELS.get(service, service)).match(request)
            operation = model.name
        self.permissions |= needed(service, operation, form, body.decode())
        if (stub := self.stubs.get(f"{service}:{operation}")) is None:
            return self._moto(environ, start_response)
        reply = stub(json.loads(body or "{}") | in_path)
        missing = Response("{}", 404, {"X-Amzn-ErrorType": "ResourceNotFoundException"})
        return (missing if reply is None else Response(json.dumps(reply)))(environ, start_response)


class EksExtras:
    """Add-ons and access entries. They are stored as sent, and are active at once."""

    def __init__(self):
        self.addons, self.entries, self.policies, self.identities = {}, {}, {}, {}

    def stubs(self):
        return {
            "eks:CreateAddon": self._create_addon,
            "eks:DescribeAddon": lambda call: _reply("addon", self.addons.get(call["addonName"])),
            "eks:DeleteAddon": self._delete_addon,
            "eks:DescribePodIdentityAssociation": lambda call: _reply(
                "association", self.identities.get(call["associationId"])
            ),
            "eks:CreateAccessEntry": lambda call: {"accessEntry": self.entries.setdefault(call["principalArn"], call)},
            "eks:DescribeAccessEntry": lambda call: _reply("accessEntry", self.entries.get(call["principalArn"])),
            "eks:DeleteAccessEntry": lambda call: self.entries.pop(call["principalArn"], None),
            "eks:AssociateAccessPolicy": lambda call: self.policies.setdefault(call["principalArn"], call),
            "eks:ListAssociatedAccessPolicies": self._list_policies,
            "eks:DisassociateAccessPolicy": lambda call: self.policies.pop(call["principalArn"], None),
        }

    def _create_addon(self, call):
        name, cluster, arn = call["addonName"], call["name"], "arn:aws:eks:us-east-2:123456789012"
        identities = {f"a-{name}-{n}": each for n, each in enumerate(call.get("podIdentityAssociations", []))}
        self.identities |= identities
        self.addons[name] = call | {
            "status": "ACTIVE",
            "clusterName": cluster,
            "addonArn": f"{arn}:addon/{cluster}/{name}",
            "podIdentityAssociations": [f"{arn}:podidentityassociation/{cluster}/{each}" for each in identities],
        }
        return {"addon": self.addons[name]}

    def _delete_addon(self, call):
        return _reply("addon", self.addons.pop(call["addonName"], None))

    def _list_policies(self, call):
        policy = self.policies.get(call["principalArn"])
        return {"associatedAccessPolicies": [policy] if policy else []}


def _reply(key, found):
    return found and {key: found}
