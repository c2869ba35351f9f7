import json
from pathlib import Path

import pytest

from tests.infra.config.conftest import Project

FILES = Path(__file__).with_name("files")
RECIPE = """\
hardware: {instanceType: p6-b200.48xlarge}
serving: {manifest: deploy.yaml}
benchmark:
  warmup: {requests: 0}
  workload: {kind: fixed, requests: 4, inputTokens: 64, outputTokens: 8}
"""


class Graph(Project):
    """A project with the recipe `team.yaml`, which runs an edited copy of a sample manifest."""

    def use(self, sample, *edits):
        text = (FILES / f"{sample}.yaml").read_text()
        for old, new in edits:
            assert old in text
            text = text.replace(old, new)
        self.write("deploy.yaml", text)
        self.write("team.yaml", RECIPE)
        return self

    def script(self, script):
        """Gives the worker of the v1beta1 sample this script, in place of its arguments."""
        text = (FILES / "beta.yaml").read_text()
        old = text[text.index("command: [python3") : text.index("              env:")]
        return self.use("beta", (old, f"command: [bash, -lc]\n              args: [{json.dumps(script)}]\n"))

    def checked(self, *sets):
        return json.loads(self.review("team.yaml", *sets).as_json())

    def said(self, *sets, warning=False):
        problems = self.review("team.yaml", *sets).findings.problems
        return "\n".join(str(problem) for problem in problems if problem.warning == warning)


@pytest.fixture
def graph(tmp_path):
    return Graph(tmp_path)
