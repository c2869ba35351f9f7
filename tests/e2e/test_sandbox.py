import base64
import ssl
import sys

import httpx
import psutil
import pytest
import yaml

from tests.e2e.harness import eventually

OWNER = """
import pathlib, sys, time
from dynorig.config.load import load_plan
from dynorig.sandbox import launch
sandbox = launch.start(pathlib.Path(sys.argv[1]), hardware=load_plan("b200").hardware, progress=print)
print("is up", flush=True)
time.sleep(600)
"""


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_two_run_at_once_each_with_its_own_key_on_loopback_and_neither_outlives_a_killed_owner(project):
    (project.folder / "owner.py").write_text(OWNER)
    owners = {name: project.start(f"{sys.executable} owner.py {project.home / name}") for name in ("one", "two")}
    try:
        for owner in owners.values():
            owner.until("is up")
        configs = [yaml.safe_load((project.home / name / "kubeconfig").read_text()) for name in owners]
        cluster = configs[0]["clusters"][0]["cluster"]
        trust = ssl.create_default_context(cadata=base64.b64decode(cluster["certificate-authority-data"]).decode())

        def status(config):
            key = {"Authorization": f"Bearer {config['users'][0]['user']['token']}"}
            return httpx.get(f"{cluster['server']}/api/v1/nodes", headers=key, verify=trust).status_code

        assert cluster["server"].startswith("https://127.0.0.1:")
        assert [status(config) for config in configs] == [200, 401]
        started = [child for owner in owners.values() for child in psutil.Process(owner.process.pid).children(True)]
        assert [child.name() for child in started].count("kubelet") == 2
    finally:
        for owner in owners.values():
            owner.process.kill()
            owner.process.wait()

    assert eventually(lambda: not project.processes() and not any(map(is_alive, started)), 30)
    with pytest.raises(httpx.ConnectError):
        status(configs[0])
