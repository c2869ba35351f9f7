"""What `check` says that a checkpoint costs on its way to the workers."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from dynorig.checks.review import review
from dynorig.cli.main import app
from dynorig.offline.mocks import declare
from dynorig.program.stack import deploy

ROOT = Path(__file__).parents[3]
ONE_WORKER = [
    "serving.workers=1",
    "serving.gpusPerWorker=8",
    "serving.model=acme/big",
    "benchmark.workload.timeCapSeconds=180",
]
"""It takes 30 minutes without the weights."""
TERABYTE = [*ONE_WORKER, "models=[{repository: acme/big, weightsGb: 1000}]"]
COPY_MINUTES = 10.6


def checked(*sets, stack="h200"):
    return review(stack, sets=sets, cwd=ROOT)


def estimate_of(*sets):
    return json.loads(checked(*sets).as_json())["estimate"]


def problem(key, *sets):
    return next((each for each in checked(*sets).findings.problems if each.key == key), None)


def test_a_terabyte_costs_its_download_efs_and_the_wait_of_the_gpus():
    big, tiny = estimate_of(*TERABYTE), estimate_of(*ONE_WORKER, "models=[{repository: acme/big, weightsGb: 0.001}]")
    size = big["weights"]["bytes"] / 1e12  # With the recipe's draft model.

    assert 1 <= size < 1.002
    assert big["weights"] == {
        "bytes": size * 1e12,
        "downloadMinutes": pytest.approx(83.3 * size, abs=0.1),
        "readMinutes": COPY_MINUTES,
        "usd": pytest.approx((83.3 / 60 * 1.7128 + 60 + 30 + 30) * size, abs=0.02),
        "usdPerDay": pytest.approx(10 * size, abs=0.01),
        "unknownSizes": [],
    }
    assert big["gpuMinutes"] - tiny["gpuMinutes"] == pytest.approx(COPY_MINUTES, abs=0.11)
    assert big["usd"] - tiny["usd"] == pytest.approx(COPY_MINUTES / 60 * 63.296, abs=0.12)
    stored = (83.3 + big["gpuMinutes"]) / 1440 * 10
    assert big["totalUsd"] == pytest.approx(big["usd"] + big["weights"]["usd"] + stored, abs=0.02)
    assert f"About ${big['totalUsd']:,.0f} for a first run" in checked(*TERABYTE).as_text()


@pytest.mark.parametrize(
    ("sets", "reads", "pool_minutes"),
    [
        ([], 1, 10 + COPY_MINUTES),
        (["hardware.nodes=3", "serving.workers=3"], 3, 10 + COPY_MINUTES),
        (["hardware.localNvme=false", "serving.workers=2", "serving.gpusPerWorker=4"], 2, 10),
        (["parked=true"], 0, 0),
    ],
)
def test_each_node_pays_for_its_read_and_only_a_copy_is_made_once_for_the_pool(sets, reads, pool_minutes):
    estimate = checked(*TERABYTE, *sets).findings.estimate

    assert estimate.weights.usd == pytest.approx(92.4 + 30 * reads, abs=0.3)
    assert estimate.pool_minutes == pytest.approx(pool_minutes)


def test_an_unknown_size_is_named_and_never_counted_as_nothing():
    estimate, text = estimate_of(*ONE_WORKER), checked(*ONE_WORKER).as_text()

    assert estimate["weights"].pop("unknownSizes") == ["acme/big"]
    assert {estimate["totalUsd"], *estimate["weights"].values()} == {None}
    assert "The size of acme/big is not known offline" in text
    assert "GPUs held for over" in text


def test_a_cluster_of_ones_own_has_no_efs():
    estimate = estimate_of(*TERABYTE, "cluster.kind=existing", "hardware.hourlyUsd=60")

    assert (estimate["weights"], estimate["totalUsd"]) == (None, estimate["usd"])


def test_the_copy_counts_against_the_deadline_and_the_download_does_not():
    assert not problem("deadline", *TERABYTE, "deadline=35m").warning
    assert problem("deadline", *TERABYTE, "deadline=45m") is None


@pytest.mark.parametrize(
    ("key", "minutes", "is_warning"),
    [
        ("serving.startTimeoutMinutes", 10, False),
        ("serving.startTimeoutMinutes", 25, True),
        ("serving.startTimeoutMinutes", 26, None),
        ("download.timeoutMinutes", 80, True),
        ("download.timeoutMinutes", 90, None),
    ],
)
def test_a_timeout_must_leave_room_for_the_weights(key, minutes, is_warning):
    found = problem(key, *TERABYTE, f"{key}={minutes}")

    assert (found and found.warning) == is_warning


@pytest.mark.slow
@pytest.mark.parametrize(("sets", "seconds"), [([], 86_400), (["download.timeoutMinutes=30"], 1800)])
def test_the_job_keeps_the_timeout_unless_the_user_sets_it(sets, seconds):
    plan = checked(*sets).plan

    found = declare(lambda: deploy(plan, results=Path("results")), "h200", {"aws:region": "us-east-2"})

    [spec] = [each.inputs["spec"] for each in found if each.name == "download-job"]
    env = {each["name"]: each.get("value") for each in spec["template"]["spec"]["containers"][0]["env"]}
    assert spec["activeDeadlineSeconds"] == seconds
    assert json.loads(env["DYNORIG_INPUT"])["timeoutFollowsSize"] == (not sets)


@pytest.mark.slow
def test_a_search_pays_for_the_copy_once(monkeypatch):
    monkeypatch.chdir(ROOT)

    def totals(gb):
        sets = [*ONE_WORKER, f"models=[{{repository: acme/big, weightsGb: {gb}}}]", "deadline=9h"]
        vary = ["--vary", "serving.engineConfig.max_batch_size=[16,24,48]"]
        arguments = ["tune", "h200", "--dry-run", "--json", *vary, *(f"--set={each}" for each in sets)]
        return json.loads(CliRunner().invoke(app, arguments).stdout)

    big, small = totals(900), totals(300)

    assert big["measured"] == small["measured"] > 1
    assert big["gpuMinutes"] - small["gpuMinutes"] == pytest.approx(0.6 * COPY_MINUTES, abs=0.15)
