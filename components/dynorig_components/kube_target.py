"""The place where components put their Kubernetes objects."""

from dataclasses import dataclass

import pulumi
import pulumi_kubernetes as k8s


@dataclass(frozen=True)
class KubeTarget:
    """A namespace in a cluster, for the provider that creates objects and for the waits that follow them."""

    provider: k8s.Provider
    namespace: pulumi.Input[str]
    kubeconfig: pulumi.Input[str] | None = None
    """A kubeconfig's text or path. Unset, the one that kubectl would use."""
    context: pulumi.Input[str] | None = None
