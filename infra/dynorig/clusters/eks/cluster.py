"""What the commands do to a stack's cluster. It needs no Pulumi, and only `wake` needs the Kubernetes API."""

import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from datetime import UTC, datetime
from typing import Any

from dynorig.clusters.eks import capacity, names, pool, timers
from dynorig.clusters.eks.billing import describe_stack, ended_by_deadline, quote
from dynorig.clusters.eks.leftovers import find_leftovers, remove_everything, remove_leftovers
from dynorig.clusters.eks.names import Address
from dynorig.clusters.eks.prices import hourly_cost
from dynorig.clusters.eks.session import connect
from dynorig.clusters.protocol import NotOwnerError, Price, Stack, StateResources
from dynorig.config.plan import Plan
from dynorig_components.kube.api import Connection, KubeApi
from dynorig_perf.events import Printer

_NOT_REMOVED = "What the stack's state lacks could not be removed"


class LiveEksCluster:
    disposable = True

    def __init__(self, stack: Stack, resources: StateResources) -> None:
        """`resources` is empty if only the plan names the cluster."""
        self._plan = stack.plan if stack.plan and stack.plan.cluster.kind == "eks" else None
        self._resources = resources
        self.address = _address(stack, resources, self._plan)

    def check_owner(self, *, deploying: bool = False) -> None:
        with connect(self.address, "The cluster's owner cannot be checked") as aws:
            if aws.own_cluster() and deploying and not self._resources:
                raise NotOwnerError(
                    f"The cluster {aws.cluster} exists and is not in this stack's state, so it is left alone. "
                    "Log in to the Pulumi backend that has it, or set cluster.name to another name. "
                    f"If its state is lost, `dynorig down {self.address.stack} --without-state` removes it."
                )

    def release(self, progress: Printer) -> datetime | None:
        with connect(self.address, "The GPUs may still be on, as the pool could not be released") as aws:
            if not aws.own_cluster():
                if not self._resources:
                    progress(f"There is no cluster {aws.cluster} in {aws.region}. `--set aws:region=` looks elsewhere.")
                return None
            ended = pool.stop(aws, progress) or ended_by_deadline(aws)
            timers.restart_idle_timer(aws, progress)
            return ended

    def wake(self, connection: Connection, progress: Printer) -> None:
        with connect(self.address, "The system node could not be started") as aws:
            group = aws.pool(names.SYSTEM_POOL)
            if not group or group["scalingConfig"]["desiredSize"]:
                return
            progress("Starting the system node, which was off. This takes a few minutes")
            if not aws.instances(names.GPU_POOL):
                timers.restart_idle_timer(aws, progress)
        request = capacity.NodeRequest(
            address=self.address,
            pool=names.SYSTEM_POOL,
            instance_type=group["instanceTypes"][0],
            zones=group["subnets"],
        )
        with redirect_stdout(sys.stderr):  # The wait prints, as a step does.
            capacity.fill(request, KubeApi(connection))

    def ask_price(self, progress: Printer) -> Price | None:
        """Spot nodes get the on-demand price, which caps theirs. Their own depends on where and when they start."""
        if not (plan := self._plan) or names.purchase(plan) == "capacity-block":
            return None
        with connect(self.address, "The nodes' price cannot be read") as aws:
            found = quote(aws, plan.hardware.instance_type or "", "on-demand", (), datetime.now(UTC), progress)
        return hourly_cost(plan, found)

    def status(self) -> list[str]:
        return describe_stack(self.address, self._plan)

    def leftovers(self) -> list[str]:
        with connect(self.address, "The check for leftovers failed") as aws:
            aws.own_cluster()
            return [str(leftover) for leftover in find_leftovers(aws)]

    def remove_orphans(self, progress: Printer) -> bool:
        if not self._resources:
            return False
        known = _known(self._resources)
        with connect(self.address, _NOT_REMOVED) as aws:
            cluster = aws.own_cluster()
            # A cluster that a killed update left uses the state's role. Any other, with what it uses, is not ours.
            if cluster and aws.cluster not in known and cluster["roleArn"] not in known:
                return False
            return remove_leftovers(aws, known, progress)

    def remove_without_state(self, progress: Printer) -> None:
        with connect(self.address, _NOT_REMOVED) as aws:
            aws.own_cluster()
            remove_everything(aws, progress)

    def explain_failure(self, text: str) -> str | None:
        """A wait for nodes explains its own failures."""
        if "NodeGroup already exists" in text or "Cluster already exists" in text:
            return (
                "An interrupted update left a resource that is not in the stack's state. "
                f"`dynorig down {self.address.stack}` removes it with the rest. "
                "If it is someone else's, set cluster.name."
            )
        if "DependencyViolation" in text:
            return "Something that dynorig did not create is still in the VPC. Delete it, and try again."
        if "iam:CreateRole" in text:
            return "If this account requires a permissions boundary on new roles, set cluster.permissionsBoundary."
        return None


def _address(stack: Stack, resources: StateResources, plan: Plan | None) -> Address:
    """The name and the region are the state's if it has them, because the config may have been edited since."""
    name = names.deployed_cluster_name(resources)
    provider = _last(resources, "pulumi:providers:aws").get("inputs", {})
    region = names.deployed_region(resources) or provider.get("region")
    deployed_as = _deployed_as(resources)
    if plan:
        name, owner = name or names.cluster_name(plan), names.eks_spec(plan).owner
        return Address(stack.name, name, region or plan.region, stack.profile, owner, deployed_as)
    assert name
    given = [each.removeprefix("cluster.owner=") for each in stack.sets if each.startswith("cluster.owner=")]
    owner = given[-1] if given else deployed_as[0] if deployed_as else None
    return Address(stack.name, name, region, stack.profile or provider.get("profile"), owner)


def _known(resources: StateResources) -> set[str]:
    """The ids, names and ARNs of the AWS resources that Pulumi will delete. An unfinished creation has no id."""
    made = [each for each in resources if each["type"].startswith("aws:") and each.get("id")]
    keys = ("name", "nodeGroupName", "arn")
    return {value for each in made for value in (each["id"], *map(each.get("outputs", {}).get, keys)) if value}


def _deployed_as(resources: StateResources) -> tuple[str, str] | None:
    """The owner tag came from `cluster.owner` if it differs from the caller that claimed the name."""
    tag = _last(resources, "aws:eks/cluster:Cluster").get("inputs", {}).get("tags", {}).get(names.OWNER_TAG)
    claims = [each for each in resources if each["urn"].endswith("::cluster-name")]
    caller = claims[-1]["inputs"]["args"]["owner"] if claims else None
    return (tag, caller) if tag and caller and tag != caller else None


def _last(resources: StateResources, type_: str) -> Mapping[str, Any]:
    return next((each for each in reversed(resources) if each["type"] == type_), {})
