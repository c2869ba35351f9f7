"""A bundled stack under the real Pulumi engine, with the mock plugins."""

import json
import os
import subprocess

from dynorig.automation.workspace import scratch_stack
from dynorig.config.invocation import INVOCATION_VARIABLE, ProgramInvocation
from dynorig.config.stack_file import read_stack
from dynorig.tools.installers import pulumi_bin
from tests.infra.aws.faults import Scenario, faulty_plugins
from tests.infra.aws.stacks import ROOT

POOL = "gpus-nodes"
STATE_WRITTEN_ONCE = {"PULUMI_SKIP_CHECKPOINTS": "true", "PULUMI_EXPERIMENTAL": "true"}
"""Writing an EKS stack's state around each step costs more than the steps. The tests in tests/e2e do write it."""


class Run:
    """One command's events."""

    def __init__(self, done, events):
        self.ok, self.text, self.stdout = done.returncode == 0, done.stdout + done.stderr, done.stdout
        self._steps = [
            (kind, step["op"], step["urn"].rpartition("::")[2], step["type"])
            for event in events
            for kind in ("resourcePreEvent", "resOutputsEvent")
            if (step := event.get(kind, {}).get("metadata")) and (step.get("new") or step["old"]).get("custom")
            if step["op"] not in ("same", "refresh", "replace") and not step["type"].startswith("pulumi:providers")
        ]

    @property
    def changed(self):
        return {(op, name) for _, op, name, _ in self._steps}

    def done_before(self, name):
        """Resources whose step had ended when that of `name` began."""
        return {
            each for kind, _, each, _ in self._steps[: self._at("resourcePreEvent", name)] if kind == "resOutputsEvent"
        }

    def begun_after(self, name):
        """Resources whose step began when that of `name` had ended."""
        return {
            each for kind, _, each, _ in self._steps[self._at("resOutputsEvent", name) :] if kind == "resourcePreEvent"
        }

    def _at(self, kind, name):
        return next(index for index, step in enumerate(self._steps) if (step[0], step[2]) == (kind, name))


class OfflineStack:
    def __init__(self, folder, name, *sets):
        self._sets = sets
        self._folder, self._plugins, self._name = folder, faulty_plugins(folder / "plugins"), name
        self._workspace = scratch_stack(folder, read_stack(name, ROOT), root=ROOT, path=[self._plugins]).workspace

    def pulumi(self, command, *sets, **scenario):
        Scenario(**scenario).save(self._plugins)
        log = self._folder / "events.jsonl"
        env = {
            **os.environ,
            **self._workspace.env_vars,
            INVOCATION_VARIABLE: ProgramInvocation(root=ROOT, sets=[*self._sets, *sets]).model_dump_json(),
            "PULUMI_DEBUG_COMMANDS": "true",
            **STATE_WRITTEN_ONCE,
        }
        cli = pulumi_bin(lambda _: None) / "pulumi"
        arguments = [cli, *command.split(), "-s", self._name, "--non-interactive", "--event-log", log]
        done = subprocess.run(
            arguments, cwd=self._workspace.work_dir, env=env, capture_output=True, text=True, timeout=300, check=False
        )
        return Run(done, [json.loads(line) for line in log.read_text().splitlines()])

    def import_state(self, file):
        workspace = self._workspace
        arguments = ["stack", "import", "-s", self._name, "--file", str(file)]
        workspace.pulumi_command.run(arguments, workspace.work_dir, workspace.env_vars)

    def up(self, *sets, refresh=False, **scenario):
        return self.pulumi(f"up --yes --skip-preview{' --refresh' * refresh}", *sets, **scenario)

    def destroy(self, **scenario):
        return self.pulumi("destroy --yes --skip-preview", **scenario)

    def state(self):
        """Resources by name; the stack's own is under its type."""
        [path] = self._folder.glob(f"state/.pulumi/stacks/*/{self._name}.json")
        checkpoint = json.loads(path.read_text())["checkpoint"]
        # An import writes the key with a capital.
        resources = (checkpoint.get("latest") or checkpoint["Latest"]).get("resources", [])
        return {each["urn"].rpartition("::")[2]: each for each in resources if each.get("custom")} | {
            each["type"]: each for each in resources if each["type"] == "pulumi:pulumi:Stack"
        }

    def outputs(self):
        return self.state()["pulumi:pulumi:Stack"]["outputs"]

    def live(self, **pool_changes):
        """What AWS would tell the pre-flight about this stack."""
        state = self.state()
        cluster, pool = state["eks-control-plane"]["outputs"], state.get(POOL, {}).get("outputs")
        filled = pool and {**pool["scalingConfig"], "desiredSize": pool["scalingConfig"]["maxSize"]}
        found = pool and {"status": "ACTIVE", "tags": pool["tags"], "scalingConfigs": [filled]}
        return {
            "getClusters": {"names": [cluster["name"]]},
            "getCluster": {"tags": cluster["tags"], "version": cluster["version"]},
            "getNodeGroups": {"names": ["system", *(["gpus"] if pool else [])]},
            "getSystemNodeGroup": {"status": "ACTIVE", "scalingConfigs": [{"desiredSize": 1}]},
            "getNodeGroup": {**(found or {}), **pool_changes},
        }
