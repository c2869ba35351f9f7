"""A stack's own EKS cluster, from an empty account."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pulumi
import pulumi_aws as aws
import pulumi_kubernetes as k8s

from dynorig.clusters.eks import account, capacity, names, steps, timers
from dynorig.clusters.eks.gpus import EksGpus
from dynorig.clusters.eks.names import Address
from dynorig.clusters.eks.preflight import preflight, require_one_identity
from dynorig.clusters.protocol import Gpus
from dynorig.config.plan import Plan
from dynorig_components.aws.cluster import EksCluster, SystemNode
from dynorig_components.aws.file_system import SharedFileSystem
from dynorig_components.aws.network import Network, PrivateSubnets
from dynorig_components.aws.platform import Platform
from dynorig_components.specs.cluster import ExistingSpec
from dynorig_components.steps import Step

# More than any PVC asks for, so that a change of `storage.sizeGi` leaves the volume alone.
_VOLUME_GI = 1024 * 1024


class EksResources:
    """Checks the account, then declares everything but the GPUs."""

    provider: k8s.Provider
    kubeconfig: pulumi.Input[str] | None
    context: pulumi.Input[str] | None = None
    control_plane: pulumi.Resource | None
    ready: Sequence[pulumi.Resource]
    volume: pulumi.Input[str] | None
    conventions = ExistingSpec(kind="existing")
    outputs: Mapping[str, Any]
    _subnet_ids: Mapping[str, pulumi.Input[str]]
    _private: PrivateSubnets | None = None
    _idle_timer: Step
    _system_node: Step

    def __init__(self, plan: Plan, *, missing: list[str]) -> None:
        """`missing` names the settings without which an `up` stops, though a preview goes on."""
        self._plan, self._spec = plan, names.eks_spec(plan)
        self._name, self._tags = names.cluster_name(plan), names.tags(plan)
        require_one_identity(plan)
        self._account, caller = account.caller()
        self._address = Address(plan.stack, self._name, self._account.region, self._account.profile)
        self._live = account.live(plan)
        self._placement = preflight(plan, self._account.region, self._live)

        claim = Step(
            "cluster-name",
            steps.claim_name,
            {"name": self._name, "owner": caller, "takenBy": self._live.owner or ""},
            key=self._name,
        )
        prerequisites = Step("prerequisites", steps.require_prerequisites, {"missing": missing}, key=missing)
        checked = pulumi.ResourceOptions(depends_on=[claim, prerequisites])

        # The file system needs the control plane's security group, and the cluster's nodes need the file system.
        security_group: pulumi.Output[str]
        resolve_security_group: Callable[[pulumi.Output[str]], None]
        security_group, resolve_security_group = pulumi.deferred_output()
        network, files = self._declare_network(security_group, checked)
        zones, subnets = self._placement.zones, self._subnet_ids
        # A wait for nodes sets these outside Pulumi, which would otherwise remove them after a refresh.
        wait_keys = (names.GAVE_UP_TAG, names.STARTED_TAG, names.MOVED_TAG)
        wait_tags = {key: value for key, value in self._live.tags.items() if key in wait_keys}
        creator = claim.result["owner"]
        self._cluster = EksCluster(
            "eks",
            spec=self._spec.model_copy(
                update={"admins": self._other_admins(caller), "version": self._placement.version}
            ),
            cluster_name=self._name,
            account=self._account,
            # A cluster's zones can never change, so they are the two that a region has had longest.
            subnet_ids=[subnets[zone] for zone in zones.regional[:2]],
            system=SystemNode(
                names.SYSTEM_POOL,
                self._placement.system_type,
                self._placement.system_arch,
                [subnets[zone] for zone in self._placement.system_zones],
                fill=self._start_system_node,
                in_local_zone=self._placement.in_local_zone,
            ),
            tags=self._tags,
            cluster_tags={names.OWNER_TAG: self._spec.owner or creator, names.CREATOR_TAG: creator, **wait_tags},
            nodes_after=network,
            opts=checked,
        )
        resolve_security_group(self._cluster.security_group_id)
        self.control_plane = control_plane = self._cluster.control_plane
        self.kubeconfig = self._cluster.kubeconfig
        in_cluster = pulumi.ResourceOptions(depends_on=[self._cluster])
        # With an identifier, an edit of the kubeconfig does not replace every object. A new cluster has a new endpoint.
        self.provider = k8s.Provider(
            "eks",
            kubeconfig=self.kubeconfig,
            cluster_identifier=control_plane.endpoint,
            opts=in_cluster,
        )
        platform = Platform(
            "platform",
            spec=self._spec,
            dynamo=plan.deployment.dynamo,
            provider=self.provider,
            cluster=control_plane,
            efa_instance_type=plan.hardware.instance_type if plan.needs_efa else None,
            multi_node=plan.deployment.spans_nodes,
            compute_domains=plan.needs_compute_domain,
            opts=in_cluster,
        )
        self.volume = "model-cache"
        volume = files.volume(
            self.volume,
            size_gi=max(_VOLUME_GI, plan.storage.size_gi),
            by_address=bool(zones.local),
            opts=in_cluster.merge(pulumi.ResourceOptions(provider=self.provider, deleted_with=control_plane)),
        )
        self.ready = [*network, self._cluster, platform, volume, *filter(None, [self._private])]
        self.outputs = {"kubeconfig": self.kubeconfig, **({"hourlyCostUsd": 0} if plan.parked else {})}

    def port_forward_prefix(self) -> pulumi.Input[str]:
        profile = ["--profile", self._account.profile] if self._account.profile else []
        where = ["--region", self._account.region, "--name", self._name, "--alias", self._name, *profile]
        return f"{shlex.join(['aws', 'eks', 'update-kubeconfig', *where])} && kubectl --context {self._name}"

    def start_gpus(self, after: Sequence[pulumi.Resource]) -> Gpus:
        gpus = EksGpus(
            self._plan,
            self._account,
            self._address,
            self._live,
            self._placement,
            self._cluster,
            self._subnet_ids,
            self._idle_timer,
            self._private,
        )
        started = gpus.start(self.ready, after)
        nodes = pulumi.Output.all(started.nodes, self._system_node.result).apply(
            lambda found: {
                **found[0],
                "systemNodeType": self._placement.system_type,
                "systemZone": next(iter(found[1].get("zones", ())), None),
            }
        )
        return replace(started, nodes=nodes)

    def _start_system_node(self, cluster: EksCluster, group: aws.eks.NodeGroup) -> Step:
        """Waits for the API, then fills the system pool. It does so again whenever the pool has been scaled to zero."""
        connection = {"namespace": "default", "kubeconfig": cluster.kubeconfig}
        api_ready = Step(
            "eks-api-wait", steps.await_api, {"connection": connection}, key=cluster.control_plane.endpoint
        )
        address, live = self._address, self._live
        self._idle_timer = Step(
            "system-timer",
            timers.arm_idle_timer,
            {
                "request": timers.TimerRequest(address=address).model_dump_json(),
                "gpusOn": bool(live.pool_nodes) and not self._plan.parked,
            },
            key=[group.arn, self._plan.parked],
            # An update of an idle stack starts the day again, or the node could turn off in the middle of it.
            again=live.owner is not None and not (live.pool_nodes and live.system_nodes),
        )
        request = capacity.NodeRequest(
            address=address,
            pool=names.SYSTEM_POOL,
            instance_type=self._placement.system_type,
            zones=self._placement.system_zones,
        )
        self._system_node = Step(
            "system-node-wait",
            capacity.await_nodes,
            {"request": request.model_dump_json(), "connection": connection},
            key=group.arn,
            again=self._live.owner is not None and not self._live.system_nodes,
            opts=pulumi.ResourceOptions(depends_on=[api_ready, group, self._idle_timer]),
        )
        return self._system_node

    def _declare_network(
        self, security_group: pulumi.Input[str], checked: pulumi.ResourceOptions
    ) -> tuple[list[pulumi.Resource], SharedFileSystem]:
        """Returns what the nodes depend on, and the file system among it."""
        zones, existing = self._placement.zones, self._placement.vpc
        own: list[pulumi.Resource] = []
        vpc_id: pulumi.Input[str]
        if existing:
            vpc_id, self._subnet_ids, own_range = existing.id, existing.subnet_ids, None
        else:
            network = Network(
                "network",
                zones=zones.regional,
                local_zones=zones.local,
                address_range=self._spec.vpc_cidr,
                tags=self._tags,
                opts=checked,
            )
            vpc_id, self._subnet_ids, own_range = network.vpc_id, network.subnet_ids, network.address_range
            own.append(network)
            if self._plan.needs_efa:
                self._private = PrivateSubnets(
                    "private",
                    network=network,
                    region=self._account.region,
                    zones=zones.regional,
                    local_zones=zones.local,
                    tags=self._tags,
                    opts=checked,
                )
        files = SharedFileSystem(
            "cache",
            vpc_id=vpc_id,
            client_range=own_range,
            client_group=security_group if existing else None,
            subnet_ids={zone: self._subnet_ids[zone] for zone in zones.regional},
            tags=self._tags,
            opts=checked,
        )
        return [*own, files], files

    def _other_admins(self, caller: str) -> list[str]:
        """`cluster.admins` without the creator, for whom EKS makes an access entry and rejects a second one."""
        creator = self._live.tags.get(names.CREATOR_TAG) or self._live.owner or caller
        return [arn for arn in self._spec.admins if not names.is_principal(creator, arn, self._account.id)]
