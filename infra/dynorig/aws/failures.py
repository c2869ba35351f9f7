"""The next step for errors that AWS reports through Pulumi."""

import re

from dynorig.aws.address import Address

SHORTAGE = re.compile(
    "InsufficientInstanceCapacity|UnfulfillableCapacity|ReservationCapacityExceeded|InsufficientCapacity"
    "|do not have sufficient|no Spot capacity"
)


def explain_failure(address: Address, text: str) -> str | None:
    """The wait for the GPU nodes explains its own failures."""
    system = "\n".join(re.findall(r"^eks-system: .*(?:\n\s.*)*", text, re.MULTILINE))
    if SHORTAGE.search(system):
        return "AWS has no capacity for the system node. Try again, or set cluster.systemInstanceType."
    if "VcpuLimitExceeded" in system:
        return "The quota of standard vCPUs is too low for the system node. Raise it in the Service Quotas console."
    if "NodeGroup already exists" in text or "Cluster already exists" in text:
        return (
            "An interrupted update left a resource that is not in the stack's state. "
            f"`dynorig down {address.stack}` removes it with the rest. If it is someone else's, set cluster.name."
        )
    if "DependencyViolation" in text:
        return "Something that dynorig did not create is still in the VPC. Delete it, and try again."
    if "iam:CreateRole" in text:
        return "If this account requires a permissions boundary on new roles, set cluster.permissionsBoundary."
    return None
