"""The GPU nodes."""

from collections.abc import Mapping, Sequence

import pulumi
import pulumi_aws as aws

from dynorig_components.aws.cluster import EksCluster
from dynorig_components.aws.node_template import POOL_SIZE, ami_type, efa_interfaces, node_template
from dynorig_components.manifests.pods import GPU, PRODUCT_LABEL
from dynorig_components.specs.eks import EFA_LABEL, EksSpec
from dynorig_components.specs.hardware import RESERVED_PURCHASES, HardwareSpec, Purchase

_CAPACITY_TYPES = {
    "on-demand": "ON_DEMAND",
    "reservation": "ON_DEMAND",
    "spot": "SPOT",
    "capacity-block": "CAPACITY_BLOCK",
}


class GpuPool(pulumi.ComponentResource):
    """A managed node group, labelled and tainted as Dynamo's recipes expect. It bills once it has nodes."""

    group: aws.eks.NodeGroup

    def __init__(
        self,
        name: str,
        *,
        spec: EksSpec,
        hardware: HardwareSpec,
        purchase: Purchase,
        pool_name: str,
        cluster: EksCluster,
        subnet_ids: Sequence[pulumi.Input[str]],
        tags: Mapping[str, str],
        pool_tags: Mapping[str, pulumi.Input[str]] | None = None,
        after: Sequence[pulumi.Resource] = (),
        empty: bool = False,
        movable: bool = False,
        in_local_zone: bool = False,
        efa: bool = False,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        """
        Args:
            name: The Pulumi name, which prefixes the names of the children.
            spec: The reservation's id, the AMI's release and the root volume's size.
            hardware: The instance type, the number of nodes and their GPUs.
            purchase: How the nodes are bought.
            pool_name: The node group's name in EKS.
            cluster: The cluster that the nodes join.
            subnet_ids: The subnets in which EC2 may start the nodes.
            tags: Tags for every AWS resource.
            pool_tags: More tags for the node group. A change to them replaces the nodes.
            after: Resources that must exist before the nodes start.
            empty: Create the pool with no nodes, and leave its size to the caller from then on.
            movable: The caller may create the node group again in another subnet, so leave its subnets alone.
            in_local_zone: The subnets are in a Local Zone.
            efa: Give the nodes their EFAs. The subnets must then be private, and several nodes need a single one.
            opts: Pulumi's resource options.
        """
        super().__init__("dynorig:aws:GpuPool", name, None, opts)
        if not hardware.instance_type:
            raise ValueError("A GPU pool needs hardware.instanceType.")
        block = purchase == "capacity-block"
        interfaces, close_together = None, None
        if efa:
            # The cluster's own group allows all traffic to and from itself, which is what EFA needs.
            interfaces = efa_interfaces(hardware.efa_interfaces, cluster.security_group_id)
        # Reserved nodes have their place already, and EC2 would not launch them into a new group.
        if efa and hardware.nodes > 1 and purchase not in RESERVED_PURCHASES and not in_local_zone:
            close_together = aws.ec2.PlacementGroup(
                f"dynorig-{name}-placement", strategy="cluster", tags=tags, opts=pulumi.ResourceOptions(parent=self)
            ).name
        template = node_template(
            name,
            root_volume_gi=spec.root_volume_gi,
            local_nvme=hardware.local_nvme,
            in_local_zone=in_local_zone,
            reservation_id=spec.reservation_id,
            block_instance_type=hardware.instance_type if block else None,
            interfaces=interfaces,
            placement_group=close_together,
            tags=tags,
            opts=pulumi.ResourceOptions(parent=self),
        )
        # NVIDIA's device plugin selects by the first label, workers by the second, and the EFA plugin by the third.
        labels = {f"{GPU}.present": "true", PRODUCT_LABEL: hardware.gpu_product, EFA_LABEL: "true" if efa else None}
        gpus = hardware.gpus_per_node > 0
        # Pulumi ignores the size of a pool that it creates empty, so a tag makes a new size replace the pool.
        size_tag = {"dynorig:nodes": str(hardware.nodes)} if empty and hardware.nodes > 1 else {}
        ignored = [key for key, is_callers in ((POOL_SIZE, empty), ("subnetIds", movable)) if is_callers]
        self.group = aws.eks.NodeGroup(
            f"{name}-nodes",
            cluster_name=cluster.control_plane.name,
            node_group_name=pool_name,
            version=cluster.control_plane.version,
            node_role_arn=cluster.node_role_arn,
            subnet_ids=subnet_ids,
            ami_type=ami_type(hardware.arch, "NVIDIA" if gpus else "STANDARD"),
            release_version=spec.ami_release,
            capacity_type=_CAPACITY_TYPES[purchase],
            instance_types=None if block else [hardware.instance_type],
            launch_template=template,
            scaling_config={"min_size": 0, "desired_size": 0 if empty else hardware.nodes, "max_size": hardware.nodes},
            labels={key: value for key, value in labels.items() if value} if gpus else None,
            taints=[{"key": GPU, "value": "true", "effect": "NO_SCHEDULE"}] if gpus else None,
            tags={**tags, **size_tag, **(pool_tags or {})},
            opts=pulumi.ResourceOptions(
                parent=self,
                depends_on=[cluster, *after],
                # A rolling update would rent a second set of nodes beside the first.
                replace_on_changes=["launchTemplate", "version", "releaseVersion", "tags"],
                ignore_changes=ignored or None,
                delete_before_replace=True,
                custom_timeouts=pulumi.CustomTimeouts(create="30m"),
            ),
        )
        self.register_outputs({})
