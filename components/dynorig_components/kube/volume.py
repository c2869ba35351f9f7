"""Moves files to and from the shared volume, through the pod that holds it open."""

import io
import json
import shutil
import tarfile
import tempfile
from pathlib import Path, PurePosixPath

from dynorig_components.kube.api import KubeApi
from dynorig_components.kube.interrupt import pause
from dynorig_components.kube.triage import Triage
from dynorig_components.manifests.pods import NAME_LABEL
from dynorig_perf.errors import RunError

_RECEIVE = """
import os, shutil, sys
path, size = sys.argv[1], int(sys.argv[2])
with open(path + ".part", "wb") as part:
    shutil.copyfileobj(sys.stdin.buffer, part)
if os.path.getsize(path + ".part") != size:
    sys.exit("the upload was cut short")
os.chmod(path + ".part", 0o644)
os.replace(path + ".part", path)
"""

# The index goes first, so that every file which it names is whole by the time that file is read.
_SEND = """
import gzip, io, json, pathlib, sys, tarfile
root, index, known = pathlib.Path(sys.argv[1]), sys.argv[2], json.load(sys.stdin)
def add(name):
    try:
        data = (root / name).read_bytes()
    except (FileNotFoundError, PermissionError):
        return
    entry = tarfile.TarInfo(name)
    entry.size = len(data)
    archive.addfile(entry, io.BytesIO(data))
with gzip.open(sys.stdout.buffer, "wb", 1) as packed, tarfile.open(fileobj=packed, mode="w|") as archive:
    add(index)
    for path in sorted(root.rglob("*")):
        name = str(path.relative_to(root))
        try:
            is_new = path.is_file() and known.get(name) != path.stat().st_size
        except FileNotFoundError:
            continue
        if is_new and name != index and path.name != "inputs.json":
            add(name)
"""


class Volume:
    def __init__(self, api: KubeApi, access: str) -> None:
        self._api, self._access = api, access

    def upload(self, local: Path, remote: PurePosixPath) -> None:
        with local.open("rb") as content:
            size = str(local.stat().st_size)
            self._api.python(self._pod(), _RECEIVE, str(remote), size, stdin=content, stdout=io.BytesIO())

    def download(self, remote: PurePosixPath, index: str, local_of: Path) -> bytes | None:
        """Copies a folder's new files, but for `index`, whose content it returns. AIPerf's prompts stay behind."""
        known = {str(path.relative_to(local_of)): path.stat().st_size for path in local_of.rglob("*") if path.is_file()}
        listing = io.BytesIO(json.dumps(known).encode())
        with tempfile.TemporaryFile() as packed:
            self._api.python(self._pod(), _SEND, str(remote), index, stdin=listing, stdout=packed)
            packed.seek(0)
            try:
                return _unpack(tarfile.open(fileobj=packed, mode="r|gz"), index, local_of)
            except (OSError, EOFError, tarfile.TarError) as error:
                raise RunError(f"Copying {remote} to {local_of} failed: {error}. The files are still on the volume.") from None

    def _pod(self) -> str:
        triage = Triage(self._api, self._access)
        for _ in range(240):
            pods = self._api.list("pods", labelSelector=f"{NAME_LABEL}={self._access}")
            pods = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]
            if running := [pod for pod in pods if pod["status"].get("phase") == "Running"]:
                return str(running[0]["metadata"]["name"])
            if self._api.get("deployments", self._access) is None:
                break
            triage.examine(pods)
            pause(0.5)
        raise RunError(f"No pod of the Deployment {self._access} is running. `pulumi up --refresh` restores it.")


def _unpack(archive: tarfile.TarFile, index: str, folder: Path) -> bytes | None:
    found = None
    for entry in archive:
        content, target = archive.extractfile(entry), (folder / entry.name).resolve()
        if content is None or not target.is_relative_to(folder.resolve()):
            continue
        if entry.name == index:
            found = content.read()
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as copy:
            shutil.copyfileobj(content, copy)
    return found
