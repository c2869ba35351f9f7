"""Fills the GPU pool or the system pool, which Pulumi creates empty.

EKS reports that a new pool has no nodes only after half an hour, and then keeps trying to start them. So this step
asks for the nodes itself, prints each failed launch, and leaves no node behind if it gives up.
"""

import re
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError

from dynorig.clusters.eks import names, pool, timers
from dynorig.clusters.eks.names import Address, stamp
from dynorig.clusters.eks.pool import SHORTAGE
from dynorig.clusters.eks.prices import NAT_USD, after_idle_limit
from dynorig.clusters.eks.session import Aws, connect, error_code
from dynorig.clusters.eks.steps import await_pods
from dynorig_components.deployment.rdma import EFA
from dynorig_components.kube.api import OUTAGE_SECONDS, Connection, KubeApi
from dynorig_components.kube.waits import pause
from dynorig_components.manifests.pods import GPU
from dynorig_components.specs.eks import BACKSTOP_DELAY
from dynorig_perf.errors import RunError
from dynorig_perf.events import Event, EventKind
from dynorig_perf.model import Spec

DEFAULT_WAIT = timedelta(minutes=5)
"""Long enough for the Auto Scaling group to try each zone."""

_POLL_SECONDS = 10
_ZONE_SECONDS = 120
_JOIN_SECONDS = 20 * 60
_CLIQUE_LABEL = "nvidia.com/gpu.clique"

Instance = dict[str, Any]


class NodeRequest(Spec):
    address: Address
    pool: str = names.GPU_POOL
    instance_type: str
    nodes: int = 1
    needs_gpus: bool = False
    efas: int = 0
    needs_clique: bool = False
    """Each node must be labelled with its NVLink domain."""
    has_nat_gateway: bool = False
    zones: list[str]
    subnets: dict[str, str] = {}
    """By zone id, for a pool whose nodes must share a zone: the subnets to try in turn."""
    wait_seconds: float = DEFAULT_WAIT.total_seconds()
    standing_usd_per_day: float = 0
    """What the cluster costs with no GPU node."""
    deadline_seconds: float | None = None
    """If set, the deadline moves to this long after the launch of the last node."""

    @property
    def is_system(self) -> bool:
        return self.pool == names.SYSTEM_POOL

    @property
    def title(self) -> str:
        return "system node" if self.is_system else "GPU nodes"


def await_nodes(args: dict[str, Any]) -> dict[str, Any]:
    """The step that calls `fill`."""
    request = NodeRequest.model_validate_json(args["request"])
    return fill(request, KubeApi(Connection.model_validate(args["connection"])))


def fill(request: NodeRequest, api: KubeApi) -> dict[str, Any]:
    """Returns once every node has joined the cluster. If it fails, only a system node that was on before stays on."""
    was_off = False
    try:
        with connect(request.address, f"The {request.title} could not be started") as aws:
            group = aws.pool(request.pool)
            if group is None or group["status"] == "DELETING":
                raise RunError(
                    f"The {pool.TITLES[request.pool]} was deleted before it could be filled. Run the update again."
                )
            was_off = not group["scalingConfig"]["desiredSize"]
            found = _fill(aws, request, group, api)
    except Exception as failure:
        if request.is_system and not was_off:
            raise
        outcome = _empty_system_pool(request) if request.is_system else _give_up(request)
        if isinstance(failure, RunError):
            raise RunError(f"{failure}\n{outcome}") from None
        raise
    if request.is_system and was_off:
        await_pods(api)  # The operator's webhooks must answer before a graph is applied or deleted.
    return found


def _fill(aws: Aws, request: NodeRequest, group: dict[str, Any], api: KubeApi) -> dict[str, Any]:
    search = _Search(aws, request, group)
    launched, seen, clock_start = None, set[str](), None
    while True:
        nodes = _poll(aws, request, search.failures)
        for node in (node for node in nodes if node["InstanceId"] not in seen):
            print(f"{node['InstanceId']} started in {node['Placement']['AvailabilityZone']}, and is billing.")
            seen.add(node["InstanceId"])
        if len(nodes) < request.nodes:
            search.go_on(len(nodes), may_move=launched is None)
        else:
            if launched is None:
                launched, clock_start = time.monotonic(), _move_deadline(aws, request, nodes)
            joined = _joined(api, request, nodes)
            lack = next((each for node in joined for each in _fabric_lacks(request, node)), None)
            if joined and not lack:
                return _summary(search.group, nodes, joined) | {"clockStart": clock_start}
            if time.monotonic() - launched > _JOIN_SECONDS:
                raise RunError(lack) if lack else _not_joined(aws, request, nodes)
        pause(_POLL_SECONDS)


class _Search:
    """Asks for the nodes. An Auto Scaling group tries all its zones by itself; a pool in one zone has to be moved."""

    def __init__(self, aws: Aws, request: NodeRequest, group: dict[str, Any]) -> None:
        self.group, self.failures = group, _FailedLaunches(aws)
        self._aws, self._request, self._first_arn = aws, request, group["nodegroupArn"]
        self._began, self._moves = time.monotonic(), 0
        self._ask()

    def go_on(self, started: int, *, may_move: bool) -> None:
        """For a pool that still lacks nodes: waits, moves it or gives up. Every zone gets a turn, however late."""
        request, now = self._request, time.monotonic()
        is_late = now - self._began > self.failures.seconds_to_wait(request.wait_seconds)
        if may_move and len(request.subnets) > 1 and not self.failures.is_hopeless:
            if now - self._asked < _ZONE_SECONDS:
                return
            if not is_late or self._moves < len(request.subnets) - 1:
                self._move()
                return
        if is_late:
            raise _no_capacity(request, started, now - self._began, self.failures.messages)

    def _ask(self) -> None:
        aws, request, group = self._aws, self._request, self.group
        self.failures.follow(group)
        is_asked = group["scalingConfig"]["desiredSize"] == request.nodes
        if not is_asked and (error := pool.scale(aws, request.nodes, request.pool)):
            raise RunError(f"EKS would not start the {request.title}. {error}")
        zones = [zone for zone, subnet in request.subnets.items() if subnet in group["subnets"]] or request.zones
        print(f"Asking EC2 for {request.nodes} x {request.instance_type} in {', '.join(zones)}")
        self._asked = time.monotonic()

    def _move(self) -> None:
        subnets = list(self._request.subnets.values())
        following = subnets[(subnets.index(self.group["subnets"][0]) + 1) % len(subnets)]
        print("The nodes must share a zone, so the pool moves to the next one.")
        deadline = timers.off_at(self._aws, names.GPU_POOL)
        self.group = pool.move(self._aws, self.group, following, print)
        timers.set_deadline(self._aws, deadline)  # It went with the old Auto Scaling group.
        self._moves += 1
        ends = (arn.rpartition("/")[2] for arn in (self._first_arn, self.group["nodegroupArn"]))
        self._aws.tag_cluster(names.MOVED_TAG, " ".join(ends))
        self._ask()


class _FailedLaunches:
    """The failed launches of the pool's Auto Scaling group."""

    def __init__(self, aws: Aws) -> None:
        self.messages: list[str] = []
        self._aws, self._groups, self._seen = aws, list[str](), set[str]()

    def follow(self, group: dict[str, Any]) -> None:
        """Follows this pool from now on, without its earlier failures."""
        self._groups = pool.scaling_groups(group)
        self._seen |= {activity["ActivityId"] for activity in self._failed()}

    def print_new(self) -> None:
        for activity in reversed(self._failed()):
            if activity["ActivityId"] not in self._seen:
                self._seen.add(activity["ActivityId"])
                self.messages.append(activity.get("StatusMessage") or activity["Description"])
                print(f"AWS at {stamp(activity['StartTime'])}: {self.messages[-1]}")

    @property
    def is_hopeless(self) -> bool:
        """Neither waiting nor another zone helps against a quota or a missing permission."""
        return bool(self.messages) and not any(map(SHORTAGE.search, self.messages))

    def seconds_to_wait(self, wait_seconds: float) -> float:
        return min(wait_seconds, DEFAULT_WAIT.total_seconds()) if self.is_hopeless else wait_seconds

    def _failed(self) -> list[dict[str, Any]]:
        describe = self._aws.client("autoscaling").describe_scaling_activities
        activities = (each for name in self._groups for each in describe(AutoScalingGroupName=name)["Activities"])
        try:
            return [activity for activity in activities if activity["StatusCode"] in ("Failed", "Cancelled")]
        except ClientError as error:
            if error_code(error) != "AccessDenied":
                raise
            print(f"AWS's refusals cannot be shown. {error}")
            self._groups = []
            return []


def _poll(aws: Aws, request: NodeRequest, failures: _FailedLaunches) -> list[Instance]:
    """Prints new failed launches and returns the pool's instances. It retries through a brief loss of the network."""
    give_up = time.monotonic() + OUTAGE_SECONDS
    while True:
        try:
            failures.print_new()
            return aws.instances(request.pool, states=("pending", "running"))
        except (BotoCoreError, ClientError):
            if time.monotonic() > give_up:
                raise
        pause(_POLL_SECONDS)


def _joined(api: KubeApi, request: NodeRequest, instances: list[Instance]) -> list[dict[str, Any]]:
    """The instances' Node objects once all of them are ready with their GPUs, and until then none."""
    ids = {instance["InstanceId"] for instance in instances}
    ready = [
        node
        for node in (api.read("/api/v1/nodes") or {}).get("items") or []
        if node["spec"].get("providerID", "").rpartition("/")[2] in ids
        and any((each["type"], each["status"]) == ("Ready", "True") for each in node["status"].get("conditions", []))
        and (not request.needs_gpus or node["status"].get("allocatable", {}).get(GPU, "0") != "0")
    ]
    return ready if len(ready) >= request.nodes else []


def _fabric_lacks(request: NodeRequest, node: dict[str, Any]) -> Iterator[str]:
    """What keeps the workers from using a node that has joined."""
    name, since = node["spec"]["providerID"].rpartition("/")[2], f"after {_JOIN_SECONDS // 60} minutes"
    if (efas := int(node["status"].get("allocatable", {}).get(EFA, 0))) < request.efas:
        yield (
            f"{name} offers {efas} of its {request.efas} EFAs {since}. They come from the AMI's driver and "
            "aws-efa-k8s-device-plugin. Try again, or pin an earlier AMI with cluster.amiRelease."
        )
    if request.needs_clique and _CLIQUE_LABEL not in node["metadata"].get("labels", {}):
        yield (
            f"{name} has no label {_CLIQUE_LABEL} {since}, so GPU Feature Discovery has found no NVLink between "
            "the nodes. Try again, or pin another AMI with cluster.amiRelease."
        )


def _summary(group: dict[str, Any], instances: list[Instance], nodes: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "launchedAt": stamp(min(instance["LaunchTime"] for instance in instances)),
        "readyAt": stamp(datetime.now(UTC)),
        "zones": sorted({instance["Placement"]["AvailabilityZone"] for instance in instances}),
        "ami": instances[0]["ImageId"],
        "amiRelease": group.get("releaseVersion"),
        # Only GPU Feature Discovery sets this label.
        "gpuDriver": nodes[0]["metadata"].get("labels", {}).get("nvidia.com/cuda.driver-version.full"),
    }


def _move_deadline(aws: Aws, request: NodeRequest, instances: list[Instance]) -> str | None:
    """Starts the deadline at the last node's launch, as it allowed for the whole wait. A tag tells later updates."""
    if request.deadline_seconds is None:
        return None
    start = max(instance["LaunchTime"] for instance in instances)
    # Scheduler rejects a start in the past.
    end = max(start + timedelta(seconds=request.deadline_seconds), datetime.now(UTC) + timedelta(minutes=1))
    aws.tag_cluster(names.STARTED_TAG, stamp(start))
    if end < (timers.off_at(aws, names.GPU_POOL) or end):
        timers.set_deadline(aws, end)
    for name, due in zip(names.schedules(aws.cluster), (end, end + BACKSTOP_DELAY), strict=True):
        schedule = aws.client("scheduler").get_schedule(Name=name)
        if due < schedule["StartDate"]:
            fields = aws.client("scheduler").meta.service_model.operation_model("UpdateSchedule").input_shape.members
            kept = {key: value for key, value in schedule.items() if key in fields}
            aws.client("scheduler").update_schedule(**kept | {"StartDate": due.replace(microsecond=0)})
    return stamp(start)


def _no_capacity(request: NodeRequest, started: int, seconds: float, failures: list[str]) -> RunError:
    verdict = (
        f"AWS started {started} of {request.nodes} x {request.instance_type} in {seconds / 60:.0f} minutes, "
        f"in {', '.join(request.zones)}."
    )
    if not failures:
        advice = "It gave no reason. Look at the Auto Scaling group's activities in the EC2 console, then try again."
    elif any(map(SHORTAGE.search, failures)) and request.is_system:
        advice = "Try again, or choose another type with cluster.systemInstanceType."
    elif any(map(SHORTAGE.search, failures)):
        advice = (
            "Try again later, wait longer with cluster.waitForCapacity, choose another type, or get a Capacity "
            "Block and set cluster.purchase and cluster.reservationId. A stack cannot change its region: to try "
            f"another, run `dynorig down {request.address.stack}` first."
        )
    elif re.search("LimitExceeded|MaxSpotInstanceCountExceeded", failures[-1]):
        advice = "An EC2 vCPU quota is too low. Raise it in the Service Quotas console, then try again."
    elif re.search("KMS|Client error on launch", failures[-1]):
        advice = (
            "If the account encrypts EBS volumes with a key of its own (`aws ec2 get-ebs-default-kms-key-id`), "
            "that key's policy must let the role AWSServiceRoleForAutoScaling use it and create grants."
        )
    elif re.search("not authorized|UnauthorizedOperation", failures[-1]):
        advice = "A policy of the account forbids the launch. If it demands tags, set them in cluster.tags."
    else:
        advice = "Waiting does not help against that, so fix it before you try again."
    last = [f"Its last answer was: {failures[-1]}"] if failures else []
    return RunError("\n".join([str(Event(EventKind.NO_CAPACITY, verdict)), *last, advice, _kept(request)]))


def _kept(request: NodeRequest) -> str:
    stack = request.address.stack
    if request.is_system:
        return f"The cluster is kept. `dynorig run {stack}` tries again, and `dynorig down {stack}` removes it."
    nat = f" The pool's NAT gateway adds ${24 * NAT_USD:.2f} a day until then, or until `dynorig park {stack}`."
    return (
        f"The cluster and the downloaded model are kept, and bill about ${request.standing_usd_per_day:.0f} a day. "
        f"{after_idle_limit()} `dynorig run {stack}` or `pulumi up` tries again without building them again, "
        f"and `dynorig down {stack}` removes them.{nat * request.has_nat_gateway}"
    )


def _not_joined(aws: Aws, request: NodeRequest, instances: list[Instance]) -> RunError:
    issues = (aws.pool(request.pool) or {}).get("health", {}).get("issues", [])
    return RunError(
        f"{', '.join(instance['InstanceId'] for instance in instances)} started, but Kubernetes shows no ready node"
        f"{' with GPUs' * request.needs_gpus} after {_JOIN_SECONDS // 60} minutes. "
        + "".join(f"EKS reports {issue['code']}: {issue['message']} " for issue in issues)
        + "Check the subnets' route to the internet"
        + ("." if request.is_system else ", or pin an earlier AMI with cluster.amiRelease.")
    )


def _empty_system_pool(request: NodeRequest) -> str:
    try:
        with connect(request.address, "The system node may still start, as its pool could not be emptied") as aws:
            pool.stop(aws, print, names.SYSTEM_POOL)
    except RunError as failure:
        return str(failure)
    return "The system pool is empty, so no node is billing."


def _give_up(request: NodeRequest) -> str:
    try:
        with connect(request.address, "GPUs may still start, as the pool could not be deleted") as aws:
            pool.stop(aws, print, delete=True)
    except RunError as failure:
        return f"{failure}\nRun `dynorig park {request.address.stack}`. Otherwise the deadline stops them."
    try:
        with connect(request.address, "The deadline's clock could not be reset") as aws:
            timers.restart_idle_timer(aws, print)
            aws.tag_cluster(names.GAVE_UP_TAG, stamp(datetime.now(UTC)))
    except RunError as failure:
        print(failure)
    return "The GPU pool is deleted, so no GPU node is billing and none can start later."
