"""The files that make up a source on disk or on the Hub."""

import glob
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from slurmtune_api.recipe import Dataset
from slurmtune_trainer.data.splits import files_of_split, may_hold_rows
from slurmtune_trainer.errors import InputError
from slurmtune_trainer.hub import hub_errors


@dataclass(frozen=True)
class DataFile:
    name: str
    """What messages call it, so it holds no secret."""
    version: Callable[[], str | None]
    """Something that changes when the content does."""
    fetch: Callable[[Path], Path]
    """Gives a path to read. It may download to the scratch path that it is given."""


def is_glob(source: str) -> bool:
    return bool(re.search(r"[*?\[]", source))


def check_no_splits(name: str, split: str) -> None:
    if split != "train":
        raise InputError("InvalidDataset", f"{name} is no folder, so it has only the split train. Leave split out.")


def local_files(source: str, split: str) -> list[DataFile]:
    try:
        paths = _local_paths(source, split)
    except PermissionError as error:
        advice = f"{error.filename} cannot be read by this user. Fix its permissions."
        raise InputError("DatasetNotFound", advice) from error
    return [_local_file(path) for path in paths]


def _local_paths(source: str, split: str) -> list[Path]:
    path = Path(source)
    if path.is_dir():
        walk = os.walk(path, onerror=_raise, followlinks=True)
        inside = [str(Path(folder, name).relative_to(path)) for folder, _, names in walk for name in names]
        return [path / name for name in files_of_split(source, inside, split)]
    found = [path] if path.exists() else _matches(path)
    if not found:
        raise InputError(
            "DatasetNotFound",
            f"{source} {'matches no file' if is_glob(source) else 'does not exist'} where the job runs. "
            "Check the path, or copy the data to shared storage.",
        )
    if not found[0].is_file():
        raise InputError("InvalidDataset", f"{source} is a pipe or a device. Save its rows to a file.")
    check_no_splits(source, split)
    return found


def _matches(pattern: Path) -> list[Path]:
    # A folder that exists is no pattern, whatever its name. Unlike Path.glob, glob.glob passes over hidden files.
    root = next(folder for folder in pattern.parents if folder.is_dir())
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return [root / name for name in sorted(names) if may_hold_rows(name) and (root / name).is_file()]


def _raise(error: OSError) -> None:
    raise error


def _local_file(path: Path) -> DataFile:
    def version() -> str | None:
        if not path.exists():
            return None
        status = path.stat()
        # Copying tools can set the time of a change back, but not the time of the inode.
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"

    return DataFile(str(path), version, lambda _: path)


def hub_files(dataset: Dataset, split: str) -> list[DataFile]:
    """`datasets` knows which files make up a config and split."""
    from datasets import load_dataset_builder

    with hub_errors("Dataset", dataset.source):
        splits = load_dataset_builder(dataset.source, dataset.config, revision=dataset.revision).config.data_files
    if not splits:  # `datasets` fell back on its cache, which lists no files
        raise InputError("DatasetNotFound", f"The Hub did not list the files of {dataset.source}. Give their path.")
    if split not in splits:
        raise InputError(
            "InvalidDataset", f"{dataset.source} has no split {split}. It has {', '.join(map(str, splits))}."
        )
    return [_hub_file(dataset.source, url) for url in splits[split]]


def _hub_file(source: str, url: str) -> DataFile:
    commit, _, path = url.partition("@")[2].partition("/")
    return DataFile(f"{source}/{path}", lambda: commit or None, partial(_download_from_hub, source, url))


def _download_from_hub(source: str, url: str, _scratch: Path) -> Path:
    from datasets import DownloadManager

    with hub_errors("Dataset", source):
        return Path(DownloadManager().download(url))
