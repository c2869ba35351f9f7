"""The cluster protocol for EKS, and what can be found wrong with a stack without asking AWS."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from ipaddress import IPv4Network

from dynorig.clusters.eks import names, sizing
from dynorig.clusters.eks.prices import hourly_cost, weights_cost
from dynorig.clusters.protocol import Cluster, ClusterResources, Price, Stack, StackState, WeightsCost, wait_problems
from dynorig.config.facts import instances
from dynorig.config.plan import Plan, parse_deadline
from dynorig.config.validation import unknown_instance
from dynorig_components.specs.eks import ADDRESSES_PER_NODE, OLDEST_VERSION, PRIVATE_SUBNET_BITS, EksSpec
from dynorig_components.specs.hardware import RESERVED_PURCHASES
from dynorig_perf.errors import Problem
from dynorig_perf.events import Printer

_PRIVATE_RANGES = [IPv4Network(text) for text in ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "127.0.0.0/8")]
_VPC_RANGES = [*_PRIVATE_RANGES[:3], IPv4Network("100.64.0.0/10")]
_TAG_TEXT = re.compile(r"[\w .:/=+@-]*")

# Assumed, not measured.
_CLUSTER = timedelta(minutes=20)
_SHORTEST_DOWNLOAD = timedelta(minutes=20)
_UNTIL_SERVING = timedelta(minutes=30)
_ESTIMATE_MARGIN = 1.2


class EksKind:
    simulated = False
    rents_nodes = True

    def problems(self, plan: Plan) -> list[Problem]:
        rules = (_place, _hardware, _versions, _durations, _network, _purchase, _access, _tags)
        return [*(problem for rule in rules for problem in rule(plan, names.eks_spec(plan))), *sizing.problems(plan)]

    def missing_for_a_run(self, plan: Plan) -> list[Problem]:
        return list(_reservation_id(plan, names.eks_spec(plan)))

    def runs_on_one_node(self, plan: Plan) -> bool:
        return False

    def has_room(self, plans: Sequence[Plan]) -> bool:
        # The first plan decides what is installed in the cluster.
        needs = {(plan.needs_efa, plan.needs_compute_domain, plan.deployment.spans_nodes) for plan in plans}
        return len(needs) == 1 and sizing.holds(plans)

    def price(self, plan: Plan) -> Price | None:
        return hourly_cost(plan)

    def weights_cost(self, plan: Plan) -> WeightsCost | None:
        return weights_cost(plan)

    def require_access(
        self, plan: Plan, gpu_minutes: float | None, warn: Printer, *, profile: str | None, from_scratch: bool
    ) -> None:
        from dynorig.clusters.eks.session import require_lasting_credentials

        if not plan.parked:
            require_lasting_credentials(profile, _access_needed(plan, gpu_minutes, from_scratch=from_scratch), warn)

    def create(self, plan: Plan) -> ClusterResources:
        from dynorig.clusters.eks.resources import EksResources

        return EksResources(plan, missing=[str(problem) for problem in self.missing_for_a_run(plan)])

    def matches(self, deployed: StackState) -> bool:
        return names.deployed_cluster_name(deployed.resources) is not None

    def open(self, stack: Stack, deployed: StackState | None) -> Cluster:
        from dynorig.clusters.eks.cluster import LiveEksCluster

        return LiveEksCluster(stack, deployed.resources if deployed else ())


def _access_needed(plan: Plan, gpu_minutes: float | None, *, from_scratch: bool) -> timedelta:
    """How long until dynorig has turned the GPUs off or, with no benchmark, has left them serving."""
    if not plan.benchmark.enabled:
        on_gpus = _UNTIL_SERVING
    elif gpu_minutes is None:
        on_gpus = plan.deadline or _UNTIL_SERVING
    else:
        on_gpus = min(timedelta(minutes=gpu_minutes * _ESTIMATE_MARGIN), plan.deadline or timedelta.max)
    if not from_scratch:
        return on_gpus
    download = max(_SHORTEST_DOWNLOAD, timedelta(minutes=weights_cost(plan).download_minutes * _ESTIMATE_MARGIN))
    return _CLUSTER + download + (parse_deadline(names.eks_spec(plan).wait_for_capacity) or timedelta()) + on_gpus


def _place(plan: Plan, spec: EksSpec) -> Iterator[Problem]:
    regions = plan.hardware.regions
    example = regions[0] if regions else "us-east-2"
    if not plan.region:
        yield Problem("aws:region", "is not set, and EKS needs one.", f"Set one such as {example} in the stack file.")
    elif not re.fullmatch(r"[a-z]{2,4}(-[a-z]+)+-\d+", plan.region):
        yield Problem("aws:region", f"{plan.region!r} is not the name of a region.", f"Write one such as {example}.")
    elif regions and plan.region not in regions:
        yield Problem(
            "aws:region",
            f"{plan.region} is not known to offer {plan.hardware.instance_type}.",
            f"The pre-flight asks AWS. Known regions: {', '.join(regions)}.",
            warning=True,
        )
    if plan.region and re.fullmatch(r"[a-z]{2}-[a-z]+-\d+", plan.region):
        prefix = f"{names.zone_prefix(plan.region)}-"
        if strays := [zone for zone in spec.zones if not zone.startswith(prefix)]:
            message = f"{', '.join(strays)} is not in {plan.region}, whose zone ids start with {prefix}."
            yield Problem("cluster.zones", message, f"Use one such as {prefix}az1, or change aws:region.")
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,48}", name := names.cluster_name(plan)):
        yield Problem("cluster.name", f"would be {name!r}; the limit is 48 letters, digits, - and _.", "Set a name.")


def _hardware(plan: Plan, spec: EksSpec) -> Iterator[Problem]:
    hardware = plan.hardware
    if not hardware.instance_type:
        yield Problem(
            "hardware.instanceType",
            "is not set, and EKS needs one.",
            "Set one such as p6-b200.48xlarge, or use a cluster of your own with `cluster.kind: existing`.",
        )
        return
    if hardware.instance_type not in instances() and not (hardware.gpu_product and hardware.gpu_memory_gi):
        yield unknown_instance(hardware.instance_type)
    if plan.needs_efa and (cards := len(set(hardware.efa_interfaces))) < hardware.efas:
        message = f"is {hardware.efas}, but hardware.efaCards names {cards} network cards."
        yield Problem("hardware.efas", message, "Give one card for each EFA.")
    if hardware.experimental:
        yield Problem(
            "hardware.instanceType",
            f"{hardware.instance_type} is experimental: its set-up differs from the one that AWS documents.",
            "Read what is unknown in docs/aws.md before you buy a block.",
            warning=True,
        )
    if hourly_cost(plan) is None and names.purchase(plan) in hardware.purchases:
        message = f"is not set and {hardware.instance_type} has no list price, so no cost is shown."
        yield Problem("hardware.hourlyUsd", message, "Set the price of one node.", warning=True)


def _versions(plan: Plan, spec: EksSpec) -> Iterator[Problem]:
    if spec.version and spec.version < OLDEST_VERSION:
        message = f"{spec.version} is out of standard support on EKS, so a new cluster cannot use it."
        yield Problem("cluster.version", message, f"Use {OLDEST_VERSION} or later.", warning=spec.version >= "1.33")
    if spec.ami_version and spec.ami_version != (spec.version or max(spec.ami_version, OLDEST_VERSION)):
        message = f"{spec.ami_release} is not a release for Kubernetes {spec.version or f'{OLDEST_VERSION} or later'}."
        yield Problem("cluster.amiRelease", message, "Pick one at github.com/awslabs/amazon-eks-ami/releases.")


def _durations(plan: Plan, spec: EksSpec) -> Iterator[Problem]:
    if plan.deadline is None:
        message = "is none, so the GPUs bill until someone turns them off."
        yield Problem("deadline", message, "Set one such as 3h.", warning=True)
    yield from wait_problems(spec.wait_for_capacity)


def _network(plan: Plan, spec: EksSpec) -> Iterator[Problem]:
    if spec.vpc and len(set(spec.vpc.subnets)) < len(spec.vpc.subnets):
        yield Problem("cluster.vpc.subnets", "names a subnet twice.", "Give one subnet for each zone.")
    if not spec.vpc_cidr:
        return
    cidr = IPv4Network(spec.vpc_cidr)
    if spec.vpc:
        yield Problem("cluster.vpcCidr", "is not used, because cluster.vpc names a VPC.", "Remove one of the two.")
        return
    if not 16 <= cidr.prefixlen <= 20:
        message = f"is a /{cidr.prefixlen}. AWS allows up to a /16, and the pods' addresses need at least a /20."
        yield Problem("cluster.vpcCidr", message, "Use one such as 10.80.0.0/16.")
    elif plan.needs_efa:
        # AWS keeps five addresses of each subnet.
        room = ((cidr.num_addresses >> PRIVATE_SUBNET_BITS) - 5) // ADDRESSES_PER_NODE
        if room < plan.hardware.nodes:
            message = f"is a /{cidr.prefixlen}, which has addresses for {room} nodes with EFAs."
            yield Problem("cluster.vpcCidr", message, "Use a larger range, or fewer nodes.")
    if not any(cidr.subnet_of(usable) for usable in _VPC_RANGES):
        ranges = ", ".join(map(str, _VPC_RANGES))
        yield Problem("cluster.vpcCidr", f"{cidr} is not a private range.", f"Use a part of {ranges}.")


def _purchase(plan: Plan, spec: EksSpec) -> Iterator[Problem]:
    purchase = names.purchase(plan)
    if purchase not in plan.hardware.purchases:
        message = f"{plan.hardware.instance_type} is not sold as {purchase}."
        yield Problem("cluster.purchase", message, f"Use {' or '.join(plan.hardware.purchases)}.")
    else:
        yield from (replace(problem, warning=True) for problem in _reservation_id(plan, spec))
    if spec.reservation_id and purchase not in RESERVED_PURCHASES:
        yield Problem(
            "cluster.purchase",
            f"is {purchase}, so {spec.reservation_id} would stay idle while other nodes are billed.",
            "Set it to capacity-block or reservation, or remove cluster.reservationId.",
        )
    if purchase == "reservation" and len(spec.zones) != 1:
        yield Problem(
            "cluster.zones",
            f"names {len(spec.zones)} zones, and a reservation is in exactly one.",
            "Set it to the AvailabilityZoneId that `aws ec2 describe-capacity-reservations` shows.",
        )


def _reservation_id(plan: Plan, spec: EksSpec) -> Iterator[Problem]:
    """A parked stack starts no GPU node, and so needs none."""
    purchase = names.purchase(plan)
    if purchase not in RESERVED_PURCHASES or spec.reservation_id or plan.parked:
        return
    kind = "Capacity Block" if purchase == "capacity-block" else "capacity reservation"
    message = (
        f"is not set, and the {plan.hardware.instance_type} nodes are to come from a {kind}, so they cannot start."
    )
    remedy = f"Get a {kind} in the EC2 console and set this key to its id (cr-...). dynorig never buys one."
    yield Problem("cluster.reservationId", message, remedy)


def _access(plan: Plan, spec: EksSpec) -> Iterator[Problem]:
    for cidr in spec.api_allow_list:
        if any(IPv4Network(cidr).subnet_of(private) for private in _PRIVATE_RANGES):
            message = f"{cidr} is a private range, which EKS rejects here."
            yield Problem("cluster.apiAllowList", message, "Give the public address that your traffic comes from.")


def _tags(plan: Plan, spec: EksSpec) -> Iterator[Problem]:
    for key, value in spec.tags.items():
        if key.lower().startswith(("aws:", "dynorig:")):
            yield Problem(f"cluster.tags.{key}", "has a reserved prefix.", "Use a key without aws: or dynorig:.")
        elif not (0 < len(key) <= 128 and len(value) <= 256 and _TAG_TEXT.fullmatch(key + value)):
            yield Problem(
                f"cluster.tags.{key}",
                "is not a tag that every AWS service takes.",
                "Use letters, digits, spaces and _.:/=+-@, up to 128 in the key and 256 in the value.",
            )
