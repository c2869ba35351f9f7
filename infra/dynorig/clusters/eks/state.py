"""Finds a stack's EKS cluster from its Pulumi state."""

from collections.abc import Mapping, Sequence
from typing import Any

from dynorig.aws import names
from dynorig.aws.address import Address
from dynorig.clusters.protocol import Stack
from dynorig.config.plan import Plan

Resources = Sequence[Mapping[str, Any]]


def cluster_name(resources: Resources) -> str | None:
    """Every AWS resource that has tags names the cluster, so a half-made stack does too."""
    tags = (each.get("inputs", {}).get("tags") or {} for each in resources if each["type"].startswith("aws:"))
    return next((each[names.CLUSTER_TAG] for each in tags if names.CLUSTER_TAG in each), None)


def address(stack: Stack, resources: Resources, plan: Plan | None) -> Address:
    """The name and the region are the state's, because the config may have been edited since."""
    name = cluster_name(resources)
    assert name
    provider = _last(resources, "pulumi:providers:aws").get("inputs", {})
    region = _last(resources, "aws:eks/cluster:Cluster").get("outputs", {}).get("region") or provider.get("region")
    if plan:
        return Address(stack.name, name, region or plan.region, stack.profile, names.eks_spec(plan).owner)
    given = [each.removeprefix("cluster.owner=") for each in stack.sets if each.startswith("cluster.owner=")]
    owner = given[-1] if given else _configured_owner(resources)
    return Address(stack.name, name, region, stack.profile or provider.get("profile"), owner)


def known(resources: Resources) -> set[str]:
    """The ids, names and ARNs of the AWS resources that Pulumi will delete. An unfinished creation has no id."""
    made = [each for each in resources if each["type"].startswith("aws:") and each.get("id")]
    keys = ("name", "nodeGroupName", "arn")
    return {value for each in made for value in (each["id"], *map(each.get("outputs", {}).get, keys)) if value}


def _configured_owner(resources: Resources) -> str | None:
    """The owner tag came from `cluster.owner` if it differs from the caller that claimed the name."""
    tag = _last(resources, "aws:eks/cluster:Cluster").get("inputs", {}).get("tags", {}).get(names.OWNER_TAG)
    claims = [each for each in resources if each["urn"].endswith("::cluster-name")]
    return tag if claims and tag != claims[-1]["inputs"]["args"]["owner"] else None


def _last(resources: Resources, type_: str) -> Mapping[str, Any]:
    return next((each for each in reversed(resources) if each["type"] == type_), {})
