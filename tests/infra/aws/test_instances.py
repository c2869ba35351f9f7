"""The bundled instance types, and what `check` says that they cost."""

import math
import re

import pytest

from dynorig.checks.review import review
from dynorig.clusters.eks.prices import known_hardware
from dynorig.clusters.eks.sizing import system_instance_type
from dynorig.config.facts import instances
from tests.infra.aws.stacks import ROOT, plan_of


def checked(stack, *sets):
    return review(stack, sets=sets, cwd=ROOT).findings


def test_every_type_has_the_size_that_ec2_describes_and_its_familys_quota(cloud):
    names_ = [name for name in instances() if name != "p6e-gb200.36xlarge"]  # moto lacks it.
    described = cloud["ec2"].describe_instance_types(InstanceTypes=names_)["InstanceTypes"]

    assert len(described) == len(names_) == 32
    for facts in described:
        hardware, [gpu] = known_hardware(facts["InstanceType"]), facts["GpuInfo"]["Gpus"]
        assert (hardware.cpus, hardware.memory_gi * 1024, hardware.gpus_per_node) == (
            facts["VCpuInfo"]["DefaultVCpus"],
            facts["MemoryInfo"]["SizeInMiB"],
            gpu["Count"],
        )
        usable_mib = {"H100": 81_559, "H200": 143_771}.get(gpu["Name"], gpu["MemoryInfo"]["SizeInMiB"])
        assert hardware.gpu_memory_gi == pytest.approx(usable_mib / 1024, abs=0.1)
        assert gpu["Name"] in hardware.gpu_product.split("-")
        assert hardware.on_demand_quota == {"p": "L-417A185B", "g": "L-DB2E81BA"}[hardware.instance_type[0]]
        network = facts["NetworkInfo"]
        assert hardware.efas == network.get("EfaInfo", {}).get("MaximumEfaInterfaces", 0)
        if hardware.efas:  # Such as "3200 Gigabit" or "4x 100 Gigabit".
            assert hardware.efa_gbps == math.prod(map(int, re.findall(r"\d+", network["NetworkPerformance"])))
        cards = {card for card, _ in hardware.efa_interfaces}
        assert len(cards) == hardware.efas
        assert cards <= {card["NetworkCardIndex"] for card in network["NetworkCards"]}


@pytest.mark.parametrize(
    ("instance_type", "interfaces"),
    [
        ("p4d.24xlarge", [(0, 1), (1, 0), (2, 0), (3, 0)]),
        ("p6-b300.48xlarge", [(card, 0) for card in range(1, 17)]),
        ("p6e-gb200.36xlarge", [(1, 0), (5, 0), (9, 0), (13, 0)]),
        ("g6.xlarge", []),
    ],
)
def test_efas_sit_where_the_ec2_guide_puts_them(instance_type, interfaces):
    assert known_hardware(instance_type).efa_interfaces == interfaces


@pytest.mark.parametrize(
    ("sets", "system"),
    [
        ([], "m7i.8xlarge"),
        (["hardware.instanceType=g6e.xlarge"], "m7i.2xlarge"),
        (["hardware.instanceType=g6e.xlarge", "benchmark.cpus=16"], "m7i.8xlarge"),
        (["hardware.instanceType=g6e.xlarge", "serving.frontend.replicas=4"], "m7i.4xlarge"),
        (["hardware.instanceType=g6e.xlarge", "benchmark={concurrency: 600, processes: 600}"], "m7i.4xlarge"),
        (["benchmark.concurrency=2048"], "m7i.8xlarge"),
        (["benchmark.cpus=30", "serving.frontend.replicas=2"], "m7i.12xlarge"),
        (["hardware.arch=arm64", "benchmark.cpus=100"], "m7g.16xlarge"),
    ],
)
def test_the_system_node_suits_the_pool_and_holds_its_pods(sets, system):
    assert system_instance_type(plan_of("b200", *sets)) == system


def test_the_first_recipe_costs_under_a_dollar_of_gpu_time_and_has_no_warning():
    findings = checked("l4")

    assert findings.problems == []
    assert 0 < findings.estimate.usd < 1


def test_a_block_is_priced_whole_and_no_deadline_caps_it():
    text = "\n".join(checked("gb200").estimate.arithmetic)

    assert "$380.95/h (the whole block of 9 nodes with 2 in use" in text
    assert "for only 2 of the block's 9 nodes" in checked("gb200", "hardware.hourlyUsd=40").estimate.arithmetic[-1]
    assert "caps it at" not in text
    assert "no price per run, and no deadline caps" in text
    assert "$9,143 a day" in text
    assert checked("gb200").estimate.usd is None


@pytest.mark.parametrize("seconds", ["-6000", "999999999"])
def test_an_impossible_load_time_is_rejected_and_never_priced(seconds):
    findings = checked("b200", f"published.loadSeconds={seconds}")

    assert [problem.key for problem in findings.problems] == ["published.loadSeconds"]
    assert findings.estimate.usd == checked("b200").estimate.usd


def test_a_long_warm_up_counts_toward_the_estimate_and_the_deadline():
    findings = checked("b200", "benchmark.warmup.requests=100000")

    # 100,000 requests of 400 tokens, one at a time, at the published 57.22 tok/s for a user.
    assert findings.estimate.gpu_minutes == pytest.approx(100_000 * 400 / 57.22 / 60, rel=0.01)
    assert "deadline" in [problem.key for problem in findings.problems if not problem.warning]


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ("g7e.xlarge", "The known families are g5, g6, g6e, p4d,"),
        ("p5.24xlarge", "The known p5 types are p5.48xlarge, p5.4xlarge."),
        ("P6B200.48xlarge", "Did you mean p6-b200.48xlarge?"),
    ],
)
def test_an_unknown_type_gets_no_wild_guess(given, advice):
    [problem, *_] = checked("b200", f"hardware.instanceType={given}").problems

    assert problem.remedy.startswith(advice)
