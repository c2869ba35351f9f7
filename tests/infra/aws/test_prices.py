"""The price of the nodes: AWS's own once it can be asked, and otherwise a list price that says whose it is."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from botocore.stub import ANY, Stubber

from dynorig.clusters.eks import billing
from dynorig.clusters.eks.billing import describe_region
from dynorig.clusters.eks.prices import hourly_cost
from dynorig.clusters.eks.session import Aws
from dynorig.offline import answers
from dynorig.offline.mocks import declare
from dynorig.program.stack import deploy
from dynorig_components.kube.results import ResultLocation
from dynorig_perf.costs import finalize
from dynorig_perf.result import Provenance, Result
from tests.infra.aws.conftest import ROLE
from tests.infra.aws.stacks import live_cluster, plan_of

H200 = "p5en.48xlarge"


@pytest.fixture
def aws_prices(cloud, monkeypatch):
    """Scripts the two services that give prices. botocore checks each request and reply against its models."""
    stubs = {"pricing": Stubber(cloud.session.client("pricing")), "ec2": Stubber(cloud.session.client("ec2"))}
    monkeypatch.setattr(Aws, "impatient_client", lambda _, service, region: stubs[service].client)
    with stubs["pricing"], stubs["ec2"]:
        yield stubs
    for stub in stubs.values():
        stub.assert_no_pending_responses()


def price_list(*usd):
    terms = ({"OnDemand": {"sku.term": {"priceDimensions": {"rate": {"pricePerUnit": {"USD": each}}}}}} for each in usd)
    return {"PriceList": [json.dumps({"terms": each}) for each in terms]}


def spot_history(*changes):
    now = datetime.now(UTC)
    return {
        "SpotPriceHistory": [
            {"AvailabilityZone": zone, "SpotPrice": usd, "Timestamp": now - timedelta(hours=hours_ago)}
            for zone, usd, hours_ago in changes
        ]
    }


@pytest.fixture
def recorded(monkeypatch, tmp_path):
    """Runs the program with the real step that asks for the price. Gives the provenance that the result gets."""

    def nodes(args, now):
        return {"launchedAt": now, "readyAt": now, "zones": ["us-west-1a"]}

    def benchmark(args, now):
        seen.append(ResultLocation.model_validate_json(args["collection"]).context.provenance)
        return {"valid": False}

    seen = []
    monkeypatch.setitem(answers._STEP_RESULTS, "await_nodes", nodes)
    monkeypatch.setitem(answers._STEP_RESULTS, "quote_nodes", lambda args, now: billing.quote_nodes(args))
    monkeypatch.setitem(answers._STEP_RESULTS, "await_benchmark", benchmark)

    def run(*sets):
        plan = plan_of("h200", "aws:region=us-west-1", *sets)
        declare(lambda: deploy(plan, results=tmp_path), "h200", {"aws:region": "us-west-1"})
        return seen.pop()

    return run


def test_a_result_has_the_on_demand_price_of_its_own_region(aws_prices, recorded):
    aws_prices["pricing"].add_response("get_products", price_list("0.0000000000", "79.1200000000"))
    asked = []
    events = aws_prices["pricing"].client.meta.events
    events.register("provide-client-params.*.*", lambda params, **_: asked.extend(params["Filters"]))

    provenance = recorded()

    assert provenance.hourly_cost_usd == 79.12
    assert provenance.price_basis == f"AWS's us-west-1 on-demand price of {datetime.now(UTC):%Y-%m-%d}"
    assert {each["Field"]: each["Value"] for each in asked}.items() >= {
        ("regionCode", "us-west-1"),
        ("instanceType", H200),
    }


def test_a_spot_result_has_the_price_of_its_zone_at_its_launch(aws_prices, recorded):
    history = spot_history(("us-west-1c", "40", 1), ("us-west-1a", "26.57", 2), ("us-west-1a", "31", 9))
    request = {"InstanceTypes": [H200], "ProductDescriptions": ["Linux/UNIX"], "StartTime": ANY, "EndTime": ANY}
    aws_prices["ec2"].add_response("describe_spot_price_history", history, request)

    provenance = recorded("cluster.purchase=spot")

    assert provenance.hourly_cost_usd == 26.57
    assert provenance.price_basis.startswith("AWS's us-west-1a spot price of 20")


@pytest.mark.parametrize("reply", [None, price_list(), price_list("79.12", "90")])
def test_with_no_clear_answer_the_run_goes_on_and_says_whose_price_stands_in(aws_prices, recorded, capsys, reply):
    if reply:
        aws_prices["pricing"].add_response("get_products", reply)
    else:
        aws_prices["pricing"].add_client_error("get_products", "AccessDeniedException")

    provenance = recorded()

    assert provenance.hourly_cost_usd == 63.296
    assert provenance.price_basis == "us-east-1 on-demand list price of 2026-10-23"
    assert f"did not give the price of {H200} in us-west-1" in capsys.readouterr().out


def test_the_users_own_price_outranks_awss(aws_prices, recorded):
    aws_prices["pricing"].add_response("get_products", price_list("79.12"))

    provenance = recorded("hardware.hourlyUsd=50")

    assert (provenance.hourly_cost_usd, provenance.price_basis) == (50, "hardware.hourlyUsd")


@pytest.mark.parametrize(
    ("setting", "basis"),
    [
        ("cluster.purchase=spot", "not the spot price, but the us-east-1 on-demand list price of 2026-10-23"),
        ("cluster.purchase=capacity-block", "prepaid, by the us-east-1 Capacity Block list price of 2026-10-23"),
        ("hardware.onDemandUsd=70", "hardware.onDemandUsd"),
    ],
)
def test_an_offline_price_says_whose_it_is(setting, basis):
    assert hourly_cost(plan_of("h200", setting)).dated_basis == basis


def test_status_and_the_listing_price_a_node_as_it_was_bought_whatever_the_config_says(cloud, aws_prices):
    cloud.cluster()
    cloud.node(InstanceMarketOptions={"MarketType": "spot"}, Placement={"AvailabilityZone": "us-east-2b"})
    for _ in range(2):
        aws_prices["ec2"].add_response("describe_spot_price_history", spot_history(("us-east-2b", "41.5", 1)))

    for lines in (live_cluster("cluster.purchase=on-demand").status(), describe_region("us-east-2")):
        assert "$41.50/h (AWS's us-east-2b spot price of " in "".join(lines)


def test_before_its_nodes_start_a_spot_pool_is_priced_at_its_regions_on_demand_price(aws_prices):
    aws_prices["pricing"].add_response("get_products", price_list("140"))

    assert live_cluster("cluster.purchase=spot", "hardware.nodes=2").ask_price(print).usd == 280


def schedule_deadline(cloud, end):
    cloud["scheduler"].create_schedule(
        Name="dynorig-b200-deadline",
        ScheduleExpression="rate(5 minutes)",
        StartDate=end,
        State="ENABLED",
        FlexibleTimeWindow={"Mode": "OFF"},
        Target={"Arn": "arn:aws:scheduler:::aws-sdk:eks:updateNodegroupConfig", "RoleArn": ROLE},
    )
    return end


@pytest.fixture
def deadline_45_hours_ago(cloud):
    cloud.cluster(pool_nodes=0)
    end = schedule_deadline(cloud, datetime.now(UTC)).replace(microsecond=0) - timedelta(hours=45)
    for schedule in cloud.backend("scheduler").schedule_groups["default"].schedules.values():
        schedule.start_date = end.timestamp()  # Scheduler takes no start in the past.
    return end


def test_a_down_two_days_later_pays_until_the_deadline(deadline_45_hours_ago):
    result = Result(stack="b", run_id="r", simulated=False, valid=True, provenance=Provenance(hourly_cost_usd=113.9328))

    ended = live_cluster().release(print)

    done = finalize(result, since=deadline_45_hours_ago - timedelta(hours=3), until=ended)
    assert round(done.provenance.cost_usd) == 342


def test_a_node_that_outlived_its_deadline_is_paid_for_until_its_release(cloud, stock, deadline_45_hours_ago):
    cloud.node()

    assert live_cluster().release(print) > datetime.now(UTC) - timedelta(minutes=1)


def test_a_deadline_that_is_still_to_come_ends_nothing(cloud):
    cloud.cluster(pool_nodes=0)
    schedule_deadline(cloud, datetime.now(UTC) + timedelta(hours=1))

    assert live_cluster().release(print) is None
