"""A stack's own EKS cluster, from an empty account."""

import shlex
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import pulumi
import pulumi_kubernetes as k8s

from dynorig.aws import account, clock, gates, names
from dynorig.aws.preflight import preflight
from dynorig.aws.prices import hourly_cost
from dynorig.clusters.eks import rules
from dynorig.clusters.site import Gpus
from dynorig.config.plan import Plan
from dynorig_components.aws.cluster import EksCluster, SystemNode
from dynorig_components.aws.deadline import Deadline
from dynorig_components.aws.file_system import SharedFileSystem
from dynorig_components.aws.gpu_pool import GpuPool
from dynorig_components.aws.network import Network
from dynorig_components.aws.platform import Platform
from dynorig_components.specs.cluster import ExistingSpec
from dynorig_components.steps import Step

_FIRST_GENERATION = "first"
# More than any PVC asks for, so that a change of `storage.sizeGi` leaves the volume alone.
_VOLUME_GI = 1024 * 1024


class EksSite:
    """Checks the account, then declares everything but the GPUs."""

    provider: k8s.Provider
    kubeconfig: pulumi.Input[str] | None
    context: pulumi.Input[str] | None = None
    ready: Sequence[pulumi.Resource]
    volume: pulumi.Input[str] | None
    conventions = ExistingSpec(kind="existing")
    outputs: Mapping[str, Any]

    def __init__(self, plan: Plan) -> None:
        self._plan, self._spec = plan, names.eks_spec(plan)
        self._name, self._tags = names.cluster_name(plan), names.tags(plan)
        self._account, caller = account.caller()
        zones = account.zones(plan)
        self._live = account.live(plan)
        self._placement = preflight(plan, self._account.region, zones, self._live)

        claim = Step(
            "cluster-name",
            gates.claim_name,
            {"name": self._name, "owner": caller, "takenBy": self._live.owner or ""},
            key=self._name,
        )
        missing = self._missing()
        prerequisites = Step("prerequisites", gates.require_prerequisites, {"missing": missing}, key=missing)
        checked = pulumi.ResourceOptions(depends_on=[claim, prerequisites])

        self._network = Network("network", zones=zones.regional, local_zones=zones.local, tags=self._tags, opts=checked)
        subnets = self._network.subnet_ids
        files = SharedFileSystem(
            "cache",
            vpc_id=self._network.vpc_id,
            client_range=self._network.address_range,
            subnet_ids={zone: subnets[zone] for zone in zones.regional},
            tags=self._tags,
            opts=checked,
        )
        self._cluster = EksCluster(
            "eks",
            spec=self._spec,
            cluster_name=self._name,
            account=self._account,
            # A cluster's zones can never change, so they are the two that a region has had longest.
            subnet_ids=[subnets[zone] for zone in zones.regional[:2]],
            system=SystemNode(
                names.SYSTEM_POOL,
                names.system_instance_type(plan),
                self._placement.system_arch,
                [subnets[zone] for zone in zones.system[:2]],
            ),
            tags=self._tags,
            cluster_tags={names.OWNER_TAG: self._spec.owner or claim.result["owner"]},
            nodes_after=[self._network, files],
            opts=checked,
        )
        control_plane = self._cluster.control_plane
        self.kubeconfig = self._cluster.kubeconfig
        # With an identifier, an edit of the kubeconfig does not replace every object. A new cluster has a new endpoint.
        self.provider = k8s.Provider("eks", kubeconfig=self.kubeconfig, cluster_identifier=control_plane.endpoint)
        in_cluster = pulumi.ResourceOptions(depends_on=[self._cluster])
        platform = Platform(
            "platform",
            spec=self._spec,
            dynamo=plan.serving.dynamo,
            provider=self.provider,
            cluster=control_plane,
            opts=in_cluster,
        )
        self.volume = "model-cache"
        volume = files.volume(
            self.volume,
            size_gi=max(_VOLUME_GI, plan.storage.size_gi),
            by_address=bool(zones.local),
            opts=in_cluster.merge(pulumi.ResourceOptions(provider=self.provider, deleted_with=control_plane)),
        )
        self.ready = [self._network, files, self._cluster, platform, volume]
        self.outputs = {"kubeconfig": self.kubeconfig, **({"hourlyCostUsd": 0} if plan.parked else {})}

    def port_forward_prefix(self) -> pulumi.Input[str]:
        profile = ["--profile", self._account.profile] if self._account.profile else []
        where = ["--region", self._account.region, "--name", self._name, "--alias", self._name, *profile]
        return f"{shlex.join(['aws', 'eks', 'update-kubeconfig', *where])} && kubectl --context {self._name}"

    def start_gpus(self, after: Sequence[pulumi.Resource]) -> Gpus:
        """Clock, deadline and pool, in that order and after all else. Pulumi deletes them in the reverse order."""
        plan, placement = self._plan, self._placement
        started = Step(
            "gpu-clock",
            clock.start_clock,
            {},
            key=self._name,
            opts=pulumi.ResourceOptions(depends_on=[*self.ready, *after]),
        )
        since: pulumi.Output[str] = started.result["since"]
        start = since.apply(datetime.fromisoformat)
        expires_at = start.apply(lambda time: clock.expiry(time, plan.deadline, placement.latest_end))
        overdue = start.apply(self._overdue)
        in_time = Step("gpu-deadline-check", gates.refuse, {"reason": overdue}, key=overdue)
        before_pool: list[pulumi.Resource] = [*self.ready, *after, in_time]
        if plan.deadline is not None or placement.latest_end is not None:
            deadline = Deadline(
                "gpus-off",
                cluster_name=self._name,
                pool_name=names.GPU_POOL,
                expires_at=expires_at.apply(str),
                account=self._account,
                tags=self._tags,
                opts=pulumi.ResourceOptions(depends_on=[in_time]),
            )
            before_pool.append(deadline)
        generation = self._generation()
        pool = GpuPool(
            "gpus",
            spec=self._spec,
            hardware=plan.hardware,
            purchase=names.purchase(plan),
            pool_name=names.GPU_POOL,
            cluster=self._cluster,
            subnet_ids=[self._network.subnet_ids[zone] for zone in placement.gpu_zones],
            tags=self._tags,
            pool_tags={names.GENERATION_TAG: generation},
            after=before_pool,
            opts=pulumi.ResourceOptions(depends_on=self.ready),
        )
        price = hourly_cost(plan)
        return Gpus(
            resources=[pool],
            since=since if generation == _FIRST_GENERATION else since.apply(lambda time: max(time, generation)),
            notice=expires_at.apply(self._notice),
            outputs={"hourlyCostUsd": price.usd if price else None, "expiresAt": expires_at},
        )

    def _missing(self) -> list[str]:
        reserved = names.purchase(self._plan) in ("reservation", "capacity-block")
        if reserved and not self._spec.reservation_id and not self._plan.parked:
            return [str(rules.missing_reservation(self._plan, warning=False))]
        return []

    def _generation(self) -> str:
        """A tag that changes, and so replaces the pool, once AWS has emptied it, deleted it or failed to fill it.

        The stack's state knows of none of these, and would have an `up` wait for workers that have no node.
        """
        if self._live.owner is None:
            return _FIRST_GENERATION
        if self._live.pool_nodes:
            return self._live.pool_generation or _FIRST_GENERATION
        return clock.stamp(datetime.now(UTC))

    def _overdue(self, since: datetime) -> str:
        plan = self._plan
        reason = clock.overdue(plan.stack, since, plan.deadline, now=datetime.now(UTC), on=self._live.pool_nodes > 0)
        if reason and pulumi.runtime.is_dry_run():
            pulumi.log.warn(f"An `up` will stop before the GPUs. {reason}")
        return reason

    def _notice(self, expires_at: str | None) -> str:
        plan = self._plan
        price = hourly_cost(plan)
        return (
            f"GPUs are on: {plan.hardware.nodes} x {plan.hardware.instance_type} at {price or 'an unknown price'}, "
            f"{f'until AWS turns them off at {expires_at}' if expires_at else 'with no deadline'}. "
            f"Stop them with `dynorig park {plan.stack}`, or everything with `dynorig down {plan.stack}`."
        )
