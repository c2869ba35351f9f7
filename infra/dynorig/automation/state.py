"""What a stack's state says is deployed. Unlike the stack's outputs, this is available after a failed `up` too."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from pydantic import ValidationError

from dynorig.config.invocation import ALONE, split_resource_name
from dynorig.config.plan import Plan
from dynorig_components.kube.api import Connection
from dynorig_components.kube.release import Servers
from dynorig_components.kube.results import ResultLocation

PLAN_TYPE = "dynorig:index:Plan"
"""The component whose output keeps the plan of the last update."""
_GPU_COMPONENTS = (
    *("dynorig:index:ServingCheck", "dynorig:index:Guard", "dynorig:index:ModelServer", "dynorig:index:Benchmark"),
    *("dynorig:aws:Deadline", "dynorig:aws:GpuPool", "dynorig:aws:NatGateway"),
)
_SERVERS = ("server-graph", "server-deployment")
_GRAPH = ":DynamoGraphDeployment"
"""The end of the resource type, in either API version."""
_DISPOSABLE_KINDS = ("Job", "Deployment", "ConfigMap", "Secret", "Lease", "ServiceAccount", "Role", "RoleBinding")
"""These hold no data of the user's, unlike a PVC or a namespace."""
_SECRET_SIGNATURE = "4dabf18193072939515e22adb298388d"


@dataclass(frozen=True)
class Deployed:
    resources: Sequence[Mapping[str, Any]] = ()
    """Every resource, including those of unfinished operations, with secrets revealed."""
    connection: Connection | None = None
    """None until the stack has created something in a cluster."""
    server: str = ""
    """The name of the DynamoGraphDeployment or Deployment, unless a round stands in for it."""
    dynamo: bool = False
    server_created_at: datetime | None = None
    """That of the earliest server."""
    collections: Mapping[int, ResultLocation] = field(default_factory=dict)
    """By position, where the files are of each benchmark that the last update declared."""
    warnings: Sequence[str] = ()
    frontend: str = "frontend"
    """The name of the graph's frontend component."""
    plan: Plan | None = None
    """That of the last update. None if the state keeps none that this version can read."""
    servers: Servers = field(default_factory=lambda: Servers({}))
    round: Mapping[str, int] = field(default_factory=dict)
    """The name and position of each graph, if the last update was a round."""
    unrecorded: Sequence[str] = ()
    """The API paths of the objects that a stopped update was creating. They may exist, unknown to Pulumi."""

    @property
    def is_empty(self) -> bool:
        return not self.resources

    @property
    def service(self) -> str:
        return f"{self.server}-{self.frontend.lower()}" if self.dynamo else self.server

    @property
    def lease(self) -> str | None:
        """The name of the guard's Lease. Only a cluster that the stack does not own has one."""
        leases = (each for each in self.resources if each["urn"].endswith("Lease::guard-lease"))
        return next((each["inputs"]["metadata"]["name"] for each in leases), None)

    @property
    def gpu_urns(self) -> list[str]:
        """The resources that a parked stack lacks, without their children."""
        return [
            each["urn"] for each in self.resources if each["type"] in _GPU_COMPONENTS or ":Step::gpu-" in each["urn"]
        ]

    @property
    def secrets(self) -> list[dict[str, Any]]:
        """The stack's Secrets, as they were applied."""
        return [each.get("inputs", {}) for each in self.resources if each["type"] == "kubernetes:core/v1:Secret"]

    @property
    def owns_namespace(self) -> bool:
        return any(each["urn"].endswith("::kubernetes:core/v1:Namespace::namespace") for each in self.resources)


def read_deployed(state: Mapping[str, Any], plan: Plan | None) -> Deployed:
    """Reads an exported deployment. `plan` only names a server that a killed update did not record."""
    pending = [operation["resource"] for operation in state.get("pending_operations") or []]
    resources = _revealed([*(state.get("resources") or []), *pending])
    kept = _kept_plan(resources)
    plan = kept or plan
    objects = [each for each in resources if each["type"].startswith("kubernetes:")]
    provider = next((each for each in resources if each["type"] == "pulumi:providers:kubernetes"), None)
    servers = [each for each in objects if split_resource_name(each["urn"])[1] in _SERVERS]
    server = next((each for each in servers if split_resource_name(each["urn"])[0] == ALONE), None)
    if server:
        metadata = server["inputs"]["metadata"]
        name, namespace, dynamo = metadata["name"], metadata["namespace"], server["type"].endswith(_GRAPH)
    elif plan:
        name, namespace, dynamo = plan.serving.name, _namespace(objects) or plan.namespace, plan.deployment.dynamo
    else:
        name, namespace, dynamo = "", _namespace(objects), False
    connection = None
    if provider and objects and namespace:
        access = {key: provider["inputs"].get(key) or None for key in ("kubeconfig", "context")}
        connection = Connection(namespace=namespace, **access)
    in_round = {name: int(at) for name, at in _outputs(resources, PLAN_TYPE).get("round", {}).items()}
    positions = sorted(in_round.values()) or [ALONE]
    current = [each for each in servers if split_resource_name(each["urn"])[0] in positions]
    created = (each.get("outputs", {}).get("metadata", {}).get("creationTimestamp") for each in current)
    since = min(map(datetime.fromisoformat, filter(None, created)), default=None)
    collections, warnings = _collections(resources, positions)
    recorded = {each["inputs"]["metadata"]["name"]: each["type"].endswith(_GRAPH) for each in servers}
    stack = objects[0]["urn"].partition("::")[0].removeprefix("urn:pulumi:") if objects else ""
    own, frontend = Servers(recorded, stack, plan.serving.name if plan else name), _frontend(server)
    unrecorded = _unrecorded(state, namespace)
    return Deployed(
        resources, connection, name, dynamo, since, collections, warnings, frontend, kept, own, in_round, unrecorded
    )


def secrets_settings(state: Mapping[str, Any]) -> dict[str, str]:
    """The keys of a stack file that let Pulumi write this state again with the same encryption."""
    stored = (state.get("secrets_providers") or {}).get("state") or {}
    if "salt" in stored:
        return {"encryptionsalt": stored["salt"]}
    if "encryptedkey" in stored:
        return {"secretsprovider": stored["url"], "encryptedkey": stored["encryptedkey"]}
    return {}


def _unrecorded(state: Mapping[str, Any], namespace: str | None) -> list[str]:
    # A cancelled creation leaves no trace, though the API server may have accepted it. A Job's code is created first.
    recorded = {each["urn"].rpartition("::")[2]: each for each in state.get("resources") or []}
    paths = []
    for name, code in recorded.items():
        owner = name.removesuffix("-code")
        is_code = name != owner and code["type"].endswith(":ConfigMap")
        if is_code and not recorded.keys() & {f"{owner}-job", f"{owner}-deployment"}:
            job = code["inputs"]["metadata"]["name"].removesuffix("-code")
            paths.append(f"/apis/batch/v1/namespaces/{namespace}/jobs/{job}")
    for operation in state.get("pending_operations") or []:
        package, version, kind = operation["resource"]["type"].split(":")
        if (operation["type"], package) == ("creating", "kubernetes") and kind in _DISPOSABLE_KINDS:
            group = "api/v1" if version == "core/v1" else f"apis/{version}"
            if name := operation["resource"]["inputs"].get("metadata", {}).get("name"):
                paths.append(f"/{group}/namespaces/{namespace}/{kind.lower()}s/{name}")
    return paths


def _kept_plan(resources: Sequence[Mapping[str, Any]]) -> Plan | None:
    try:
        return Plan.model_validate_json(_outputs(resources, PLAN_TYPE).get("json", ""))
    except ValidationError:
        return None


def _outputs(resources: Sequence[Mapping[str, Any]], type_: str) -> Mapping[str, Any]:
    return next((each.get("outputs") or {} for each in resources if each["type"] == type_), {})


def _frontend(server: Mapping[str, Any] | None) -> str:
    spec = server["inputs"].get("spec", {}) if server else {}
    components = spec.get("services") or {each["name"]: each for each in spec.get("components", [])}
    types = {name: each.get("type", each.get("componentType")) for name, each in components.items()}
    return next((name for name in types if types[name] == "frontend"), "frontend")


def _namespace(objects: Sequence[Mapping[str, Any]]) -> str:
    """The namespace of the stack's Jobs and PVC, which are the first objects that it creates there."""
    own = [each for each in objects if each["type"].endswith((":Job", ":PersistentVolumeClaim"))]
    return str(own[-1]["inputs"]["metadata"]["namespace"]) if own else ""


def _collections(
    resources: Sequence[Mapping[str, Any]], positions: Sequence[int]
) -> tuple[dict[int, ResultLocation], list[str]]:
    benchmarks = (each for each in resources if each["type"] == "dynorig:index:Benchmark")
    texts = {split_resource_name(each["urn"])[0]: (each.get("outputs") or {}).get("collection") for each in benchmarks}
    try:
        return {at: ResultLocation.model_validate_json(text) for at in positions if (text := texts.get(at))}, []
    except ValidationError:
        return {}, ["Another version of dynorig ran this stack's benchmark, so this one cannot fetch its files."]


def _revealed(value: Any) -> Any:
    if isinstance(value, dict):
        is_secret = _SECRET_SIGNATURE in value and "plaintext" in value
        return _revealed(json.loads(value["plaintext"])) if is_secret else {k: _revealed(v) for k, v in value.items()}
    return [_revealed(item) for item in value] if isinstance(value, list) else value
