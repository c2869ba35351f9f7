"""`dynorig tune` from its arguments to its files, on a fake stack whose results follow the deployed settings."""

import contextlib
import json
import re
import shutil
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from dynorig.cli.main import app
from dynorig.clusters.protocol import Price
from dynorig.config.load import load_plan
from dynorig.lifecycle.interrupts import Interrupts
from dynorig.lifecycle.stacks import find_stack
from dynorig.tune import predict
from dynorig.tune.trials import Prediction
from dynorig_components.deployment.telemetry import settings_of
from dynorig_components.kube.jobs import follow_job
from dynorig_perf.errors import InputError, RunError, explain
from dynorig_perf.job.pods import pod_change
from tests.infra.lifecycle.fakes import Lines, World
from tests.infra.tune.manifests import write_manifest_recipe
from tests.infra.tune.test_search import accuracy
from tests.upgrade.releases import RELEASED

BATCH = "serving.engineConfig.max_batch_size"
REAL_PREDICT = predict.predict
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
        world.job_result = {"valid": False, "problems": ["The run has not finished."]}
        world.before_result(plan)
        requests = plan.benchmark.workload.requests or 3541
        point = {
            "concurrency": plan.benchmark.listed_loads[0],
            "valid": True,
            "outputTokensPerSecond": plan.gpus * rate(plan),
            "outputTokensPerSecondPerGpu": rate(plan),
            "durationSeconds": requests / plan.gpus,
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


def tune(*arguments, columns=200):
    return CliRunner().invoke(app, ["tune", "b200", "--out", "out", *arguments], env={"COLUMNS": str(columns)})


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
    (crashed,) = [trial for trial in found["trials"] if trial["status"] != "measured"]
    assert (crashed["status"], crashed["round"]) == ("failed", 1)
    assert "out of memory" in crashed["reason"]
    assert found["best"]["overrides"] == {"serving.kvEvents": False, BATCH: 32}
    assert found["best"]["gainPercent"] == 33.33
    assert found["trials"][2]["predicted"]["calibratedTokensPerSecondPerGpu"] == pytest.approx(133.33, abs=0.01)
    assert (world.calls.count("release"), world.calls[-2:]) == (1, ["release", "destroy"])
    assert {plan.deadline.seconds // 60 for plan in world.plans} == {157}  # What $300 buy.
    best, confirmed = load_plan("out/best.yaml"), world.plans[-2]
    for section in ("hardware", "serving", "cluster", "storage", "download"):
        assert getattr(best, section) == getattr(confirmed, section)
    assert best.benchmark == confirmed.benchmark.model_copy(update={"rerun": ""})
    assert BATCH in best.published.changed
    sliced = world.plans[0]
    assert (sliced.gpus, sliced.benchmark.listed_loads, sliced.benchmark.workload.requests) == (2, [48], 1536 / 4)
    assert (confirmed.gpus, confirmed.benchmark.listed_loads, found["best"]["load"]) == (8, [192], {"concurrency": 192})
    assert confirmed.benchmark.workload == world.plan.benchmark.workload
    page = (world.folder / "out/report.html").read_text()
    assert "out of memory" in page
    assert f"<h1>{found['conclusion']}</h1>" in page
    assert '<li class="alarming"' not in page
    assert ("(confirmation)" in page, "(screening)" in page) == (True, False)


def test_the_report_gives_the_change_from_the_baseline_and_only_the_settings_that_differ(world):
    with_results(world, lambda plan: {"provenance": {"config": plan.model_dump(mode="json", include={"benchmark"})}})

    tune("--vary", "serving.kvEvents=[true]")

    page = (world.folder / "out/report.html").read_text()
    assert re.search(r"Change from \d+\. baseline", page)
    assert "<td>benchmark.rerun" not in re.sub(r"<t[dh][^>]*>", "<td>", page)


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


def test_a_variant_that_is_rejected_for_a_credential_is_named_without_it(world):
    vary = "group=[{serving.args: [--api-key, madeUp777777]}, {serving.kvEvents: true}]"

    shown = tune("--vary", vary, "--dry-run").stdout + tune("--vary", vary).stdout

    assert 'Rejected, args=["--api-key", "[hidden]"]' in shown
    for text in (shown, str(record(world)), (world.folder / "out/report.html").read_text()):
        assert "madeUp777777" not in text


def test_the_budget_and_the_cost_follow_the_price_that_aws_gives(world):
    world.ask_price = lambda _: Price(150, "2026-12-01", "AWS's price")

    assert tune(*SPACE, "--budget", "400usd").exit_code == 0

    assert {plan.deadline.seconds // 60 for plan in world.plans} == {160}
    assert record(world)["costUsd"] == pytest.approx(record(world)["gpuHeldSeconds"] / 3600 * 150, abs=0.01)


def statuses(world):
    """Of the variants' screenings."""
    return [each["status"] for each in record(world)["trials"] if each["overrides"] and each["stage"] == "screening"]


def interrupt_at(world, deployment):
    def interrupt(plan):
        if len(world.plans) == deployment:
            raise KeyboardInterrupt

    world.before_result = interrupt


def test_a_search_interrupted_in_a_round_keeps_what_had_finished_turns_the_gpus_off_and_resumes(world):
    interrupt_at(world, 3)

    assert tune(*SPACE).exit_code == 130
    assert world.calls[-2:] == ["release", "destroy"]
    assert [trial["status"] for trial in record(world)["trials"]] == [*["measured"] * 2, *["interrupted"] * 2]
    assert not (world.folder / "out/best.yaml").exists()
    world.plans.clear()
    world.before_result = lambda plan: None

    assert tune(*SPACE).exit_code == 0
    assert [round(rate(plan)) for plan in world.plans if rate(plan) > 170 or plan.gpus == 8] == [173, 100]
    assert {trial["pool"] for trial in record(world)["trials"][4:] if trial["stage"]} == {2}
    assert record(world)["best"]["gainPercent"] == 73.33
    world.plans.clear()

    assert tune(*SPACE).exit_code == 0
    assert world.plans == []
    assert "cannot be resumed" in str(tune(*SPACE, "--set", "serving.workers=4").exception)


def test_no_trial_can_take_over_the_points_of_another_though_that_was_interrupted(world):
    interrupt_at(world, 3)
    tune(*SPACE)
    tune(*SPACE)

    marks = [plan.benchmark.rerun for plan in world.plans]
    assert len(set(marks)) == len(marks) > 3
    assert "rerun" not in (world.folder / "out/best.yaml").read_text()


def test_a_search_killed_in_a_round_counts_its_cost_and_takes_up_the_results_that_had_arrived(world):
    def copy_the_files(plan):
        if len(world.plans) == 3:
            shutil.copytree(world.folder / "out", world.folder / "killed")

    world.before_result = copy_the_files
    tune(*SPACE)
    shutil.rmtree(world.folder / "out")
    (world.folder / "killed").rename(world.folder / "out")
    assert [trial["status"] for trial in record(world)["trials"]] == ["interrupted"] * 4
    assert record(world)["gpuHeldSeconds"] == pytest.approx(21.3 * 60, abs=1)

    assert tune(*SPACE).exit_code == 0

    assert [trial["status"] for trial in record(world)["trials"][:4]] == [*["measured"] * 2, *["interrupted"] * 2]
    assert record(world)["best"]["gainPercent"] == 73.33


def test_the_budget_counts_the_time_that_down_recorded_for_a_killed_round(world):
    interrupt_at(world, 3)
    tune(*SPACE)
    before, trial = record(world)["gpuHeldSeconds"], record(world)["trials"][2]
    path = world.folder / "out" / trial["folder"] / "result.json"
    saved = json.loads(path.read_text())
    saved["timeline"]["gpuHeldSeconds"] = trial["gpuHeldSeconds"] + 7200
    path.write_text(json.dumps(saved))
    world.plans.clear()

    tune(*SPACE, "--budget", "2h")

    assert (world.plans, record(world)["gpuHeldSeconds"]) == ([], pytest.approx(before + 7200, abs=1))


def test_the_table_of_trials_splits_no_word_at_80_columns(world):
    narrow, wide = (tune("--budget", "300usd", columns=columns).stdout for columns in (80, 200))

    assert ("Minutes" in narrow, "Minutes" in wide) == (False, True)
    for word in ("max_batch_size=48", "gpusPerWorker=2", "confirmation"):
        assert narrow.count(word) == wide.count(word) > 0


def test_a_slices_speed_is_quoted_nowhere(world, monkeypatch):
    monkeypatch.setitem(globals(), "rate", lambda plan: 777 * (0.9 if plan.serving.kv_events else 1))

    done = tune("--vary", "serving.kvEvents=[true]")

    page = (world.folder / "out/report.html").read_text()
    assert "<h1>The baseline is still the best." in page
    for text in (done.stdout, page):
        assert ("-10.0%" in text, "777" in text, "699" in text) == (True, False, False)


@pytest.mark.parametrize("followers", [1, 2])
def test_variants_of_the_frontend_run_on_kept_workers_and_the_confirmation_does_not(world, followers):
    vary = ["--vary", f"serving.frontend.env.LEVEL={list('abcde'[: 3 + followers])}"]
    vary += ["--vary", "serving.kvEvents=[true]"]

    shown = tune(*vary, "--dry-run").stdout.splitlines()
    tune(*vary)

    minutes = [line.split()[-2] for line in shown if line.startswith("Round") and "$" in line]
    assert minutes[:2] == ["21.3", "6.30"]
    trials = record(world)["trials"]
    assert [each["round"] for each in trials if each["keptWorkers"]] == [2] * followers
    assert [each["share"] for each in trials if each["stage"] == "confirmation"] == [1, 1]


def test_a_round_holds_only_as_many_slices_as_the_nodes_have_room_for(world, monkeypatch):
    monkeypatch.setattr("dynorig.clusters.eks.sizing.holds", lambda plans: len(plans) <= 2)

    assert json.loads(tune("--dry-run", "--json", "--budget", "300usd").stdout)["measured"] == 3


def test_where_no_two_slices_have_room_the_variants_are_screened_at_full_size(world, monkeypatch):
    monkeypatch.setattr("dynorig.clusters.eks.sizing.holds", lambda _: False)

    tune("--vary", "serving.kvEvents=[true]")

    assert {plan.gpus for plan in world.plans} == {8}
    assert "cluster.systemInstanceType" in str(record(world)["notes"])


def test_a_variant_with_shorter_answers_is_rejected_and_never_deployed(world):
    workload = "benchmark.workload={kind: fixed, source: null, requests: 400, inputTokens: 64, outputTokens: 64}"
    vary = "group=[{benchmark.workload.outputTokens: 8}, {serving.kvEvents: true}]"

    done = tune("--set", workload, "--vary", vary)

    assert {plan.benchmark.workload.output_tokens for plan in world.plans} == {64}, done.exception
    rejected = record(world)["trials"][-1]
    assert (rejected["status"], "outputTokens is 8 against 64" in rejected["reason"]) == ("rejected", True)


@pytest.mark.parametrize(
    ("loads", "tried"),
    [("benchmark.concurrency=[96,192]", [192, 96]), ("benchmark.concurrency=96", [96])],
)
def test_the_baseline_is_confirmed_at_the_winners_load_if_that_is_one_of_its_own(world, loads, tried):
    tune("--set", loads, "--vary", "group=[{benchmark.concurrency: 192, serving.kvEvents: true}]")

    confirmed = [each for each in record(world)["trials"] if each["stage"] == "confirmation"]
    assert [each["load"]["concurrency"] for each in confirmed if not each["overrides"]] == tried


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
        (["--json"], "--json needs --dry-run"),
        (["--budget", "300"], "such as 300usd"),
        (["--vary", "benchmark.workload.timeCapSeconds=[60]"], "the time cap is 60 s against none"),
        (["--vary", "serving.kvEvents=false"], "no variant other than the baseline"),
        (
            ["--vary", "benchmark.workload.requests=[2000]", "--set", "benchmark.workload.requests=3541"],
            "2,000 requests against 3,541",
        ),
    ],
)
def test_a_search_that_cannot_reach_an_answer_is_rejected_before_any_gpu(world, arguments, said):
    error = tune(*arguments).exception

    assert isinstance(error, InputError)
    assert said in str(error)
    assert world.calls == []


@pytest.mark.parametrize("limits", [["--budget=50usd"], ["--set=deadline=1h"], ["--budget=50usd", "--set=deadline=1h"]])
def test_a_search_that_does_not_fit_names_the_options_with_which_it_does(world, limits):
    flags = re.search(r"Pass (.*) or more", str(tune(*SPACE, "--dry-run", *limits).exception))[1].split()

    assert json.loads(tune(*SPACE, "--dry-run", "--json", *limits, *flags).stdout)["measured"] >= 1


@pytest.mark.parametrize("stack", ["l4", "rtx5090", "dgx-spark"])
def test_a_bundled_stack_on_one_gpu_can_be_tuned_within_its_own_deadline(world, monkeypatch, stack):
    monkeypatch.setattr(predict, "predict", lambda plans, _: [None] * len(plans))
    vary = "serving.engineConfig.max-num-seqs=[8]"

    done = CliRunner().invoke(app, ["tune", stack, "--vary", vary, "--dry-run", "--json"])

    assert json.loads(done.stdout)["measured"] == 1, done.exception


@pytest.mark.parametrize(
    ("arguments", "limit"), [([], "deadline"), (["--budget", "12h"], None), (["--set", "deadline=none"], None)]
)
def test_a_search_on_an_existing_cluster_has_a_limit_unless_the_user_lifts_it(world, arguments, limit):
    vary = f"{BATCH}={list(range(25, 65))}"

    done = tune("--dry-run", "--json", "--vary", vary, "--set", "cluster.kind=existing", *arguments)

    assert json.loads(done.stdout)["limit"] == limit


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

    assert "At concurrency 192, the sample is too small to judge TTFT P99 ms" in done.stdout, done.exception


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


@pytest.mark.parametrize(("values", "winner"), [("[16]", 24), ("[28]", 24), ("[48]", 48)])
def test_a_confirmed_winner_stays_in_the_running_of_a_search_with_other_variants(world, values, winner):
    tune("--vary", "serving.kvEvents=[true]")

    assert tune("--vary", f"{BATCH}={values}").exit_code == 0

    best = load_plan("out/best.yaml").serving
    assert (best.kv_events, best.engine_config["max_batch_size"]) == (winner == 24, winner)


def test_an_interrupted_second_search_leaves_the_first_ones_recipe(world):
    def interrupt(plan):
        raise KeyboardInterrupt

    tune("--vary", "serving.kvEvents=[true]")
    world.before_result = interrupt

    assert tune("--vary", f"{BATCH}=[48]").exit_code == 130
    assert load_plan("out/best.yaml").serving.kv_events


def edit_record(world, edit):
    found = record(world)
    edit(found)
    (world.folder / "out/tune.json").write_text(json.dumps(found))


def resume_after_spending(world, usd):
    tune("--vary", f"{BATCH}=[16]", "--budget", "300usd")
    seconds = usd / record(world)["costUsd"] * record(world)["gpuHeldSeconds"]

    def spend(found):
        found["trials"] = [*found["trials"], {"overrides": {}, "stage": "screening", "status": "interrupted"}]
        found["trials"][-1]["gpuHeldSeconds"] = seconds - found["gpuHeldSeconds"]

    edit_record(world, spend)
    world.plans.clear()
    return tune("--vary", f"{BATCH}=[32]", "--budget", "300usd")


def test_a_resumed_search_gives_aws_only_what_is_left_of_the_budget_as_its_deadline(world):
    resume_after_spending(world, 180)

    assert {plan.deadline.seconds // 60 for plan in world.plans} == {63}  # What $120 buy.


def test_a_remainder_that_the_program_would_reject_as_a_deadline_fails_no_trial(world, monkeypatch):
    monkeypatch.setattr("dynorig.tune.costs._MARGIN", 0.1)  # The workers load much faster than `check` assumes.

    assert resume_after_spending(world, 255).exit_code == 0

    assert world.plans == []
    assert "The budget ended the search with 1 of 1 variants unmeasured" in record(world)["conclusion"]


def job_failure(pods, job):
    api = SimpleNamespace(list=lambda *_, **__: pods, get=lambda *_: job, log=lambda _: "")
    with pytest.raises(RunError) as failure:
        follow_job(api, "bench", "1")
    return str(failure.value)


def stopped_job():
    ended = {"exitCode": 1, "message": json.dumps({"error": explain(KeyboardInterrupt())})}
    return job_failure(
        [{"metadata": {"name": "p"}, "status": {"containerStatuses": [{"state": {"terminated": ended}}]}}], {}
    )


@pytest.mark.parametrize(
    "message",
    [
        lambda: f"The worker pod gemma-0 {pod_change({}, None)} during the benchmark. See its logs, and run again.",
        lambda: job_failure([], None),
        lambda: job_failure([], {"metadata": {"uid": "1"}, "status": {"conditions": [{"type": "Failed"}]}}),
        stopped_job,
    ],
)
def test_a_trial_whose_pod_was_removed_is_interrupted_and_runs_again(world, message):
    def remove_the_seconds_pod(plan):
        if len(world.plans) == 2:
            raise RunError(message())

    world.before_result = remove_the_seconds_pod

    tune("--vary", "serving.kvEvents=[true]")

    assert statuses(world) == ["interrupted", "measured"]
    assert record(world)["best"]["overrides"] == {"serving.kvEvents": True}


def test_a_variant_whose_pod_is_removed_twice_is_left_to_the_next_attempt(world):
    def remove(plan):
        if plan.serving.kv_events:
            raise RunError(job_failure([], None))

    world.before_result = remove
    tune("--vary", "serving.kvEvents=[true]")
    assert statuses(world) == ["interrupted"] * 2
    assert "A pod was removed during the screening of kvEvents=true" in record(world)["conclusion"]

    world.before_result = lambda plan: None
    tune("--vary", "serving.kvEvents=[true]")
    assert record(world)["best"]["overrides"] == {"serving.kvEvents": True}


def test_a_best_recipe_runs_as_a_stack_named_after_the_tuned_one_also_once_it_is_broken(world):
    tune("--vary", "serving.kvEvents=[true]")
    recipe = world.folder / "out/best.yaml"
    shutil.copy(recipe, world.folder / "mine.yaml")
    assert (load_plan("out/best.yaml").stack, load_plan("mine.yaml").stack) == ("b200-best", "mine")

    recipe.write_text(recipe.read_text() + "<<<<<<< HEAD\n")
    assert find_stack("out/best.yaml").name == "b200-best"


@pytest.mark.parametrize("typed", [str(RELEASED / "2441231/best.yaml"), "best"])
def test_down_and_status_find_the_stack_of_a_released_best_recipe(world, typed):
    assert find_stack(typed).name == "best"


@pytest.mark.parametrize(
    ("arguments", "measured", "limit", "label"),
    [
        (["--budget", "300usd"], 6, "budget", "Over budget"),
        (["--budget", "1000usd"], 8, "deadline", "Past the deadline"),
        (["--budget", "1000usd", "--set", "deadline=12h"], 11, None, None),
    ],
)
def test_a_dry_run_leads_with_how_many_variants_fit_and_which_limit_binds(world, arguments, measured, limit, label):
    lines = tune("--dry-run", *arguments).stdout.splitlines()
    totals = json.loads(tune("--dry-run", "--json", *arguments).stdout)

    assert lines[0].startswith(f"This search can measure {measured} of 11 variants")
    assert (f"The {limit} is the limit" in lines[0]) == bool(limit)
    left_out = [line for line in lines if line.startswith(("Over budget", "Past the deadline"))]
    assert [line.startswith(label) for line in left_out] == [True] * (11 - measured)
    assert any("+160%" in line for line in lines)
    assert list(totals) == ["variants", "measured", "gpuMinutes", "usd", "limit"]
    assert (totals["variants"], totals["measured"], totals["limit"]) == (11, measured, limit)
    assert totals["usd"] == pytest.approx(totals["gpuMinutes"] / 60 * 113.93, rel=0.01)


def test_a_dry_run_names_no_cost_for_a_search_that_would_not_start(world):
    totals = json.loads(tune("--dry-run", "--json", "--budget", "50usd").stdout)

    assert (totals["measured"], totals["gpuMinutes"], totals["limit"]) == (0, 0, "budget")
    assert tune("--dry-run", "--budget", "50usd").stdout.startswith("This search can measure 0 of 11 variants. ")


def test_a_search_only_measures_where_dynamo_cannot_be_installed(world, monkeypatch):
    def refuse(progress):
        raise RunError("There is no wheel for this machine.")

    monkeypatch.setattr(predict, "predict", REAL_PREDICT)
    monkeypatch.setattr(predict, "dynamo_environment", refuse)

    assert tune("--vary", "serving.kvEvents=[true]").exit_code == 0

    assert record(world)["best"]["overrides"] == {"serving.kvEvents": True}
    assert "There is no prediction for this stack, so every variant is measured." in record(world)["notes"]


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (lambda found: found.update(format=2, trials="new"), "Upgrade dynorig"),
        (lambda found: found["trials"][0]["measured"].update(outputTokensPerSecond=0), "trial 1 has a rate"),
        (lambda found: found["trials"][0]["measured"].update(outputTokensPerSecondPerGpu=-1), "trial 1 has a rate"),
        (lambda found: found["trials"][0].update(status="odd"), "damaged (trials.0.status"),
    ],
)
def test_a_record_that_cannot_be_resumed_gets_a_message_and_is_left_alone(world, edit, said):
    tune("--vary", f"{BATCH}=[16]")
    edit_record(world, edit)
    before = record(world)

    error = tune(*SPACE).exception

    assert isinstance(error, InputError)
    assert said in str(error)
    assert record(world) == before


def with_a_full_batch(world):
    def diagnosed(plan):
        advice = f"Try raising {settings_of(plan.deployment).groups[0].names.batch}."
        diagnosis = {"cause": "batchLimit", "evidence": "Requests waited.", "advice": advice}
        return {"points": [point | {"diagnosis": diagnosis} for point in world.job_result["points"]]}

    with_results(world, diagnosed)


@pytest.mark.parametrize(("vary", "is_said"), [("serving.kvEvents=[true]", True), (f"{BATCH}=[32]", False)])
def test_the_conclusion_names_the_setting_that_limits_the_baseline_if_no_variant_changes_it(world, vary, is_said):
    with_a_full_batch(world)

    assert tune("--vary", vary).exit_code == 0

    assert record(world)["conclusion"].endswith(f"no variant changes. Try raising `{BATCH}`.") == is_said


@pytest.mark.parametrize(("name", "is_said"), [("MAX_SEQS", False), ("BLOCK_SIZE", True)])
def test_a_manifest_is_tuned_through_a_placeholder(world, monkeypatch, name, is_said):
    monkeypatch.setitem(globals(), "rate", lambda plan: float(plan.serving.manifest_values[name]))
    with_a_full_batch(world)
    vary = f"serving.manifestValues.{name}=[16,32]"

    done = CliRunner().invoke(app, ["tune", write_manifest_recipe(world.folder), "--out", "out", "--vary", vary])

    assert done.exit_code == 0, done.exception
    assert load_plan("out/best.yaml").serving.manifest_values[name] == "32"
    assert ("no variant changes" in record(world)["conclusion"]) == is_said
