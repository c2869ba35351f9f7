"""Open-loop load and conversations, as `check` sees them."""

import json

import pytest

from dynorig.checks.findings import result_warnings
from dynorig.checks.review import review
from dynorig.config.sandbox_workloads import trace
from dynorig.program.provenance import run_context
from dynorig_perf.workloads import survey
from tests.e2e.harness import ROOT

FIXED = "benchmark.workload={kind: fixed, inputTokens: 1000, outputTokens: 100, requests: 1200}"


def checked(*sets, stack="b200"):
    return review(stack, sets=sets, cwd=ROOT)


def test_a_load_replaces_the_kind_of_load_that_was_set_before_it():
    rate = checked("benchmark.requestRate=2")
    back = checked("benchmark.requestRate=2", "benchmark={requestRate: null, concurrency: 64}")

    assert (rate.ok, rate.plan.benchmark.pace, rate.plan.benchmark.listed_loads) == (True, "requestRate", [2])
    assert (back.plan.benchmark.pace, back.plan.benchmark.listed_loads) == ("concurrency", [64])


def test_a_rate_lasts_as_long_as_its_arrivals_unless_the_server_is_slower():
    lines = checked(FIXED, "benchmark.requestRate=[2, 1000]").findings.estimate.arithmetic

    assert "10.0 min: 1,200 requests at 2 req/s" in lines
    assert any("120,000 output tokens /" in line and line.endswith("at 1000 req/s") for line in lines)


def test_the_estimate_counts_the_prompt_tokens_that_no_cache_can_skip(tmp_path):
    def replay(workload):
        lines = checked(f"benchmark.workload={{{workload}}}").findings.estimate.arithmetic
        return next(line for line in lines if line.endswith("at concurrency 192"))

    long = "kind: fixed, inputTokens: 200000, outputTokens: 20, requests: 2000"
    rows = [
        {"input_length": 5120, "output_length": 1, "hash_ids": [0, *range(at * 9 + 1, at * 9 + 10)]}
        for at in range(200)
    ]
    (tmp_path / "trace").write_text(json.dumps(rows))

    # 400 million tokens at 2 x 31.3 billion operations each take 5.8 minutes at the peak of 8 GPUs, before attention.
    assert 12 < float(replay(long).split()[0]) < 60
    assert "400,000,000 input tokens" in replay(long)
    assert "200,100,000 input tokens" in replay(f"{long}, sharedPrefixTokens: 100000")
    assert f"{512 + 200 * 4608:,} input tokens" in replay(f"kind: trace, source: {tmp_path}/trace")


@pytest.mark.parametrize("load", ["concurrency=[2, 5]", "search={min: 1, max: 5}"])
def test_a_concurrency_beyond_the_number_of_conversations_is_refused(tmp_path, load):
    rows = [{"session_id": at % 4, "input_length": 5, "output_length": 5} for at in range(40)]
    (tmp_path / "trace").write_text(json.dumps(rows))
    sets = [f"benchmark.workload.source={tmp_path}/trace", "benchmark.slo.ttftMsP50=100"]

    (problem,) = checked(*sets, f"benchmark.{load}").findings.problems

    assert (problem.message, problem.warning) == ("is 5, but the workload can have only 4 requests in flight.", False)
    assert checked(*sets, f"benchmark.{load.replace('5', '4')}").ok


def test_a_result_records_the_warnings_that_bear_on_its_figures():
    idle = checked("serving.workers=4", "deadline=none").plan
    download = {"commits": {}, "startedAt": "2026-01-01T00:00:00Z", "finishedAt": "2026-01-01T00:00:01Z"}
    risky = checked(stack="dgx-spark").findings.problems

    assert ["all are billed" in warning for warning in run_context(idle, ROOT, download).provenance.warnings] == [True]
    assert (len(risky), result_warnings(risky)) == (1, [])


def test_a_trace_whose_schedule_outlasts_the_deadline_is_rejected(tmp_path):
    rows = [{"timestamp": hours * 3_600_000, "input_length": 5, "output_length": 5} for hours in (0, 10)]
    (tmp_path / "trace").write_text(json.dumps(rows))
    sets = [f"benchmark.workload.source={tmp_path}/trace", "benchmark.workload.schedule=timestamps"]

    assert "deadline" in [problem.key for problem in checked(*sets).findings.problems]
    faster = checked(*sets, "benchmark.workload.speedup=60")
    assert faster.ok
    assert "10.0 min: 600 s of arrivals on the trace's timestamps" in faster.findings.estimate.arithmetic


def reading_of(folder, rows, settings):
    (folder / "rows").write_text(json.dumps(rows))
    found = checked(f"benchmark.workload={{{settings}, source: '{folder}/rows'}}", "benchmark.concurrency=1")
    assert found.ok
    return found.findings.workload.requests, [problem.message for problem in found.findings.problems]


def test_repeated_prompts_are_all_sent_and_warned_of(tmp_path):
    prompts = ["Why is ice slippery?", "Why is rust red?"] * 6
    rows = [
        {"conversations": [{"from": "human", "value": prompt}, {"from": "gpt", "value": f"For {at} reasons."}]}
        for at, prompt in enumerate(prompts)
    ]

    requests, (warning,) = reading_of(tmp_path, rows, "kind: sharegpt")

    assert requests == 12
    assert "10 of 12 prompts repeat" in warning


def test_a_prompt_given_as_a_list_of_parts_counts_like_a_plain_one(tmp_path):
    prompts = ["Add 2 and 3.", *([{"type": "text", "text": f"Halve {number}."}] for number in (8, 10))]
    rows = [
        {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": "A small number."}]}
        for prompt in prompts
    ]

    assert reading_of(tmp_path, rows, "kind: sharegpt") == (3, [])


def test_a_trace_is_read_with_its_own_block_size_and_warns_of_its_unused_timestamps(tmp_path):
    rows = [
        {"timestamp": 250 * at, "input_length": 40, "output_length": 8, "hash_ids": [0, 10 + at, 20 + at]}
        for at in range(5)
    ]

    requests, (warning,) = reading_of(tmp_path, rows, "kind: trace, blockTokens: 16")

    assert requests == 5
    assert "`timestamp` is ignored" in warning


def test_the_sandbox_has_a_trace_with_timestamps(tmp_path):
    found = review("b200", sets=["benchmark.workload.schedule=timestamps"], sandbox=True, cwd=ROOT)
    workload = found.plan.benchmark.workload
    (tmp_path / "trace").write_bytes(trace(shape=workload.source.partition("?shape=")[2]))

    assert survey(workload, tmp_path / "trace", None).scheduled_seconds == 23.9
