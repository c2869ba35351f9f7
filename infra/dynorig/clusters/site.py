"""What the program needs from any kind of cluster."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import pulumi
import pulumi_kubernetes as k8s

from dynorig.clusters.protocol import Price
from dynorig_components.specs.cluster import ExistingSpec


@dataclass(frozen=True)
class Gpus:
    """GPU nodes that the stack started, if it starts any."""

    resources: Sequence[pulumi.Resource] = ()
    """Workers are created after these, and deleted before them."""
    since: pulumi.Input[str] | None = None
    """When billing began, in RFC 3339."""
    nodes: pulumi.Input[Mapping[str, Any]] | None = None
    """When the nodes were launched and ready, their zones and their image."""
    price: pulumi.Input[Price | None] = None
    """What the nodes really cost. None if nothing is known beyond the kind's offline price."""
    notice: pulumi.Input[str] = ""
    """What is billing, until when, and the command that stops it. It ends a successful `up` and every failure."""
    outputs: Mapping[str, Any] = field(default_factory=dict)


class Site(Protocol):
    provider: k8s.Provider
    kubeconfig: pulumi.Input[str] | None
    context: pulumi.Input[str] | None
    control_plane: pulumi.Resource | None
    """None unless the stack creates the cluster."""
    ready: Sequence[pulumi.Resource]
    """Once these exist, CPU pods run and a DynamoGraphDeployment is accepted."""
    volume: pulumi.Input[str] | None
    """A PersistentVolume, with no storage class, for the PVC to bind to."""
    conventions: ExistingSpec
    """The storage class, pull secret, runtime class and tolerations that pods need here."""
    outputs: Mapping[str, Any]

    def port_forward_prefix(self) -> pulumi.Input[str]:
        """A shell command up to and including `kubectl` and the flags that reach this cluster."""

    def start_gpus(self, after: Sequence[pulumi.Resource]) -> Gpus:
        """Not called for a parked stack."""
