"""What each kind of cluster needs."""

from collections.abc import Iterator

from dynorig.clusters.eks import rules as aws_rules
from dynorig.config.facts import instances
from dynorig.config.plan import Plan
from dynorig.config.refusal import shown
from dynorig.config.validation import unknown_instance
from dynorig_components.specs.cluster import ExistingSpec
from dynorig_perf.errors import Problem


def problems(plan: Plan) -> Iterator[Problem]:
    if isinstance(plan.cluster, ExistingSpec):
        yield from _existing(plan, plan.cluster)
    else:
        yield from _eks(plan)
        yield from aws_rules.problems(plan)


def _eks(plan: Plan) -> Iterator[Problem]:
    if not plan.region:
        example = (plan.hardware.regions or ["us-east-2"])[0]
        yield Problem("aws:region", "is not set, and EKS needs one.", f"Set one such as {example} in the stack file.")
    instance = plan.hardware.instance_type
    if instance and instance not in instances() and not (plan.hardware.gpu_product and plan.hardware.gpu_memory_gi):
        yield unknown_instance(instance)


def _existing(plan: Plan, cluster: ExistingSpec) -> Iterator[Problem]:
    for key, name in {"claim": cluster.claim, "pullSecret": cluster.pull_secret}.items():
        if name and not cluster.namespace:
            message = f"names {shown(name)}, but the stack makes a new namespace, which would not hold it."
            yield Problem(f"cluster.{key}", message, "Set cluster.namespace to the one that does.")
    if cluster.claim and cluster.storage_class:
        message = "is not used, because cluster.claim names a claim that exists."
        yield Problem("cluster.storageClass", message, "Remove one of the two.", warning=True)
    several_nodes = cluster.kind == "existing" and plan.hardware.nodes > 1
    if several_nodes and cluster.access_mode == "ReadWriteOnce" and not cluster.claim:
        message = f"is ReadWriteOnce, which one node can mount, but hardware.nodes is {plan.hardware.nodes}."
        yield Problem("cluster.accessMode", message, "Use ReadWriteMany, with a storage class that offers it.")
