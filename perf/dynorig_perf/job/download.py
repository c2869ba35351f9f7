"""The download Job: fills the volume with checkpoints, and proves them whole. Runs on Python 3.10, without pydantic."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from dynorig_perf.errors import RunError
from dynorig_perf.job.hub import Listing, prepare_client, probe
from dynorig_perf.job.layout import PERF, POINTS, RUNS, UPLOADS, VOLUME, WORKLOADS
from dynorig_perf.job.runtime import TransientError, on_volume, run_job, say, size_text
from dynorig_perf.job.snapshot import Snapshot

# Besides our own: where the hub's client takes its locks, and where transformers puts a model's own code.
_SHARED_FOLDERS = (PERF, UPLOADS, WORKLOADS, RUNS, POINTS, VOLUME / "hub" / ".locks", VOLUME / "modules")
_FRUITLESS_TRIES = 2
_PROGRESS_SECONDS = 10


def download(order: str) -> dict[str, object]:
    os.umask(0o022)
    prepare_client()
    snapshots = [Snapshot(listing) for listing in _probe_all(order)]
    _prepare_volume()
    for snapshot in snapshots:
        snapshot.remove_abandoned_parts()
    _require_room(snapshots)
    downloaded = sum(_complete(snapshot) for snapshot in snapshots)
    # The first checkpoint is the model, so its commit wins if a repository is named twice.
    commits = {snapshot.listing.repository: snapshot.listing.commit for snapshot in reversed(snapshots)}
    return {"commits": commits, "downloadedBytes": downloaded}


def _probe_all(order: str) -> list[Listing]:
    listings, refusals = [], []
    for checkpoint in json.loads(order)["checkpoints"]:
        say(f"Checking access to {checkpoint['repository']}")
        try:
            listings.append(
                probe(checkpoint["repository"], checkpoint.get("revision", "main"), checkpoint.get("include", []))
            )
        except TransientError:
            raise
        except RunError as refusal:
            refusals.append(str(refusal))
    if refusals:
        raise RunError("\n".join(refusals))
    return listings


def _prepare_volume() -> None:
    for folder in map(on_volume, _SHARED_FOLDERS):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with suppress(PermissionError):  # Another owner's folder will do, if it can be written to.
                folder.chmod(0o777)
            tempfile.TemporaryFile(dir=folder).close()
        except PermissionError:
            blocker = next(path for path in (folder, *folder.parents) if os.path.exists(path))  # noqa: PTH110
            status = blocker.stat()
            raise RunError(
                f"The download runs as uid {os.getuid()} without privileges, and cannot write to {blocker}, which "
                f"belongs to uid {status.st_uid} with mode {status.st_mode & 0o7777:04o}. "
                "Run `chmod a+rwx` on it, or use another claim."
            ) from None


def _require_room(snapshots: list[Snapshot]) -> None:
    needed = sum(snapshot.needed_bytes() for snapshot in snapshots)
    free = shutil.disk_usage(on_volume(VOLUME)).free
    if needed > free:
        raise RunError(
            f"The volume is too small: {needed:,} bytes ({size_text(needed)}) are needed, and {free:,} bytes "
            f"({size_text(free)}) are free. Raise storage.sizeGi, or make room on the claim."
        )


def _complete(snapshot: Snapshot) -> int:
    """Returns the bytes fetched. `hf` exits 0 on wrong bytes and on a hub that is down, so only the files count."""
    repository = snapshot.listing.repository
    snapshot.remove_damaged()
    fetched = fruitless = 0
    damaged_before: set[str] = set()
    while absent := snapshot.absent():
        _require_room([snapshot])
        needed = snapshot.needed_bytes()
        say(f"Downloading {repository}: {size_text(needed)}")
        last_words = _hf_download(snapshot, needed)
        fetched += needed - snapshot.needed_bytes()
        fruitless = fruitless + 1 if snapshot.absent() == absent else 0
        damaged = {file.path for file in snapshot.remove_damaged()}
        if twice := sorted(damaged & damaged_before):
            raise RunError(
                f"{twice[0]} of {repository} came twice with a hash other than the hub lists, and was removed. "
                "Check download.endpoint and any proxy on the way."
            )
        damaged_before |= damaged
        if fruitless == _FRUITLESS_TRIES:
            raise RunError(
                f"The download of {repository} is incomplete: {len(absent)} of {len(snapshot.listing.files)} files are "
                f"missing, such as {absent[0].path}. Run again: the download resumes. hf said: {last_words}"
            )
    snapshot.publish()
    say(f"{repository} is whole, at commit {snapshot.listing.commit[:12]}")
    return fetched


def _hf_download(snapshot: Snapshot, needed: int) -> str:
    """Returns the last error that `hf` printed."""
    listing = snapshot.listing
    command = [sys.executable, "-m", "huggingface_hub.cli.hf", "download", listing.repository]
    command += [f"--revision={listing.commit}", f"--cache-dir={snapshot.home.parent}"]
    command += [f"--include={pattern}" for pattern in listing.include]
    before = snapshot.stored_bytes()
    with tempfile.NamedTemporaryFile(prefix="hf-", suffix=".log") as log:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            while process.poll() is None:
                try:
                    process.wait(_PROGRESS_SECONDS)
                except subprocess.TimeoutExpired:
                    done = min(needed, max(0, snapshot.stored_bytes() - before))
                    say(f"Downloading {listing.repository}: {size_text(done)} of {size_text(needed)}")
        finally:
            process.kill()
        printed = re.sub(r"\x1b\[[\d;]*m", "", Path(log.name).read_text(errors="replace")).strip().split("\n")
    return next((line for line in reversed(printed) if "Error" in line), printed[-1])[:400]


if __name__ == "__main__":
    run_job(download)
