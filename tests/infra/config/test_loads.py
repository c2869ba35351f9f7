"""Open-loop load and conversations, as `check` sees them."""

import json

import pytest

from dynorig.checks.review import review
from dynorig.sandbox.hub.workloads import trace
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


def test_a_trace_whose_schedule_outlasts_the_deadline_is_rejected(tmp_path):
    rows = [{"timestamp": hours * 3_600_000, "input_length": 5, "output_length": 5} for hours in (0, 10)]
    (tmp_path / "trace").write_text(json.dumps(rows))
    sets = [f"benchmark.workload.source={tmp_path}/trace", "benchmark.workload.schedule=timestamps"]

    assert "deadline" in [problem.key for problem in checked(*sets).findings.problems]
    faster = checked(*sets, "benchmark.workload.speedup=60")
    assert faster.ok
    assert "10.0 min: 600 s of arrivals on the trace's timestamps" in faster.findings.estimate.arithmetic


@pytest.mark.parametrize(
    ("file", "settings", "requests", "warning"),
    [
        ("repeated-prompts.json", "kind: sharegpt", 40, "38 of 40 prompts repeat"),
        ("content-parts.jsonl", "kind: sharegpt", 4, ""),
        ("blocks-of-16.jsonl", "kind: trace, blockTokens: 16", None, "`timestamp` is ignored"),
    ],
)
def test_files_that_were_once_misread(reference, file, settings, requests, warning):
    path = reference(f"data/cases/{file}")

    found = checked(f"benchmark.workload={{{settings}, source: '{path}'}}", "benchmark.concurrency=1")

    assert found.ok
    assert found.findings.workload.requests == (requests or len(path.read_text().splitlines()))
    assert [warning in problem.message for problem in found.findings.problems] == [True] * bool(warning)


def test_the_sandbox_has_a_trace_with_timestamps(tmp_path):
    found = review("b200", sets=["benchmark.workload.schedule=timestamps"], sandbox=True, cwd=ROOT)
    workload = found.plan.benchmark.workload
    (tmp_path / "trace").write_bytes(trace(shape=workload.source.partition("?shape=")[2]))

    assert survey(workload, tmp_path / "trace", None).scheduled_seconds == 23.9
