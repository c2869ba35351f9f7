"""The GPU pool of an EKS stack, with the clock and the deadline that bound it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

import pulumi

from dynorig.clusters.eks import billing, capacity, names, steps, timers
from dynorig.clusters.eks.account import ClusterSnapshot
from dynorig.clusters.eks.names import Address, stamp
from dynorig.clusters.eks.preflight import SHORTEST_USEFUL_RUN, Placement
from dynorig.clusters.eks.prices import Quote, hourly_cost, standing_usd
from dynorig.clusters.protocol import Gpus, Price
from dynorig.config.plan import Plan, parse_deadline
from dynorig_components.aws.cluster import Account, EksCluster
from dynorig_components.aws.deadline import Deadline
from dynorig_components.aws.gpu_pool import GpuPool
from dynorig_components.aws.network import NatGateway, PrivateSubnets
from dynorig_components.steps import Step

_FIRST_GENERATION = "first"


@dataclass(frozen=True)
class EksGpus:
    plan: Plan
    account: Account
    address: Address
    live: ClusterSnapshot
    placement: Placement
    cluster: EksCluster
    subnet_ids: Mapping[str, pulumi.Input[str]]
    idle_timer: Step
    private: PrivateSubnets | None
    """If set, the pool goes there and not into `subnet_ids`."""

    def start(self, ready: Sequence[pulumi.Resource], after: Sequence[pulumi.Resource]) -> Gpus:
        """Declares the clock, the deadline, the empty pool, its timer and its nodes. Pulumi deletes them in reverse."""
        plan, name, tags = self.plan, names.cluster_name(self.plan), names.tags(self.plan)
        spec, gave_up = names.eks_spec(plan), self.live.tags.get(names.GAVE_UP_TAG)
        first_attempt = Step(
            "gpu-clock",
            steps.start_clock,
            {},
            key=[name, gave_up] if gave_up else name,
            opts=pulumi.ResourceOptions(depends_on=[*ready, *after]),
        ).result.apply(lambda found: datetime.fromisoformat(found["since"]))
        start = first_attempt.apply(lambda time: self._started(time) or time + (self._wait or timedelta()))
        reason = start.apply(self._overdue)
        in_time = Step("gpu-deadline-check", steps.refuse, {"reason": reason}, key=reason)
        before_pool: list[pulumi.Resource] = [*ready, *after, in_time]
        if plan.deadline is not None or self.placement.latest_end is not None:
            deadline = Deadline(
                "gpus-off",
                cluster_name=name,
                pool_name=names.GPU_POOL,
                expires_at=start.apply(self._expiry).apply(str),
                account=self.account,
                tags=self.account.role_tags(tags),
                permissions_boundary=spec.permissions_boundary,
                opts=pulumi.ResourceOptions(depends_on=[in_time]),
            )
            before_pool.append(deadline)
        if self.private:
            before_pool.append(self._nat_gateway(self.private, in_time))
        usable = self.private.subnet_ids if self.private else self.subnet_ids
        subnets = {zone: usable[zone] for zone in self.placement.gpu_zones}
        # Nodes in several zones would talk slowly, and Auto Scaling would replace them to balance the zones.
        # Such a pool starts in the first zone, and the wait for its nodes tries the others.
        in_turn = subnets if plan.hardware.nodes > 1 and len(subnets) > 1 else {}
        zones_tag = {names.ZONES_TAG: " ".join(in_turn)} if in_turn else {}
        pool = GpuPool(
            "gpus",
            spec=spec,
            hardware=plan.hardware,
            purchase=names.purchase(plan),
            pool_name=names.GPU_POOL,
            cluster=self.cluster,
            subnet_ids=list(subnets.values())[: 1 if in_turn else None],
            tags=tags,
            pool_tags={names.GENERATION_TAG: self._generation(), **zones_tag},
            after=before_pool,
            empty=True,
            movable=bool(in_turn),
            in_local_zone=self.placement.in_local_zone,
            efa=plan.needs_efa,
            opts=pulumi.ResourceOptions(depends_on=ready),
        )
        pool_arn = pool.group.arn.apply(self._as_created)
        off = start.apply(lambda time: timers.TimerRequest(address=self.address, gpus_off_at=self._expiry(time)))
        timer = off.apply(lambda request: request.model_dump_json())
        armed = Step(
            "gpu-timer",
            timers.arm_deadline,
            {"request": timer},
            # It also moves the system node's timer, so it follows each time that one is set.
            key=[pool_arn, start.apply(self._expiry).apply(str), self.idle_timer.result_json],
            opts=pulumi.ResourceOptions(depends_on=[pool]),
        )
        nodes = Step(
            "gpu-capacity-wait",
            capacity.await_nodes,
            {
                "request": pulumi.Output.all(first_attempt, in_turn).apply(lambda known: self._request(*known)),
                "connection": {"namespace": "default", "kubeconfig": self.cluster.kubeconfig},
            },
            # Unlike its id, a node group's ARN is new each time that it is created.
            key=[pool_arn, self._wait is not None],
            opts=pulumi.ResourceOptions(depends_on=[pool, armed]),
        )
        moved_start = nodes.result.apply(lambda found: found.get("clockStart"))
        expires_at = pulumi.Output.all(start, moved_start).apply(
            lambda times: self._expiry(min(times[0], datetime.fromisoformat(times[1])) if times[1] else times[0])
        )
        price = self._price(nodes)
        return Gpus(
            resources=[pool, nodes],
            since=nodes.result["launchedAt"],
            nodes=nodes.result,
            price=price,
            notice=pulumi.Output.all(expires_at, price).apply(lambda known: self._notice(*known)),
            outputs={"hourlyCostUsd": price.apply(lambda known: known and known.usd), "expiresAt": expires_at},
        )

    def _nat_gateway(self, private: PrivateSubnets, after: pulumi.Resource) -> NatGateway:
        """Declares one for all zones of the pool, in an Availability Zone, as only some Local Zones can have one."""
        regional = self.placement.zones.regional
        zone = next((zone for zone in self.placement.gpu_zones if zone in regional), regional[0])
        return NatGateway(
            "gpus-nat",
            public_subnet_id=self.subnet_ids[zone],
            route_table_id=private.route_table_id,
            tags=names.tags(self.plan),
            opts=pulumi.ResourceOptions(depends_on=[after]),
        )

    def _price(self, nodes: Step) -> pulumi.Output[Price | None]:
        """Asks for the price once the nodes run, because a spot price depends on their zone and time."""

        def request(found: Mapping[str, Any]) -> str:
            return billing.QuoteRequest(
                address=self.address,
                instance_type=self.plan.hardware.instance_type or "",
                purchase=names.purchase(self.plan),
                zones=found["zones"],
                launched_at=found["launchedAt"],
            ).model_dump_json()

        step = Step("gpu-price", billing.quote_nodes, {"request": nodes.result.apply(request)}, key=nodes.result_json)
        return step.result.apply(lambda found: hourly_cost(self.plan, Quote.model_validate(found) if found else None))

    @property
    def _wait(self) -> timedelta | None:
        return parse_deadline(names.eks_spec(self.plan).wait_for_capacity)

    def _started(self, first_attempt: datetime) -> datetime | None:
        """When the nodes came, if this clock has had a wait that ended well."""
        started = self.live.tags.get(names.STARTED_TAG, "")
        return datetime.fromisoformat(started) if started >= stamp(first_attempt) else None

    def _expiry(self, start: datetime) -> str | None:
        return expiry(start, self.plan.deadline, self.placement.latest_end)

    def _as_created(self, arn: str) -> str:
        """The pool's ARN from before any move. A refresh finds the new one, which is no reason to wait again."""
        created, _, moved = self.live.tags.get(names.MOVED_TAG, "").partition(" ")
        return arn.removesuffix(moved) + created if moved and arn.endswith(moved) else arn

    def _request(self, first_attempt: datetime, subnets: dict[str, str]) -> str:
        plan = self.plan
        deadline = plan.deadline if self._wait and not self._started(first_attempt) else None
        return capacity.NodeRequest(
            address=self.address,
            instance_type=plan.hardware.instance_type or "",
            nodes=plan.hardware.nodes,
            needs_gpus=plan.hardware.gpus_per_node > 0,
            efas=plan.hardware.efas if plan.needs_efa else 0,
            needs_clique=plan.needs_compute_domain,
            has_nat_gateway=self.private is not None,
            zones=self.placement.gpu_zones,
            subnets=subnets,
            wait_seconds=(self._wait or capacity.DEFAULT_WAIT).total_seconds(),
            standing_usd_per_day=24 * standing_usd(self.placement.system_type),
            deadline_seconds=deadline.total_seconds() if deadline else None,
        ).model_dump_json()

    def _generation(self) -> str:
        """A tag that changes, and so replaces the pool, once the pool has been emptied or deleted outside Pulumi.

        The stack's state knows of neither, so an `up` would wait for workers that have no node.
        """
        if self.live.owner is None:
            return _FIRST_GENERATION
        if self.live.pool_nodes:
            return self.live.pool_generation or _FIRST_GENERATION
        return stamp(datetime.now(UTC))

    def _overdue(self, since: datetime) -> str:
        plan = self.plan
        reason = overdue(plan.stack, since, plan.deadline, now=datetime.now(UTC), on=self.live.pool_nodes > 0)
        if reason and pulumi.runtime.is_dry_run():
            pulumi.log.warn(f"An `up` will stop before the GPUs. {reason}")
        return reason

    def _notice(self, expires_at: str | None, price: Price | None) -> str:
        plan = self.plan
        return (
            f"GPUs are on: {plan.hardware.nodes} x {plan.hardware.instance_type} at {price or 'an unknown price'}, "
            f"{f'until AWS turns them off at {expires_at}' if expires_at else 'with no deadline'}. "
            f"Stop them with `dynorig park {plan.stack}`, or everything with `dynorig down {plan.stack}`."
        )


def expiry(since: datetime, deadline: timedelta | None, latest_end: datetime | None) -> str | None:
    """When AWS turns the GPUs off: at the deadline, or before their Capacity Block ends."""
    ends = [end for end in (None if deadline is None else since + deadline, latest_end) if end]
    return stamp(min(ends)) if ends else None


def overdue(stack: str, since: datetime, deadline: timedelta | None, *, now: datetime, on: bool) -> str:
    """Why this `up` must not go on to the GPUs; empty if it may."""
    if deadline is None:
        return ""
    end = since + deadline
    too_late_to_start = not on and now - since > SHORTEST_USEFUL_RUN > end - now
    if now < end and not too_late_to_start:
        return ""
    hours = math.ceil((now - since + deadline) / timedelta(hours=1))
    state = "The GPUs are still on, under the deadline that AWS holds" if on else "No GPU was started"
    return (
        f"The deadline {'passed' if end <= now else 'is too near,'} at {stamp(end)}. {state}.\n"
        f"It counts from {stamp(since)}. To go on, raise it "
        f"(`pulumi config set -s {stack} deadline {hours}h`), or run `dynorig park {stack}`, after which "
        f"`dynorig run {stack}` starts a new clock."
    )
