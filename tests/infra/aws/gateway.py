"""moto behind a front that notes the permissions that each call needs, and answers the calls that moto lacks."""

import io
import json
import threading
import uuid
from functools import cache
from urllib.parse import parse_qsl

from moto.core.request import Request
from moto.core.responses import ActionResult, EmptyResult
from moto.core.routing import get_service_router
from moto.ec2.exceptions import EC2ClientError
from moto.ec2.models import EC2Backend
from moto.ec2.responses import EC2Response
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
        # Otherwise moto lists its own folders for each request.
        self._moto.get_backend_for_host = cache(self._moto.get_backend_for_host)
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


def complete_ec2(patch):
    """Gives moto placement groups, and NAT gateways that are filtered by tag and hold their address until deleted."""
    describe, delete, release = (
        EC2Backend.describe_nat_gateways,
        EC2Backend.delete_nat_gateway,
        EC2Backend.release_address,
    )
    groups = {}

    def is_tagged(backend, id_, filters):
        wanted = {name.removeprefix("tag:"): values for name, values in filters.items() if name.startswith("tag:")}
        return all(backend.tags[id_].get(key) in values for key, values in wanted.items())

    def describe_nat_gateways(backend, filters, ids):
        return [each for each in describe(backend, filters, ids) if is_tagged(backend, each.id, filters or {})]

    def delete_nat_gateway(backend, id_):
        gateway = delete(backend, id_)
        for address in backend.addresses:
            if address.eni is gateway._eni:
                backend.disassociate_address(address=address.public_ip)
        backend.enis.pop(gateway._eni.id, None)
        return gateway

    def release_address(backend, address=None, allocation_id=None):
        if allocation_id and backend.address_by_allocation([allocation_id])[0].association_id:
            raise EC2ClientError("InvalidIPAddress.InUse", "The address is in use.")
        release(backend, address, allocation_id)

    def create_placement_group(call):
        name, id_ = call._get_param("GroupName"), f"pg-{uuid.uuid4().hex[:17]}"
        call.ec2_backend.tags[id_] = call._parse_tag_specification().get("placement-group", {})
        groups[name] = {
            "GroupName": name,
            "GroupId": id_,
            "State": "available",
            "Strategy": call._get_param("Strategy"),
        }
        return ActionResult({"PlacementGroup": groups[name]})

    def describe_placement_groups(call):
        backend, named = call.ec2_backend, call._get_param("GroupNames", [])
        if missing := set(named) - groups.keys():
            raise EC2ClientError("InvalidPlacementGroup.Unknown", f"The placement group {missing} is unknown.")
        found = [
            each | {"Tags": [{"Key": key, "Value": value} for key, value in backend.tags[each["GroupId"]].items()]}
            for each in map(groups.get, named or groups)
            if is_tagged(backend, each["GroupId"], call._filters_from_querystring())
        ]
        return ActionResult({"PlacementGroups": found})

    def delete_placement_group(call):
        del groups[call._get_param("GroupName")]
        return EmptyResult()

    for method in (describe_nat_gateways, delete_nat_gateway, release_address):
        patch.setattr(EC2Backend, method.__name__, method)
    for action in (create_placement_group, describe_placement_groups, delete_placement_group):
        patch.setattr(EC2Response, action.__name__, action, raising=False)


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
