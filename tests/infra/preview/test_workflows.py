"""The GitHub workflows: linted, and their scripts run with `gh` and `dynorig` played by shell scripts."""

import json
import os
import re
import subprocess

import pytest
import yaml

from dynorig.tools.installers import actionlint_bin
from tests.e2e.harness import ROOT

MARKER = "<!-- dynorig-preview -->"
GH = """case "$*" in
  *--method\\ GET*) echo '[{"number": 7, "head": {"sha": "abc"}}, {"number": 8, "head": {"sha": "later"}}]' ;;
  *--paginate*) echo "$COMMENTS" ;;
  *) echo "$*"; cat ;;
esac"""


@pytest.fixture
def script(tmp_path):
    def run(name, *arguments, programs, **env):
        for program, body in programs.items():
            (tmp_path / program).write_text(f"#!/bin/bash\n{body}\n")
            (tmp_path / program).chmod(0o755)
        path = os.pathsep.join([str(tmp_path), str(actionlint_bin(print)), os.environ["PATH"]])
        command = ["bash", ROOT / ".github/scripts" / name, *arguments]
        return subprocess.run(command, cwd=tmp_path, env={"PATH": path, **env}, capture_output=True, text=True)

    return run


def test_the_workflows_pass_actionlint():
    workflows = sorted(ROOT.glob(".github/workflows/*.yml"))
    done = subprocess.run([actionlint_bin(print) / "actionlint", *workflows], capture_output=True, text=True)

    assert len(workflows) == 4
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_benchmark_always_tears_down():
    jobs = yaml.safe_load((ROOT / ".github/workflows/benchmark.yml").read_text())["jobs"]
    downs = [step for job in jobs.values() for step in job["steps"] if step.get("run", "").endswith("/down.sh")]

    assert [step["if"].startswith("always()") for step in [*downs, jobs["tear-down"]]] == [True] * 3


def test_a_refused_stack_fails_the_job_and_the_others_are_still_previewed(script, tmp_path):
    dynorig = 'if [[ $5 == b200 ]]; then echo "error: 9 GPUs" >&2; exit 2; fi; echo "### $5: no changes"'

    done = script(
        "preview.sh", "main", "out", programs={"dynorig": dynorig}, STACKS="b200, h200", GITHUB_STEP_SUMMARY="s"
    )

    assert done.returncode == 1
    assert "    error: 9 GPUs\n\n### h200: no changes" in (tmp_path / "s").read_text()


@pytest.mark.parametrize(
    ("export", "tears_down"),
    [
        ("""echo '{"deployment": {}}'""", False),
        ("""echo '{"deployment": {"resources": [1]}}'""", True),
        ("exit 1", True),
    ],
)
def test_the_teardown_is_skipped_only_when_the_state_is_known_to_be_empty(script, export, tears_down):
    done = script("down.sh", programs={"pulumi": export, "dynorig": 'echo "$*"'}, STACK="b200")

    assert (done.returncode, done.stdout == "down -- b200\n") == (0, tears_down)


def test_a_pull_requests_code_gets_no_token_that_can_write():
    workflow = (ROOT / ".github/workflows/preview.yml").read_text()

    assert set(re.findall(r"secrets\.(\w+)", workflow)) == {"PULUMI_CONFIG_PASSPHRASE", "HF_TOKEN"}


def test_overrides_reach_dynorig_as_text(script):
    sets = "benchmark.concurrency=[64, 192]; serving.name=$(id);"

    done = script("dynorig.sh", "run", programs={"dynorig": 'printf "%s\\n" "$@"'}, STACK="b200", SETS=sets)

    assert done.stdout.splitlines() == [
        *("run", "--set=benchmark.concurrency=[64, 192]", "--set=serving.name=$(id)", "--", "b200")
    ]


@pytest.mark.parametrize(
    ("author", "request_"),
    [("github-actions[bot]", "PATCH repos/o/r/issues/comments/5"), ("someone", "POST repos/o/r/issues/7/comments")],
)
def test_the_preview_goes_into_one_comment_of_the_workflows_own(script, tmp_path, author, request_):
    (tmp_path / "offline.md").write_text("### `b200`: $(no changes)\n")
    comments = json.dumps([{"id": 5, "user": {"login": author}, "body": f"{MARKER}\nold"}])
    event = {"GITHUB_REPOSITORY": "o/r", "HEAD_SHA": "abc", "HEAD_OWNER": "f", "HEAD_BRANCH": "b", "RUN_URL": "u"}

    done = script("comment.sh", ".", programs={"gh": GH}, COMMENTS=comments, **event)

    assert done.stdout.startswith(f"api --silent --method {request_} -F body=@-\n{MARKER}\n"), done.stderr
    assert done.stdout.count(MARKER) == 1
    assert "### `b200`: $(no changes)" in done.stdout
