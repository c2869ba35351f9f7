"""`dynorig tune` from its arguments to its files, on a fake stack whose results follow the deployed settings."""

import contextlib
import json

import pytest
from typer.testing import CliRunner

from dynorig.cli.main import app
from dynorig.clusters.protocol import Price
from dynorig.config.load import load_plan
from dynorig.lifecycle.interrupts import Interrupts
from dynorig.tune import predict
from dynorig.tune.trials import Prediction
from dynorig_perf.errors import InputError, RunError
from tests.infra.lifecycle.fakes import Lines, World
from tests.infra.tune.test_search import accuracy

BATCH = "serving.engineConfig.max_batch_size"
SPACE = ["--vary", "serving.kvEvents=[false,true]", "--vary", f"{BATCH}=[24,32]"]


def rate(plan):
    return 100 * (1.3 if plan.serving.kv_events else 1) * plan.serving.engine_config["max_batch_size"] / 24


@pytest.fixture
def world(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    world = World(tmp_path, monkeypatch.setattr)
    world.plans, world.before_result = [], lambda plan: None

    def up(emit):
        world.plans.append(plan := world.given)
        world.out, world.job_result = world.invocation.out, {"valid": False, "problems": ["The run has not finished."]}
        world.before_result(plan)
        requests = plan.benchmark.workload.requests or 3541
        point = {
            "concurrency": 192,
            "valid": True,
            "outputTokensPerSecond": 8 * rate(plan),
            "outputTokensPerSecondPerGpu": rate(plan),
            "durationSeconds": requests / 10,
            "requests": {"planned": requests, "complete": requests, "tooLong": 0, "failed": 0, "cutShort": 0},
        }
        world.job_result = {"valid": True, "points": [point | {"repeat": n + 1} for n in range(plan.benchmark.repeats)]}

    def predictions(plans, progress):
        values = {"user_tokens_per_second_p50": 50, "ttft_ms_p50": 900, "concurrency": 192}
        return [Prediction(output_tokens_per_second_per_gpu=7 * rate(plan), **values) for plan in plans]

    world.on_up = up
    monkeypatch.setattr(predict, "predict", predictions)
    monkeypatch.setattr("dynorig.tune.screening._downloaded", lambda *_: False)
    monkeypatch.setattr("dynorig.cli.signals.attend", lambda _: (Lines(), Interrupts()))
    monkeypatch.setattr("dynorig.tune.tuner.open_for_deploying", lambda *_, **__: contextlib.nullcontext(world.stack))
    return world


def tune(*arguments):
    return CliRunner().invoke(app, ["tune", "b200", "--out", "out", *arguments], env={"COLUMNS": "200"})


def record(world):
    return json.loads((world.folder / "out/tune.json").read_text())


def test_a_search_survives_a_crash_keeps_one_pool_and_writes_a_recipe_that_resolves_to_the_winner(world):
    def crash_with_both(plan):
        if rate(plan) > 170:
            raise RunError("The worker ran out of memory.")

    world.before_result = crash_with_both

    done = tune(*SPACE, "--budget", "300usd")

    assert done.exit_code == 0, done.exception
    found = record(world)
    assert [trial["status"] for trial in found["trials"]] == ["measured", "failed", *["measured"] * 4]
    assert "out of memory" in found["trials"][1]["reason"]
    assert found["best"]["overrides"] == {"serving.kvEvents": False, BATCH: 32}
    assert found["best"]["gainPercent"] == 33.33
    assert found["trials"][2]["predicted"]["calibratedTokensPerSecondPerGpu"] == pytest.approx(133.33, abs=0.01)
    assert (world.calls.count("release"), world.calls[-2:]) == (1, ["release", "destroy"])
    assert {plan.deadline.seconds // 60 for plan in world.plans} == {157}  # What $300 buy.
    best, confirmed = load_plan("out/best.yaml"), world.plans[-2]
    for section in ("hardware", "serving", "benchmark", "cluster", "storage", "download"):
        assert getattr(best, section) == getattr(confirmed, section)
    assert world.plans[0].benchmark.workload.requests < 3541
    assert confirmed.benchmark.workload == world.plan.benchmark.workload
    page = (world.folder / "out/report.html").read_text()
    assert "out of memory" in page
    assert f"<h1>{found['conclusion']}</h1>" in page
    assert '<li class="alarming"' not in page
    assert ("(confirmation)" in page, "(screening)" in page) == (True, False)


def test_no_file_of_a_search_holds_a_secret_that_a_setting_or_a_failure_quotes(world, monkeypatch):
    def crash_with_both(plan):
        if rate(plan) > 170:
            raise RunError("The store refused plainwords.")

    monkeypatch.setenv("DYNORIG_SECRET_STORE", "plainwords")
    world.before_result = crash_with_both

    done = tune(*SPACE, "--set", "serving.env.STORE=plainwords", "--vary", "serving.env.OTHER=[plainwords]")

    assert done.exit_code == 0, done.exception
    assert "STORE: '[hidden]'" in (world.folder / "out/best.yaml").read_text()
    assert record(world)["best"]["overrides"]["serving.env.OTHER"] == "[hidden]"
    assert "The store refused [hidden]." in str(record(world)["trials"])
    files = [file for file in (world.folder / "out").rglob("*") if file.is_file()]
    assert [file.name for file in files if b"plainwords" in file.read_bytes()] == []


def test_the_budget_and_the_cost_follow_the_price_that_aws_gives(world):
    world.ask_price = lambda _: Price(150, "2026-12-01", "AWS's price")

    assert tune(*SPACE, "--budget", "400usd").exit_code == 0

    assert {plan.deadline.seconds // 60 for plan in world.plans} == {160}
    assert record(world)["costUsd"] == pytest.approx(record(world)["gpuHeldSeconds"] / 3600 * 150, abs=0.01)


def test_an_interrupted_search_turns_the_gpus_off_and_resumes_with_the_baseline_on_its_new_pool(world):
    def interrupt_the_second(plan):
        if len(world.plans) == 2:
            raise KeyboardInterrupt

    world.before_result = interrupt_the_second

    assert tune(*SPACE).exit_code == 130
    assert world.calls[-2:] == ["release", "destroy"]
    assert [trial["status"] for trial in record(world)["trials"]] == ["measured", "interrupted"]
    assert not (world.folder / "out/best.yaml").exists()

    assert tune(*SPACE).exit_code == 0
    assert [round(rate(plan)) for plan in world.plans] == [100, 173, 100, 173, 173, 100]
    assert [trial["pool"] for trial in record(world)["trials"] if trial["stage"]] == [1, 1, 2, 2, 2, 2]
    assert record(world)["gpuHeldSeconds"] == pytest.approx(6 * 300, abs=30)

    assert tune(*SPACE).exit_code == 0
    assert len(world.plans) == 6
    assert "cannot be resumed" in str(tune(*SPACE, "--set", "serving.workers=4").exception)


def test_a_dry_run_prints_the_order_the_minutes_and_the_dollars_and_starts_nothing(world):
    shown = tune(*SPACE, "--dry-run").stdout

    assert shown.index("baseline") < shown.index("kvEvents=true, max_batch_size=32") < shown.index("Confirm")
    assert "$" in next(line for line in shown.splitlines() if line.startswith("Total"))
    assert world.calls == list(world.folder.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--budget", "50usd"], "tune.budget: is too small"),
        (["--set", "deadline=1h"], "deadline: is too small"),
        (["--budget", "300"], "such as 300usd"),
        (["--vary", "serving.kvEvents=false"], "no variant other than the baseline"),
    ],
)
def test_a_search_that_cannot_reach_an_answer_is_rejected_before_any_gpu(world, arguments, said):
    error = tune(*arguments).exception

    assert isinstance(error, InputError)
    assert said in str(error)
    assert world.calls == []


def test_a_faster_variant_that_rejects_long_rows_does_not_win(world):
    up = world.on_up

    def rejecting(emit):
        up(emit)
        for point in world.job_result["points"] if world.given.serving.kv_events else ():
            planned = point["requests"]["planned"]
            point["requests"] |= {"complete": planned - planned // 3, "tooLong": planned // 3}

    world.on_up = rejecting

    tune(*SPACE, "--budget", "300usd")

    assert record(world)["best"]["overrides"] == {"serving.kvEvents": False, BATCH: 32}
    assert "cannot win, because it did other work than the baseline" in record(world)["conclusion"]


def test_the_table_of_trials_says_which_met_a_p99_limit_on_too_few_requests(world):
    up = world.on_up

    def with_a_tail(emit):
        up(emit)
        world.job_result["points"] = [each | {"ttftMsP99": 400, "sloMet": True} for each in world.job_result["points"]]
        world.job_result["provenance"] = {"config": world.given.model_dump(mode="json", include={"benchmark"})}

    world.on_up = with_a_tail
    settings = ["benchmark.slo.ttftMsP99=500", "benchmark.workload.requests=400"]

    done = tune(*SPACE, "--budget", "300usd", *(f"--set={each}" for each in settings))

    assert "1: At concurrency 192, the sample is too small to judge TTFT P99 ms" in done.stdout, done.exception


def with_results(world, change):
    """Merges what `change` returns for a trial's plan into its result."""
    up = world.on_up

    def changed(emit):
        up(emit)
        world.job_result |= change(world.given)

    world.on_up = changed


@pytest.mark.parametrize("status", ["failed", "not judged", None])
def test_a_faster_variant_that_loses_a_probe_does_not_win(world, status):
    def probes(plan):
        own = status if plan.serving.kv_events else "passed"
        return {"probes": [{"name": "tools", "status": own}] if own else []}

    with_results(world, probes)

    tune(*SPACE)

    assert record(world)["best"]["overrides"] == {"serving.kvEvents": False, BATCH: 32}
    assert "probes that the baseline passes: tools" in record(world)["trials"][1]["reason"]


def test_a_faster_variant_that_answers_wrongly_does_not_win(world):
    def graded(plan):
        correct = 12 if plan.serving.kv_events else 92
        return {"accuracy": accuracy(correct)}

    with_results(world, graded)

    tune("--vary", "serving.kvEvents=[true]")

    assert record(world)["best"]["overrides"] == {}
    assert "kvEvents=true lost accuracy: 12% against 92%" in record(world)["conclusion"]
