"""The EFS file system that holds checkpoints, workloads and results."""

from collections.abc import Mapping

import pulumi
import pulumi_aws as aws
import pulumi_kubernetes as k8s

_NFS_PORT = 2049
_OWNER_ID = 1000


class SharedFileSystem(pulumi.ComponentResource):
    """Encrypted, and open only to its clients. Nodes depend on it: unmounting hangs once its targets are gone."""

    volume_handle: pulumi.Output[str]
    address: pulumi.Output[str]
    """One mount target, for nodes in a Local Zone, where the file system's name does not resolve."""

    def __init__(
        self,
        name: str,
        *,
        vpc_id: pulumi.Input[str],
        subnet_ids: Mapping[str, pulumi.Input[str]],
        tags: Mapping[str, str],
        client_range: pulumi.Input[str] | None = None,
        client_group: pulumi.Input[str] | None = None,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        """
        Args:
            name: The Pulumi name, which prefixes the names of the children.
            vpc_id: The VPC of the nodes.
            subnet_ids: By zone id, the subnets that get a mount target.
            tags: Tags for every AWS resource.
            client_range: The CIDR range that may mount the file system.
            client_group: The security group whose members may mount it, for a VPC that has other hosts too.
            opts: Pulumi's resource options.
        """
        if client_range is None and client_group is None:
            raise ValueError(f"Nothing could mount {name}. Give it a client_range or a client_group.")
        super().__init__("dynorig:aws:SharedFileSystem", name, None, opts)
        child = pulumi.ResourceOptions(parent=self)
        # The default mode scales with the bytes stored, which is far too slow for a checkpoint.
        files = aws.efs.FileSystem(f"{name}-files", encrypted=True, throughput_mode="elastic", tags=tags, opts=child)
        clients = aws.ec2.SecurityGroupIngressArgs(
            protocol="tcp",
            from_port=_NFS_PORT,
            to_port=_NFS_PORT,
            cidr_blocks=None if client_range is None else [client_range],
            security_groups=None if client_group is None else [client_group],
        )
        group = aws.ec2.SecurityGroup(
            f"dynorig-{name}",
            description="NFS from the nodes of the cluster",
            vpc_id=vpc_id,
            ingress=[clients],
            tags=tags,
            opts=child,
        )
        targets = [
            aws.efs.MountTarget(
                f"{name}-{zone}", file_system_id=files.id, subnet_id=subnet, security_groups=[group.id], opts=child
            )
            for zone, subnet in subnet_ids.items()
        ]
        # Every pod acts as one user here, so what a root worker writes a non-root Job can change.
        access_point = aws.efs.AccessPoint(
            f"{name}-access",
            file_system_id=files.id,
            posix_user={"uid": _OWNER_ID, "gid": _OWNER_ID},
            root_directory={
                "path": "/model-cache",
                "creation_info": {"owner_uid": _OWNER_ID, "owner_gid": _OWNER_ID, "permissions": "0777"},
            },
            tags=tags,
            opts=child,
        )
        self.volume_handle = pulumi.Output.concat(files.id, "::", access_point.id)
        self.address = targets[0].ip_address
        self.register_outputs({"volumeHandle": self.volume_handle})

    def volume(
        self, name: str, *, size_gi: int, by_address: bool, opts: pulumi.ResourceOptions
    ) -> k8s.core.v1.PersistentVolume:
        """A PersistentVolume of the file system.

        Args:
            name: The volume's name, in Pulumi and in Kubernetes.
            size_gi: Its nominal capacity. EFS has no size, so this only has to cover the PVC's request.
            by_address: Mount it by IP address, as nodes in a Local Zone must.
            opts: Pulumi's resource options, with the cluster's provider.
        """
        return k8s.core.v1.PersistentVolume(
            name,
            metadata={"name": name},
            spec={
                "access_modes": ["ReadWriteMany"],
                "capacity": {"storage": f"{size_gi}Gi"},
                "persistent_volume_reclaim_policy": "Retain",
                "storage_class_name": "",
                "csi": k8s.core.v1.CSIPersistentVolumeSourceArgs(
                    driver="efs.csi.aws.com",
                    volume_handle=self.volume_handle,
                    volume_attributes={"mounttargetip": self.address} if by_address else None,
                ),
            },
            opts=opts,
        )
