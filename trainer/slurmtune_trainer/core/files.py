"""Atomic writes and locks, for storage that jobs share. Standard library only."""

import errno
import fcntl
import hashlib
import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from slurmtune_api.exits import Exit
from slurmtune_trainer.core.errors import StageError

PARTIAL = ".partial-"
MANIFEST = ".manifest"  # not .json, or it would count as a model config file and change fingerprints
_MODEL_CARD = "README.md"  # left out of manifests, since the model card is rewritten after its folder is published


def temporary_path(target: Path, writer: str) -> Path:
    return target.with_name(f"{PARTIAL}{hashlib.sha256(writer.encode()).hexdigest()[:8]}-{target.name[:200]}")


@contextmanager
def atomic_write(
    target: Path, before_rename: Callable[[], None] = lambda: None, writer: str = "", *, with_manifest: bool = False
) -> Iterator[Path]:
    """Yields a temporary path for a file or folder, and then renames it to `target` atomically.

    A file replaces an older one. A folder does not: its name decides its content, so the first is kept.
    `with_manifest` adds a list of the folder's files, and keeps an earlier folder only if it matches its own manifest.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = temporary_path(target, writer or uuid.uuid4().hex)
    try:
        yield draft
        if with_manifest := with_manifest and draft.is_dir():
            _write_manifest(draft)
        for path in [*draft.rglob("*"), draft]:
            sync(path)
        before_rename()
        if with_manifest and (not (earlier := read_manifest(target)) or manifest_damage(target, earlier)):
            discard(target)
        try:
            draft.replace(target)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        sync(target.parent)
    finally:
        remove(draft)


def _write_manifest(folder: Path) -> None:
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path.name != _MODEL_CARD)
    # NFS keeps a deleted file that is still mapped under a hidden name, for a while.
    sizes = {str(path.relative_to(folder)): path.stat().st_size for path in files if not path.name.startswith(".nfs")}
    (folder / MANIFEST).write_text(json.dumps({"format": 1, "sizes": sizes}, indent=2), encoding="utf-8")


def read_manifest(folder: Path) -> dict[str, int] | None:
    """The size of each file. No checksums: every stage checks the manifest, and a model takes minutes to read."""
    try:
        return dict(json.loads((folder / MANIFEST).read_bytes())["sizes"])
    except (FileNotFoundError, ValueError):
        return None


def manifest_damage(folder: Path, manifest: dict[str, int]) -> str | None:
    """Describes the first file that does not match the manifest."""
    for name, size in manifest.items():
        try:
            if (found := (folder / name).stat().st_size) != size:
                return f"{name} has {found} bytes in place of {size}"
        except FileNotFoundError:
            return f"{name} is missing"
    return None


@contextmanager
def file_lock(target: Path, while_waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Locks `target`, so that jobs build it only once. On storage without locks, each job builds its own."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.with_suffix(".lock").open("w") as lock:
        while True:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EAGAIN, errno.EACCES):
                    while_waiting()
                    time.sleep(0.5)
                    continue
            break
        yield


def write_text(target: Path, text: str) -> None:
    with atomic_write(target) as draft:
        draft.write_text(text, encoding="utf-8")


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def discard(path: Path) -> None:
    """Deletes atomically, by renaming first, so that no reader sees a half-deleted folder."""
    with suppress(FileNotFoundError):
        remove(path.rename(temporary_path(path, uuid.uuid4().hex)))


def link_tree(source: Path, target: Path) -> None:
    """Copies a file or a folder by hard links, which take no room, where the storage has them."""
    if source.is_dir():
        target.mkdir()
        for child in source.iterdir():
            if child.name != MANIFEST:  # it is written anew, which would write through a link
                link_tree(child, target / child.name)
        return
    try:
        target.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, target)


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Ownership:
    """Fencing: a job on a node that Slurm has lost can go on writing, so only a run's newest job may publish."""

    def __init__(self, directory: Path, job: str) -> None:
        self._file = directory / "owner"
        self._job = job

    def take(self) -> None:
        write_text(self._file, self._job)

    def check(self) -> None:
        owner = self._file.read_text(encoding="utf-8")
        if owner != self._job:
            raise StageError(Exit.SUPERSEDED, f"A newer job, {owner}, has taken over {self._file.parent}.")
