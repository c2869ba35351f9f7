import os
import re
import subprocess
import sys
from contextlib import chdir
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest
import yaml
from typer.testing import CliRunner

from dynorig.cli.main import app
from dynorig_components.manifests.pods import SPEC_LABEL

ROOT = Path(__file__).parents[3]


def objects_in(text):
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.load_all(text, yaml.CSafeLoader)}


@cache
def render(*args):
    # The command changes the environment and the logging of its process.
    with chdir(ROOT), patch.dict(os.environ), patch("logging.disable"):
        done = CliRunner().invoke(app, ["render", *args], catch_exceptions=False)
    assert (done.exit_code, done.stderr) == (0, "")
    return objects_in(done.stdout)


def components(stack, *args):
    graph = render(stack, *args)["DynamoGraphDeployment", f"gemma4-31b-agg-{stack}-agentic"]
    return {each["name"]: each for each in graph["spec"]["components"]}


@pytest.mark.parametrize(
    ("stack", "replicas", "gpus", "memory"),
    [("b200", 8, "1", "224Gi"), ("gb200", 8, "1", "208Gi"), ("h200", 2, "4", "896Gi")],
)
def test_workers_are_placed_and_sized_for_their_node(stack, replicas, gpus, memory):
    workers = components(stack)["agg"]
    pod = workers["podTemplate"]["spec"]
    (main,) = pod["containers"]

    assert (workers["replicas"], workers["sharedMemorySize"]) == (replicas, "40Gi")
    assert main["resources"] == {
        "requests": {"cpu": str(int(gpus) + 2), "memory": memory, "nvidia.com/gpu": gpus},
        "limits": {"nvidia.com/gpu": gpus},
    }
    assert pod["nodeSelector"] == {"nvidia.com/gpu.product": f"NVIDIA-{stack.upper()}"}
    assert pod["tolerations"] == [
        {"key": "nvidia.com/gpu", "operator": "Equal", "value": "true", "effect": "NoSchedule"}
    ]
    assert main["securityContext"] == {"runAsUser": 0, "capabilities": {"add": ["IPC_LOCK", "SYS_RESOURCE"]}}
    assert workers["podTemplate"]["metadata"]["annotations"] == {"nvidia.com/deployment-strategy": "Recreate"}


def test_the_frontend_routes_by_kv_reports_refusals_and_has_no_token():
    (main,) = components("b200")["Frontend"]["podTemplate"]["spec"]["containers"]

    assert main["args"] == ["-m", "dynamo.frontend", "--router-mode", "kv", "--http-port", "8000"]
    assert {"name": "DYN_HTTP_PRE_COMMIT_ERROR_PEEK_MS", "value": "500"} in main["env"]
    assert "envFrom" not in main


def test_the_published_objects_are_there():
    objects = render("b200")
    claim = objects["PersistentVolumeClaim", "shared-model-cache"]["spec"]
    (benchmark,) = objects["Job", "gemma4-31b-bench"]["spec"]["template"]["spec"]["containers"]

    assert (claim["accessModes"], claim["resources"]["requests"]["storage"]) == (["ReadWriteMany"], "1200Gi")
    assert benchmark["image"] == "nvcr.io/nvidia/ai-dynamo/aiperf:0.11.0"
    assert benchmark["resources"] == {
        "requests": {"cpu": "4", "memory": "8Gi"},
        "limits": {"cpu": "16", "memory": "64Gi"},
    }
    assert ("Job", "model-download") in objects
    assert "agg.yaml" in objects["ConfigMap", "gemma4-31b-agg-b200-agentic-config"]["data"]


def test_the_sandbox_gets_the_clouds_workers_but_for_the_hubs_address():
    cloud, sandbox = (components("b200", *args)["agg"]["podTemplate"]["spec"] for args in [(), ("--sandbox",)])
    (main,) = sandbox["containers"]
    own_hub = main | {"env": [each for each in main["env"] if each["name"] != "HF_ENDPOINT"]}

    assert sandbox | {"containers": [own_hub]} == cloud


def test_an_engine_setting_changes_the_workers_label_and_not_the_frontends():
    before, after = (
        components("b200"),
        components("b200", "--set", "serving.engineConfig.kv_cache_config.avg_seq_len=999"),
    )

    assert before["Frontend"] == after["Frontend"]
    assert before["agg"]["podTemplate"]["metadata"]["labels"] != after["agg"]["podTemplate"]["metadata"]["labels"]


@pytest.mark.parametrize("stack", ["b200", "dgx-spark"])
def test_only_the_download_gets_the_token_and_no_job_may_change_or_enter_a_pod(stack):
    objects = render(stack)
    holders = [key for key, each in objects.items() if "hf-token-secret" in str(each.get("spec"))]
    rules = [rule for (kind, _), each in objects.items() if kind.endswith("Role") for rule in each["rules"]]

    assert holders == [("Job", "model-download")]
    assert {verb for rule in rules for verb in rule["verbs"]} == {"get", "list"}
    assert not [name for rule in rules for name in rule["resources"] if re.search("exec|attach|secrets|[*]", name)]


def test_a_patched_label_restarts_every_pod_of_the_server():
    before, after = components("b200"), components("b200", "--set", "cluster.podPatch.metadata.labels.queue=lab")

    for name in ("Frontend", "agg"):
        old, new = (each[name]["podTemplate"]["metadata"]["labels"] for each in (before, after))
        assert (new["queue"], new[SPEC_LABEL] == old[SPEC_LABEL]) == ("lab", False)


def test_every_job_and_deployment_has_requests_and_the_patch():
    objects = render("b200", "--set", "cluster.podPatch.metadata.labels.queue=lab")
    templates = [each["spec"]["template"] for (kind, _), each in objects.items() if kind in ("Job", "Deployment")]

    assert len(templates) >= 5
    for template in templates:
        assert template["metadata"]["labels"]["queue"] == "lab"
        assert all(each["resources"]["requests"].keys() == {"cpu", "memory"} for each in template["spec"]["containers"])


def test_the_command_prints_the_code_of_the_jobs_as_it_is_and_no_warning():
    command = [Path(sys.executable).with_name("dynorig"), "render", "l4"]

    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert (done.returncode, done.stderr) == (0, "")
    objects = objects_in(done.stdout)
    for job in ("model-download", "workload-staging", "bench"):
        for name, text in objects["ConfigMap", f"{job}-code"]["data"].items():
            compile(text, name, "exec")
        shown = objects["ConfigMap", f"{job}-code"]["data"]["dynorig_perf.secrets.py"]
        assert shown == (ROOT / "perf/dynorig_perf/secrets.py").read_text()
