"""One stand-in provider on Pulumi's gRPC protocol, started by the launchers that `plugin` writes."""

# ruff: noqa: N802

import os
import signal
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.empty_pb2 import Empty
from google.protobuf.json_format import MessageToDict
from google.protobuf.struct_pb2 import Struct
from pulumi.runtime.proto import plugin_pb2, provider_pb2_grpc, status_pb2
from pulumi.runtime.proto import provider_pb2 as pb

from dynorig.offline import answers
from dynorig.offline.answers import Properties
from dynorig.offline.changes import changes
from dynorig.offline.scenario import Scenario
from dynorig_perf.errors import RunError

_LARGEST_MESSAGE = 400 * 1024 * 1024


class StandIn(provider_pb2_grpc.ResourceProviderServicer):
    """It accepts no secrets, so the engine marks as secret whatever comes back under a secret input's name."""

    def __init__(self, package: str, version: str, folder: Path) -> None:
        self._package, self._version, self._folder = package, version, folder
        self._region: str | None = None

    def GetPluginInfo(self, request: Any, context: Any) -> plugin_pb2.PluginInfo:
        return plugin_pb2.PluginInfo(version=self._version)

    def Configure(self, request: pb.ConfigureRequest, context: Any) -> pb.ConfigureResponse:
        self._region = _plain(request.args).get("region")
        return pb.ConfigureResponse(supportsPreview=self._package != "pulumi-python")

    def CheckConfig(self, request: pb.CheckRequest, context: Any) -> pb.CheckResponse:
        return pb.CheckResponse(inputs=request.news)

    def DiffConfig(self, request: pb.DiffRequest, context: Any) -> pb.DiffResponse:
        return self.Diff(request, context)

    def Invoke(self, request: pb.InvokeRequest, context: Any) -> pb.InvokeResponse:
        response = pb.InvokeResponse()
        try:
            getattr(response, "return").update(self._scenario().invoke(request.tok, _plain(request.args), self._region))
        except LookupError as error:
            context.abort(grpc.StatusCode.UNKNOWN, str(error))
        return response

    def Check(self, request: pb.CheckRequest, context: Any) -> pb.CheckResponse:
        type_, name = _identity(request.urn)
        inputs = answers.checked(type_, name, _plain(request.news), _plain(request.olds), request.randomSeed.hex())
        return pb.CheckResponse(inputs=_struct(inputs))

    def Diff(self, request: pb.DiffRequest, context: Any) -> pb.DiffResponse:
        found = changes(_identity(request.urn)[0], _plain(request.old_inputs), _plain(request.news))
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
        (type_, name), inputs, scenario = _identity(request.urn), _plain(request.properties), self._scenario()
        if request.preview:
            return pb.CreateResponse(properties=_struct(answers.outputs(type_, name, inputs, None)))
        id_ = answers.resource_id(type_, uuid.uuid4().hex)
        try:
            is_step = type_ == answers.STEP
            state = answers.step_outputs(inputs, scenario.step_time()) if is_step else None
        except RunError as error:
            context.abort(grpc.StatusCode.UNKNOWN, str(error))
        properties = _struct(state or answers.outputs(type_, name, inputs, id_))
        if failure := scenario.failures.get(name):
            if self._package == "aws":
                _leave_half_made(context, id_, properties, request.properties, failure)
            context.abort(grpc.StatusCode.UNKNOWN, failure)
        return pb.CreateResponse(id=id_, properties=properties)

    def Update(self, request: pb.UpdateRequest, context: Any) -> pb.UpdateResponse:
        type_, name = _identity(request.urn)
        state = answers.outputs(type_, name, _plain(request.news), request.id, _plain(request.olds))
        return pb.UpdateResponse(properties=_struct(state))

    def Read(self, request: pb.ReadRequest, context: Any) -> pb.ReadResponse:
        drift = self._scenario().drift.get(_identity(request.urn)[1], {})
        properties, inputs = (_struct({**_plain(stored), **drift}) for stored in (request.properties, request.inputs))
        return pb.ReadResponse(id=request.id, properties=properties, inputs=inputs)

    def Delete(self, request: pb.DeleteRequest, context: Any) -> Empty:
        if failure := self._scenario().stuck.get(_identity(request.urn)[1]):
            context.abort(grpc.StatusCode.UNKNOWN, failure)
        return Empty()

    def Cancel(self, request: Any, context: Any) -> Empty:
        return Empty()

    def _scenario(self) -> Scenario:
        return Scenario.load(self._folder)


def _leave_half_made(context: Any, id_: str, properties: Struct, inputs: Struct, reason: str) -> None:
    """As with the real provider, a resource that AWS accepted and then failed to finish stays in the state."""
    status = status_pb2.Status(code=grpc.StatusCode.UNKNOWN.value[0], message=reason)
    status.details.add().Pack(
        pb.ErrorResourceInitFailed(id=id_, properties=properties, inputs=inputs, reasons=[reason])
    )
    context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])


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


def main(package: str, version: str, folder: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C the engine finishes its steps, then ends its plugins.
    server = grpc.server(ThreadPoolExecutor(4), options=[("grpc.max_receive_message_length", _LARGEST_MESSAGE)])
    provider_pb2_grpc.add_ResourceProviderServicer_to_server(StandIn(package, version, Path(folder)), server)
    port, engine = server.add_insecure_port("127.0.0.1:0"), os.getppid()
    server.start()
    print(port, flush=True)
    while os.getppid() == engine:
        time.sleep(0.5)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
