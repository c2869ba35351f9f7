"""The fixed names and tags by which a stack's resources are found without its state."""

import re

from dynorig.config.plan import Plan
from dynorig_components.specs.eks import EksSpec
from dynorig_components.specs.hardware import Purchase

GPU_POOL = "gpus"
SYSTEM_POOL = "system"
CLUSTER_TAG = "dynorig:cluster"
OWNER_TAG = "dynorig:owner"
GENERATION_TAG = "dynorig:generation"


def eks_spec(plan: Plan) -> EksSpec:
    if not isinstance(plan.cluster, EksSpec):
        raise TypeError(f"The stack {plan.stack} is not on EKS.")
    return plan.cluster


def cluster_name(plan: Plan) -> str:
    return eks_spec(plan).name or f"dynorig-{plan.stack.lower().replace('.', '-')}"


def purchase(plan: Plan) -> Purchase:
    return eks_spec(plan).purchase or plan.hardware.purchases[0]


def system_instance_type(plan: Plan) -> str:
    """The frontend runs the workers' image, which may exist for their architecture alone."""
    return eks_spec(plan).system_instance_type or ("m7g.8xlarge" if plan.hardware.arch == "arm64" else "m7i.8xlarge")


def tags(plan: Plan) -> dict[str, str]:
    return {**eks_spec(plan).tags, CLUSTER_TAG: cluster_name(plan), "dynorig:stack": plan.stack}


def owner(caller_arn: str) -> str:
    """Who a caller is from one day to the next. Only single sign-on names its role sessions after the person."""
    name = caller_arn.split(":", 5)[-1]
    if name.startswith("assumed-role/") and not name.startswith("assumed-role/AWSReservedSSO_"):
        name = name.rpartition("/")[0]
    return re.sub(r"[^\w.:/=+@-]", "_", name)[:256]
