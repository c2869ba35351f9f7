"""A user's own DynamoGraphDeployment, from its file to a result."""

import shutil

from tests.e2e.harness import eventually
from tests.infra.graphs.conftest import FILES, RECIPE


def test_a_v1alpha1_graph_with_prefill_and_decode_runs_as_written(project):
    shutil.copy(FILES / "alpha.yaml", project.folder / "deploy.yaml")
    (project.folder / "team.yaml").write_text(RECIPE + "  processes: 1\n")

    run = project.sh("dynorig run team.yaml --sandbox")

    (result,) = project.results("team")
    (point,), provenance = result["points"], result["provenance"]
    assert (result["valid"], point["requests"]["complete"], provenance["gpus"]) == (True, 4, 3)
    assert set(provenance["models"]) == {"lab/tiny", "lab/tiny-draft"}
    assert 'spec.services.Reader.envFromSecret: "hf-token" -> "hf-token-secret"' in provenance["manifestChanges"]
    assert f"{len(provenance['manifestChanges'])} fields" in run.stdout
    assert result["timeline"]["gpusReleased"]
    assert eventually(lambda: not project.processes(), 10), project.processes()
