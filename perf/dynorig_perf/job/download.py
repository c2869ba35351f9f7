"""The download Job: fills the volume with checkpoints, and verifies them. Runs on Python 3.10, without pydantic."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from dynorig_perf.errors import RunError
from dynorig_perf.job.hub import (
    Listing,
    fetch_config,
    folder_weight_bytes,
    prepare_client,
    probe,
    read_config,
    require_fit,
    weight_bytes,
)
from dynorig_perf.job.runtime import (
    JOB_GROUP,
    PERF,
    POINTS,
    RUNS,
    UPLOADS,
    VOLUME,
    WORKLOADS,
    TransientError,
    on_volume,
    run_job,
    say,
    size_text,
)
from dynorig_perf.job.snapshot import Snapshot, kept_commit
from dynorig_perf.text import printable

_HUB_LOCKS = VOLUME / "hub" / ".locks"
"""Where the Hugging Face client takes its locks."""
_JOB_FOLDERS = (PERF, UPLOADS, WORKLOADS, RUNS, POINTS)
_ONCE_OPEN = (_HUB_LOCKS, VOLUME / "modules")
"""A volume that an earlier release prepared has these with mode 777. Transformers imports code from `modules`."""
_FRUITLESS_TRIES = 2
_PROGRESS_SECONDS = 10
_BASE_TIMEOUT_MINUTES = 120
_SLOWEST_BYTES_PER_MINUTE = 3e9


def download(job_input: str) -> dict[str, object]:
    os.umask(0o022)
    wanted = json.loads(job_input)
    keeps_timeout = wanted.get("timeoutFollowsSize")
    if keeps_timeout:
        _time_out_after(0)
    prepare_client()
    refresh = wanted.get("refresh", 0)
    listings = _probe_all(wanted["checkpoints"], refresh, wanted.get("commits", {}))
    if keeps_timeout:
        _time_out_after(sum(file.size for listing in listings for file in listing.files))
    _check_model(listings, wanted.get("folders", []), wanted.get("limits", {}))
    snapshots = [Snapshot(listing) for listing in listings]
    _prepare_volume()
    for snapshot in snapshots:
        snapshot.remove_abandoned_parts()
    _require_room(snapshots)
    downloaded = sum(_complete(snapshot, refresh) for snapshot in snapshots)
    for checkpoint, snapshot in zip(wanted["checkpoints"], snapshots, strict=True):
        if folder := checkpoint.get("folder"):
            snapshot.link(folder)
    # The first checkpoint is the model, so its commit wins if a repository is named twice.
    commits = {snapshot.listing.repository: snapshot.listing.commit for snapshot in reversed(snapshots)}
    return {"commits": commits, "downloadedBytes": downloaded}


def _time_out_after(size: int) -> None:
    """Gives the Job, from now on, the time that this many bytes may take."""
    minutes = _BASE_TIMEOUT_MINUTES + size / _SLOWEST_BYTES_PER_MINUTE

    def fail(*_: object) -> NoReturn:
        raise RunError(
            f"The download did not end within {minutes:,.0f} minutes. Run again: it resumes. "
            "To allow longer, set download.timeoutMinutes."
        )

    signal.signal(signal.SIGALRM, fail)
    signal.setitimer(signal.ITIMER_REAL, 60 * minutes)


def _probe_all(checkpoints: list[dict[str, Any]], refresh: int, commits: dict[str, str]) -> list[Listing]:
    listings, errors = [], []
    for checkpoint in checkpoints:
        repository, revision = checkpoint["repository"], checkpoint.get("revision", "main")
        say(f"Checking access to {repository}")
        try:
            # This Job runs again whenever its code changes, and an upgrade must not change the model.
            kept = commits.get(repository) or kept_commit(repository, revision, refresh)
            listings.append(probe(repository, revision, checkpoint.get("include", []), kept))
        except TransientError:
            raise
        except RunError as error:
            errors.append(str(error))
    if errors:
        raise RunError("\n".join(errors))
    return listings


def _check_model(listings: list[Listing], folders: list[str], limits: dict[str, Any]) -> None:
    size = sum(map(folder_weight_bytes, folders))
    loaded = [listing for listing in listings if listing.repository in limits.get("checkpoints", [])]
    size += sum(weight_bytes({file.path: file.size for file in listing.files}) for listing in loaded)
    if model := next((folder for folder in folders if folder not in limits.get("draftFolders", [])), None):
        require_fit(model, size, read_config(on_volume(VOLUME / model / "config.json")), limits)
    elif loaded:
        with tempfile.TemporaryDirectory() as scratch:
            config = fetch_config(loaded[0], Path(scratch)) if limits.get("contextLength") else {}
        require_fit(loaded[0].repository, size, config, limits)


def _prepare_volume() -> None:
    for folder in map(on_volume, _ONCE_OPEN):
        with suppress(FileNotFoundError, PermissionError):
            folder.chmod(folder.stat().st_mode & 0o7775)
    for path in (*_JOB_FOLDERS, _HUB_LOCKS):
        folder = on_volume(path)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if path in _JOB_FOLDERS:
                with suppress(PermissionError):  # On EFS every pod is one user, so no group is needed.
                    os.chown(folder, -1, JOB_GROUP)
                with suppress(PermissionError):  # Another owner's folder will do, if it can be written to.
                    folder.chmod(0o2770)
            tempfile.TemporaryFile(dir=folder).close()
        except PermissionError:
            blocker = next(each for each in (folder, *folder.parents) if os.path.exists(each))  # noqa: PTH110
            status = blocker.stat()
            raise RunError(
                f"The download runs as uid {os.getuid()} without privileges, and cannot write to {blocker}, which "
                f"belongs to uid {status.st_uid} with mode {status.st_mode & 0o7777:04o}. "
                f"Run `chgrp {JOB_GROUP}` and `chmod g+rwx` on it, or use another PVC."
            ) from None


def _require_room(snapshots: list[Snapshot]) -> None:
    needed = sum(snapshot.needed_bytes() for snapshot in snapshots)
    free = shutil.disk_usage(on_volume(VOLUME)).free
    if needed > free:
        raise RunError(
            f"The volume is too small: {needed:,} bytes ({size_text(needed)}) are needed, and {free:,} bytes "
            f"({size_text(free)}) are free. Raise storage.sizeGi, or make room on the PVC."
        )


def _complete(snapshot: Snapshot, refresh: int) -> int:
    """Returns the bytes fetched. `hf` exits 0 on wrong bytes and when the server is down, so only the files count."""
    repository = snapshot.listing.repository
    snapshot.remove_damaged()
    fetched = fruitless = 0
    damaged_before: set[str] = set()
    while absent := snapshot.absent():
        _require_room([snapshot])
        needed = snapshot.needed_bytes()
        say(f"Downloading {repository}: {size_text(needed)}")
        last_error = _hf_download(snapshot, needed)
        fetched += needed - snapshot.needed_bytes()
        fruitless = fruitless + 1 if snapshot.absent() == absent else 0
        damaged = {file.path for file in snapshot.remove_damaged()}
        if twice := sorted(damaged & damaged_before):
            raise RunError(
                f"{twice[0]} of {repository} came twice with a hash other than Hugging Face lists, and was removed. "
                "Check download.endpoint and any proxy on the way."
            )
        damaged_before |= damaged
        if fruitless == _FRUITLESS_TRIES:
            raise RunError(
                f"The download of {repository} is incomplete: {len(absent)} of {len(snapshot.listing.files)} files are "
                f"missing, such as {absent[0].path}. Run again: the download resumes. hf said: {last_error}"
            )
    snapshot.publish(refresh)
    say(f"{repository} is verified, at commit {snapshot.listing.commit[:12]}")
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
        printed = printable(Path(log.name).read_text(errors="replace"), lines=True).strip().split("\n")
    return next((line for line in reversed(printed) if "Error" in line), printed[-1])[:400]


if __name__ == "__main__":
    run_job(download)
