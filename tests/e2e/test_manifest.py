"""A user's own DynamoGraphDeployment, from its file to a result."""

import json

from dynorig_perf.probes.features import PROBES
from tests.e2e.harness import eventually
from tests.infra.graphs.conftest import FILES, RECIPE


def test_a_v1alpha1_graph_with_prefill_and_decode_runs_as_written_with_probes_and_accuracy_in_order(project):
    manifest = (FILES / "alpha.yaml").read_text().replace("lab/tiny-draft", "/opt/models/team/draft")
    ports = "ports: [{name: metrics, containerPort: 9090}]\n          command:"
    manifest = manifest.replace("/opt/models", "/shared-model-cache").replace("command:", ports)
    (project.folder / "deploy.yaml").write_text(manifest)
    recipe = RECIPE.replace("deploy.yaml", "deploy.yaml, folders: {team/draft: lab/tiny-draft}")
    quality = f"  probes: {json.dumps(list(PROBES))}\n  accuracy: {{task: gsm8k, requests: 8, min: 0.9}}\n"
    (project.folder / "team.yaml").write_text(f"{recipe}  processes: 1\n{quality}")

    run = project.sh("dynorig run team.yaml --sandbox")

    (result,) = project.results("team")
    (point,), provenance = result["points"], result["provenance"]
    assert (result["valid"], point["requests"]["complete"], provenance["gpus"]) == (True, 4, 3)
    assert set(provenance["models"]) == {"lab/tiny", "lab/tiny-draft"}
    assert 'spec.services.Reader.envFromSecret: "hf-token" -> "hf-token-secret"' in provenance["manifestChanges"]
    assert f"{len(provenance['manifestChanges'])} fields" in run.stdout
    assert result["timeline"]["gpusReleased"]
    # A mock worker's answers are noise, so nothing is judged.
    assert {probe["name"]: probe["status"] for probe in result["probes"]} == dict.fromkeys(PROBES, "not judged")
    assert (result["accuracy"]["total"], result["accuracy"]["met"]) == (8, None)
    steps = [
        "Staged 8 questions",
        "is serving",
        "Probes:",
        "Measuring concurrency",
        "Measuring accuracy",
        "no longer needed",
    ]
    assert sorted(steps, key=run.output.index) == steps
    assert eventually(lambda: not project.processes(), 10), project.processes()
