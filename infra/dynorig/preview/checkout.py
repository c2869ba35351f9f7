"""Copies a commit's files out of git, without writing to the repository."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from dynorig_perf.errors import InputError, RunError

_OFFLINE = {"GIT_LFS_SKIP_SMUDGE": "1", "GIT_NO_LAZY_FETCH": "1", "GIT_OPTIONAL_LOCKS": "0"}
_READ_ONLY = ("-c", "core.splitIndex=false", "-c", "diff.autoRefreshIndex=false", "-c", f"core.hooksPath={os.devnull}")


@dataclass(frozen=True)
class Checkout:
    """It lies at the repository's own path below `folder`, so relative paths lead to the same places in both."""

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


def check_out(ref: str, cwd: Path, folder: Path) -> Checkout:
    top = _git(cwd, "rev-parse", "--show-toplevel")
    if top.returncode:
        raise InputError(f"--base: needs a git repository, and git says: {top.stderr.strip()}")
    found = _git(cwd, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")
    if found.returncode:
        raise InputError(f"--base: {ref!r} is not a branch, tag or commit here. Check its name, or `git fetch` it.")
    folder.mkdir(parents=True)
    checkout = Checkout(Path(top.stdout.removesuffix("\n")), found.stdout.strip(), folder.resolve())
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
