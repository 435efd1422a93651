"""JSON records on a shared file system, changed by compare-and-swap. No lock is taken, since one may be node-local.

    NAME/<version>.json       a version, written once
    NAME/current/<version>    an empty file, and the only one there

A write syncs its version and then renames the empty file. Of all writers that read one version, the file system's
server lets one do so. Versions never repeat, so a writer that slept through a deletion loses too.
"""

import errno
import json
import os
import secrets
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from slurmtune_api.base import Json
from slurmtune_operator.ports import ConflictError

FORMAT = 1
_READS, _WRITES = 50, 1000
_NOT_EMPTY = (errno.ENOTEMPTY, errno.EEXIST)


class StoreError(OSError):
    """The store cannot be read or written. The message says why."""


class DamagedError(StoreError):
    """One record cannot be read. It can still be deleted."""

    def __init__(self, message: str, version: str = "", *, may_pass: bool = False) -> None:
        super().__init__(message)
        self.version, self.may_pass = version, may_pass


class Record(NamedTuple):
    version: str
    content: Json


class Records:
    """A record's name is a relative path. Only their user can read them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._texts: dict[str, tuple[str, bytes]] = {}
        self._is_checked = False

    def names(self, under: str) -> list[str]:
        with self._explained("read"), suppress(FileNotFoundError, NotADirectoryError):
            return sorted(path.name for path in self._path(under).iterdir()) if self._exists() else []
        return []

    def read(self, name: str) -> Record | None:
        path = self._path(name)
        with self._explained("read"):
            if not self._exists():
                return None
        version = None
        try:
            for _ in range(_READS):
                if not (version := _current(path)):
                    return None
                with suppress(_ReplacedError):
                    if self._texts.get(name, ("",))[0] != version:
                        self._texts[name] = version, _text(path / f"{version}.json")
                    return Record(version, _content(self._texts[name][1]))
            raise ValueError("its current version is missing")
        except (OSError, ValueError) as error:
            may_pass = not isinstance(error, ValueError | PermissionError | IsADirectoryError)
            raise DamagedError(f"{path} cannot be read: {_cause(error)}", version or "", may_pass=may_pass) from error

    def write(self, name: str, content: Json, replaces: str) -> str:
        """Returns the new version. `replaces` is the one that was read, or empty for a new record."""
        path, count = self._path(name), replaces.partition("-")[0]
        version = f"{int(count) + 1 if count.isdecimal() else 1}-{secrets.token_hex(8)}"
        text = json.dumps({"format": FORMAT} | content, allow_nan=False).encode()
        with self._explained("write"):
            self.create()
            try:
                if not replaces:
                    self._make_folders(path)
                _write_synced(path / f"{version}.json", text)
                earlier = _outdated(path, replaces)
                if replaces:
                    _rename(path / "current" / replaces, path / "current" / version, path / "current" / version)
                else:
                    (path / version).mkdir(0o700)
                    _write_synced(path / version / version, b"")
                    _rename(path / version, path / "current", path / "current" / version)
            except (OSError, ConflictError) as error:
                _discard(path, version)
                if isinstance(error, FileNotFoundError):  # the record was deleted
                    raise ConflictError from None
                raise
            with suppress(FileNotFoundError):
                _sync(path / "current" if replaces else path)
            _remove(file for file in earlier if replaces and file.stem != version)
        return version

    def delete(self, name: str, version: str) -> None:
        """It needs no free space."""
        path = self._path(name)
        with self._explained("write"):
            try:
                earlier = _outdated(path, version)
                (path / "current" / version).unlink()
            except FileNotFoundError:
                raise ConflictError from None
            with suppress(OSError):
                _sync(path / "current")
            _remove(earlier)
            with suppress(OSError):  # it has been created again
                (path / "current").rmdir()
                path.rmdir()

    def update(self, name: str, change: Callable[[Json | None], Json | None]) -> Json | None:
        """Calls `change` until its result is stored. None stands for no record."""
        for _ in range(_WRITES):
            version, before = self.read(name) or ("", None)
            with suppress(ConflictError):
                if (after := change(before)) is None and version:
                    self.delete(name, version)
                elif after is not None and after != before:
                    self.write(name, after, version)
                return after
        raise StoreError(f"{self._path(name)} keeps changing. Try again")

    def clear(self, name: str) -> None:
        """Deletes the record, readable or not."""
        try:
            self.update(name, lambda _: None)
        except DamagedError as damaged:
            for version in [damaged.version] if damaged.version else self.names(f"{name}/current"):
                self.delete(name, version)

    def create(self) -> None:
        with self._explained("write"):
            if not self._exists():
                self.folder.mkdir(0o700, parents=True, exist_ok=True)
                self._exists()

    def _exists(self) -> bool:
        """Whoever could write here could run jobs as this user."""
        with suppress(FileNotFoundError):
            if not self._is_checked:
                if {self.folder.lstat().st_uid, (found := self.folder.stat()).st_uid} != {os.geteuid()}:
                    raise StoreError(f"{self.folder} belongs to another user. Choose another storage.root")
                if found.st_mode & 0o077:
                    self.folder.chmod(stat.S_IMODE(found.st_mode) & ~0o077)
                if self.folder.stat().st_mode & 0o077:
                    raise StoreError(f"{self.folder} cannot be kept from other users. Choose another storage.root")
                self._is_checked = True
        return self._is_checked

    def _make_folders(self, path: Path) -> None:
        if not path.is_dir():
            self._make_folders(path.parent)
            path.mkdir(0o700, exist_ok=True)
            _sync(path.parent)

    def _path(self, name: str) -> Path:
        assert not {"", ".", ".."} & set(name.split("/"))
        return self.folder / name

    @contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except StoreError:
            raise
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            advice = "Nothing is lost. Free some space, and try again" if is_full else "Check storage.root"
            raise StoreError(f"cannot {verb} the store in {self.folder}: {_cause(error)}. {advice}") from error


class _ReplacedError(Exception):
    """A version was removed between finding and reading it."""


def _current(path: Path) -> str | None:
    for attempt in range(_READS):
        try:
            # NFS and file managers leave hidden files.
            versions = [one for one in os.listdir(path / "current") if one[0] != "."]  # noqa: PTH208
            if len(versions) == 1:
                return versions[0]
            if not versions:  # a listing may miss a file that is being renamed, but rmdir does not
                (path / "current").rmdir()
                return None
        except (FileNotFoundError, NotADirectoryError):
            if attempt:
                return None
            # NFS remembers that a name was missing, until its folder is opened.
            for folder in (*reversed(path.parents[:3]), path):
                with suppress(OSError):
                    os.close(os.open(folder, os.O_RDONLY))
        except OSError as error:
            if error.errno not in (*_NOT_EMPTY, errno.ESTALE):
                raise
    raise ValueError("current/ must hold one file")


def _text(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):
            raise _ReplacedError from None
        raise


def _content(text: bytes) -> Json:
    if not isinstance(content := json.loads(text), dict) or not isinstance(found := content.pop("format", None), int):
        raise ValueError("it names no format")
    if found != FORMAT:
        raise ValueError(f"it has format {found}. Upgrade slurmtune")
    return content


def _outdated(path: Path, replaces: str) -> list[Path]:
    """Listed before a commit, these can never become current after it. Another's first version still can."""
    return [file for file in path.glob("*.json") if file.stem == replaces or not file.name.startswith("1-")]


def _rename(source: Path, target: Path, proof: Path) -> None:
    try:
        source.rename(target)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE, *_NOT_EMPTY):
            raise
        if not proof.exists():  # NFS repeats a request whose reply was lost, and reports the second outcome
            raise ConflictError from None


def _discard(path: Path, version: str) -> None:
    """What a failed write left, unless it turns out to have committed."""
    with suppress(OSError, ValueError):
        if _current(path) != version:
            _remove([path / f"{version}.json", path / version / version])
            with suppress(OSError):
                (path / version).rmdir()
            path.rmdir()


def _write_synced(file: Path, text: bytes) -> None:
    with open(file, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as stream:
        stream.write(text)
        stream.flush()
        os.fsync(stream.fileno())
    _sync(file.parent)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # not every file system syncs a folder
            raise
    finally:
        os.close(descriptor)


def _remove(files: Iterable[Path]) -> None:
    for file in files:
        with suppress(OSError):
            file.unlink()


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
