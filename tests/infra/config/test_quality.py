from pathlib import Path

import pytest

from dynorig.checks.review import review
from dynorig.config.load import load_plan
from dynorig.config.sandbox_layer import HUB
from dynorig_perf.probes.features import PROBES

ROOT = Path(__file__).parents[3]


def found(*sets, cwd=ROOT):
    return {problem.key: problem for problem in review("b200", sets=sets, cwd=cwd).findings.problems}


@pytest.mark.parametrize("stack", ["b200", "gb200", "h200"])
def test_the_cloud_recipes_probe_all_that_they_promise_and_only_warn(stack):
    benchmark = load_plan(stack, cwd=ROOT).benchmark

    assert (benchmark.probes, benchmark.on_probe_failure, benchmark.accuracy) == (list(PROBES), "warn", None)
    assert benchmark.probe_image_url.startswith("https://")


def test_the_sandbox_names_no_public_address():
    benchmark = load_plan("b200", sets=["benchmark.accuracy.task=gsm8k"], sandbox=True, cwd=ROOT).benchmark

    assert benchmark.probe_image_url is None
    assert benchmark.accuracy.source.startswith(HUB)


@pytest.mark.parametrize(
    ("setting", "key", "words", "is_warning"),
    [
        ("benchmark.probes=[jsn]", "benchmark.probes", "Did you mean json?", False),
        ("serving.args=[--dyn-reasoning-parser, gemma4]", "benchmark.probes", "no --dyn-tool-call-parser", True),
        ("benchmark.accuracy.requests=1320", "benchmark.accuracy.requests", "GSM8K has 1,319", False),
        ("benchmark.accuracy.min=90", "benchmark.accuracy.min", "90", False),
        ("benchmark.accuracy={min: 0.9, requests: 20}", "benchmark.accuracy.min", "70% to 97%", True),
        ("benchmark.accuracy.outputTokens=262144", "benchmark.accuracy.outputTokens", "no room", False),
        ("benchmark.accuracy.source=absent.jsonl", "benchmark.accuracy.source", "neither a file", False),
        ("benchmark.accuracy.source=https://example.com/q", "benchmark.accuracy.source", "not read offline", True),
        ("benchmark={enabled: false, accuracy: {task: gsm8k}}", "benchmark.accuracy", "is not checked", True),
    ],
)
def test_a_mistake_is_found_offline(setting, key, words, is_warning):
    problem = found(setting)[key]

    assert words in str(problem)
    assert problem.warning == is_warning


def test_a_local_question_file_is_found_from_the_folder_and_read_whole(tmp_path):
    (tmp_path / "questions.jsonl").write_text('{"question": "Why?", "answer": 1}\n{"question": "How?"}\n')

    problem = found("benchmark.accuracy.source=questions.jsonl", cwd=tmp_path)["benchmark.accuracy.source"]

    assert "line 2: the row has no `answer`" in problem.message


def test_the_estimate_includes_the_questions():
    without, with_questions = (
        review("b200", sets=sets, cwd=ROOT).findings.estimate.gpu_minutes for sets in ([], ["benchmark.accuracy={}"])
    )

    rate_at_32 = 1096.75 * 8 * 32 / 192
    assert with_questions - without == pytest.approx(1319 * 300 / rate_at_32 / 60, abs=0.1)
