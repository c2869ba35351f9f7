"""The staging Job: brings the workload and the questions to the volume, validates them, and writes clean copies."""

import json
import os
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http.client import HTTPException
from importlib import import_module
from itertools import accumulate
from pathlib import Path
from typing import TextIO
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import urlopen

from dynorig_perf.errors import TOKENIZER_CODE_ADVICE, InputError, RunError
from dynorig_perf.job.hub import read_config
from dynorig_perf.job.inputs import StagedQuestions, StagedWorkload, StagingInput
from dynorig_perf.job.runtime import WORKLOADS, TransientError, on_volume, run_job, say, size_text, with_retries
from dynorig_perf.specs import AccuracySpec, WorkloadSpec
from dynorig_perf.text import stream_text
from dynorig_perf.workloads import sha256_of, survey
from dynorig_perf.workloads.questions import read_questions, with_source
from dynorig_perf.workloads.rows import FILE_LIMIT_BYTES

_UPLOAD_WAIT_SECONDS = 3600
_DIFFERENCES_BYTES = 2000


def is_url(source: str) -> bool:
    return urlsplit(source).scheme in ("http", "https")


def trusted_authorities() -> ssl.SSLContext:
    """The system's, and certifi's, because AIPerf's distroless image may have no CA store."""
    context = ssl.create_default_context()
    with suppress(ImportError):
        context.load_verify_locations(import_module("certifi").where())
    return context


def stage(input_json: str) -> dict[str, object]:
    """Stages the Job's files. With none, it has still shown that the benchmark's image runs."""
    job, summary = StagingInput.model_validate_json(input_json), {}
    for source in (job.workload.source, job.accuracy and job.accuracy.source):
        if source and not is_url(source):
            _await_upload(Path(source))
    if job.untrusted_tokenizer:
        _require_no_tokenizer_code(Path(job.untrusted_tokenizer))
    if job.workload.source:
        summary = stage_workload(job, on_volume(WORKLOADS), say, name="The uploaded workload").model_dump()
    if job.accuracy:
        questions = stage_questions(job.accuracy, on_volume(WORKLOADS), say, name="The uploaded question file")
        summary["questions"] = questions.model_dump()
    return summary


def stage_workload(
    job: StagingInput, folder: Path, log: Callable[[str], None], *, name: str | None = None
) -> StagedWorkload:
    """Keeps a fetched file and the clean copy in `folder`. `name` is what messages call a local file."""
    path, name = _obtain("benchmark.workload", job.workload, folder, log, name)
    with _draft_in(folder) as draft:
        with draft.open("w") as file:
            found = survey(job.workload, path, job.context_length, name=name, keep=partial(_write_row, file, name))
        # Only a trace forces the length of its answers.
        misfits = found.too_long + (found.overflowing if job.workload.kind == "trace" else 0)
        if misfits * 2 > found.rows:
            raise InputError(
                f"{name}: {misfits:,} of {found.rows:,} rows do not fit the context of {job.context_length:,} "
                "tokens, and would be rejected or cut short. Raise serving.contextLength, or use another workload."
            )
        clean = draft.replace(folder / f"{sha256_of(draft)}.jsonl")
    log(f"Staged {found.rows:,} requests, of which {found.too_long:,} are too long for the context")
    for warning in found.warnings:
        log(warning)
    return StagedWorkload.model_validate(
        vars(found) | {"path": str(clean), "differences": _shortened(found.differences)}
    )


def stage_questions(
    spec: AccuracySpec, folder: Path, log: Callable[[str], None], *, name: str | None = None
) -> StagedQuestions:
    """Stages the accuracy check's questions, as `stage_workload` does the workload."""
    path, name = _obtain("benchmark.accuracy", with_source(spec), folder, log, name)
    questions = read_questions(spec, path, name)
    with _draft_in(folder) as draft:
        draft.write_text("".join(f"{question.as_gsm8k_row()}\n" for question in questions))
        sha256 = sha256_of(draft)
        clean = draft.replace(folder / f"{sha256}.jsonl")
    log(f"Staged {len(questions):,} questions")
    return StagedQuestions(path=str(clean), sha256=sha256, source_sha256=sha256_of(path), rows=len(questions))


def _obtain(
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


def _fetched(url: str, name: str, key: str, expected: str, folder: Path, log: Callable[[str], None]) -> Path:
    kept = folder / f"{expected}.source"
    if expected and kept.exists() and sha256_of(kept) == expected:
        log(f"{name} has already been fetched")
        return kept
    log(f"Fetching {name}")
    with _draft_in(folder) as draft:
        with_retries(lambda: _fetch(url, name, key, draft), log)
        return draft.replace(folder / f"{_require_hash(draft, name, key, expected)}.source")


def _fetch(url: str, name: str, key: str, target: Path) -> None:
    with target.open("wb") as file:
        for chunk in _body(url, name, key):
            file.write(chunk)
            if file.tell() > FILE_LIMIT_BYTES:
                raise InputError(f"{name} is larger than the limit of {FILE_LIMIT_BYTES:,} bytes. Use a smaller file.")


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
def _draft_in(folder: Path) -> Iterator[Path]:
    path = folder / f".draft-{os.urandom(8).hex()}"
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


def _require_no_tokenizer_code(folder: Path) -> None:
    """Many tokenizers that come with code also load without it, so this tries, as AIPerf will."""
    if "auto_map" not in read_config(folder / "tokenizer_config.json"):
        return
    loader = import_module("transformers").AutoTokenizer
    try:
        loader.from_pretrained(str(folder), trust_remote_code=False)
    except Exception as error:  # Each class of tokenizer fails in its own way.
        raise InputError(f"{TOKENIZER_CODE_ADVICE} Without it: {' '.join(str(error).split())[:200]}") from None


def _await_upload(path: Path) -> None:
    say("Waiting for an upload")
    deadline = time.monotonic() + _UPLOAD_WAIT_SECONDS
    while not path.exists():
        if time.monotonic() > deadline:
            raise RunError(f"A file was not uploaded to {path} within an hour. Run again.")
        time.sleep(0.1)


def _write_row(file: TextIO, name: str, row: object) -> None:
    """Each turn of a chat is written with all the earlier ones, so the copy can be far larger than the file."""
    print(json.dumps(row), file=file)
    if file.buffer.tell() > FILE_LIMIT_BYTES:
        raise InputError(f"{name}: its requests hold over {FILE_LIMIT_BYTES:,} bytes. Set benchmark.workload.requests.")


def _shortened(differences: list[str]) -> list[str]:
    """Kubernetes cuts a Job's summary at 4,096 bytes."""
    sizes = accumulate(len(json.dumps(text)) for text in differences)
    kept = [text for text, size in zip(differences, sizes, strict=True) if size <= _DIFFERENCES_BYTES]
    return kept if kept == differences else [*kept, "The staging log names more keys that are ignored."]


if __name__ == "__main__":
    run_job(stage)
