"""One mock provider on Pulumi's gRPC protocol, its rules for replacing a resource, and the launchers that start it."""

# ruff: noqa: N802

import json
import os
import re
import shlex
import signal
import sys
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.empty_pb2 import Empty
from google.protobuf.json_format import MessageToDict
from google.protobuf.struct_pb2 import Struct
from pulumi.runtime.proto import plugin_pb2, provider_pb2_grpc
from pulumi.runtime.proto import provider_pb2 as pb

from dynorig.diffs import Keys, diff
from dynorig.offline import answers
from dynorig.offline.answers import AUTONAMED, HELM_RELEASE, STEP, Properties
from dynorig_perf.errors import RunError

_SDKS = {"aws": "pulumi-aws", "kubernetes": "pulumi-kubernetes", "pulumi-python": "pulumi"}
_LARGEST_MESSAGE = 400 * 1024 * 1024
_KUBERNETES = {
    "ConfigMap": ["data", "binaryData"],
    "Deployment": ["spec.selector"],
    "Job": ["spec.completions", "spec.parallelism", "spec.selector", "spec.template"],
    "PersistentVolume": ["spec.csi", "spec.hostPath", "spec.nfs"],
    "PersistentVolumeClaim": ["spec.accessModes", "spec.selector", "spec.storageClassName", "spec.volumeName"],
    "RoleBinding": ["roleRef"],
    "ClusterRoleBinding": ["roleRef"],
    "Secret": ["type", "data", "stringData"],
    "Service": ["spec.clusterIP"],
}
"""By kind, the fields whose change replaces a resource. `_AWS` has those of the other provider."""
_AWS = {
    "AccessEntry": ["clusterName", "principalArn"],
    "AccessPoint": ["fileSystemId", "posixUser", "rootDirectory"],
    "AccessPolicyAssociation": ["clusterName", "principalArn", "policyArn", "accessScope"],
    "Addon": ["clusterName", "addonName"],
    "Cluster": ["roleArn", "bootstrapSelfManagedAddons", "accessConfig.bootstrapClusterCreatorAdminPermissions"],
    "FileSystem": ["encrypted"],
    "MountTarget": ["fileSystemId", "subnetId"],
    "NatGateway": ["subnetId", "allocationId"],
    "NodeGroup": [
        *("clusterName", "nodeGroupName", "nodeRoleArn", "subnetIds"),
        *("amiType", "capacityType", "instanceTypes", "launchTemplate.id"),
    ],
    "RolePolicy": ["role"],
    "RolePolicyAttachment": ["role", "policyArn"],
    "Route": ["routeTableId", "destinationCidrBlock"],
    "RouteTable": ["vpcId"],
    "RouteTableAssociation": ["subnetId"],
    "SecurityGroup": ["vpcId", "description"],
    "Subnet": ["vpcId", "availabilityZoneId", "cidrBlock"],
    "Vpc": ["cidrBlock"],
    "VpcEndpoint": ["vpcId", "serviceName"],
}


@dataclass(frozen=True)
class Difference:
    paths: dict[str, str]
    """From each changed field to ADD, DELETE or UPDATE."""
    replacing: list[str]
    delete_first: bool = False


def difference(type_: str, old: Properties, new: Properties) -> Difference:
    if type_ == STEP:
        if new.get("again"):
            return Difference({"key": "UPDATE"}, ["key"])
        old, new = {"key": old.get("key")}, {"key": new.get("key")}
    paths = {
        _property_path(keys): "ADD" if before is None else "DELETE" if after is None else "UPDATE"
        for keys, before, after in diff(old, new)
    }
    fixed = _fixed_fields(type_)
    replacing = [path for path in paths if any(_overlap(path, field) for field in fixed)]
    return Difference(paths, replacing, bool(replacing) and _name_is_taken(type_, old, new))


def plugins(folder: Path, program: Sequence[str] = ("-m", "dynorig.offline.provider")) -> Path:
    """Writes the plugins' launchers into `folder`, and returns it. Put it first on PATH.

    Each gives `program` the package, its version and `folder`. Under `preview --base`, that is the base's own module.
    """
    folder = folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    for package, sdk in _SDKS.items():
        command = shlex.join([sys.executable, "-P", *program, package, version(sdk), str(folder)])
        launcher = folder / f"pulumi-resource-{package}"
        launcher.write_text(f"#!/bin/sh\nexec {command}\n")
        launcher.chmod(0o755)
    return folder


class MockProvider(provider_pb2_grpc.ResourceProviderServicer):
    """Creates nothing. It accepts no secrets, so the engine marks as secret what comes back under a secret's name."""

    def __init__(self, package: str, version: str) -> None:
        self.package, self._version = package, version
        self.region: str | None = None

    def GetPluginInfo(self, request: Any, context: Any) -> plugin_pb2.PluginInfo:
        return plugin_pb2.PluginInfo(version=self._version)

    def Configure(self, request: pb.ConfigureRequest, context: Any) -> pb.ConfigureResponse:
        self.region = _plain(request.args).get("region")
        return pb.ConfigureResponse(supportsPreview=self.package != "pulumi-python")

    def CheckConfig(self, request: pb.CheckRequest, context: Any) -> pb.CheckResponse:
        return pb.CheckResponse(inputs=request.news)

    def DiffConfig(self, request: pb.DiffRequest, context: Any) -> pb.DiffResponse:
        return self.Diff(request, context)

    def Invoke(self, request: pb.InvokeRequest, context: Any) -> pb.InvokeResponse:
        response = pb.InvokeResponse()
        try:
            getattr(response, "return").update(self.invoke(request.tok, _plain(request.args)))
        except LookupError as error:
            context.abort(grpc.StatusCode.UNKNOWN, str(error))
        return response

    def Check(self, request: pb.CheckRequest, context: Any) -> pb.CheckResponse:
        type_, name = _identity(request.urn)
        inputs = answers.checked(type_, name, _plain(request.news), _plain(request.olds), request.randomSeed.hex())
        return pb.CheckResponse(inputs=_struct(inputs))

    def Diff(self, request: pb.DiffRequest, context: Any) -> pb.DiffResponse:
        found = difference(_identity(request.urn)[0], _plain(request.old_inputs), _plain(request.news))
        kinds = {path: f"{kind}_REPLACE" if path in found.replacing else kind for path, kind in found.paths.items()}
        return pb.DiffResponse(
            changes=pb.DiffResponse.DIFF_SOME if kinds else pb.DiffResponse.DIFF_NONE,
            diffs=sorted({_top(path) for path in kinds}),
            replaces=sorted({_top(path) for path in found.replacing}),
            deleteBeforeReplace=found.delete_first,
            detailedDiff={
                path: pb.PropertyDiff(kind=getattr(pb.PropertyDiff, kind), inputDiff=True)
                for path, kind in kinds.items()
            },
            hasDetailedDiff=True,
        )

    def Create(self, request: pb.CreateRequest, context: Any) -> pb.CreateResponse:
        (type_, name), inputs = _identity(request.urn), _plain(request.properties)
        if request.preview:
            return pb.CreateResponse(properties=_struct(answers.outputs(type_, name, inputs, None)))
        id_ = answers.resource_id(type_, uuid.uuid4().hex)
        try:
            state = self.run_step(inputs) if type_ == STEP else answers.outputs(type_, name, inputs, id_)
        except RunError as error:
            context.abort(grpc.StatusCode.UNKNOWN, str(error))
        return pb.CreateResponse(id=id_, properties=_struct(state))

    def Update(self, request: pb.UpdateRequest, context: Any) -> pb.UpdateResponse:
        type_, name = _identity(request.urn)
        state = answers.outputs(type_, name, _plain(request.news), request.id, _plain(request.olds))
        return pb.UpdateResponse(properties=_struct(state))

    def Read(self, request: pb.ReadRequest, context: Any) -> pb.ReadResponse:
        return pb.ReadResponse(id=request.id, properties=request.properties, inputs=request.inputs)

    def Delete(self, request: pb.DeleteRequest, context: Any) -> Empty:
        return Empty()

    def Cancel(self, request: Any, context: Any) -> Empty:
        return Empty()

    def invoke(self, token: str, args: Properties) -> Properties:
        return answers.invoke(token, args, self.region)

    def run_step(self, inputs: Properties) -> Properties:
        return answers.step_outputs(inputs, datetime.now(UTC))


def serve(provider: MockProvider) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C the engine finishes its steps, then ends its plugins.
    server = grpc.server(ThreadPoolExecutor(4), options=[("grpc.max_receive_message_length", _LARGEST_MESSAGE)])
    provider_pb2_grpc.add_ResourceProviderServicer_to_server(provider, server)
    port, engine = server.add_insecure_port("127.0.0.1:0"), os.getppid()
    server.start()
    print(port, flush=True)
    while os.getppid() == engine:
        time.sleep(0.5)
    os._exit(0)


def _fixed_fields(type_: str) -> list[str]:
    kind = type_.rpartition(":")[2]
    if type_ == STEP:
        return ["key"]
    if type_ == HELM_RELEASE:
        return ["name", "namespace"]
    if type_.startswith("pulumi:providers:"):
        return ["region", "clusterIdentifier"]
    if type_.startswith("kubernetes:"):
        return ["metadata.name", "metadata.namespace", *_KUBERNETES.get(kind, [])]
    return ["name", *_AWS.get(kind, [])]


def _name_is_taken(type_: str, old: Properties, new: Properties) -> bool:
    """The old resource must go first if the new one has the same name."""
    if "metadata" not in new:
        return type_ != STEP and "name" in new and old.get("name") == new["name"]
    before, after = old.get("metadata"), new["metadata"]
    if not isinstance(before, dict) or not isinstance(after, dict) or AUTONAMED in after.get("annotations", {}):
        return False
    return all(before.get(key) == after.get(key) for key in ("name", "namespace"))


def _overlap(path: str, field: str) -> bool:
    shorter, longer = sorted((path, field), key=len)
    return longer == shorter or longer.startswith((f"{shorter}.", f"{shorter}["))


def _property_path(keys: Keys) -> str:
    """Joins keys into a path in Pulumi's syntax."""
    parts = (f".{key}" if re.fullmatch(r"[A-Za-z_]\w*", str(key)) else f"[{json.dumps(key)}]" for key in keys)
    return "".join(parts).removeprefix(".")


def _identity(urn: str) -> tuple[str, str]:
    _, _, types, name = urn.split("::", 3)
    return types.rpartition("$")[2], name


def _top(path: str) -> str:
    return path.replace("[", ".").partition(".")[0] or path


def _plain(struct: Struct) -> Properties:
    return dict(MessageToDict(struct))


def _struct(properties: Properties) -> Struct:
    struct = Struct()
    struct.update(properties)
    return struct


if __name__ == "__main__":
    serve(MockProvider(package=sys.argv[1], version=sys.argv[2]))
