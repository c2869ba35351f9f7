"""Gets the file that a `source` setting names, and verifies its checksum."""

import os
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPException
from importlib import import_module
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import urlopen

from dynorig_perf.errors import InputError
from dynorig_perf.job.runtime import TransientError, size_text, with_retries
from dynorig_perf.specs import AccuracySpec, WorkloadSpec
from dynorig_perf.text import stream_text
from dynorig_perf.workloads import sha256_of
from dynorig_perf.workloads.rows import FILE_LIMIT_BYTES


def obtain(
    key: str, spec: WorkloadSpec | AccuracySpec, folder: Path, log: Callable[[str], None], name: str | None
) -> tuple[Path, str]:
    """The file of the section `key`, and what messages call it. A URL is fetched into `folder`."""
    source, expected = spec.source or "", (spec.sha256 or "").lower()
    if not is_url(source):
        _require_hash(Path(source), name or source, key, expected)
        return Path(source), name or source
    url = urlsplit(source)
    name = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"  # A query may hold a signature.
    return _fetched(source, name, key, expected, folder, log), name


def is_url(source: str) -> bool:
    return urlsplit(source).scheme in ("http", "https")


def _fetched(url: str, name: str, key: str, expected: str, folder: Path, log: Callable[[str], None]) -> Path:
    kept = folder / f"{expected}.source"
    if expected and kept.exists() and sha256_of(kept) == expected:
        log(f"{name} has already been fetched")
        return kept
    log(f"Fetching {name}")
    with draft_in(folder) as draft:
        with_retries(lambda: _fetch(url, name, key, draft), log)
        return draft.replace(folder / f"{_require_hash(draft, name, key, expected)}.source")


def _fetch(url: str, name: str, key: str, target: Path) -> None:
    with target.open("wb") as file:
        for chunk in _body(url, name, key):
            file.write(chunk)
            if file.tell() > FILE_LIMIT_BYTES:
                raise InputError(f"{name} is larger than the limit of {FILE_LIMIT_BYTES:,} bytes. Use a smaller file.")


def trusted_authorities() -> ssl.SSLContext:
    """The system's, and certifi's, because AIPerf's distroless image may have no CA store."""
    context = ssl.create_default_context()
    with suppress(ImportError):
        context.load_verify_locations(import_module("certifi").where())
    return context


def _body(url: str, name: str, key: str) -> Iterator[bytes]:
    remedy = f"Check {key}.source, or download the file and give its path there."
    try:
        with urlopen(url, timeout=30, context=trusted_authorities()) as response:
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


def _require_hash(path: Path, name: str, key: str, expected: str) -> str:
    actual = sha256_of(path)
    if expected and actual != expected:
        next(stream_text(path, limit_bytes=FILE_LIMIT_BYTES, name=name))  # Names a Git LFS pointer as the cause.
        raise InputError(
            f"{name} has the SHA-256 {actual}, but {key}.sha256 is {expected}. "
            "Check the source, or set the new hash if the change is meant."
        )
    return actual


@contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    path = folder / f".draft-{os.urandom(8).hex()}"
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)
