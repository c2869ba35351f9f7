"""The mock providers with injected faults. Run as a script, this is a provider plugin."""

# ruff: noqa: N802

import json
import sys
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

import grpc
from google.protobuf.json_format import MessageToDict
from pulumi.runtime.proto import provider_pb2 as pb
from pulumi.runtime.proto import status_pb2

from dynorig.offline import answers, provider
from dynorig.offline.provider import plugins

_FILE = "scenario.json"


def faulty_plugins(folder):
    return plugins(folder, program=[__file__])


@dataclass(frozen=True)
class Scenario:
    failures: dict = field(default_factory=dict)
    """From a resource's name to the error with which its creation fails."""
    stuck: dict = field(default_factory=dict)
    """The same for its deletion."""
    invokes: dict = field(default_factory=dict)
    """From a function, such as `getServiceQuota`, to fields of its answer, or to an error. The system pool's
    `getNodeGroup` is under `getSystemNodeGroup`."""
    drift: dict = field(default_factory=dict)
    """From a resource's name to the fields that a refresh finds."""
    connection: dict | None = None
    """A Kubernetes API. If it is set, the cluster is kept in moto and the real wait for nodes runs."""
    wait_seconds: float = 120
    """Replaces `cluster.waitForCapacity` in that wait."""
    seconds_ago: float = 0
    """Steps believe that they run this long ago."""

    def save(self, folder):
        (folder / _FILE).write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, folder):
        path = folder / _FILE
        return cls(**json.loads(path.read_text())) if path.exists() else cls()

    def invoke(self, token, args, region):
        function = token.rpartition(":")[2]
        given = self.invokes.get("getSystemNodeGroup" if args.get("nodeGroupName") == "system" else function)
        if isinstance(given, str):
            raise LookupError(given)
        try:
            usual = answers.invoke(token, args, region)
        except LookupError:
            if given is None:
                raise
            usual = {}
        return {**usual, **(given or {})}


class FaultyProvider(provider.MockProvider):
    def __init__(self, package, version, folder):
        super().__init__(package, version)
        self.scenario = Scenario.load(Path(folder))
        self.bridge = None
        if self.scenario.connection and package == "aws":
            import boto3

            from tests.infra.aws.bridge import Bridge

            clients = {name: boto3.client(name, "us-east-2") for name in ("ec2", "eks", "scheduler", "sts")}
            self.bridge = Bridge(clients.get)

    def invoke(self, token, args):
        return (self.bridge and self.bridge.invoke(token, args)) or self.scenario.invoke(token, args, self.region)

    def run_step(self, inputs):
        if self.scenario.connection and inputs["action"].endswith(":await_nodes"):
            from dynorig.clusters.eks import capacity

            capacity._POLL_SECONDS = 0.05
            request = json.loads(inputs["args"]["request"]) | {"waitSeconds": self.scenario.wait_seconds}
            found = capacity.await_nodes({"request": json.dumps(request), "connection": self.scenario.connection})
            return {"key": inputs["key"], "result_json": json.dumps(found)}
        module, _, action = inputs["action"].partition(":")
        if self.scenario.connection and module.endswith(".timers"):
            from dynorig.clusters.eks import timers

            return {"key": inputs["key"], "result_json": json.dumps(getattr(timers, action)(inputs["args"]))}
        return answers.step_outputs(inputs, datetime.now(UTC) - timedelta(seconds=self.scenario.seconds_ago))

    def Create(self, request, context):
        made = super().Create(request, context)
        if not request.preview and (reason := self.scenario.failures.get(_name(request))):
            if self.package == "aws":
                # As with the real provider, a resource that AWS accepted and then failed to finish stays in the state.
                status = status_pb2.Status(code=grpc.StatusCode.UNKNOWN.value[0], message=reason)
                half_made = {"id": made.id, "properties": made.properties, "inputs": request.properties}
                status.details.add().Pack(pb.ErrorResourceInitFailed(**half_made, reasons=[reason]))
                context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
            context.abort(grpc.StatusCode.UNKNOWN, reason)
        if self.bridge and not request.preview:
            self.bridge.put(_kind(request), MessageToDict(request.properties), is_new=True)
        return made

    def Update(self, request, context):
        if self.bridge and not request.preview:
            self.bridge.put(_kind(request), MessageToDict(request.news), is_new=False)
        return super().Update(request, context)

    def Read(self, request, context):
        found = super().Read(request, context)
        drift = self.scenario.drift.get(_name(request), {})
        found.properties.update(drift)
        found.inputs.update({key: value for key, value in drift.items() if key != "arn"})
        return found

    def Delete(self, request, context):
        if reason := self.scenario.stuck.get(_name(request)):
            context.abort(grpc.StatusCode.UNKNOWN, reason)
        if self.bridge:
            self.bridge.delete(_kind(request), request.id, MessageToDict(request.properties))
        return super().Delete(request, context)


def _kind(request):
    return request.urn.split("::")[2].rpartition(":")[2]


def _name(request):
    return request.urn.rpartition("::")[2]


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[3]))
    provider.serve(FaultyProvider(*sys.argv[1:4]))
