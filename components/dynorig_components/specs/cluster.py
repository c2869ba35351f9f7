"""A cluster that dynorig does not create, and the patch that any cluster's pods can get."""

from typing import Literal

from pydantic import Field, JsonValue

from dynorig_perf.model import Spec


class PatchMetadata(Spec):
    """The labels and annotations of every pod."""

    labels: dict[str, str] = {}
    """Labels for every pod, such as the name of a queue."""
    annotations: dict[str, str] = {}
    """Annotations for every pod."""


class PodPatch(Spec):
    """Merged into every pod. See [cluster.md](cluster.md#a-shared-cluster)."""

    metadata: PatchMetadata = PatchMetadata()
    spec: dict[str, JsonValue] = {}
    """Fields of every pod's spec, such as `nodeSelector`, `priorityClassName` or `serviceAccountName`."""


class ExistingSpec(Spec):
    """Any kubeconfig context, or the sandbox."""

    kind: Literal["existing", "sandbox"]
    context: str | None = None
    """The kubeconfig context. Defaults to the current one."""
    namespace: str | None = None
    """An existing namespace, which is never deleted. By default the stack creates `dynorig-<stack>`."""
    storage_class: str | None = None
    """The StorageClass of a new PVC. Defaults to the cluster's."""
    claim: str | None = None
    """An existing PVC in `namespace`, which is never deleted."""
    access_mode: Literal["ReadWriteMany", "ReadWriteOnce"] = "ReadWriteMany"
    """The access mode of a new PVC. `ReadWriteOnce` needs a single-node cluster."""
    pull_secret: str | None = None
    """An image pull Secret in `namespace`."""
    runtime_class: str | None = None
    """The workers' RuntimeClass, such as `nvidia` on k3s."""
    local_disk: str | None = Field(default=None, pattern=r"^(/[\w-][\w.-]*)+$")
    """A folder on each GPU node's local disk. Each node copies the checkpoints there once, and `down` leaves them."""
    wait_for_capacity: str | None = None
    """How long to wait for GPUs, such as `2h`. The deadline then starts with them. Unset, EKS gets 5 minutes."""
    tolerations: list[dict[str, str]] = []
    """Tolerations for every pod."""
    pod_patch: PodPatch = PodPatch()
    limit_ratio: float | None = Field(default=None, ge=1, le=100)
    """For a quota on `limits.cpu` or `limits.memory`: a container with no limit gets this many times its request."""
