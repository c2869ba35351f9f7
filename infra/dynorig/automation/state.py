"""What a stack's state says is in the cluster. Unlike stack outputs, it is there after a failed `up` too."""

import json
from dataclasses import dataclass
from typing import Any

from pulumi import automation

from dynorig.config.plan import Plan
from dynorig_components.kube.api import Connection
from dynorig_components.kube.results import Collection

_GRAPH = "kubernetes:nvidia.com/v1beta1:DynamoGraphDeployment"


@dataclass(frozen=True)
class Deployed:
    is_empty: bool
    connection: Connection | None
    """None until the stack has reached a cluster."""
    server: str
    dynamo: bool
    collection: Collection | None

    @property
    def service(self) -> str:
        return f"{self.server}-frontend" if self.dynamo else self.server


def read_deployed(stack: automation.Stack, plan: Plan) -> Deployed:
    state = _revealed(stack.export_stack().deployment or {})
    resources = state.get("resources") or []
    pending = [operation["resource"] for operation in state.get("pending_operations") or []]
    objects = [each for each in [*resources, *pending] if each["type"].startswith("kubernetes:")]
    provider = next((each for each in resources if each["type"] == "pulumi:providers:kubernetes"), None)
    server = next((each for each in objects if each["urn"].endswith(("::server-graph", "::server-deployment"))), None)
    metadata = server["inputs"]["metadata"] if server else {"name": plan.serving.name, "namespace": plan.namespace}
    outputs: dict[str, Any] = next(
        (each.get("outputs", {}) for each in resources if each["type"] == "dynorig:index:Benchmark"), {}
    )
    connection = None
    if provider and objects:
        access = {key: provider["inputs"].get(key) or None for key in ("kubeconfig", "context")}
        connection = Connection(namespace=metadata["namespace"], **access)
    return Deployed(
        is_empty=not resources and not pending,
        connection=connection,
        server=metadata["name"],
        dynamo=server["type"] == _GRAPH if server else plan.serving.dynamo,
        collection=Collection.model_validate_json(outputs["collection"]) if "collection" in outputs else None,
    )


def _revealed(value: Any) -> Any:
    if isinstance(value, dict):
        is_secret = "4dabf18193072939515e22adb298388d" in value and "plaintext" in value
        return _revealed(json.loads(value["plaintext"])) if is_secret else {k: _revealed(v) for k, v in value.items()}
    return [_revealed(item) for item in value] if isinstance(value, list) else value
