import json
import textwrap

import pytest

from dynorig.checks.review import review
from dynorig.config.load import load_plan


class Project:
    """A project folder, used as `dynorig check` uses it."""

    def __init__(self, root):
        self.root = root
        self.write("Pulumi.yaml", "name: dynorig\nruntime: python\nstackConfigDir: stacks\n")

    def write(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return path

    def stack(self, *lines, name="mine", recipe="b200"):
        keys = ["aws:region: us-east-2", f"dynorig:recipe: {recipe}", *lines]
        return self.write(f"stacks/Pulumi.{name}.yaml", "config:\n" + "".join(f"  {line}\n" for line in keys))

    def trace(self, *lengths, name="trace.jsonl"):
        return self.write(name, "".join(json.dumps({"input_length": n, "output_length": 100}) + "\n" for n in lengths))

    def plan(self, stack="mine", *sets, sandbox=False):
        return load_plan(stack, sets=sets, sandbox=sandbox, cwd=self.root)

    def review(self, stack="mine", *sets, sandbox=False):
        return review(stack, sets=sets, sandbox=sandbox, cwd=self.root)

    def errors(self, stack="mine", *sets, sandbox=False, warning=False):
        problems = self.review(stack, *sets, sandbox=sandbox).findings.problems
        return {p.key: f"{p.message} {p.remedy}" for p in problems if p.warning == warning}

    def warnings(self, stack, *sets):
        return self.errors(stack, *sets, warning=True)


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_REGION", raising=False)
    monkeypatch.delenv("AWS_DEFAULT_REGION", raising=False)
    return Project(tmp_path)
