import pytest

from tests.infra.lifecycle.fakes import World


@pytest.fixture
def world(tmp_path, monkeypatch):
    return World(tmp_path, monkeypatch.setattr)
