"""The EKS control plane, and the node that everything but the workers runs on."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import pulumi
import pulumi_aws as aws

from dynorig_components.aws.node_template import POOL_SIZE, ami_type, node_template
from dynorig_components.aws.roles import ServiceRole
from dynorig_components.specs.eks import REGION_TAG, EksSpec

# By default the CNI holds a whole spare interface on each node, which is up to 100 addresses on a large one.
_CNI_SETTINGS = {"env": {"WARM_IP_TARGET": "4", "MINIMUM_IP_TARGET": "16"}}


@dataclass(frozen=True)
class Account:
    """Where the resources go."""

    id: str
    partition: str
    region: str
    profile: str | None = None

    def role_tags(self, tags: Mapping[str, str]) -> dict[str, str]:
        """Roles are global, and clusters in two regions may share a name."""
        return {**tags, REGION_TAG: self.region}


@dataclass(frozen=True)
class SystemNode:
    pool_name: str
    instance_type: str
    arch: str
    subnet_ids: Sequence[pulumi.Input[str]]
    fill: Callable[["EksCluster", aws.eks.NodeGroup], pulumi.Resource] | None = None
    """If set, the pool is created empty, and this declares the resource that starts the node and waits for it."""
    in_local_zone: bool = False


class EksCluster(pulumi.ComponentResource):
    """A cluster in which CPU pods run, resolve names and mount EFS."""

    control_plane: aws.eks.Cluster
    node_role_arn: pulumi.Output[str]
    kubeconfig: pulumi.Output[str]
    security_group_id: pulumi.Output[str]
    """The group that EKS makes for the cluster. Every node is in it."""

    def __init__(
        self,
        name: str,
        *,
        spec: EksSpec,
        cluster_name: str,
        account: Account,
        subnet_ids: Sequence[pulumi.Input[str]],
        system: SystemNode,
        tags: Mapping[str, str],
        cluster_tags: Mapping[str, pulumi.Input[str]] | None = None,
        nodes_after: Sequence[pulumi.Resource] = (),
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        """
        Args:
            name: The Pulumi name, which prefixes the names of the children.
            spec: The Kubernetes version, the API's allow-list, the administrators, the root volume's size and the
                roles' permissions boundary. `spec.admins` must not name the caller, whom EKS admits by itself.
            cluster_name: The cluster's name in EKS.
            account: The account and region, and the profile with which the kubeconfig gets its tokens.
            subnet_ids: The control plane's subnets, in at least two zones. EKS never lets their zones change.
            system: The node for everything but the workers.
            tags: Tags for every AWS resource.
            cluster_tags: More tags for the control plane alone.
            nodes_after: Resources that must exist before the system node, and that are deleted after it.
            opts: Pulumi's resource options.
        """
        super().__init__("dynorig:aws:EksCluster", name, None, opts)
        self._prefix, self._account, self._tags = name, account, tags
        self._boundary = spec.permissions_boundary
        role = self._role("control-plane", "eks.amazonaws.com", ["AmazonEKSClusterPolicy"])
        self.control_plane = aws.eks.Cluster(
            f"{name}-control-plane",
            name=cluster_name,
            version=spec.version,
            role_arn=role.arn,
            access_config={"authentication_mode": "API", "bootstrap_cluster_creator_admin_permissions": True},
            bootstrap_self_managed_addons=False,
            upgrade_policy={"support_type": "STANDARD"},
            vpc_config={
                "subnet_ids": subnet_ids,
                # Nodes use the private endpoint, so the allow-list need not name them.
                "endpoint_private_access": True,
                "endpoint_public_access": True,
                "public_access_cidrs": spec.api_allow_list,
            },
            tags={**tags, **(cluster_tags or {})},
            opts=self._after(role),
        )
        self.security_group_id = self.control_plane.vpc_config.cluster_security_group_id.apply(str)
        self.kubeconfig = pulumi.Output.secret(
            pulumi.Output.all(self.control_plane.endpoint, self.control_plane.certificate_authority.data).apply(
                lambda found: _kubeconfig(cluster_name, account, server=found[0], authority=found[1])
            )
        )
        for principal in dict.fromkeys(spec.admins):
            self._grant_admin(principal)
        node_role = self._role(
            "node",
            "ec2.amazonaws.com",
            ["AmazonEKSWorkerNodePolicy", "AmazonEC2ContainerRegistryPullOnly", "AmazonEKS_CNI_Policy"],
        )
        # A node turns Ready only with these, and the add-ons below turn active only with a node.
        daemons = [self._addon("vpc-cni", settings=_CNI_SETTINGS)]
        daemons += [self._addon(addon) for addon in ("kube-proxy", "eks-pod-identity-agent")]
        template = node_template(
            f"{name}-system",
            root_volume_gi=spec.root_volume_gi,
            in_local_zone=system.in_local_zone,
            tags=tags,
            opts=self._after(),
        )
        size = 0 if system.fill else 1
        group = aws.eks.NodeGroup(
            f"{name}-system",
            cluster_name=self.control_plane.name,
            node_group_name=system.pool_name,
            version=self.control_plane.version,
            node_role_arn=node_role.arn,
            subnet_ids=system.subnet_ids,
            ami_type=ami_type(system.arch, "STANDARD"),
            capacity_type="ON_DEMAND",
            instance_types=[system.instance_type],
            launch_template=template,
            scaling_config={"min_size": size, "desired_size": size, "max_size": 1},
            tags=tags,
            opts=self._after(node_role, *daemons, *nodes_after).merge(
                pulumi.ResourceOptions(delete_before_replace=True, ignore_changes=[POOL_SIZE] if system.fill else None)
            ),
        )
        nodes = system.fill(self, group) if system.fill else group
        self._addon("coredns", nodes)
        efs_role = self._role(
            "efs-driver",
            "pods.eks.amazonaws.com",
            ["service-role/AmazonEFSCSIDriverPolicy"],
            actions=("sts:AssumeRole", "sts:TagSession"),
        )
        identity = aws.eks.AddonPodIdentityAssociationArgs(
            role_arn=efs_role.arn, service_account="efs-csi-controller-sa"
        )
        self._addon("aws-efs-csi-driver", nodes, efs_role, identities=[identity])

        self.node_role_arn = node_role.arn
        self.register_outputs({})

    def _after(self, *resources: pulumi.Resource) -> pulumi.ResourceOptions:
        return pulumi.ResourceOptions(parent=self, depends_on=list(resources))

    def _role(
        self, name: str, service: str, policies: Sequence[str], actions: Sequence[str] = ("sts:AssumeRole",)
    ) -> ServiceRole:
        return ServiceRole(
            f"{self._prefix}-{name}",
            service=service,
            policies=policies,
            actions=actions,
            permissions_boundary=self._boundary,
            partition=self._account.partition,
            tags=self._account.role_tags(self._tags),
            opts=self._after(),
        )

    def _addon(
        self,
        addon: str,
        *after: pulumi.Resource,
        settings: Mapping[str, object] | None = None,
        identities: Sequence[aws.eks.AddonPodIdentityAssociationArgs] | None = None,
    ) -> aws.eks.Addon:
        return aws.eks.Addon(
            f"{self._prefix}-{addon}",
            cluster_name=self.control_plane.name,
            addon_name=addon,
            resolve_conflicts_on_create="OVERWRITE",
            configuration_values=json.dumps(settings) if settings else None,
            resolve_conflicts_on_update="OVERWRITE" if settings else None,
            pod_identity_associations=identities,
            tags=self._tags,
            opts=self._after(*after),
        )

    def _grant_admin(self, principal: str) -> None:
        name = f"{self._prefix}-admin-{hashlib.sha256(principal.encode()).hexdigest()[:8]}"
        entry = aws.eks.AccessEntry(
            name, cluster_name=self.control_plane.name, principal_arn=principal, tags=self._tags, opts=self._after()
        )
        aws.eks.AccessPolicyAssociation(
            name,
            cluster_name=self.control_plane.name,
            principal_arn=entry.principal_arn,
            policy_arn=f"arn:{self._account.partition}:eks::aws:cluster-access-policy/AmazonEKSClusterAdminPolicy",
            access_scope={"type": "cluster"},
            opts=self._after(),
        )


def _kubeconfig(name: str, account: Account, *, server: str, authority: str) -> str:
    """Holds a command in place of a token, which would expire long before a run ends."""
    profile = ["--profile", account.profile] if account.profile else []
    command = {
        "apiVersion": "client.authentication.k8s.io/v1beta1",
        "command": "aws",
        "args": ["eks", "get-token", "--cluster-name", name, "--region", account.region, "--output", "json", *profile],
    }
    return json.dumps(
        {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": name,
            "clusters": [{"name": name, "cluster": {"server": server, "certificate-authority-data": authority}}],
            "users": [{"name": name, "user": {"exec": command}}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        }
    )
