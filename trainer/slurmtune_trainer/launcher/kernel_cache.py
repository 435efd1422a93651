"""Gives each rank its own folder for compiled kernels, on its node, and keeps them for later jobs in an archive.

Triton and Inductor replace files that other processes are reading, which crashes those on a network file system.
"""

import fcntl
import hashlib
import json
import logging
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path

from slurmtune_trainer.core.files import atomic_write, remove
from slurmtune_trainer.launcher.channel import Message
from slurmtune_trainer.launcher.environment import CACHES

log = logging.getLogger(__name__)
_PREFIX, _IN_USE = "slurmtune-kernels-", "in-use"
_MIN_FREE_BYTES = 4 * 2**30


@contextmanager
def node_local_kernels(spec: Message) -> Iterator[None]:
    """Enter it before torch is imported. A cache that the user has moved stays where it is."""
    variables = _left_to_us(spec) if spec.get("stage") in ("train", "evaluate") else {}
    if not variables:
        yield
        return
    archive = _archive_of(spec)
    with _private_folder([spec.get("nodeLocal"), os.getenv("TMPDIR"), "/tmp"], archive.parent) as folder:
        _unpack(archive, folder)
        os.environ.update({name: str(folder / part) for name, part in variables.items()})
        before = _files(folder)
        try:
            yield
        finally:  # all nodes compile the same
            if os.getenv("SLURM_NODEID", "0") == "0" and _files(folder) - before:
                _pack(folder, archive)


def _left_to_us(spec: Message) -> dict[str, str]:
    def is_ours(name: str) -> bool:
        return os.getenv(name) in (None, f"{spec['cache']}/{CACHES[name]}")

    variables = {"TORCHINDUCTOR_CACHE_DIR": "inductor"} if is_ours("TORCHINDUCTOR_CACHE_DIR") else {}
    has_triton = is_ours("TRITON_HOME") and "TRITON_CACHE_DIR" not in os.environ
    return variables | ({"TRITON_CACHE_DIR": "triton"} if has_triton else {})


def _archive_of(spec: Message) -> Path:
    """The name only keeps an archive small, since each kernel has its own key. Inductor's includes the GPU's index."""
    versions = [found.version for name in ("torch", "triton") for found in metadata.distributions(name=name)]
    recipe = spec.get("recipe", {})
    parts = [spec["stage"], recipe.get("model", {}).get("source"), recipe.get("method"), versions]
    name = hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]
    return Path(spec["cache"], "kernels", f"{name}-{os.getenv('SLURM_LOCALID', '0')}.zip")


@contextmanager
def _private_folder(local: list[str | None], shared: Path) -> Iterator[Path]:
    """Where no local disk will do, a folder that only this rank uses is safe on shared storage too."""
    parent = next((Path(one) for one in local if one and _can_hold_kernels(Path(one))), shared)
    parent.mkdir(parents=True, exist_ok=True)
    if parent != shared:  # whose locks may not reach other nodes
        _remove_abandoned(parent)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    try:
        with (folder / "lock").open("w") as lock:
            with suppress(OSError):
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                (folder / "lock").rename(folder / _marker())
            yield folder
    finally:
        remove(folder)


def _marker() -> str:
    """It names the host, as TMPDIR may be shared."""
    return f"{_IN_USE}-{os.uname().nodename}"


def _can_hold_kernels(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        disk = os.statvfs(folder)
    except OSError:
        return False
    has_room = disk.f_bavail * disk.f_frsize >= _MIN_FREE_BYTES
    return has_room and not disk.f_flag & os.ST_NOEXEC and os.access(folder, os.W_OK | os.X_OK)


def _remove_abandoned(parent: Path) -> None:
    """A rank that was killed has left its folder, and has lost its lock."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError), (folder / _marker()).open("r+") as lock:
            if folder.lstat().st_uid == os.getuid():
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                remove(folder)


def _files(folder: Path) -> set[Path]:
    found = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return {file for file in found if file.parent != folder and file.suffix != ".lock"}


def _unpack(archive: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(archive) as kernels:
            kernels.extractall(folder)
        # Triton lists a kernel's files by their full paths.
        for group in folder.rglob("__grp__*"):
            listed = json.loads(group.read_bytes())
            listed["child_paths"] = {name: str(group.with_name(name)) for name in listed["child_paths"]}
            group.write_text(json.dumps(listed), encoding="utf-8")
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if not isinstance(error, FileNotFoundError):
            log.warning("Compiling anew, since %s cannot be unpacked: %s", archive, error)
        for part in filter(Path.is_dir, folder.iterdir()):
            shutil.rmtree(part, ignore_errors=True)


def _pack(folder: Path, archive: Path) -> None:
    try:
        with atomic_write(archive) as draft, zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as kept:
            for file in sorted(_files(folder)):
                kept.write(file, file.relative_to(folder))
    except (OSError, ValueError) as error:
        log.warning("The next job will compile again, since %s cannot be written: %s", archive, error)
