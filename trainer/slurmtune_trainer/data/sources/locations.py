"""The files that make up a source on disk or on the Hub."""

import glob
import logging
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from slurmtune_api.recipe import Dataset
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.core.offline import IF_NO_NETWORK
from slurmtune_trainer.data.sources.readers import ENDINGS, kind_of

log = logging.getLogger(__name__)

_KEYWORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SPLITS = {word: split for split, words in _KEYWORDS.items() for word in words}
_SHARD = re.compile(r"data/(\w+)-\d{5}-of-\d{5}")
_NOT_ROWS = re.compile(
    r"(readme|license)(\.\w+)?|(config|state|dataset_infos?|dataset_dict)\.json|cache-\w+\.arrow|_success"
)


@dataclass(frozen=True)
class DataFile:
    name: str
    """The name in error messages, so it holds no secret."""
    version: Callable[[], str | None]
    """A value that changes with the content, such as an ETag."""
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
    # Symlinks can give a file several names. Duplicates go only now, since the split is chosen by those names.
    first_names: dict[str, Path] = {}
    for path in paths:
        first_names.setdefault(os.path.realpath(path), path)
    return [_local_file(path) for path in first_names.values()]


def _local_paths(source: str, split: str) -> list[Path]:
    path = Path(source)
    if path.is_dir():
        inside = [str(file.relative_to(path)) for file in files_under(path) if not _is_special(file)]
        return [path / name for name in files_of_split(source, inside, split)]
    found = [path] if path.exists() else _matches(path)
    if not found:
        raise InputError(
            "DatasetNotFound",
            f"{source} {'matches no file' if is_glob(source) else 'does not exist'} where the job runs. "
            "Check the path. slurmtune push copies a file to a cluster.",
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
    """glob's own `**` would follow a symlink loop."""
    if not parts:
        yield root
    elif parts[0] == "**":
        for folder, _ in _walk(root):
            if not any(part.startswith(".") for part in folder.relative_to(root).parts):
                yield from _glob(folder, parts[1:] or ("*",))
    else:
        for name in glob.glob(parts[0] + "/" * (len(parts) > 1), root_dir=root):  # noqa: PTH207
            yield from _glob(root / name, parts[1:])


def files_under(root: Path) -> Iterator[Path]:
    """Raises at a folder that cannot be read."""
    return (folder / name for folder, names in _walk(root, _raise) for name in names)


def _walk(root: Path, onerror: Callable[[OSError], None] | None = None) -> Iterator[tuple[Path, list[str]]]:
    """Like os.walk. It follows symlinks, except those that lead back to an ancestor."""
    for name, children, files in os.walk(root, onerror=onerror, followlinks=True):
        folder = Path(name)
        ancestors = [(root / step).resolve() for step in (folder.relative_to(root) / "child").parents]
        children[:] = [child for child in children if not _is_loop(folder / child, ancestors)]
        yield folder, files


def _is_loop(folder: Path, ancestors: list[Path]) -> bool:
    return folder.is_symlink() and any(step.is_relative_to(folder.resolve()) for step in ancestors)


def _is_special(path: Path) -> bool:
    """Opening a pipe would block for ever. A broken symlink is not special: it fails when it is read."""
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
        # Copying tools can set mtime back, but not ctime.
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"

    return DataFile(str(path), version, lambda _: path)


def hub_files(dataset: Dataset, split: str) -> list[DataFile]:
    """`datasets` knows which files make up a config and split."""
    from datasets import load_dataset_builder

    from slurmtune_trainer.hub.client import call_hub  # commands that need no trainer extra import this module too

    load = partial(load_dataset_builder, dataset.source, dataset.config, revision=dataset.revision)
    splits = call_hub("Dataset", dataset.source, load).config.data_files
    if not splits:  # `datasets` fell back on its cache, which lists no files
        message = f"The Hub did not list the files of {dataset.source}. Give their path. {IF_NO_NETWORK}"
        raise InputError("DatasetNotFound", message)
    if split not in splits:
        names = ", ".join(map(str, splits))
        raise InputError("InvalidDataset", f"{dataset.source} has no split {split}. It has {names}.")
    return [_hub_file(dataset.source, url) for url in splits[split]]


def _hub_file(source: str, url: str) -> DataFile:
    commit, _, path = url.partition("@")[2].partition("/")
    return DataFile(f"{source}/{path}", lambda: commit or None, partial(_download_from_hub, source, url))


def _download_from_hub(source: str, url: str, _scratch: Path) -> Path:
    from slurmtune_trainer.hub.client import dataset_file

    return dataset_file(source, url)


def may_hold_rows(path: str) -> bool:
    return not _NOT_ROWS.fullmatch(PurePosixPath(path).name.lower())


def files_of_split(folder: str, paths: list[str], split: str) -> list[str]:
    """Assigns files to splits by name, by the rules of `datasets`. `paths` are relative to the folder."""
    visible = [path for path in sorted(paths) if may_hold_rows(path) and not re.search(r"(^|/)(\.|__)", path)]
    splits = {path: _split_of(path, split) for path in visible if kind_of(path) in ENDINGS}
    if not splits:
        raise InputError("InvalidDataset", f"{folder} has no data files. Their names end in {', '.join(ENDINGS)}.")
    if not any(splits.values()):
        splits = dict.fromkeys(splits, "train")
    if not (chosen := [path for path in splits if splits[path] == _SPLITS.get(split, split)]):
        names = ", ".join(sorted({name for name in splits.values() if name}))
        raise InputError("InvalidDataset", f"{folder} has no split {split}. It has {names}.")
    if others := [path for path in visible if not splits.get(path)]:
        log.warning("%s: not read, as no data file or in no split (%d): %s", folder, len(others), ", ".join(others[:9]))
    return chosen


def _split_of(path: str, wanted: str) -> str | None:
    if shard := _SHARD.match(path):
        return _SPLITS.get(shard[1], shard[1])
    # A folder's name outranks the names of the files in it.
    for part in path.split("/"):
        if wanted not in _SPLITS and part.partition(".")[0] == wanted:
            return wanted
        if found := [_SPLITS[word] for word in re.split(r"[-._ 0-9]+", part.lower()) if word in _SPLITS]:
            return found[0]
    return None
