import pytest

from dynorig.config.load import load_plan
from dynorig.sandbox import api
from tests.e2e.harness import ROOT, Project


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    yield project
    project.sh("dynorig sandbox down")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    hardware = load_plan("b200", cwd=ROOT).hardware
    with api.start(tmp_path_factory.mktemp("cluster"), hardware=hardware, progress=print) as sandbox:
        yield sandbox
