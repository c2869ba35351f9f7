"""The place where components put their Kubernetes objects."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pulumi
import pulumi_kubernetes as k8s

SKIP_AWAIT = {"pulumi.com/skipAwait": "true", "pulumi.com/deletionPropagationPolicy": "background"}
"""The provider would wait for its whole timeout on a pod that can never start, so a Step does the waiting.

The provider then does not wait for deletions either. With background deletion the object is gone before its
replacement is applied.
"""


@dataclass(frozen=True)
class KubeTarget:
    """A namespace in a cluster, for the provider that creates objects and for the waits that follow them."""

    provider: k8s.Provider
    """Creates the objects."""
    namespace: pulumi.Input[str]
    kubeconfig: pulumi.Input[str] | None = None
    """A kubeconfig's text or path. Unset, the one that kubectl would use."""
    context: pulumi.Input[str] | None = None
    """The kubeconfig context. Unset, the current one."""
    notice: pulumi.Input[str] = ""
    """What is billing, for the end of a failed wait's message. Unset, it counts the worker pods."""
    position: int = 0
    """From 1, that of a graph among several. Its waits then say whose lines they print, and its server and benchmark
    report a failure as an event, which does not fail the update."""
    deleted_with: pulumi.Resource | None = None
    """The cluster, if the stack owns it. `destroy` then deletes no object first, and so needs no API or operator."""

    def metadata(
        self,
        name: str,
        *,
        labels: Mapping[str, str] | None = None,
        annotations: Mapping[str, str] | None = None,
    ) -> k8s.meta.v1.ObjectMetaArgs:
        return k8s.meta.v1.ObjectMetaArgs(name=name, namespace=self.namespace, labels=labels, annotations=annotations)

    def options(self, parent: pulumi.Resource, delete_within: str = "3m", **options: Any) -> pulumi.ResourceOptions:
        # A finalizer that nothing clears must not hold up a teardown for long.
        bounded = pulumi.CustomTimeouts(delete=delete_within)
        return pulumi.ResourceOptions(
            parent=parent, provider=self.provider, custom_timeouts=bounded, deleted_with=self.deleted_with, **options
        )

    def step_args(self, **args: pulumi.Input[Any]) -> dict[str, pulumi.Input[Any]]:
        connection = {"namespace": self.namespace, "kubeconfig": self.kubeconfig, "context": self.context}
        whose = {"position": self.position} if self.position else {}
        return {"connection": connection, "notice": self.notice, **whose, **args}
