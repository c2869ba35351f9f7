"""The staging Job: brings a workload to the volume, checks it, and writes the clean file that AIPerf reads."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import urlopen

from dynorig_perf.errors import InputError, RunError
from dynorig_perf.job.inputs import StagedWorkload, StagingInput
from dynorig_perf.job.layout import WORKLOADS
from dynorig_perf.job.runtime import TransientError, on_volume, run_job, say, size_text, with_retries
from dynorig_perf.text import stream_text
from dynorig_perf.workloads import sha256_of, survey
from dynorig_perf.workloads.rows import FILE_LIMIT_BYTES

_UPLOAD_WAIT_SECONDS = 3600


def stage(input_json: str) -> dict[str, object]:
    job = StagingInput.model_validate_json(input_json)
    if not job.workload.source:
        return {}  # A fixed workload has no file. This Job has still shown that the benchmark's image runs.
    name = None
    if not _is_url(job.workload.source):
        name = "The uploaded workload"
        _await_upload(Path(job.workload.source))
    return stage_workload(job, on_volume(WORKLOADS), say, name=name).model_dump()


def stage_workload(
    job: StagingInput, folder: Path, log: Callable[[str], None], *, name: str | None = None
) -> StagedWorkload:
    """Keeps a fetched file and the clean copy in `folder`. `name` is what messages call a local file."""
    source, expected = job.workload.source or "", (job.workload.sha256 or "").lower()
    if _is_url(source):
        url = urlsplit(source)
        name = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"  # A query may hold a signature.
        path = _fetched(source, name, expected, folder, log)
    else:
        name, path = name or source, Path(source)
        _require_hash(path, name, expected)
    return _write_clean(job, path, name, folder, log)


def _is_url(source: str) -> bool:
    return urlsplit(source).scheme in ("http", "https")


def _await_upload(path: Path) -> None:
    say("Waiting for the workload's upload")
    deadline = time.monotonic() + _UPLOAD_WAIT_SECONDS
    while not path.exists():
        if time.monotonic() > deadline:
            raise RunError(f"The workload was not uploaded to {path} within an hour. Run again.")
        time.sleep(0.1)


def _fetched(url: str, name: str, expected: str, folder: Path, log: Callable[[str], None]) -> Path:
    kept = folder / f"{expected}.source"
    if expected and kept.exists() and sha256_of(kept) == expected:
        log(f"{name} has already been fetched")
        return kept
    log(f"Fetching {name}")
    with _draft(folder) as draft:
        with_retries(lambda: _fetch(url, name, draft), log)
        return draft.replace(folder / f"{_require_hash(draft, name, expected)}.source")


def _fetch(url: str, name: str, target: Path) -> None:
    with target.open("wb") as file:
        for chunk in _body(url, name):
            file.write(chunk)
            if file.tell() > FILE_LIMIT_BYTES:
                raise InputError(f"{name} is larger than the limit of {FILE_LIMIT_BYTES:,} bytes. Use a smaller file.")


def _body(url: str, name: str) -> Iterator[bytes]:
    remedy = "Check benchmark.workload.source, or download the file and give its path."
    try:
        with urlopen(url, timeout=30) as response:
            while chunk := response.read(1 << 20):
                yield chunk
            if response.length:
                raise TransientError(f"{name} broke off {size_text(response.length)} before its end. {remedy}")
    except HTTPError as error:
        kind = TransientError if error.code in (408, 429) or error.code >= 500 else InputError
        raise kind(f"{name} answered HTTP {error.code}. {remedy}") from None
    except (OSError, HTTPException) as error:
        cause = getattr(error, "reason", type(error).__name__)
        raise TransientError(f"{name} cannot be fetched ({cause}). {remedy}") from None


def _require_hash(path: Path, name: str, expected: str) -> str:
    actual = sha256_of(path)
    if expected and actual != expected:
        next(stream_text(path, limit_bytes=FILE_LIMIT_BYTES, name=name))  # Names a Git LFS pointer as the cause.
        raise InputError(
            f"{name} has the SHA-256 {actual}, but benchmark.workload.sha256 is {expected}. "
            "Check the source, or set the new hash if the change is meant."
        )
    return actual


def _write_clean(job: StagingInput, path: Path, name: str, folder: Path, log: Callable[[str], None]) -> StagedWorkload:
    with _draft(folder) as draft:
        with draft.open("w") as file:
            found = survey(
                job.workload,
                path,
                job.context_length,
                name=name,
                keep=lambda row: print(json.dumps(row), file=file),
            )
        if found.mostly_refused:
            raise InputError(
                f"{name}: {found.too_long:,} of {found.rows:,} rows do not fit the context of {job.context_length:,} "
                "tokens, and would be rejected. Raise serving.contextLength, or use another workload."
            )
        clean = draft.replace(folder / f"{sha256_of(draft)}.jsonl")
    log(f"Staged {found.rows:,} requests, of which {found.too_long:,} are too long for the context")
    for warning in found.warnings:
        log(warning)
    return StagedWorkload.model_validate(vars(found) | {"path": str(clean)})


@contextmanager
def _draft(folder: Path) -> Iterator[Path]:
    path = folder / f".draft-{os.urandom(8).hex()}"
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


if __name__ == "__main__":
    run_job(stage)
