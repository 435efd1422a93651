"""From a data set's spec to its examples: find its files, read them in order, and take the slice asked for."""

import hashlib
import json
import re
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from slurmtune_api.recipe import Dataset, is_hub_id
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.core.redact import public_name
from slurmtune_trainer.data.examples import Example, MalformedRowError
from slurmtune_trainer.data.formats.columns import ColumnsError
from slurmtune_trainer.data.formats.registry import to_example
from slurmtune_trainer.data.sources.locations import DataFile, hub_files, local_files
from slurmtune_trainer.data.sources.readers import LocatedRow, read_rows
from slurmtune_trainer.data.sources.urls import http_files, s3_files


def examples_of(dataset: Dataset, *, prefer_pairs: bool = False) -> Iterator[tuple[str, Example]]:
    """Yields each example with its file and line. A file is downloaded only when its rows are reached."""
    location = None
    for location, row in rows_of(dataset):
        try:
            example = to_example(row, dataset.format, dataset.columns, prefer_pairs)
        except MalformedRowError as error:
            advice = "" if isinstance(error, ColumnsError) else " Fix or remove this row."
            raise InputError("InvalidData", f"{error}.{advice}", location=location) from error
        yield location, example
    if location is None:
        name = public_name(dataset.source)
        raise InputError("InvalidData", f"{name} has no rows in {dataset.split}. Check file and split.")


def stamp_of(dataset: Dataset) -> str | None:
    """A digest that changes whenever the source's files may have, or None if that cannot be known. Reads no rows."""
    versions = [(file.name, file.version()) for file in _files_of(dataset)]
    if any(version is None for _, version in versions):
        return None
    return hashlib.sha256(json.dumps(versions).encode()).hexdigest()


def rows_of(dataset: Dataset) -> Iterator[LocatedRow]:
    bounds = dataset.split.removesuffix("]").partition("[")[2]
    start, _, stop = bounds.partition(":")
    files = _files_of(dataset)

    def rows() -> Iterator[LocatedRow]:
        for file in files:
            with TemporaryDirectory(prefix="slurmtune-") as scratch:
                yield from read_rows(file.fetch(Path(scratch, "download")), file.name, dataset.columns.values())

    # Only a percentage or a negative index needs the row count, and with it a second pass.
    total = sum(1 for _ in rows()) if re.search("[%-]", bounds) else 0
    return islice(rows(), _position(start, total), _position(stop, total))


def _position(bound: str, total: int) -> int | None:
    if not bound:
        return None
    position = round(total * int(bound[:-1]) / 100) if bound.endswith("%") else int(bound)
    return min(max(0, total + position) if bound.startswith("-") else position, sys.maxsize)


def _files_of(dataset: Dataset) -> list[DataFile]:
    source, split = dataset.source, dataset.split.partition("[")[0]
    if is_hub_id(source):
        return hub_files(dataset, split)
    if dataset.config:
        raise InputError("InvalidDataset", f"{public_name(source)} is no Hub id, so it has no config. Leave it out.")
    if source.startswith("/"):
        return local_files(source, split)
    return s3_files(source, split) if source.startswith("s3://") else http_files(source, split)
