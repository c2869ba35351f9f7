"""One checkpoint in Hugging Face's cache layout, checked against the repository's file list."""

import hashlib
import json
import os
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from dynorig_perf.atomic import write_atomically
from dynorig_perf.errors import RunError
from dynorig_perf.job.hub import HubFile, Listing
from dynorig_perf.job.runtime import VOLUME, on_volume, pinned_path, say, size_text

_ABANDONED_SECONDS = 600


def kept_commit(repository: str, revision: str, refresh: int) -> str | None:
    """The commit that `revision` was last verified at, unless `refresh` has been raised since."""
    link, marker = on_volume(pinned_path(repository, revision)), _refresh_marker(repository, revision)
    if not link.is_symlink() or refresh > (int(marker.read_text()) if marker.exists() else 0):
        return None
    return link.readlink().name


class Snapshot:
    def __init__(self, listing: Listing) -> None:
        self.listing = listing
        self.home = on_volume(VOLUME / "hub" / f"models--{listing.repository.replace('/', '--')}")
        self.folder = self.home / "snapshots" / listing.commit
        self._marker = on_volume(VOLUME / "verified" / listing.repository / f"{listing.commit}.json")

    def absent(self) -> list[HubFile]:
        return [file for file in self.listing.files if not (self.folder / file.path).exists()]

    def needed_bytes(self) -> int:
        """A file that another revision shares is only linked."""
        return sum(file.size for file in self.absent() if not (self.home / "blobs" / file.digest).exists())

    def stored_bytes(self) -> int:
        total = 0
        for blob in self.home.glob("blobs/*"):
            with suppress(FileNotFoundError):
                total += blob.stat().st_size
        return total

    def remove_abandoned_parts(self) -> None:
        """`hf` starts a new file for each attempt, so it never resumes the parts that a killed download left."""
        for part in self.home.glob("blobs/*.*.incomplete"):
            with suppress(FileNotFoundError):
                if part.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                    part.unlink()

    def remove_damaged(self) -> list[HubFile]:
        """Hashes each file that has changed since it was last verified, and returns those that it removed."""
        try:
            verified = json.loads(self._marker.read_text())
        except (FileNotFoundError, ValueError):
            verified = {}
        present = [file for file in self.listing.files if (self.folder / file.path).exists()]
        doubtful = [file for file in present if verified.get(file.path) != self._stamp(file)]
        if not doubtful:
            return []
        say(f"Verifying {self.listing.repository}: {size_text(sum(file.size for file in doubtful))}")
        pool = ThreadPoolExecutor(8)  # Not a `with`, which would wait for the hashing after a SIGTERM.
        damaged = [
            file for file, intact in zip(doubtful, pool.map(self._is_intact, doubtful), strict=True) if not intact
        ]
        pool.shutdown()
        verified.update({file.path: self._stamp(file) for file in doubtful if file not in damaged})
        for file in damaged:
            (self.folder / file.path).resolve().unlink(missing_ok=True)
            (self.folder / file.path).unlink(missing_ok=True)
        write_atomically(self._marker, json.dumps(verified))
        return damaged

    def publish(self, refresh: int) -> None:
        """Makes the snapshot loadable by name, offline and by any user. Call it only once the files are verified."""
        listing = self.listing
        ref = self.home / "refs" / listing.revision
        if listing.revision != listing.commit and (not ref.exists() or ref.read_text() != listing.commit):
            write_atomically(ref, listing.commit)
        if listing.include:
            # If this list is cached, an offline load rejects a snapshot that lacks any of the repository's files.
            (self.home / "trees" / f"{listing.commit}.json").unlink(missing_ok=True)
        link = on_volume(pinned_path(listing.repository, listing.revision))
        self._point_here(link)
        write_atomically(_refresh_marker(listing.repository, listing.revision), str(refresh))
        volume = on_volume(VOLUME)
        above = [path for path in (*self.home.parents, *link.parents) if path.is_relative_to(volume)]
        for path in (*above, self.home, *self.home.rglob("*")):
            with suppress(FileNotFoundError):
                _make_readable(path)

    def link(self, folder: str) -> None:
        """Points a folder of the volume at the files, for workers that load a path."""
        link = on_volume(VOLUME / folder)
        if link.is_dir() and not link.is_symlink() and not any(link.iterdir()):
            link.rmdir()
        if link.exists() and not (link.is_symlink() and link.resolve().parent.name == "snapshots"):
            raise RunError(
                f"{folder} is already on the volume, and dynorig did not put it there, so it is left alone. "
                f"Set serving.modelPath to {folder} to serve those weights, or remove it."
            )
        self._point_here(link)

    def _point_here(self, link: Path) -> None:
        if link.resolve() != self.folder.resolve():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(os.path.relpath(self.folder, link.parent))

    def _stamp(self, file: HubFile) -> list[object]:
        status = (self.folder / file.path).stat()
        return [file.digest, status.st_size, status.st_mtime_ns]

    def _is_intact(self, file: HubFile) -> bool:
        path = self.folder / file.path
        if path.stat().st_size != file.size:
            return False
        digest = hashlib.sha256() if len(file.digest) == 64 else hashlib.sha1(b"blob %d\0" % file.size)
        with path.open("rb") as content:
            while chunk := content.read(1 << 22):
                digest.update(chunk)
        return digest.hexdigest() == file.digest


def _refresh_marker(repository: str, revision: str) -> Path:
    return on_volume(VOLUME / "verified" / repository / f"{pinned_path(repository, revision).name}.refresh")


def _make_readable(path: Path) -> None:
    status = path.stat()
    mode = stat.S_IMODE(status.st_mode)
    wanted = 0o055 if stat.S_ISDIR(status.st_mode) else 0o044
    if mode & wanted == wanted:
        return
    try:
        path.chmod(mode | wanted)
    except PermissionError:
        if not mode & wanted:
            raise RunError(
                f"{path} belongs to uid {status.st_uid} with mode {mode:04o}, so pods that run as other users cannot "
                f"read it, and this Job (uid {os.getuid()}) cannot change that. Run `chmod -R a+rX` on it."
            ) from None
