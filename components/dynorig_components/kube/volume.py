"""Moves files to and from the shared volume, through the idle pod that mounts it."""

import io
import json
import tarfile
import tempfile
from pathlib import Path, PurePosixPath

from dynorig_components.kube.api import KubeApi
from dynorig_components.kube.triage import Triage
from dynorig_components.kube.waits import pause
from dynorig_components.manifests.pods import NAME_LABEL
from dynorig_perf.errors import RunError
from dynorig_perf.secrets import redact_file

_RECEIVE = """
import os, shutil, sys
path, size = sys.argv[1], int(sys.argv[2])
draft = f"{path}.{os.getpid()}.part"  # Several graphs may upload one file at the same time.
with open(draft, "wb") as part:
    shutil.copyfileobj(sys.stdin.buffer, part)
if os.path.getsize(draft) != size:
    os.remove(draft)
    sys.exit("the upload was cut short")
os.chmod(draft, 0o644)
os.replace(draft, path)
"""

_READ = """
import os, sys
if os.path.exists(sys.argv[1]):
    sys.stdout.buffer.write(open(sys.argv[1], "rb").read())
"""

# A file is read whole before it is packed, as it may still be growing or may vanish.
_SEND = """
import gzip, io, json, pathlib, sys, tarfile
root, exclude, known = pathlib.Path(sys.argv[1]), sys.argv[2:], json.load(sys.stdin)
with gzip.open(sys.stdout.buffer, "wb", 1) as packed, tarfile.open(fileobj=packed, mode="w|") as archive:
    for path in root.rglob("*"):
        entry = tarfile.TarInfo(str(path.relative_to(root)))
        try:
            if not path.is_file() or path.name in exclude or path.name.startswith("."):
                continue
            if known.get(entry.name) == path.stat().st_size:
                continue
            data = path.read_bytes()
        except FileNotFoundError:
            continue
        entry.size = len(data)
        archive.addfile(entry, io.BytesIO(data))
"""


class CopyError(RunError):
    """The files could not be written on this machine, so the volume has the only complete copy."""


class Volume:
    def __init__(self, api: KubeApi, access: str) -> None:
        self._api, self._access = api, access

    def upload(self, local: Path, remote: PurePosixPath) -> None:
        with local.open("rb") as content:
            size = str(local.stat().st_size)
            self._api.python(self._pod(), _RECEIVE, str(remote), size, stdin=content, stdout=io.BytesIO())

    def read(self, remote: PurePosixPath) -> bytes:
        """Returns a file's content, which is empty if there is no such file."""
        content = io.BytesIO()
        self._api.python(self._pod(), _READ, str(remote), stdin=io.BytesIO(), stdout=content)
        return content.getvalue()

    def download(self, remote: PurePosixPath, local: Path, *, exclude: set[str]) -> None:
        """Copies the files of a folder that are new or have grown, except those named in `exclude`."""
        known = {str(path.relative_to(local)): path.stat().st_size for path in local.rglob("*") if path.is_file()}
        listing = io.BytesIO(json.dumps(known).encode())
        with tempfile.TemporaryFile() as packed:
            self._api.python(self._pod(), _SEND, str(remote), *exclude, stdin=listing, stdout=packed)
            packed.seek(0)
            try:
                with tarfile.open(fileobj=packed, mode="r|gz") as archive:
                    _unpack(archive, local)
            except (OSError, EOFError, tarfile.TarError) as error:
                raise CopyError(f"Copying to {local} failed: {error}.") from None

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


def _unpack(archive: tarfile.TarFile, folder: Path) -> None:
    for entry in archive:
        content, target = archive.extractfile(entry), (folder / entry.name).resolve()
        if content and target.is_relative_to(folder.resolve()):
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(redact_file(target.name, content.read()))
