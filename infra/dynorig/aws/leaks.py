"""Finds what is left of a stack."""

from collections.abc import Iterator

from dynorig.aws import names
from dynorig.aws.session import Aws

# What each EC2 call lists, and the JMESPath to the ids. The tagging API is not used: it lists deleted resources too.
_TAGGED = {
    "volume": ("describe_volumes", "Volumes[?State != 'deleting' && State != 'deleted'][].VolumeId"),
    "launch template": ("describe_launch_templates", "LaunchTemplates[].LaunchTemplateId"),
    "internet gateway": ("describe_internet_gateways", "InternetGateways[].InternetGatewayId"),
    "network interface": ("describe_network_interfaces", "NetworkInterfaces[].NetworkInterfaceId"),
}
# What Kubernetes and EKS make in the VPC carries none of our tags, and keeps the VPC from being deleted.
_IN_VPC = {
    "network interface": _TAGGED["network interface"],
    "security group": ("describe_security_groups", "SecurityGroups[?GroupName != 'default'][].GroupId"),
    "NAT gateway": ("describe_nat_gateways", "NatGateways[?State != 'deleted'][].NatGatewayId"),
    "subnet": ("describe_subnets", "Subnets[].SubnetId"),
}


def find_leaks(aws: Aws) -> Iterator[str]:
    """Sorted by cost, highest first."""
    for instance in aws.instances():
        yield f"instance {instance['InstanceId']} ({instance['InstanceType']}, {instance['State']['Name']})"
    if aws.find("eks", "describe_cluster", name=aws.cluster):
        for pool in aws.every("eks", "list_nodegroups", "nodegroups", clusterName=aws.cluster):
            yield f"EKS node group {pool}"
        yield f"EKS cluster {aws.cluster}"
    for files in aws.every("efs", "describe_file_systems", "FileSystems"):
        is_ours = {"Key": names.CLUSTER_TAG, "Value": aws.cluster} in files.get("Tags", [])
        if is_ours and files["LifeCycleState"] not in ("deleting", "deleted"):
            yield f"EFS file system {files['FileSystemId']}"
    for schedule in (f"{aws.cluster}-deadline", f"{aws.cluster}-backstop"):
        if aws.find("scheduler", "get_schedule", Name=schedule):
            yield f"schedule {schedule}"
    tagged = [{"Name": f"tag:{names.CLUSTER_TAG}", "Values": [aws.cluster]}]
    for kind, (call, path) in _TAGGED.items():
        yield from (f"{kind} {id_}" for id_ in aws.every("ec2", call, path, Filters=tagged))
    for vpc in aws.every("ec2", "describe_vpcs", "Vpcs[].VpcId", Filters=tagged):
        inside = [{"Name": "vpc-id", "Values": [vpc]}]
        for kind, (call, path) in _IN_VPC.items():
            filters = {"Filter" if call == "describe_nat_gateways" else "Filters": inside}
            yield from (f"{kind} {id_}" for id_ in aws.every("ec2", call, path, **filters))
        yield f"VPC {vpc}"
