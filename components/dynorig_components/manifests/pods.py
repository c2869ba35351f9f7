"""What all of dynorig's pods have in common."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dynorig_perf.job import runtime
from dynorig_perf.job.runtime import VOLUME

Manifest = dict[str, Any]
Input = Any
"""A string or a Pulumi output. It is placed in a manifest and never read."""

NAME_LABEL = "app.kubernetes.io/name"
STACK_LABEL = "dynorig.io/stack"
ROUND_LABEL = "dynorig.io/round-of"
"""On a graph that runs beside others: the `serving.name` for which it stands in."""
SERVING_LABEL = "dynorig.io/serving"
ROLE_LABEL = runtime.ROLE_LABEL
SPEC_LABEL = runtime.SPEC_LABEL
GRAPH_LABEL = runtime.GRAPH_LABEL
GPU = runtime.GPU
PRODUCT_LABEL = f"{GPU}.product"
GPU_TOLERATION = {"key": GPU, "operator": "Equal", "value": "true", "effect": "NoSchedule"}
HTTP_PORT = 8000
CACHE_VOLUME = "model-cache"
TERMINATION_GRACE_SECONDS = 10
"""It is short, because a pod that is shutting down still holds its GPUs."""

UNPRIVILEGED = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


@dataclass(frozen=True)
class PodSetup:
    """The names and addresses that pods are given."""

    claim: Input
    """The name of the shared PVC."""
    token_secret: Input = None
    """A Secret that may hold `HF_TOKEN`. Only the download gets it, and a server that refers to it."""
    pull_secret: Input = None
    """An image-pull Secret."""
    hub_endpoint: str | None = None
    """A Hugging Face mirror."""
    tolerations: Sequence[Mapping[str, str]] = ()
    """Added to every pod."""
    worker_secret: Input = None
    """The Secret that `secretEnv` and manifests call `dynorig-secrets`."""
    patch: Mapping[str, Any] = field(default_factory=dict)
    """`metadata` and `spec` to merge into every pod."""
    limit_ratio: float | None = None
    """Gives each container the CPU and memory limits that it lacks, as this multiple of its requests."""

    @property
    def service_account(self) -> str | None:
        """The account that the patch gives every pod."""
        return self.patch.get("spec", {}).get("serviceAccountName")  # type: ignore[no-any-return]


def container(
    setup: PodSetup,
    image: str,
    command: Sequence[str],
    *,
    args: Sequence[str] = (),
    env: Mapping[str, Input] | None = None,
    fields: Mapping[str, str] | None = None,
    mounts: Sequence[Manifest] = (),
    token: bool = False,
) -> Manifest:
    """Returns a main container that mounts the volume. `fields` maps variables to the pod's own fields."""
    hub = {"HF_HOME": str(VOLUME)} | ({"HF_ENDPOINT": setup.hub_endpoint} if setup.hub_endpoint else {})
    values = [{"name": name, "value": literal(value)} for name, value in {**hub, **(env or {})}.items()]
    own = [{"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}} for name, path in (fields or {}).items()]
    return without_empty(
        name="main",
        image=image,
        imagePullPolicy="IfNotPresent",
        command=list(command),
        args=[literal(arg) for arg in args],
        env=[*values, *own],
        envFrom=[{"secretRef": {"name": setup.token_secret}}] if token and setup.token_secret is not None else [],
        volumeMounts=[{"name": CACHE_VOLUME, "mountPath": str(VOLUME)}, *mounts],
    )


def probe_period(for_benchmark: bool) -> int:
    """Seconds between probes: Kubernetes' default, but in a benchmark a ready pod that goes unnoticed costs GPUs."""
    return 1 if for_benchmark else 10


def pod_spec(setup: PodSetup, main: Manifest, *, volumes: Sequence[Manifest] = (), stops_fast: bool = True) -> Manifest:
    return without_empty(
        containers=[main],
        volumes=[{"name": CACHE_VOLUME, "persistentVolumeClaim": {"claimName": setup.claim}}, *volumes],
        imagePullSecrets=[] if setup.pull_secret is None else [{"name": setup.pull_secret}],
        tolerations=[*map(dict, setup.tolerations)],
        terminationGracePeriodSeconds=TERMINATION_GRACE_SECONDS if stops_fast else None,
    )


def http_probe(path: str, port: int, *, period_seconds: int, timeout_seconds: int, patience_seconds: int) -> Manifest:
    return {
        "httpGet": {"path": path, "port": port},
        "periodSeconds": period_seconds,
        "timeoutSeconds": timeout_seconds,
        "failureThreshold": patience_seconds // period_seconds,
    }


def literal(value: Input) -> Input:
    """Escapes an argument or a variable, in which Kubernetes would expand `$(NAME)` and reduce `$$`."""
    return value.replace("$", "$$") if isinstance(value, str) and ("$(" in value or "$$" in value) else value


def hub_folder(repository: str) -> str:
    """The name of a repository's folder in the Hugging Face cache."""
    return f"models--{repository.replace('/', '--')}"


def without_empty(**fields: Any) -> Manifest:
    return {key: value for key, value in fields.items() if value is not None and value != [] and value != {}}


def digest(content: object) -> str:
    """Returns a hash that fits a label, and is never all digits, which YAML would read as a number."""
    return "h" + hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:15]
