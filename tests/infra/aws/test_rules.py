import re
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynorig.clusters import kind_of
from dynorig.clusters.eks import names
from dynorig.clusters.eks.gpus import expiry, overdue
from dynorig.clusters.eks.kind import EksKind
from dynorig.clusters.eks.prices import hourly_cost
from tests.infra.aws.stacks import BLOCK_ID, PURCHASES, plan_of

NOON = datetime(2026, 12, 1, 12, tzinfo=UTC)
HOUR = timedelta(hours=1)


@pytest.mark.parametrize("stack", ["b200", "h200", "gb200", "l4"])
def test_a_bundled_stack_has_warnings_at_most(stack):
    assert [problem for problem in EksKind().problems(plan_of(stack)) if not problem.warning] == []


@pytest.mark.parametrize(
    ("stack", "setting", "key"),
    [
        ("gb200", "cluster.purchase=spot", "cluster.purchase"),
        ("b200", f"cluster.reservationId={BLOCK_ID}", "cluster.purchase"),
        ("b200", "cluster.purchase=reservation", "cluster.zones"),
        ("b200", "cluster.apiAllowList=[10.1.0.0/16]", "cluster.apiAllowList"),
        ("b200", "cluster.version='1.29'", "cluster.version"),
        ("b200", "cluster.amiRelease=1.34.2-20260101", "cluster.amiRelease"),
        ("b200", "cluster.waitForCapacity=30", "cluster.waitForCapacity"),
        ("b200", "cluster.vpcCidr=10.0.0.0/8", "cluster.vpcCidr"),
        ("b200", "cluster.vpcCidr=10.0.0.0/24", "cluster.vpcCidr"),
        ("b200", "cluster.vpcCidr=8.8.0.0/16", "cluster.vpcCidr"),
        ("b200", "cluster.vpc={id: vpc-0123abcd, subnets: [subnet-0123abcd, subnet-0123abcd]}", "cluster.vpc.subnets"),
        ("b200", "cluster.zones=[use1-az2]", "cluster.zones"),
        ("l4", "benchmark.cpus=4", "benchmark.cpus"),
        ("b200", "cluster.tags={'aws:x': y}", "cluster.tags.aws:x"),
        ("b200", "cluster.tags={team: 'a,b'}", "cluster.tags.team"),
    ],
)
def test_a_setting_that_aws_would_refuse_or_bill_twice_is_refused_by_key(stack, setting, key):
    assert [problem.key for problem in EksKind().problems(plan_of(stack, setting)) if not problem.warning] == [key]


@pytest.mark.parametrize(
    ("stack", "sets", "usd"),
    [
        ("b200", [], 113.9328),
        ("b200", PURCHASES["capacity-block"], 113.666),
        ("h200", ["hardware.nodes=2"], 126.592),
        ("gb200", [], 380.952),
        ("gb200", ["hardware.nodes=10"], 761.904),
        ("l4", [], 0.9776),
        ("b200", ["hardware.hourlyUsd=50"], 50),
    ],
)
def test_the_price_is_for_the_whole_pool_and_can_be_overridden(stack, sets, usd):
    assert hourly_cost(plan_of(stack, *sets)).usd == usd


def test_a_cluster_of_ones_own_has_no_list_price():
    plan = plan_of("b200", "cluster.kind=existing")

    assert kind_of(plan).price(plan) is None


@given(st.text(min_size=1))
def test_a_roles_owner_is_the_same_in_every_session_and_is_a_valid_tag(session):
    owner = names.owner(f"arn:aws:sts::1:assumed-role/ci,cd/{session.replace('/', '')}")

    assert owner == "assumed-role/ci_cd"
    assert re.fullmatch(r"[\w.:/=+@-]+", owner)


def test_two_people_who_sign_on_to_one_role_are_two_owners():
    role = "arn:aws:sts::1:assumed-role/AWSReservedSSO_Admin_1"

    assert names.owner(f"{role}/alice@example.com") != names.owner(f"{role}/bob@example.com")


@pytest.mark.parametrize(
    ("deadline", "block_end", "expected"),
    [
        (3 * HOUR, None, "2026-12-01T15:00:00Z"),
        (3 * HOUR, NOON + 2 * HOUR, "2026-12-01T14:00:00Z"),
        (None, NOON + 9 * HOUR, "2026-12-01T21:00:00Z"),
        (None, None, None),
    ],
)
def test_gpus_stop_at_the_deadline_or_before_the_blocks_end(deadline, block_end, expected):
    assert expiry(NOON, deadline, block_end) == expected


def test_a_late_retry_starts_no_node_for_the_last_minutes_but_running_nodes_keep_them():
    late = NOON + 2.9 * HOUR

    assert overdue("b200", NOON, 3 * HOUR, now=late, on=True) == ""
    reason = overdue("b200", NOON, 3 * HOUR, now=late, on=False)
    assert re.search(r"(?s)too near.*No GPU was started.*deadline 6h.*dynorig park b200", reason)


def test_a_short_deadline_starts_its_pool():
    assert overdue("b200", NOON, HOUR / 6, now=NOON, on=False) == ""


def test_lowering_the_deadline_into_the_past_says_that_gpus_are_still_on():
    assert "still on" in overdue("b200", NOON, HOUR, now=NOON + 2 * HOUR, on=True)
