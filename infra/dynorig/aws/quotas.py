"""EC2's vCPU quotas, checked against what other instances already use."""

import re
from collections.abc import Iterator

import pulumi
import pulumi_aws as aws

from dynorig.aws import account, names
from dynorig.config.plan import Plan
from dynorig_perf.errors import Problem

STANDARD_QUOTA = "L-1216C47A"

# The instance families that share each quota. Any other quota is taken to cover the types with the same first letter.
_FAMILIES = {
    STANDARD_QUOTA: r"([acdhimrtz]|im|is)\d",
    "L-417A185B": r"p\d",
    "L-7212CCBC": r"p[234]",
    "L-C4BD4855": r"p5",
    "L-DB2E81BA": r"(g|gr|vt)\d",
    "L-3819A6DF": r"(g|gr|vt)\d",
}


def gpu_quota(plan: Plan, region: str) -> Iterator[Problem]:
    """A reservation or a block counted against its quota when it was bought."""
    hardware, purchase = plan.hardware, names.purchase(plan)
    code = {"on-demand": hardware.on_demand_quota, "spot": hardware.spot_quota}.get(purchase)
    if code and (kind := hardware.instance_type):
        yield from quota(plan, region, code, kind, hardware.cpus * hardware.nodes, spot=purchase == "spot")


def quota(
    plan: Plan, region: str, code: str, instance_type: str, vcpus: int, *, spot: bool = False
) -> Iterator[Problem]:
    try:
        limit = int(aws.servicequotas.get_service_quota(service_code="ec2", quota_code=code).value)
    except Exception as error:  # The SDK raises nothing narrower.
        pulumi.log.warn(f"The EC2 quota {code} cannot be read, so it is not checked: {account.reason(error)}")
        return
    used = _vcpus_of_others(plan, _FAMILIES.get(code, re.escape(instance_type[0])), spot=spot)
    if used + vcpus > limit:
        yield Problem(
            f"EC2 quota {code}",
            f"allows {limit} vCPUs in {region}, other instances use {used}, and {instance_type} needs {vcpus}.",
            f"Ask for more: `aws service-quotas request-service-quota-increase --region {region} "
            f"--service-code ec2 --quota-code {code} --desired-value {used + vcpus}`.",
        )


def _vcpus_of_others(plan: Plan, families: str, *, spot: bool) -> int:
    rest = account.instances({"instance-lifecycle": ["spot"]} if spot else {})
    if rest and not spot:
        rest -= account.instances({"instance-lifecycle": ["spot", "capacity-block"]})
    if rest:
        rest -= account.instances({f"tag:{names.CLUSTER_TAG}": [names.cluster_name(plan)]})
    used = 0
    # The provider lists instances by id alone, so each round asks for one instance's type and counts all of that type.
    while rest:
        sample = min(rest)
        try:
            kind = aws.ec2.get_instance(instance_id=sample).instance_type
        except Exception:  # It has been terminated meanwhile. The SDK raises nothing narrower.
            rest.remove(sample)
            continue
        alike = {sample} | (rest & account.instances({"instance-type": [kind]}))
        rest -= alike
        if re.match(families, kind):
            used += len(alike) * int(aws.ec2.get_instance_type(instance_type=kind).default_vcpus)
    return used
