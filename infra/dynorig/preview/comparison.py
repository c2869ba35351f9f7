"""Checks the base commit out and brings it up in a scratch state, for the working tree to be compared with."""

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from dynorig.config.recipes import SOURCED_SECTIONS
from dynorig.diffs import Field, differences
from dynorig.preview.changes import Change
from dynorig.preview.rehearsal import Rehearsal, without_credentials
from dynorig.preview.side import Revision, examine
from dynorig_perf.errors import InputError, RunError
from dynorig_perf.events import Printer
from dynorig_perf.secrets import redact_tree

_OFFLINE = {"GIT_LFS_SKIP_SMUDGE": "1", "GIT_NO_LAZY_FETCH": "1", "GIT_OPTIONAL_LOCKS": "0"}
_READ_ONLY = ("-c", "core.splitIndex=false", "-c", "diff.autoRefreshIndex=false", "-c", f"core.hooksPath={os.devnull}")


@dataclass(frozen=True)
class Base:
    commit: str
    revision: Revision | None = None
    """None if it could not be brought up."""
    obstacle: str | None = None
    """Why not, as the end of a sentence that begins "The base"."""
    detail: str = ""
    settings: list[Field] = field(default_factory=list)
    """Those that the working tree changes."""


@dataclass(frozen=True)
class PreviewOutcome:
    head: Revision
    base: Base | None
    changes: list[Change]


@dataclass(frozen=True)
class Comparison:
    head: Revision
    base: Base | None
    sets: Sequence[str]
    rehearsal: Rehearsal

    def outcome(self) -> PreviewOutcome:
        return PreviewOutcome(self.head, self.base, self.rehearsal.up(self.head, self.sets))

    def pulumi_plan(self) -> str:
        return json.dumps(redact_tree(json.loads(self.rehearsal.plan(self.head, self.sets))), indent=2)


@contextmanager
def open_comparison(
    stack: str, ref: str | None, *, sets: Sequence[str], sandbox: bool, progress: Printer
) -> Iterator[Comparison]:
    cwd = Path.cwd()
    with (
        without_credentials(),
        tempfile.TemporaryDirectory(prefix="dynorig-preview-", ignore_cleanup_errors=True) as scratch,
    ):
        head = examine(stack, cwd, sets=sets, sandbox=sandbox)
        if head.refusal:
            raise InputError(head.refusal)
        rehearsal = Rehearsal(Path(scratch, "pulumi"), sandbox, progress)
        base = None
        if ref is not None:
            checkout = _check_out(ref, cwd, Path(scratch, "base"))
            progress(f"Rehearsing the base, {checkout.commit[:7]}")
            base = _brought_up(checkout, stack, cwd, head, rehearsal)
            if base.obstacle:
                progress(f"The base {base.obstacle}, so this previews a first update.")
        progress("Rehearsing the working tree")
        yield Comparison(head, base, sets, rehearsal)


@dataclass(frozen=True)
class _Checkout:
    """A commit's files, at the repository's own path below `folder`, so that relative paths work in both."""

    repository: Path
    commit: str
    folder: Path

    def mirrored(self, path: Path) -> Path:
        return self.folder / path.relative_to(path.anchor)

    def borrow(self, file: Path) -> None:
        """Links in a file that git does not hold, or holds only a pointer to, as with a large workload."""
        link = self.mirrored(file)
        if not link.parent.resolve().is_relative_to(self.folder):
            return  # A committed link already leads to the real folder.
        if link.exists() and _git(self.repository, "diff", "--quiet", self.commit, "--", str(file)).returncode:
            return
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(file)


def _brought_up(checkout: _Checkout, stack: str, cwd: Path, head: Revision, rehearsal: Rehearsal) -> Base:
    assert head.file
    for section in SOURCED_SECTIONS:
        source = (head.settings["benchmark"].get(section) or {}).get("source")
        if source and Path(source).is_absolute():
            checkout.borrow(Path(source))
    if head.file.path:
        stack = head.file.name
    elif Path(stack).is_absolute() and Path(stack).is_relative_to(checkout.repository):
        stack = str(checkout.mirrored(Path(stack)))

    def unmirrored(text: str) -> str:
        return text.replace(str(checkout.folder), "")

    try:
        revision = examine(stack, checkout.mirrored(cwd), sandbox=rehearsal.sandbox)
    except RunError as error:
        return Base(checkout.commit, obstacle="cannot be run", detail=unmirrored(str(error)))
    if head.in_project and not revision.in_project:
        return Base(checkout.commit, obstacle="has no dynorig project")
    if revision.is_missing or (
        revision.file and (revision.file.name != head.file.name or (head.file.path and not revision.file.path))
    ):
        return Base(checkout.commit, obstacle="has no such stack")
    before = json.loads(unmirrored(json.dumps(revision.settings, ensure_ascii=False)))
    settings = list(differences(redact_tree(before), redact_tree(head.settings))) if before else []
    if revision.refusal:
        return Base(checkout.commit, None, "fails its own check", unmirrored(revision.refusal), settings)
    try:
        rehearsal.up(revision)
    except RunError as error:
        shutil.rmtree(rehearsal.folder, ignore_errors=True)
        return Base(checkout.commit, None, "fails to come up", unmirrored(str(error)), settings)
    return Base(checkout.commit, revision, settings=settings)


def _check_out(ref: str, cwd: Path, folder: Path) -> _Checkout:
    top = _git(cwd, "rev-parse", "--show-toplevel")
    if top.returncode:
        raise InputError(f"--base: needs a git repository, and git says: {top.stderr.strip()}")
    found = _git(cwd, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")
    if found.returncode:
        raise InputError(f"--base: {ref!r} is not a branch, tag or commit here. Check its name, or `git fetch` it.")
    folder.mkdir(parents=True)
    checkout = _Checkout(Path(top.stdout.removesuffix("\n")), found.stdout.strip(), folder.resolve())
    tree = checkout.mirrored(checkout.repository)
    checkout.mirrored(cwd).mkdir(parents=True)
    # Unlike `git archive`, this gives the files that a checkout would, whatever is marked export-ignore.
    for command in (("read-tree", checkout.commit), ("checkout-index", "--all", "--force")):
        done = _git(checkout.repository, f"--work-tree={tree}", *command, GIT_INDEX_FILE=f"{checkout.folder}.index")
        if done.returncode:
            raise RunError(f"--base: git cannot read {ref!r}: {done.stderr.strip()}")
    return checkout


def _git(cwd: Path, *args: str, **variables: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            ["git", *_READ_ONLY, *args],
            cwd=cwd,
            env={**os.environ, **_OFFLINE, **variables},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="surrogateescape",
        )
    except FileNotFoundError:
        raise InputError("--base: needs git, which is not on PATH. Install it, or leave out --base.") from None
