"""What the program applies for a manifest, declared in this process."""

from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from dynorig.automation.state import read_deployed
from dynorig.cli.main import app
from dynorig.offline.mocks import manifests
from dynorig.preview.changes import Change, effects
from dynorig.program.provenance import manifest_changes, run_context
from dynorig.program.stack import deploy
from dynorig_components.deployment.components import components_of
from dynorig_components.specs.deployment import GRAPH

SELECTOR = "nodeSelector: {nvidia.com/gpu.product: NVIDIA-B200}"
EXISTING = "cluster={kind: existing, namespace: ours}"
VOLUME = "- {name: cache, persistentVolumeClaim: {claimName: model-cache}}"
MOUNT = "- {name: cache, mountPath: /cache}"
EXTRAS = [
    (SELECTOR, f"{SELECTOR}\n          runtimeClassName: nvidia"),
    (VOLUME, f"{VOLUME}\n            - {{name: logs, persistentVolumeClaim: {{claimName: logs}}}}"),
    (MOUNT, f"{MOUNT}\n                - {{name: logs, mountPath: /logs}}"),
]


def applied(graph, *sets):
    plan = graph.plan("team.yaml", *sets)
    objects = manifests(lambda: deploy(plan, results=Path("results")), "team", {})
    config_maps = [each["metadata"]["name"] for each in objects if each["kind"] == "ConfigMap"]
    return plan, next(each for each in objects if each["kind"] == GRAPH), config_maps


@pytest.mark.slow
def test_render_lists_every_change_and_they_are_few(graph, monkeypatch):
    monkeypatch.chdir(graph.use("beta").root)
    monkeypatch.setattr("logging.disable", lambda: None)
    monkeypatch.setenv("DYNORIG_SANDBOX", "")

    printed = (
        CliRunner()
        .invoke(app, ["render", "team.yaml", "--set", "hardware.localNvme=false"], catch_exceptions=False)
        .stdout
    )

    changes = dict(line[4:].split(": ", 1) for line in printed.split("\n") if line.startswith("#   "))
    worker = {key.split("podTemplate.")[1]: text for key, text in changes.items() if "[VllmDecodeWorker]" in key}
    assert worker.pop("spec.volumes[cache].persistentVolumeClaim.claimName") == '"model-cache" -> "shared-model-cache"'
    assert {key.removeprefix("spec.").removeprefix("containers[main].") for key in worker} == {
        *("metadata", "tolerations", "terminationGracePeriodSeconds", "livenessProbe", "resources.requests"),
        "lifecycle",
        *("env[DYN_HEALTH_CHECK_ENABLED]", "env[HF_HUB_OFFLINE]", "env[HF_MODULES_CACHE]"),
    }
    assert changes["metadata.namespace"] == 'added "dynorig-team"'
    assert GRAPH in [each["kind"] for each in yaml.safe_load_all(printed)]


@pytest.mark.slow
@pytest.mark.parametrize("sample", ["alpha", "beta"])
def test_every_pod_finds_the_download_on_the_stacks_volume_and_keeps_its_command(graph, sample):
    plan, found, _ = applied(graph.use(sample), EXISTING)

    assert found["apiVersion"] == plan.deployment.manifest["apiVersion"]
    for component, written in zip(components_of(found), components_of(plan.manifest_objects[1]), strict=True):
        home = component.env["HF_HOME"]["value"]
        assert (str(component.mount_of(home).path), component.mount_of(home).claim) == (home, "team-shared-model-cache")
        assert component.main.get("args") == written.main.get("args")
        assert component.metadata["labels"]["dynorig.io/role"] == ("worker" if component.is_worker else "frontend")
        assert ("team-hf-token-secret" in str(component.fields)) == component.is_worker


@pytest.mark.slow
def test_a_new_cluster_loses_what_it_lacks_and_an_existing_one_keeps_it(graph):
    graph.use("beta", *EXTRAS)
    new, existing = (components_of(applied(graph, *sets)[1])[1] for sets in ([], [EXISTING]))

    assert ("runtimeClassName" in new.pod, new.mount_of("/logs").claim) == (False, None)
    assert (existing.pod["runtimeClassName"], existing.mount_of("/logs").claim) == ("nvidia", "logs")


@pytest.mark.slow
def test_workers_go_to_the_stacks_gpus_with_a_warning(graph):
    other = "hardware.instanceType=p5en.48xlarge"
    worker = components_of(applied(graph.use("beta"), other)[1])[1]

    assert worker.node_labels() == {"nvidia.com/gpu.product": ["NVIDIA-H200"]}
    assert "written for NVIDIA-B200" in graph.said(other, warning=True)


@pytest.mark.slow
def test_under_another_name_a_graph_shares_no_config_map_with_the_original(graph):
    _, found, config_maps = applied(graph.use("alpha"), EXISTING, "serving.name=trial")

    assert (found["metadata"]["name"], "engine" in config_maps, "trial-engine" in config_maps) == ("trial", False, True)
    assert components_of(found)[1].mount_of("/etc/engine").volume["configMap"] == {"name": "trial-engine"}


@pytest.mark.parametrize("sample", ["alpha", "beta"])
def test_teardown_finds_the_graph_and_its_frontend_from_the_state_alone(graph, sample):
    written = graph.use(sample, ("Frontend", "Api")).plan("team.yaml").deployment.manifest
    inputs = {"metadata": {"name": "team", "namespace": "ours"}, "spec": written["spec"]}
    resource = {"type": f"kubernetes:{written['apiVersion']}:{GRAPH}", "urn": "urn::server-graph", "inputs": inputs}

    deployed = read_deployed({"resources": [resource]}, None)

    assert (deployed.dynamo, deployed.service) == (True, "team-api")


@pytest.mark.slow
def test_the_result_lists_the_changes_and_is_marked_if_acceptance_is_faked(graph):
    plan, found, _ = applied(graph.use("beta", ("key: real", "key: fake")))
    download = {"commits": {}, "startedAt": "2026-01-01T00:00:00Z", "finishedAt": "2026-01-01T00:00:01Z"}

    provenance = run_context(plan, graph.root, download, None, found).provenance

    assert provenance.manifest_changes == manifest_changes(plan, found) != []
    assert provenance.warnings[0] == "Draft acceptance is faked by rejection_sample_method: synthetic."


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sample", "edit", "said"),
    [
        ("alpha", ("max_seq_len: 8192", "max_seq_len: 4096"), ["workers restart"]),
        ("alpha", ("value: lab/tiny", "value: lab/other"), ["workers restart", "the frontend restarts"]),
        ("beta", ("replicas: 2", "replicas: 4"), ["workers go from 2 to 4"]),
        ("beta", ("# v1beta1", "# Only a comment"), []),
    ],
)
def test_a_preview_tells_what_an_edit_of_the_file_restarts(graph, sample, edit, said):
    old, new = (applied(graph.use(sample, *edits), EXISTING)[1] for edits in ([], [edit]))
    assert effects([Change("update", "ModelServer", GRAPH, "server-graph", old, new)]) == said
