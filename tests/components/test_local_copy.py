"""The copy script itself, on folders."""

import os
import shutil
import subprocess

import pytest

from dynorig_components.deployment.node_caches import SCRIPT, script_arguments
from dynorig_components.specs.download import Checkpoint

FILES = {"config.json": "{}", "sub folder/it's $weights.bin": "weights"}
MODEL = "models--org--model"


class Node:
    def __init__(self, folder):
        self.shared, self.local, self.env = folder / "shared", folder / "local", dict(os.environ)
        self.local.mkdir()
        self.download("c1")

    def download(self, commit, revision="main"):
        snapshot = self.shared / "hub" / MODEL / "snapshots" / commit
        for number, (name, text) in enumerate(FILES.items()):
            blob = self.shared / "hub" / MODEL / "blobs" / f"{commit}{number}"
            for path in (blob, snapshot / name):
                path.parent.mkdir(parents=True, exist_ok=True)
            blob.write_text(text + commit)
            (snapshot / name).symlink_to(blob)
        link = self.shared / "pinned/org/model" / revision.replace("/", "%2F")
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(os.path.relpath(snapshot, link.parent))

    def start(self, revision="main"):
        arguments = script_arguments([Checkpoint(repository="org/model", revision=revision)])
        command = ["/bin/sh", "-c", SCRIPT, "copy", self.shared, self.local, *arguments]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=self.env)

    def run(self, code=0, **options):
        process = self.start(**options)
        output = process.communicate()[0]
        assert process.returncode == code, output
        return output

    def loaded(self, revision="main"):
        snapshot = self.local / MODEL / "snapshots" / (self.local / MODEL / "refs" / revision).read_text()
        return {str(path.relative_to(snapshot)): path.read_text() for path in snapshot.rglob("*") if path.is_file()}

    def replace_program(self, name, script):
        (folder := self.local.parent / "bin").mkdir(exist_ok=True)
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
        self.env["PATH"] = f"{folder}:{os.environ['PATH']}"


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


def at(commit):
    return {name: text + commit for name, text in FILES.items()}


def test_eight_workers_copy_once_and_then_need_no_blob_of_the_pvc(node):
    outputs = [worker.communicate()[0] for worker in [node.start() for _ in range(8)]]
    assert sorted("Copying" in output for output in outputs) == [False] * 7 + [True]

    for blob in node.shared.glob("hub/*/blobs/*"):
        blob.write_text("never read")

    assert "already on the node" in node.run()
    assert node.loaded() == at("c1")


def test_the_copy_follows_the_verified_commit(node):
    node.run()
    node.download("c2")
    node.download("c3", revision="refs/pr/1")

    node.run()
    node.run(revision="refs/pr/1")

    assert (node.loaded(), node.loaded("refs/pr/1")) == (at("c2"), at("c3"))
    assert "no verified download of v2" in node.run(1, revision="v2")


def test_a_copy_that_broke_off_fails_and_is_never_loaded(node):
    node.replace_program("cp", 'printf wei >"$3"; exit 1')
    node.run(123)
    node.env = dict(os.environ)

    node.run()

    assert node.loaded() == at("c1")


def test_a_full_disk_leaves_the_files_on_the_pvc(node):
    node.replace_program("stat", f'[ "$1" = -fc ] && echo "(10 - 100 / 5) * 1" || exec {shutil.which("stat")} "$@"')

    assert "no room" in node.run()
    assert node.loaded() == at("c1")
    assert all(path.is_symlink() for path in (node.local / MODEL / "snapshots").rglob("*") if path.is_file())


def test_other_repositories_on_the_pvc_stay_visible(node):
    (node.shared / "hub/models--org--other").mkdir()

    node.run()

    assert (node.local / "models--org--other").resolve() == node.shared / "hub/models--org--other"
