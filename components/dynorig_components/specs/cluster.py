"""A cluster that dynorig does not create."""

from typing import Literal

from dynorig_perf.model import Spec


class ExistingSpec(Spec):
    """Any kubeconfig context, or the sandbox."""

    kind: Literal["existing", "sandbox"]
    context: str | None = None
    """The kubeconfig context. Unset, the current one."""
    namespace: str | None = None
    """A namespace that exists, and is never deleted. Unset, the stack makes `dynorig-<stack>`."""
    storage_class: str | None = None
    """The class of a new claim. Unset, the cluster's default."""
    claim: str | None = None
    """A claim in `namespace` to use in place of a new one. It is never deleted."""
    access_mode: Literal["ReadWriteMany", "ReadWriteOnce"] = "ReadWriteMany"
    """Of a new claim. `ReadWriteOnce` is for clusters of one node."""
    pull_secret: str | None = None
    """An image-pull secret in `namespace`."""
    runtime_class: str | None = None
    """The workers' runtime class, such as `nvidia` on k3s."""
    tolerations: list[dict[str, str]] = []
    """Given to every pod."""
