"""Finds what exists of a stack by its tag, and removes what the stack's state does not know."""

import re
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from botocore.exceptions import ClientError

from dynorig.clusters.eks import names
from dynorig.clusters.eks.session import Aws, error_code, has_tag, wait_until
from dynorig_components.specs.eks import REGION_TAG
from dynorig_perf.events import Printer

_RETRY_SECONDS = 10
_BUSY_SECONDS = 300
_BUSY = re.compile("DependencyViolation|DeleteConflict|InUse|Throttling|TooManyRequests|RequestLimitExceeded")
_GONE = re.compile("NotFound|NoSuchEntity")
_CNI_TAG = "cluster.k8s.amazonaws.com/name"
_EKS_TAG = "aws:eks:cluster-name"


@dataclass(frozen=True)
class Leftover:
    kind: str
    id: str
    remove: Callable[[], object] | None = None
    """None for what is in use, goes with another resource, or was not created for the stack."""
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.kind} {self.id}{self.detail}"


def find_leftovers(aws: Aws) -> Iterator[Leftover]:
    """Lists them in the order of deletion, the highest cost first. Each kind is read only when it is reached."""
    for instance in aws.instances():
        detail = f" ({instance['InstanceType']}, {instance['State']['Name']})"
        yield Leftover("instance", instance["InstanceId"], detail=detail)
    yield from _eks(aws)
    yield from _file_systems(aws)
    for schedule in names.schedules(aws.cluster):
        if aws.find("scheduler", "get_schedule", Name=schedule):
            yield Leftover("schedule", schedule, partial(aws.client("scheduler").delete_schedule, Name=schedule))
    yield from _ec2(aws)


def remove_leftovers(aws: Aws, known: Collection[str], progress: Printer) -> bool:
    """Removes those whose id is not in `known`. Returns whether there was any."""
    removed = False
    for leftover in find_leftovers(aws):
        if leftover.remove and leftover.id not in known:
            progress(f"Deleting {leftover}, which is not in the stack's state")
            leftover.remove()
            removed = True
    return removed


def remove_everything(aws: Aws, progress: Printer) -> None:
    """Removes a stack that has no state. It retries, as AWS frees what a deleted resource held only after a while."""
    give_up = None
    while True:
        try:
            remove_leftovers(aws, (), progress)
            _remove_roles(aws, progress)
            return
        except ClientError as error:
            give_up = give_up or time.monotonic() + _BUSY_SECONDS
            if not (_BUSY.search(error_code(error)) or _GONE.search(error_code(error))) or time.monotonic() > give_up:
                raise
            progress(f"Trying again in {_RETRY_SECONDS} s. {error}")
        time.sleep(_RETRY_SECONDS)


def _remove_roles(aws: Aws, progress: Printer) -> None:
    """Removes the stack's roles. They go last, because EKS needs them to delete the nodes and the cluster."""
    iam = aws.client("iam")
    for name in aws.every("iam", "list_roles", "Roles[?starts_with(RoleName, 'dynorig-')].RoleName"):
        role = iam.get_role(RoleName=name)["Role"]  # The list has no tags.
        if has_tag(role, names.CLUSTER_TAG, aws.cluster) and has_tag(role, REGION_TAG, aws.region):
            progress(f"Deleting IAM role {name}")
            for arn in aws.every("iam", "list_attached_role_policies", "AttachedPolicies[].PolicyArn", RoleName=name):
                iam.detach_role_policy(RoleName=name, PolicyArn=arn)
            for policy in aws.every("iam", "list_role_policies", "PolicyNames", RoleName=name):
                iam.delete_role_policy(RoleName=name, PolicyName=policy)
            iam.delete_role(RoleName=name)


def _eks(aws: Aws) -> Iterator[Leftover]:
    eks, cluster = aws.client("eks"), aws.cluster

    def pools() -> list[str]:
        return aws.every("eks", "list_nodegroups", "nodegroups", clusterName=cluster)

    def remove_pool(pool: str) -> None:
        if (aws.pool(pool) or {}).get("status") != "DELETING":
            eks.delete_nodegroup(clusterName=cluster, nodegroupName=pool)
        wait_until(lambda: pool not in pools(), f"the node group {pool}")

    def status() -> str | None:
        return (aws.control_plane() or {}).get("status")

    def remove_cluster() -> None:
        wait_until(lambda: status() != "CREATING", f"the cluster {cluster}")  # EKS deletes none that is half made.
        if status() != "DELETING":
            eks.delete_cluster(name=cluster)
        wait_until(lambda: status() is None, f"the cluster {cluster}")

    if status():
        yield from (Leftover("EKS node group", pool, partial(remove_pool, pool)) for pool in pools())
        yield Leftover("EKS cluster", cluster, remove_cluster)


def _file_systems(aws: Aws) -> Iterator[Leftover]:
    efs = aws.client("efs")

    def targets(files: str) -> list[str]:
        return aws.every("efs", "describe_mount_targets", "MountTargets[].MountTargetId", FileSystemId=files)

    def remove_target(files: str, target: str) -> None:
        efs.delete_mount_target(MountTargetId=target)
        wait_until(lambda: target not in targets(files), f"the mount target {target}")

    for files in aws.every("efs", "describe_file_systems", "FileSystems"):
        if has_tag(files, names.CLUSTER_TAG, aws.cluster) and files["LifeCycleState"] not in ("deleting", "deleted"):
            id_ = files["FileSystemId"]
            for target in targets(id_) if files["NumberOfMountTargets"] else ():
                yield Leftover("EFS mount target", target, partial(remove_target, id_, target))
            yield Leftover("EFS file system", id_, partial(efs.delete_file_system, FileSystemId=id_))


def _ec2(aws: Aws) -> Iterator[Leftover]:
    """Lists what is left in EC2, by its own calls, because the tagging API also lists deleted resources."""
    ec2 = aws.client("ec2")
    tagged = aws.cluster_filter()
    vpcs = aws.every("ec2", "describe_vpcs", "Vpcs[].VpcId", Filters=[tagged])
    # What EKS and Kubernetes create carries none of the stack's tags, and keeps its VPC from being deleted.
    scopes = [tagged, *([{"Name": "vpc-id", "Values": vpcs}] if vpcs else [])]
    # In an existing VPC, only their own tags tell it from what belongs to others.
    by_cni, by_eks = aws.cluster_filter(_CNI_TAG), aws.cluster_filter(_EKS_TAG)

    def found(call: str, path: str, key: str, filters: list[Any]) -> list[dict[str, Any]]:
        listed = (each for scope in filters for each in aws.every("ec2", call, path, Filters=[scope]))
        return list({each[key]: each for each in listed}.values())

    def leftover(kind: str, delete: Callable[..., object], key: str, each: dict[str, Any], free: bool) -> Leftover:
        return Leftover(kind, each[key], partial(delete, **{key: each[key]}) if free else None)

    def is_ours(each: dict[str, Any]) -> bool:
        return has_tag(each, names.CLUSTER_TAG, aws.cluster)

    for id_, each in {each["NatGatewayId"]: each for scope in scopes for each in aws.nat_gateways(scope)}.items():
        yield Leftover("NAT gateway", id_, partial(_remove_nat_gateway, aws, id_) if is_ours(each) else None)
    for each in aws.addresses():
        yield leftover("Elastic IP address", ec2.release_address, "AllocationId", each, True)
    for each in found("describe_volumes", "Volumes[?!starts_with(State, 'delet')][]", "VolumeId", [tagged]):
        yield leftover("volume", ec2.delete_volume, "VolumeId", each, each["State"] == "available")
    for each in found("describe_launch_templates", "LaunchTemplates[]", "LaunchTemplateId", [tagged]):
        yield leftover("launch template", ec2.delete_launch_template, "LaunchTemplateId", each, True)
    for each in ec2.describe_placement_groups(Filters=[tagged])["PlacementGroups"]:
        if not each["State"].startswith("delet"):
            yield leftover("placement group", ec2.delete_placement_group, "GroupName", each, True)
    live = "VpcEndpoints[?!contains(['deleting', 'deleted', 'Deleting', 'Deleted'], State)][]"
    for each in found("describe_vpc_endpoints", live, "VpcEndpointId", scopes):
        remove = partial(ec2.delete_vpc_endpoints, VpcEndpointIds=[each["VpcEndpointId"]])
        yield Leftover("VPC endpoint", each["VpcEndpointId"], remove if is_ours(each) else None)
    for each in found("describe_network_interfaces", "NetworkInterfaces[]", "NetworkInterfaceId", [*scopes, by_cni]):
        leaked = each["Status"] == "available" and (is_ours(each) or each.get("Description", "").startswith("aws-K8S-"))
        yield leftover("network interface", ec2.delete_network_interface, "NetworkInterfaceId", each, leaked)
    has_cluster = aws.control_plane() is not None
    # The stack's own groups come first, because a rule in the file system's group can refer to the cluster's.
    for each in found(
        "describe_security_groups", "SecurityGroups[?GroupName != 'default'][]", "GroupId", [*scopes, by_eks]
    ):
        leaked = each["GroupName"].startswith(f"eks-cluster-sg-{aws.cluster}-") and not has_cluster
        yield leftover("security group", ec2.delete_security_group, "GroupId", each, leaked or is_ours(each))
    for each in found("describe_subnets", "Subnets[]", "SubnetId", scopes):
        yield leftover("subnet", ec2.delete_subnet, "SubnetId", each, is_ours(each))
    for each in found("describe_route_tables", "RouteTables[]", "RouteTableId", [tagged]):
        yield leftover("route table", ec2.delete_route_table, "RouteTableId", each, True)
    for each in found("describe_internet_gateways", "InternetGateways[]", "InternetGatewayId", [tagged]):
        yield Leftover("internet gateway", each["InternetGatewayId"], partial(_remove_gateway, ec2, each))
    yield from (Leftover("VPC", vpc, partial(ec2.delete_vpc, VpcId=vpc)) for vpc in vpcs)


def _remove_nat_gateway(aws: Aws, id_: str) -> None:
    """Deletes it and waits, because it holds its address and its subnet until it is gone."""
    aws.client("ec2").delete_nat_gateway(NatGatewayId=id_)
    wait_until(lambda: id_ not in [each["NatGatewayId"] for each in aws.nat_gateways()], f"the NAT gateway {id_}")


def _remove_gateway(ec2: Any, gateway: dict[str, Any]) -> None:
    for attachment in gateway.get("Attachments", []):
        ec2.detach_internet_gateway(InternetGatewayId=gateway["InternetGatewayId"], VpcId=attachment["VpcId"])
    ec2.delete_internet_gateway(InternetGatewayId=gateway["InternetGatewayId"])
