"""What a mock provider answers for a resource, a step or a lookup, with invented values where a real one computes."""

import base64
import hashlib
import json
import re
import uuid
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

from dynorig_perf.errors import RunError

Properties = dict[str, Any]

ACCOUNT = "000000000000"
AUTONAMED = "pulumi.com/autonamed"
HELM_RELEASE = "kubernetes:helm.sh/v3:Release"
STEP = "pulumi-python:dynamic/dynorig:Step"
UNKNOWN = "04da6b54-80e4-46f7-96ec-b56ff0331ba9"
"""Pulumi's mark for a value that a preview cannot know."""

_ID_PREFIXES = {
    "AccessPoint": "fsap",
    "Eip": "eipalloc",
    "FileSystem": "fs",
    "InternetGateway": "igw",
    "LaunchTemplate": "lt",
    "MountTarget": "fsmt",
    "NatGateway": "nat",
    "RouteTable": "rtb",
    "SecurityGroup": "sg",
    "Subnet": "subnet",
    "Vpc": "vpc",
}
_DEFAULT_REGION = "us-east-2"
_ZONE_COUNTS = {"us-east-1": 6, "us-west-2": 4, "ap-northeast-1": 4, "ap-northeast-2": 4, "ca-central-1": 4}
_SUBNETS: dict[str, dict[str, int]] = {}
_LOCAL_ZONE_TYPES = {"p6e-gb200.36xlarge": "use1-dfw2-az1"}
_ALSO_IN_LOCAL_ZONES = {"us-east-1": {"m6g": ["use1-dfw2-az1"]}}


def resource_id(type_: str, seed: str) -> str:
    return f"{_ID_PREFIXES.get(type_.rpartition(':')[2], 'offline')}-{_digest(seed)[:17]}"


def checked(type_: str, name: str, inputs: Properties, old: Properties, seed: str) -> Properties:
    """Names a Kubernetes object that has no name. `old` is empty for a replacement, which so gets a new one."""
    metadata = inputs.get("metadata", {})
    if not is_kubernetes_object(type_) or not isinstance(metadata, dict) or "name" in metadata:
        return inputs
    given = old.get("metadata", {}).get("name") or f"{name}-{_digest(seed)[:8]}"
    annotations = {**metadata.get("annotations", {}), AUTONAMED: "true"}
    return {**inputs, "metadata": {**metadata, "name": given, "annotations": annotations}}


def is_kubernetes_object(type_: str) -> bool:
    return type_.startswith("kubernetes:") and type_ != HELM_RELEASE


def outputs(type_: str, name: str, inputs: Properties, id_: str | None, old: Properties | None = None) -> Properties:
    """A Kubernetes or AWS resource's outputs. `id_` is None in a preview of its creation; an update gives `old`."""
    if is_kubernetes_object(type_):
        if not isinstance(metadata := inputs.get("metadata", {}), dict):
            return inputs
        return {**inputs, "metadata": {**metadata, **_assigned(inputs, id_, old or {})}}
    if isinstance(inputs.get("vpcConfig"), dict):
        group = f"sg-{_digest(id_)[:17]}" if id_ else UNKNOWN
        inputs = {**inputs, "vpcConfig": inputs["vpcConfig"] | {"clusterSecurityGroupId": group}}
    if id_ is None or not type_.startswith("aws:"):
        return inputs
    service, kind = type_.split(":")[1].partition("/")[0], type_.rpartition(":")[2]
    named = inputs.get("name", f"{name}-{id_[-7:]}")
    invented: Properties = {"name": named, "arn": f"arn:aws:{service}::{ACCOUNT}:{kind.lower()}/{named}"}
    if kind == "Cluster":
        invented["endpoint"] = f"https://{id_}.eks.invalid"
        invented["certificateAuthority"] = {"data": base64.b64encode(b"mock").decode()}
    elif kind == "LaunchTemplate":
        invented["latestVersion"] = (old or {}).get("latestVersion", 0) + 1
    elif kind == "MountTarget":
        invented["ipAddress"] = "10.42.16.4"
    return {**invented, **inputs}


def step_outputs(inputs: Properties, now: datetime) -> Properties:
    """Returns a step's outputs from `_STEP_RESULTS`, without calling its action."""
    answer = _STEP_RESULTS.get(inputs["action"].rpartition(":")[2])
    if answer is None:
        raise RunError(f"The mock providers have no result for the step {inputs['action']}. Add one in {__name__}.")
    result = answer(inputs.get("args", {}), f"{now.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}")
    return {"key": inputs.get("key"), "result_json": json.dumps(result)}


def invoke(token: str, args: Properties, region: str | None) -> Properties:
    """Answers a lookup of the AWS provider. Raises LookupError for one that has no answer."""
    from dynorig.clusters.eks.names import zone_prefix  # It loads every spec, which only the AWS provider needs.

    region, now = region or _DEFAULT_REGION, datetime.now(UTC)
    filters = {each["name"]: each["values"] for each in args.get("filters", [])}
    instance_type = args.get("instanceType") or filters.get("instance-type", [""])[0]
    regional = [f"{zone_prefix(region)}-az{number}" for number in range(1, _ZONE_COUNTS.get(region, 3) + 1)]
    offered = [_LOCAL_ZONE_TYPES[instance_type]] if instance_type in _LOCAL_ZONE_TYPES else regional
    offered = offered + _ALSO_IN_LOCAL_ZONES.get(region, {}).get(instance_type.partition(".")[0], [])
    if token.endswith(":getSubnet"):
        return _subnet(args["id"], args["vpcId"], regional)
    answers: dict[str, Properties] = {
        "getCallerIdentity": {"accountId": ACCOUNT, "arn": f"arn:aws:iam::{ACCOUNT}:user/offline"},
        "getRegion": {"region": region},
        "getAvailabilityZones": {"zoneIds": regional},
        "getInstanceTypeOfferings": {"locations": offered},
        "getInstanceType": {
            "defaultVcpus": 32,
            "supportedArchitectures": ["arm64" if re.match(r"[a-z]+\d+g", instance_type) else "x86_64"],
        },
        "getInstances": {"ids": []},
        "getEips": {"allocationIds": []},
        "getServiceQuota": {"value": 1_000_000},
        "getClusterVersions": {"clusterVersions": [{"clusterVersion": f"1.{minor}"} for minor in range(35, 45)]},
        "getVpc": {"enableDnsSupport": True, "enableDnsHostnames": True, "mainRouteTableId": "rtb-main"},
        "getRouteTables": {"ids": []},
        "getRouteTable": {"routes": [{"cidrBlock": "0.0.0.0/0", "natGatewayId": "nat-offline"}]},
        "getClusters": {"names": []},
        "getCapacityBlockReservation": {
            "state": "active",
            "availabilityZoneId": offered[0],
            "availableInstanceCount": 1000,
            "startDate": f"{now - timedelta(days=1):%Y-%m-%d}T11:30:00Z",
            "endDate": f"{now + timedelta(days=182):%Y-%m-%d}T11:30:00Z",
        },
    }
    try:
        return answers[token.rpartition(":")[2]]
    except KeyError:
        raise LookupError(f"the mock AWS provider has no answer for {token}") from None


def _assigned(inputs: Properties, id_: str | None, old: Properties) -> Properties:
    """What the API server adds to `metadata`. The generation counts changes of the spec."""
    if id_ is None:
        return {"uid": UNKNOWN, "generation": UNKNOWN}
    generation = old.get("metadata", {}).get("generation", 0) + (not old or old.get("spec") != inputs.get("spec"))
    return {"uid": str(uuid.UUID(_digest(id_)[:32])), "generation": generation}


def _nothing(args: Properties, now: str) -> Properties:
    return {}


def _job(args: Properties, now: str) -> Properties:
    return {"startedAt": now, "finishedAt": now, "commits": {}}


def _staging(args: Properties, now: str) -> Properties:
    staged = {"path": "/known-once-staged", "sha256": "0" * 64, "rows": 0}
    return staged | {"questions": staged | {"sourceSha256": "0" * 64}}


def _gate(name: str, args: Properties) -> Properties:
    from dynorig.clusters.eks import steps  # It loads a Kubernetes client, which only the provider of steps needs.

    return dict(getattr(steps, name)(args))


_STEP_RESULTS: dict[str, Callable[[Properties, str], Properties]] = {
    # These two only check their arguments, so the real ones run.
    "claim_name": lambda args, now: _gate("claim_name", args),
    "refuse": lambda args, now: _gate("refuse", args),
    "start_clock": lambda args, now: {"since": now},
    "require_prerequisites": _nothing,
    "await_api": _nothing,
    "await_nodes": lambda args, now: {"launchedAt": now, "readyAt": now, "zones": []},
    "arm_deadline": _nothing,
    "arm_idle_timer": lambda args, now: {"since": now},
    "quote_nodes": _nothing,
    "check_cluster": _nothing,
    "dry_run_serving": _nothing,
    "try_pods": _nothing,
    "warn_of_pods": _nothing,
    "mark_replacement": _nothing,
    "await_guard": _nothing,
    "await_serving": _nothing,
    "await_job": _job,
    "await_staging": _staging,
    "await_benchmark": lambda args, now: {"valid": False, "problems": ["Nothing ran: the providers are mocks."]},
}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _subnet(subnet: str, vpc: str, zones: list[str]) -> Properties:
    """Each subnet of an existing VPC is taken to be in the next zone."""
    seen = _SUBNETS.setdefault(vpc, {})
    index = seen.setdefault(subnet, len(seen))
    where = {"availabilityZoneId": zones[index % len(zones)], "cidrBlock": f"10.0.{index}.0/24"}
    return {"id": subnet, "availableIpAddressCount": 251, **where}
