"""What every kind of cluster provides. This module loads neither Pulumi nor boto3."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any, Protocol

from dynorig.config.errors import shown
from dynorig.config.plan import Plan, parse_deadline
from dynorig_components.specs.cluster import ExistingSpec
from dynorig_components.specs.hardware import HardwareSpec
from dynorig_perf.errors import Problem, RunError
from dynorig_perf.events import Printer

if TYPE_CHECKING:
    import pulumi
    import pulumi_kubernetes as k8s

    from dynorig_components.kube.api import Connection
    from dynorig_components.kube.release import Servers

StateResources = Sequence[Mapping[str, Any]]


class NotOwnerError(RunError):
    """The cluster is someone else's, so the command must stop without changing anything."""


@dataclass(frozen=True)
class Price:
    usd: float
    """Per hour, for all GPU nodes."""
    as_of: str | None
    """The date of the price; None for the user's own."""
    basis: str
    """Where the price comes from, in a few words."""
    prepaid: bool = False
    """The price is due whether or not the nodes run."""

    @property
    def dated_basis(self) -> str:
        return f"{self.basis} of {self.as_of}" if self.as_of else self.basis

    def __str__(self) -> str:
        return f"${self.usd:,.2f}/h ({self.dated_basis})"


@dataclass(frozen=True)
class WeightsCost:
    """The time and the dollars that the checkpoints take on their way to the workers."""

    known_bytes: int = 0
    unknown_sizes: Sequence[str] = ()
    """The repositories that the figures leave out."""
    download_minutes: float = 0
    """Before any GPU starts."""
    read_minutes: float = 0
    """For each GPU node to read them, while the GPUs wait. The nodes read at the same time."""
    nodes_keep_a_copy: bool = False
    """They are read once for the pool, and not for each load."""
    usd: float = 0
    """Without the GPUs' wait, and without `usd_per_day`."""
    usd_per_day: float = 0
    """For storing them."""
    arithmetic: Sequence[str] = ()


def own_price(hardware: HardwareSpec) -> Price | None:
    """The price that the user has set, on any kind of cluster."""
    if not hardware.hourly_usd:
        return None
    return Price(round(hardware.hourly_usd * hardware.nodes, 4), None, "hardware.hourlyUsd")


def provider_settings(resources: StateResources, resource: Mapping[str, Any]) -> Mapping[str, Any]:
    """The inputs of the provider that made a resource. After a failed update, a state may hold another beside it."""
    providers = (each for each in resources if f"{each['urn']}::{each.get('id')}" == resource.get("provider"))
    return next((each.get("inputs", {}) for each in providers), {})


def wait_problems(wait_for_capacity: str | None) -> Iterator[Problem]:
    try:
        parse_deadline(wait_for_capacity)
    except ValueError as error:
        message = f"{shown(wait_for_capacity)} is not a usable length of time."
        yield Problem("cluster.waitForCapacity", message, f"To fix it, {error}.")


class StackState(Protocol):
    """What a stack's Pulumi state says is deployed."""

    @property
    def resources(self) -> StateResources:
        """The resources of `pulumi stack export`, pending ones included, with their secrets revealed."""

    @property
    def connection(self) -> Connection | None:
        """None until the stack has reached a Kubernetes API."""

    @property
    def servers(self) -> Servers:
        """The DynamoGraphDeployments or Deployments."""

    @property
    def server_created_at(self) -> datetime | None:
        """None until the server has been accepted."""

    @property
    def lease(self) -> str | None:
        """The name of the guard's Lease."""


@dataclass(frozen=True)
class Stack:
    """What is known about a stack without its state."""

    name: str
    plan: Plan | None = None
    """None if the config does not resolve."""
    sets: Sequence[str] = ()
    """The command's `--set` values. `cluster.owner` among them applies even without a plan."""
    profile: str | None = None
    """The stack file's `aws:profile`, if the file can be read."""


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


class ClusterResources(Protocol):
    """The cluster of one stack, as the program declares it."""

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
        """Declares the GPU nodes, to start after these resources. It is not called for a parked stack."""


class Cluster(Protocol):
    """The cluster of one stack, as the commands act on it. Each method raises RunError with the next step."""

    @property
    def disposable(self) -> bool:
        """Whether the stack destroys the cluster too, so that Pulumi may forget objects that it cannot reach."""

    def check_owner(self, *, deploying: bool = False) -> None:
        """Raises NotOwnerError if the cluster is someone else's. Call it before anything is changed.

        With `deploying`, it also rejects a cluster that the stack would create but that exists outside its state.
        """

    def release(self, progress: Printer) -> datetime | None:
        """Turns the GPUs off without Pulumi. It is safe to call again. Returns when billing stopped, if known."""

    def wake(self, connection: Connection, progress: Printer) -> None:
        """Makes pods that need no GPU run again, if the cluster has turned their node off for being idle."""

    def ask_price(self, progress: Printer) -> Price | None:
        """The most that the plan's GPU nodes will cost an hour, if the cloud tells before they start."""

    def status(self) -> list[str]:
        """Lines that say what is on, what it costs and until when."""

    def leftovers(self) -> list[str]:
        """What still exists outside Kubernetes, one line each, with the highest cost first."""

    def remove_orphans(self, progress: Printer) -> bool:
        """Deletes what is the stack's but is missing from its state, as after a killed update. True if any was."""

    def remove_without_state(self, progress: Printer) -> None:
        """Deletes everything that carries the stack's tag, whatever a state elsewhere may say."""

    def explain_failure(self, text: str) -> str | None:
        """The cause and the next step for a failed update or destroy whose error is `text`, if they are known."""


class ClusterKind(Protocol):
    """One value of `cluster.kind`."""

    simulated: bool
    """The cluster has no real GPUs, and nothing is billed."""
    rents_nodes: bool
    """The stack starts the GPU nodes and pays for all of them, under a deadline."""

    def problems(self, plan: Plan) -> Iterable[Problem]:
        """What is wrong with the plan on this kind of cluster, found offline."""

    def missing_for_a_run(self, plan: Plan) -> list[Problem]:
        """Settings that a run needs, and that an estimate and a preview do not. `problems` has them as warnings."""

    def runs_on_one_node(self, plan: Plan) -> bool:
        """Whether the Jobs must share the workers' only node."""

    def has_room(self, plans: Sequence[Plan]) -> bool:
        """Whether the frontends and Jobs of these plans fit at the same time, as far as that is known offline."""

    def price(self, plan: Plan) -> Price | None:
        """The hourly price of the GPU nodes while they run, as far as it is known offline."""

    def weights_cost(self, plan: Plan) -> WeightsCost | None:
        """None if the speed and the price of the cluster's storage are not known."""

    def require_access(
        self, plan: Plan, gpu_minutes: float | None, warn: Printer, *, profile: str | None, from_scratch: bool
    ) -> None:
        """Raises RunError if this machine would lose its access before it could turn rented GPUs off.

        `gpu_minutes` is the estimate, if there is one, and `profile` is the stack's `aws:profile`. `from_scratch`
        allows for building the cluster first.
        """

    def create(self, plan: Plan) -> ClusterResources:
        """Declares the cluster's resources. Only a Pulumi program can call it."""

    def matches(self, deployed: StackState) -> bool:
        """Whether the state is that of a stack of this kind."""

    def open(self, stack: Stack, deployed: StackState | None) -> Cluster:
        """Returns the stack's cluster. `deployed` is a state of this kind or, if it is None, `stack.plan` is."""
