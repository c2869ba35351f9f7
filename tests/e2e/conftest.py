import pytest

from dynorig.config.load import load_plan
from tests.e2e.harness import ROOT, Project
from tests.faults.sandbox import faulty_sandbox


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    yield project
    project.sh("dynorig sandbox down")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    hardware = load_plan("b200", cwd=ROOT).hardware
    with faulty_sandbox(tmp_path_factory.mktemp("cluster"), hardware) as sandbox:
        yield sandbox
