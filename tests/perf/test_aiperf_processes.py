import pytest

from dynorig.config.load import load_plan
from dynorig_perf.job.inputs import StagedWorkload
from dynorig_perf.runner.aiperf_command import point_command
from dynorig_perf.specs import most_processes
from tests.perf.test_job_benchmark import job_input

TRACE = StagedWorkload(path="trace.jsonl", sha256="ab", rows=3541, input_tokens=3541 * 64_000)


def heaviest_point(recipe, *sets):
    spec = load_plan(recipe, sets=sets).benchmark
    command = point_command(
        job_input().model_copy(update={"benchmark": spec, "workload": TRACE}), max(spec.listed_loads)
    )
    processes = int(command.arguments[command.arguments.index("--workers-max") + 1])
    assert processes == most_processes(spec)
    return spec, command, processes


@pytest.mark.parametrize(
    ("recipe", "sets", "expected"),
    [
        ("b200", [], 192),
        ("gb200", [], 192),
        ("h200", [], 32),
        ("b200", ["benchmark.concurrency=[64, 512]", "benchmark.processes=300"], 300),
        ("b200", ["benchmark.requestRate=4"], 8),
    ],
)
def test_the_gemma_recipes_keep_the_published_number_of_processes_unless_it_is_set(recipe, sets, expected):
    assert heaviest_point(recipe, *sets)[2] == expected


def test_2048_users_share_the_processes_and_fit_the_jobs_memory():
    spec, command, processes = heaviest_point("b200", "benchmark.concurrency=2048")

    assert (processes, command.arguments[command.arguments.index("--concurrency") + 1]) == (192, "2048")
    assert command.memory_bytes < spec.memory_limit_gi * 2**30 / 2
