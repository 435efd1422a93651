"""Copies of sources on the Hub or behind a URL, which `slurmtune fetch` makes and offline jobs read."""

import json
import uuid
from functools import partial
from pathlib import Path

from slurmtune_api.base import digest
from slurmtune_api.recipe import Dataset
from slurmtune_trainer.core.files import PARTIAL, atomic_write, remove, temporary_path, write_text
from slurmtune_trainer.core.offline import not_fetched
from slurmtune_trainer.data.sources.locations import DataFile

_INDEX = "files.json"


def copied_files(dataset: Dataset, name: str, copies: Path) -> list[DataFile]:
    """The files as they were at the last fetch. Of a slice, only those that it reaches have copies."""
    folder = _folder(dataset, copies)
    try:
        listed = json.loads((folder / _INDEX).read_bytes())["files"]
    except (FileNotFoundError, ValueError):
        raise not_fetched(f"The data set {name}") from None

    def read(file: str, version: str, _scratch: Path) -> Path:
        if not (copy := _whole_copy(folder, version)):
            raise not_fetched(f"The file {file}")
        return copy

    return [DataFile(file, partial(str, version), partial(read, file, version)) for file, version in listed]


class Copier:
    """Its `files` keep a copy when they are read. Jobs see those only after `publish`."""

    def __init__(self, dataset: Dataset, remote: list[DataFile], copies: Path) -> None:
        self._folder = _folder(dataset, copies)
        # A digest, since a version may hold a signed URL. A file with none is downloaded each time.
        self._listed = [(file.name, digest([file.name, file.version() or uuid.uuid4().hex])) for file in remote]
        self.files = [
            DataFile(name, partial(str, version), partial(self._copy, file, version))
            for file, (name, version) in zip(remote, self._listed, strict=True)
        ]

    def publish(self) -> None:
        write_text(self._folder / _INDEX, json.dumps({"format": 1, "files": self._listed}))
        kept = {_INDEX, *(version for _, version in self._listed)}
        for path in self._folder.iterdir():
            if path.name.partition("-")[0] not in kept and not path.name.startswith(PARTIAL):
                remove(path)

    def _copy(self, file: DataFile, version: str, _scratch: Path) -> Path:
        if copy := _whole_copy(self._folder, version):
            return copy
        self._folder.mkdir(parents=True, exist_ok=True)
        download = temporary_path(self._folder / version, uuid.uuid4().hex)
        try:
            found = file.fetch(download)
            with atomic_write(copy := self._folder / f"{version}-{found.stat().st_size}") as draft:
                if found == download:
                    download.rename(draft)
                else:  # it is in the Hub's own cache
                    draft.symlink_to(found.absolute())
        finally:
            remove(download)
        return copy


def _folder(dataset: Dataset, copies: Path) -> Path:
    return copies / digest([dataset.source, dataset.config, dataset.revision, dataset.split.partition("[")[0]])


def _whole_copy(folder: Path, version: str) -> Path | None:
    """A copy's name ends in its size."""
    copies = (path for path in folder.glob(f"{version}-*") if path.exists())
    return next((path for path in copies if path.name == f"{version}-{path.stat().st_size}"), None)
