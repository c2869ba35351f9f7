"""Several graphs in one update: their names, their outcomes, their GPU time and their kept workers."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from dynorig.automation.updates import UpdateError
from dynorig.config.load import load_plan
from dynorig.lifecycle.down import down
from dynorig.lifecycle.interrupts import Interrupts
from dynorig.lifecycle.rounds import RunRequest, fit_together, graphs_of, workers_key
from dynorig.lifecycle.runner import running
from dynorig.lifecycle.teardown import INTERRUPTED
from dynorig.offline.mocks import manifests
from dynorig.program.stack import deploy_graphs
from dynorig_perf.errors import RunError
from dynorig_perf.events import Event, EventKind, parse
from tests.infra.graphs.conftest import FILES
from tests.infra.lifecycle.test_runner import IDLE, UNFINISHED

SHARED = "cluster={kind: existing, namespace: ours}"
NEW_FRONTEND, NEW_WORKERS = "serving.frontend.env.MARK=new", "serving.engineConfig.max_batch_size=8"
POINT = {
    "concurrency": 4,
    "valid": True,
    "outputTokensPerSecond": 1000,
    "requests": {"planned": 4, "complete": 4, "tooLong": 0, "failed": 0, "cutShort": 0},
}


def request(*sets, out=None, **fields):
    return RunRequest(load_plan("b200", sets=["serving.name=g", "serving.workers=2", *sets]), out, **fields)


def measure(world, *rounds, interrupts=None, keep=False, **options):
    """Each round is a list of each graph's settings."""
    found = []
    with running(world.stack, interrupts or Interrupts(), keep=keep) as runner:
        for number, graphs in enumerate(rounds, start=1):
            requests = [request(*sets, out=world.folder / f"{number}.{at}") for at, sets in enumerate(graphs, start=1)]
            found.append(runner.measure(requests, last=number == len(rounds), **options))
    return found


def objects_of(requests):
    options = {"token": None, "pull_credentials": None, "worker_values": None, "root": Path()}
    graphs = graphs_of(requests, Path())
    return manifests(lambda: deploy_graphs(graphs, released_by_caller=True, cluster_stays=True, **options), "b200", {})


def names(objects, kind):
    return sorted(each["metadata"]["name"] for each in objects if each["kind"] == kind)


@pytest.mark.slow
def test_a_round_shares_equal_preparations_and_no_two_objects_have_one_name():
    variants = [[], [NEW_WORKERS], ["serving.revision=v2", "benchmark.workload.requests=500"]]

    objects = objects_of([request("cluster={kind: existing}", *sets) for sets in variants])

    keys = [(each["kind"], each["metadata"]["name"]) for each in objects]
    assert len(set(keys)) == len(keys)
    assert names(objects, "DynamoGraphDeployment") == ["g-1", "g-2", "g-3"]
    assert names(objects, "Job") == [
        *("g-1-benchmark", "g-2-benchmark", "g-3-benchmark"),
        *("g-3-image-check", "g-3-model-download", "g-3-workload-staging"),
        *("image-check", "model-download", "workload-staging"),
    ]
    [guard] = [each for each in objects if (each["kind"], each["metadata"]["name"]) == ("Role", "guard")]
    assert [rule["resourceNames"] for rule in guard["rules"] if "delete" in rule["verbs"]] == [
        ["g-1"],
        ["g-2"],
        ["g-3"],
    ]


@pytest.mark.slow
def test_each_copy_of_a_manifest_has_its_own_config_maps(tmp_path):
    recipe = tmp_path / "mine.yaml"
    recipe.write_text(
        f"hardware: {{instanceType: p6-b200.48xlarge}}\nserving: {{manifest: {FILES / 'alpha.yaml'}, name: g}}\n"
        "benchmark: {concurrency: 2, workload: {kind: fixed, inputTokens: 8, outputTokens: 8, requests: 4}}"
    )
    plan = load_plan(str(recipe), sets=[SHARED])

    objects = objects_of([RunRequest(plan)] * 2)

    assert names(objects, "DynamoGraphDeployment") == ["g-1", "g-2"]
    own = [name[:3] for name in names(objects, "ConfigMap") if not name.endswith("-code")]
    assert own == ["g-1"] * len(plan.deployment.config_maps) + ["g-2"] * len(plan.deployment.config_maps) != []


@pytest.mark.parametrize("count", [2, 10])
def test_the_names_of_a_round_have_one_length_and_fit_even_after_the_longest_name(count):
    found = {}
    for last in "ab":
        requests = [request(SHARED, "serving.workers=1", f"serving.name={'n' * 45}{last}")] * count
        found[last] = {graph.name for graph in graphs_of(requests, Path())}

    assert len(found["a"] | found["b"]) == 2 * count
    assert {len(f"{name}-workload-staging") for name in found["a"] | found["b"]} == {63}


@pytest.mark.parametrize(
    ("change", "kept"),
    [
        (NEW_FRONTEND, True),
        ("serving.frontend.replicas=2", True),
        ("benchmark.concurrency=7", True),
        ("serving.router=random", True),
        (NEW_WORKERS, False),
        ("serving.kvEvents=true", False),
        ("serving.memoryGi=200", False),
        ("serving.sharedMemoryGi=16", False),
        ("serving.workers=1", False),
        ("serving.revision=v2", False),
        ("download.refresh=1", False),
    ],
)
def test_workers_can_be_kept_only_if_just_the_frontend_or_the_benchmark_differs(change, kept):
    assert (workers_key(request().plan) == workers_key(request(change).plan)) is kept


def test_an_event_keeps_its_graph_and_a_message_of_several_lines():
    event = Event(EventKind.FAILED, "It crashed.", {"message": f"It crashed.\n{IDLE}"}, position=3)

    assert parse(str(event)) == event


def test_a_crashed_graph_goes_at_once_and_the_others_only_when_all_are_idle(world):
    def up(emit):
        world.job_result = {"valid": True}
        if world.graph.position == 1:
            world.job_result = UNFINISHED
            raise RunError("The worker crashed.")
        assert world.stopped.wait(10)
        assert list(world.workers) == ["g-2", "g-3"]
        if world.graph.position == 3:
            world.stopped.clear()
        emit(IDLE)
        assert world.stopped.wait(10)

    world.on_up = up

    [outcomes] = measure(world, [[], [], []])

    assert world.calls[-5:] == ["up", "end workers but g-2, g-3", "release", "up ended", "destroy"]
    assert [str(each.failure) for each in outcomes] == ["The worker crashed.", "None", "None"]
    assert [world.saved(each.folder)["problems"] for each in outcomes] == [["The worker crashed."], [], []]


def test_a_graph_that_is_refused_before_it_starts_is_left_out_and_the_rest_is_deployed(world):
    def up(emit):
        if len(world.graphs) == 3:
            raise UpdateError("No such image.", {2: "No such image."})

    world.on_up = up

    [outcomes] = measure(world, [[], [], [], ["serving.workers=9"]])

    assert [graph.name for graph in world.graphs] == ["g-1", "g-3"]
    assert [bool(each.folder) for each in outcomes] == [True, False, True, False]
    assert (str(outcomes[1].failure), str(outcomes[3].failure)[:15]) == ("No such image.", "serving.workers")


def test_a_failure_of_what_the_graphs_share_is_everyones(world):
    def up(emit):
        raise UpdateError("No cluster.", {0: "No cluster."})

    world.on_up, world.job_result = up, UNFINISHED

    [outcomes] = measure(world, [[], []])

    assert ([str(each.failure) for each in outcomes], world.calls.count("up")) == (["No cluster."] * 2, 1)


def test_the_results_of_a_round_share_its_gpu_time_and_cost_by_their_gpus(world):
    world.gpus_since = datetime(2026, 12, 1, 12, tzinfo=UTC)
    world.release = lambda progress: world.gpus_since + timedelta(hours=1)
    world.job_result = {"valid": True, "points": [POINT], "provenance": {"hourlyCostUsd": 144}}

    [outcomes] = measure(world, [[], ["serving.workers=6"]])

    results = [world.saved(each.folder) for each in outcomes]
    assert [each.pool_seconds for each in outcomes] == [3600, 3600]
    assert [each["timeline"]["gpuHeldSeconds"] for each in results] == [900, 2700]
    assert [each["provenance"]["costUsd"] for each in results] == [36, 108]
    assert [each["points"][0]["usdPerMillionOutputTokens"] for each in results] == pytest.approx([10, 30])


def test_the_least_time_limit_stops_the_round_but_spoils_no_finished_result(world):
    def up(emit):
        emit(Event(EventKind.WAITING, "The workers are starting."))
        if world.graph.position == 1:
            return emit(IDLE)
        world.job_result = UNFINISHED
        assert world.stopped.wait(10)
        raise UpdateError("Interrupted.", {2: "Interrupted."})

    world.on_up = up
    requests = [request(out=world.folder / "a", limit_seconds=0.05), request(out=world.folder / "b", limit_seconds=99)]

    with running(world.stack, Interrupts()) as runner:
        finished, stopped = runner.measure(requests, last=False, keep_workers=True)
        assert not world.workers

    assert (finished.failure, finished.ran_out_of_time, stopped.ran_out_of_time) == (None, False, True)
    assert "time limit" in world.saved(stopped.folder)["problems"][0]


def test_only_unchanged_workers_at_the_same_position_are_kept_and_the_others_go_first(world):
    rounds = [[], [], []], [[NEW_FRONTEND], [NEW_WORKERS]], [[NEW_FRONTEND]], [[]]

    found = measure(world, *rounds, keep_workers=True)

    assert [[each.kept_workers for each in one] for one in found] == [[False] * 3, [True, False], [True], [True]]
    steps = [call for call in world.calls if not call.startswith("up")]
    assert steps == [*["end workers but g-1"] * 3, "release", "destroy"]
    assert world.given.benchmark.rerun != request().plan.benchmark.rerun
    assert all(world.saved(each.folder)["timeline"]["gpusReleased"] for one in found for each in one)


def test_workers_that_were_replaced_meanwhile_are_not_called_kept(world):
    world.on_up = lambda emit: world.workers.update(g=len(world.calls))

    _, [second] = measure(world, [[]], [[]], keep_workers=True)

    assert "end workers but g" in world.calls
    assert not second.kept_workers


def test_without_keep_workers_an_equal_plan_is_a_new_deployment(world):
    _, second = measure(world, [[], []], [[], []])

    assert [each.kept_workers for each in second] == [False, False]
    assert world.calls[-7:] == ["up", "up ended", "end workers", "up", "up ended", "release", "destroy"]


def test_kept_workers_end_with_the_runner_and_the_time_between_rounds_is_held(world):
    with running(world.stack, Interrupts()) as runner:
        runner.measure([request(SHARED, out=world.folder / "a")], last=False, keep_workers=True)
        between = datetime.now(UTC)
        requests = [request(SHARED, out=world.folder / "b")]
        waited = datetime.now(UTC) - between
        [outcome] = runner.measure(requests, last=False, keep_workers=True)
        assert world.workers

    assert waited.total_seconds() - 0.001 <= outcome.pool_seconds < 60
    assert not world.workers


def test_a_round_whose_jobs_overflow_the_system_node_runs_in_halves(world):
    sizes = []
    world.on_up = lambda emit: sizes.append(len(world.graphs))

    [outcomes] = measure(world, [["serving.workers=1"]] * 8)

    assert (sizes, world.calls.count("release")) == ([4] * 8, 1)
    seconds = sum(world.saved(each.folder)["timeline"]["gpuHeldSeconds"] for each in outcomes)
    assert [each.pool_seconds for each in outcomes] == pytest.approx([seconds] * 8, abs=0.01)


def test_graphs_that_open_ports_on_one_node_do_not_fit_together():
    plan = request(SHARED).plan
    assert fit_together([plan, plan])

    plan.deployment.manifest["spec"]["components"][0]["podTemplate"]["spec"]["hostNetwork"] = True

    assert not fit_together([plan, plan])


def test_down_saves_every_result_of_a_round(world, tmp_path):
    world.job_result = UNFINISHED
    measure(world, [[], []], keep=True)
    world.benchmark_pods = [{"status": {"containerStatuses": [{"state": {"running": {}}}]}}]

    down("b200", world.progress, Interrupts(), out=tmp_path / "saved")

    assert [world.saved(tmp_path / "saved" / name)["problems"] for name in "12"] == [[INTERRUPTED]] * 2
    assert not world.workers
