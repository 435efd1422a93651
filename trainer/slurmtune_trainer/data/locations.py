"""The files that make up a source on disk or on the Hub."""

import glob
import logging
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from slurmtune_api.recipe import Dataset
from slurmtune_trainer.data.splits import files_of_split, may_hold_rows
from slurmtune_trainer.errors import InputError

log = logging.getLogger(__name__)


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
    # Links can give a file several names. This comes after the choice of split, which goes by those names.
    first_names: dict[str, Path] = {}
    for path in paths:
        first_names.setdefault(os.path.realpath(path), path)
    return [_local_file(path) for path in first_names.values()]


def _local_paths(source: str, split: str) -> list[Path]:
    path = Path(source)
    if path.is_dir():
        files = (folder / name for folder, names in _walk(path, _raise) for name in names)
        inside = [str(file.relative_to(path)) for file in files if not _is_special(file)]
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
    paths = sorted(_glob(root, pattern.relative_to(root).parts), key=str)
    return [path for path in paths if may_hold_rows(path.name) and path.is_file()]


def _glob(root: Path, parts: tuple[str, ...]) -> Iterator[Path]:
    """glob's own `**` would follow a link that leads in a circle."""
    if not parts:
        yield root
    elif parts[0] == "**":
        for folder, _ in _walk(root):
            if not any(part.startswith(".") for part in folder.relative_to(root).parts):
                yield from _glob(folder, parts[1:] or ("*",))
    else:
        for name in glob.glob(parts[0] + "/" * (len(parts) > 1), root_dir=root):  # noqa: PTH207
            yield from _glob(root / name, parts[1:])


def _walk(root: Path, onerror: Callable[[OSError], None] | None = None) -> Iterator[tuple[Path, list[str]]]:
    """Each folder with its files' names. Follows links, except back to a folder on the way there, or above one."""
    for name, children, files in os.walk(root, onerror=onerror, followlinks=True):
        folder = Path(name)
        way = [(root / step).resolve() for step in (folder.relative_to(root) / "child").parents]
        children[:] = [child for child in children if not _leads_back(folder / child, way)]
        yield folder, files


def _leads_back(folder: Path, way: list[Path]) -> bool:
    return folder.is_symlink() and any(step.is_relative_to(folder.resolve()) for step in way)


def _is_special(path: Path) -> bool:
    """Opening a pipe would wait for ever. A link to nothing is not special: it fails when it is read."""
    if is_special := os.path.exists(path) and not path.is_file():  # noqa: PTH110 (Path's own raises if it may not look)
        log.warning("%s is a pipe, a socket or a device, and is not read.", path)
    return is_special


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

    from slurmtune_trainer.hub import call_hub  # commands that need no trainer extra import this module too

    load = partial(load_dataset_builder, dataset.source, dataset.config, revision=dataset.revision)
    splits = call_hub("Dataset", dataset.source, load).config.data_files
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
    from slurmtune_trainer.downloads import dataset_file

    return dataset_file(source, url)
