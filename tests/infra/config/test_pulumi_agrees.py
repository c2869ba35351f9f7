"""The real Pulumi CLI reads a stack file, and its reading must give the plan that `check` sees."""

import json
import os
import subprocess

from dynorig.config.resolve import resolve
from dynorig.tools.installers import pulumi_bin

STACK = """\
config:
  aws:region: us-east-2
  recipe: B200
  dynorig:parked: on
  dynorig:deadline: 1h30m
  dynorig:storage:
  dynorig:cluster: {version: 1.35, tags: {z: 7, a: no, "007": "1.10"}}
  dynorig:config:download: {}
  dynorig:benchmark: {concurrency: ["64", 128.0], maxFailedPercent: 5e-1, rerun: 1:30, enabled: Yes}
  dynorig:serving:
    env: &env {Z: true, A: 0.25, TRTLLM_ENABLE_PDL: null}
    engineConfig:
      speculative_config: ~
      zeta: {<<: *env, whole: 1.0, share: 0.90, big: 274877906944, list: [], switch: False}
      alpha: "007"
"""


def test_check_and_pulumi_read_the_same_plan(project):
    env = os.environ | {
        "PULUMI_BACKEND_URL": project.root.as_uri(),
        "PULUMI_HOME": str(project.root / "home"),
        "PULUMI_CONFIG_PASSPHRASE": "test",
    }

    def pulumi(*args):
        command = [pulumi_bin(print) / "pulumi", *args]
        return subprocess.run(command, cwd=project.root, env=env, check=True, capture_output=True).stdout

    path = project.stack()
    pulumi("stack", "init", "mine")
    salt = next(line for line in path.read_text().splitlines() if line.startswith("encryptionsalt"))
    path.write_bytes(f"{salt}\n{STACK}".replace("\n", "\r\n").encode("utf-16"))
    checked = project.plan()
    config = {key: entry.get("value") for key, entry in json.loads(pulumi("config", "--json")).items()}

    assert resolve("mine", config, root=project.root).model_dump_json() == checked.model_dump_json()
    assert checked.overrides["serving.engineConfig.zeta.share"] == 0.9
