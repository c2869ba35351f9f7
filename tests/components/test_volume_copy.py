"""What a copy from the shared volume leaves on this machine."""

import json
import subprocess
import sys
from pathlib import PurePosixPath
from types import SimpleNamespace

from dynorig_components.kube.volume import Volume


def test_a_workers_secret_is_hidden_by_its_value_and_no_figure_changes(tmp_path, monkeypatch):
    def python(pod, script, *arguments, stdin, stdout):
        subprocess.run([sys.executable, "-c", script, *arguments], input=stdin.read(), stdout=stdout, check=True)

    monkeypatch.setenv("DYNORIG_SECRET_STORE", 'plain"words')
    monkeypatch.setenv("DYNORIG_SECRET_PIN", "12345678")
    monkeypatch.setattr(Volume, "_pod", lambda _: "access")
    remote, local = tmp_path / "remote", tmp_path / "local"
    remote.mkdir()
    good, failed = '{"start_ns":1712345678000}', json.dumps({"error": {"message": 'Refused plain"words.'}})
    (remote / "profile_export.jsonl").write_text(f"{good}\n{failed}\n")
    (remote / "console.log").write_text('Started\nRefused plain"words.\n')

    Volume(SimpleNamespace(python=python), "access").download(PurePosixPath(remote), local, exclude=set())

    assert (local / "profile_export.jsonl").read_text() == f'{good}\n{{"error": {{"message": "Refused [hidden]."}}}}\n'
    assert (local / "console.log").read_text() == "Started\nRefused [hidden].\n"
