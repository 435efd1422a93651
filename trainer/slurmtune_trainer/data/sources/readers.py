"""Reads the rows of one file of any supported type, each with its location in the file."""

import bz2
import errno
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

from slurmtune_api.base import without_nulls
from slurmtune_trainer.core.errors import InputError, first_line
from slurmtune_trainer.data.examples import Json, MalformedRowError
from slurmtune_trainer.data.formats.columns import KNOWN_NAMES
from slurmtune_trainer.data.formats.row_limits import MAX_ROW_CHARACTERS, check_size
from slurmtune_trainer.data.sources.csv_rows import csv_rows
from slurmtune_trainer.data.sources.json_rows import json_rows

LocatedRow = tuple[str, Json]

ENDINGS = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow", ".txt")
_REFUSED = (".xlsx", ".xls", ".ods", ".zip", ".tar", ".tgz", ".pdf", ".docx", ".png", ".jpg", ".jpeg", ".wav", ".mp3")
_BATCH_ROWS = 64


def _open_zstd(path: Path) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(path.open("rb"), "zstd")


_OPENERS: dict[str, Callable[[Path], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": _open_zstd}


def kind_of(name: str) -> str:
    """The file extension, ignoring a compression suffix."""
    path = PurePosixPath(name.lower())
    return (path.with_suffix("") if path.suffix in _OPENERS else path).suffix


def read_rows(
    path: Path, name: str, columns: Collection[str] = (), *, keep_empty: bool = False
) -> Iterator[LocatedRow]:
    """`name` is the user's name for the file, and its extension picks the reader. `columns` are the mapped ones."""
    if (kind := kind_of(name)) in _REFUSED:
        advice = "Save or unpack it as JSON, JSON Lines, CSV, Parquet or text"
        raise InputError("InvalidData", f"{name}: {kind} files are not read. {advice}.")
    try:
        for location, row in _rows(path, name, kind, columns):
            if not isinstance(row, dict):
                raise InputError("InvalidData", "each row must be a JSON object. Fix or remove it.", location=location)
            if (keep_empty and row and kind != ".txt") or not all(map(_is_empty, row.values())):
                yield location, row
    except UnicodeDecodeError as error:
        raise InputError("InvalidData", f"{name} is not UTF-8 text. Save it as UTF-8.") from error
    except PermissionError as error:
        raise InputError("DatasetNotFound", f"{name} cannot be read by this user. Fix its permissions.") from error
    except FileNotFoundError as error:
        raise InputError("DatasetNotFound", f"{name} is gone, or is a link to nothing. Restore it.") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "errno", None) == errno.ELOOP:
            raise InputError("DatasetNotFound", f"{name} is a link that leads in a circle. Remove it.") from error
        if getattr(error, "errno", None):  # a fault of the storage, not of the file
            raise
        raise InputError("InvalidData", f"{name} is cut short, or is not what its name says. Copy it again.") from error


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str) and (not value or value.isspace()))


def _rows(path: Path, name: str, kind: str, columns: Collection[str]) -> Iterator[tuple[str, Any]]:
    unpack = _OPENERS.get(PurePosixPath(name.lower()).suffix)
    with unpack(path) if unpack else path.open("rb") as file:
        if kind in (".parquet", ".arrow"):
            yield from _arrow_rows(file, name, kind)
            return
        text = io.TextIOWrapper(file, encoding="utf-8-sig")
        if kind in (".csv", ".tsv"):
            yield from csv_rows(text, name, KNOWN_NAMES | {column.strip().lower() for column in columns})
        else:
            yield from _text_rows(text, name) if kind == ".txt" else json_rows(text, name)


def _text_rows(file: IO[str], name: str) -> Iterator[LocatedRow]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        location = f"{name}, line {number}"
        try:
            check_size(len(line))
        except MalformedRowError as error:
            raise InputError("InvalidData", f"{error}. Split it into lines.", location=location) from error
        yield location, {"text": line.rstrip()}


def _arrow_rows(file: IO[bytes], name: str, kind: str) -> Iterator[LocatedRow]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        if kind == ".parquet":
            batches = ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(_BATCH_ROWS)
        else:
            batches = pyarrow.ipc.open_stream(file)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"{name}, row {number}", {column: without_nulls(value) for column, value in row.items()}
    except pyarrow.ArrowInvalid as error:
        raise InputError("InvalidData", f"{name} is no whole {kind[1:].title()} file: {first_line(error)}") from error
