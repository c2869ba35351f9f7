import json
import re

import pytest
import typer
from typer.testing import CliRunner

from dynorig.checks.review import review
from dynorig.cli.check import check
from dynorig_perf.errors import InputError

app = typer.Typer()
app.command()(check)


@pytest.fixture
def run(monkeypatch, request):
    monkeypatch.chdir(request.config.rootpath)
    return lambda line: CliRunner().invoke(app, line.split(), env={"COLUMNS": "80"})


def test_several_stacks_are_compared_by_what_their_published_tokens_cost(run):
    outcome = run("b200 gb200 h200")

    lines = [" ".join(line.split()) for line in outcome.stdout.splitlines()]
    assert any(line.startswith("b200 8 B200 1,096.8 57.22 $113.93 $3.61 ") for line in lines), outcome.output
    assert any(line.startswith("gb200 8 GB200 1,037.4 49.98 $380.95 $12.75 ") for line in lines)
    assert "($84.66) ($2.83)" in lines
    assert any(line.startswith("h200 8 H200 153.0 63.02 $63.30 $14.36 ") for line in lines)
    assert "whole Capacity Block's, of 9 nodes" in " ".join(lines)


def test_json_lists_each_stacks_own_document_with_its_published_cost(run):
    documents = json.loads(run("b200 gb200 --json").stdout)

    assert documents[0] == json.loads(run("b200 --json").stdout) | {
        "stack": "b200",
        "published": documents[0]["published"],
    }
    costs = [
        [each["published"][f"{kind}PerMillionOutputTokens"] for kind in ("usd", "proRataUsd")] for each in documents
    ]
    assert costs == [[pytest.approx(3.61, abs=0.005), None], pytest.approx([12.75, 2.83], abs=0.005)]


def test_a_stack_that_fails_is_named_and_the_others_are_still_shown(run):
    outcome = run("b200 absent cpu --set benchmark.slo.userTokensPerSecondP50=60")

    text = " ".join(outcome.stdout.split())
    assert isinstance(outcome.exception, InputError)
    assert str(outcome.exception).startswith("absent")
    assert all(
        part in text for part in ("$3.61", "FAIL", "b200: the published result misses", "cpu: its recipe has no")
    )


def test_a_published_speed_is_not_priced_on_another_instance_type_without_a_note(run):
    text = " ".join(run("b200 h200 --set hardware.instanceType=p5en.48xlarge").stdout.split())
    assert "b200: it changes hardware.instanceType, so the published speed may not apply" in text
    assert "h200: it changes" not in text


def test_a_cheap_run_is_priced_in_cents():
    assert re.search(r"GPUs held for about \d+ min, \$0\.\d\d\n", review("l4").as_text())
