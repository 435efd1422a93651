"""From a data set's spec to its rows: find its files, on disk or on the Hub, and take the slice asked for."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from slurmtune_api.recipe import Dataset
from slurmtune_trainer.data.conversation import Example, MalformedRowError
from slurmtune_trainer.data.formats import to_example
from slurmtune_trainer.data.readers import PlacedRow, read_rows
from slurmtune_trainer.errors import InputError
from slurmtune_trainer.hub import hub_errors


def examples_of(dataset: Dataset, *, prefer_pairs: bool = False) -> Iterator[tuple[str, Example]]:
    place = None
    for place, row in rows_of(dataset):
        try:
            example = to_example(row, dataset.format, dataset.columns, prefer_pairs)
        except MalformedRowError as error:
            raise InputError("InvalidData", f"{error}. Fix or remove this row.", location=place) from error
        yield place, example
    if place is None:
        raise InputError("InvalidData", f"{dataset.source} has no rows in {dataset.split}. Check file and split.")


def stamp_of(dataset: Dataset) -> str | None:
    return None


def rows_of(dataset: Dataset) -> Iterator[PlacedRow]:
    split, _, bounds = dataset.split.removesuffix("]").partition("[")
    start, _, stop = bounds.partition(":")

    def rows() -> Iterator[PlacedRow]:
        files = _local_file(dataset, split) if dataset.source.startswith("/") else _hub_files(dataset, split)
        return (row for path, name in files for row in read_rows(path, name))

    # Only a share or a count from the end needs the total, and with it a second pass.
    total = sum(1 for _ in rows()) if re.search("[%-]", bounds) else 0
    return islice(rows(), _position(start, total), _position(stop, total))


def _position(bound: str, total: int) -> int | None:
    if not bound:
        return None
    position = round(total * int(bound[:-1]) / 100) if bound.endswith("%") else int(bound)
    return max(0, total + position) if bound.startswith("-") else position


def _local_file(dataset: Dataset, split: str) -> Iterator[tuple[Path, str]]:
    path = Path(dataset.source)
    try:
        found, is_file = path.exists(), path.is_file()
    except PermissionError as error:
        raise InputError("DatasetNotFound", f"{path} cannot be read by this user. Fix its permissions.") from error
    if not found:
        raise InputError(
            "DatasetNotFound",
            f"{path} does not exist where the job runs. Check the path, or copy the file to shared storage.",
        )
    if not is_file:
        raise InputError("InvalidDataset", f"{path} is not a file. List each file under datasets.")
    if split != "train" or dataset.config:
        raise InputError("InvalidDataset", f"{path} is a file, which has no config and only the split train.")
    yield path, str(path)


def _hub_files(dataset: Dataset, split: str) -> Iterator[tuple[Path, str]]:
    """`datasets` knows which files make up a config and split. Each is downloaded only when its rows are needed."""
    from datasets import DownloadManager, load_dataset_builder

    with hub_errors("Dataset", dataset.source):
        splits = load_dataset_builder(dataset.source, dataset.config, revision=dataset.revision).config.data_files
    if split not in splits:
        raise InputError(
            "InvalidDataset", f"{dataset.source} has no split {split}. It has {', '.join(map(str, splits))}."
        )
    for url in splits[split]:
        with hub_errors("Dataset", dataset.source):
            path = Path(DownloadManager().download(url))
        yield path, f"{dataset.source}/{url.partition('@')[2].partition('/')[2]}"
