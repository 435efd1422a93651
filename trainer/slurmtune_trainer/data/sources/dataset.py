"""From a data set's spec to its examples: find its files, read them in order, and take the slice asked for."""

import hashlib
import json
import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from slurmtune_api.recipe import Dataset, is_hub_id
from slurmtune_api.text import escape_controls
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.core.offline import offline_copies
from slurmtune_trainer.core.records import RowKind
from slurmtune_trainer.core.redact import public_name
from slurmtune_trainer.data.examples import Example, Json, MalformedRowError, UnusableRowError
from slurmtune_trainer.data.formats.advice import SourceError
from slurmtune_trainer.data.formats.row_reader import RowReader
from slurmtune_trainer.data.formats.row_template import columns_named
from slurmtune_trainer.data.prompting import Prompting
from slurmtune_trainer.data.sources.copies import Copier, copied_files
from slurmtune_trainer.data.sources.findings import Findings
from slurmtune_trainer.data.sources.locations import DataFile, hub_files, local_files
from slurmtune_trainer.data.sources.readers import LocatedRow, read_rows
from slurmtune_trainer.data.sources.urls import http_files, s3_files

log = logging.getLogger(__name__)
_SAMPLED_ROWS = 20_000


def examples_of(dataset: Dataset, *, prefer_pairs: bool = False) -> Iterator[tuple[str, Example]]:
    return ((location, example) for location, _, example in items_of(dataset, prefer_pairs=prefer_pairs))


def items_of(
    dataset: Dataset,
    kind: RowKind | None = None,
    *,
    need_answer: bool = True,
    prefer_pairs: bool = False,
    findings: Findings | None = None,
    prompting: Prompting | None = None,
) -> Iterator[tuple[str, Json, Example]]:
    """Yields each row's file and line, the row as it stands there, and its example.

    `kind` is what the run's task trains on. Without `need_answer`, no row is skipped, and one with no answer is a
    conversation that ends with its prompt. So it is with `prompting`, but there rows are checked and skipped as usual.
    Without `findings`, they are logged. A file is downloaded only when its rows are reached.
    """
    sample = partial(_sample, dataset)
    reader = RowReader(dataset, sample, kind, need_answer=need_answer, prefer_pairs=prefer_pairs, prompting=prompting)
    found, location = findings or Findings(dataset), None
    found.notes = reader.notes
    try:
        for location, row in rows_of(dataset, keep_empty=not need_answer):
            try:
                example, format, left_out = reader.read(row)
            except UnusableRowError as cause:
                found.on_skip(location, escape_controls(str(cause)))
                continue
            except MalformedRowError as error:
                advice = "" if isinstance(error, SourceError) else " Fix or remove this row."
                raise InputError("InvalidData", f"{error}.{advice}", location=location) from error
            found.add_row(format, left_out)
            yield location, row, example
    finally:  # also for a caller that stops early
        for warning in [] if findings else found.warnings():
            log.warning("%s", warning)
    if location is None:
        name = public_name(dataset.source)
        raise InputError("InvalidData", f"{name} has no rows in {dataset.split}. Check file and split.")


def _sample(dataset: Dataset) -> Iterator[Json]:
    """The first rows, whatever the slice. A broken one is reported when its turn comes, if it is in the slice."""
    whole = dataset.model_copy(update={"split": dataset.split.partition("[")[0]})
    with suppress(InputError):
        yield from (row for _, row in islice(rows_of(whole), _SAMPLED_ROWS))


def stamp_of(dataset: Dataset) -> str | None:
    """A digest that changes whenever the source's files may have, or None if that cannot be known. Reads no rows."""
    versions = [(file.name, file.version()) for file in _files_of(dataset)]
    if any(version is None for _, version in versions):
        return None
    return hashlib.sha256(json.dumps(versions).encode()).hexdigest()


def copy_for_offline(dataset: Dataset, copies: Path, say: Callable[[str], None]) -> None:
    """Of a slice with an end, only the files that it reaches, since the whole source may be terabytes."""
    copier = Copier(dataset, _files_of(dataset), copies)
    say(f"fetching the data set {public_name(dataset.source)}, {dataset.split}, which has {len(copier.files)} files")
    if len(copier.files) > 1 and (stop := re.search(r"\[\d*:(\d+)]$", dataset.split)):
        sum(1 for _ in islice(_rows_in(copier.files, dataset), min(max(int(stop[1]), _SAMPLED_ROWS), sys.maxsize)))
    else:
        for file in copier.files:
            file.fetch(copies)
    copier.publish()


def _rows_in(files: list[DataFile], dataset: Dataset, keep_empty: bool = False) -> Iterator[LocatedRow]:
    named = [*dataset.columns.values(), *columns_named(dataset.template)]
    for file in files:
        with TemporaryDirectory(prefix="slurmtune-") as scratch:
            yield from read_rows(file.fetch(Path(scratch, "download")), file.name, named, keep_empty=keep_empty)


def rows_of(dataset: Dataset, *, keep_empty: bool = False) -> Iterator[LocatedRow]:
    bounds = dataset.split.removesuffix("]").partition("[")[2]
    start, _, stop = bounds.partition(":")
    rows = partial(_rows_in, _files_of(dataset), dataset, keep_empty)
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
    if not source.startswith("/") and (copies := offline_copies()):
        return copied_files(dataset, public_name(source), copies)
    if is_hub_id(source):
        return hub_files(dataset, split)
    if dataset.config:
        raise InputError("InvalidDataset", f"{public_name(source)} is no Hub id, so it has no config. Leave it out.")
    if source.startswith("/"):
        return local_files(source, split)
    return s3_files(source, split) if source.startswith("s3://") else http_files(source, split)
