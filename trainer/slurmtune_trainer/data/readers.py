"""Rows from JSON, JSON Lines and Parquet files, each with its place in the file."""

import gzip
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from slurmtune_trainer.data.conversation import Json
from slurmtune_trainer.errors import InputError, first_line

PlacedRow = tuple[str, Json]


def read_rows(path: Path, name: str) -> Iterator[PlacedRow]:
    """`name` is what the user calls the file. Its ending says what kind it is."""
    kind = Path(name.lower().removesuffix(".gz")).suffix
    if kind in (".csv", ".tsv", ".xlsx", ".arrow", ".zip"):
        raise InputError("InvalidData", f"{name}: save it as JSON, JSON Lines or Parquet; {kind} files are not read.")
    try:
        for place, row in _parquet(path, name) if kind == ".parquet" else _json(path, name):
            if not isinstance(row, dict):
                raise InputError("InvalidData", "each row must be a JSON object. Fix or remove it.", location=place)
            if any(value not in (None, "") for value in row.values()):
                yield place, row
    except UnicodeDecodeError as error:
        raise InputError("InvalidData", f"{name} is not UTF-8 text. Save it as UTF-8.") from error
    except (gzip.BadGzipFile, EOFError) as error:
        raise InputError("InvalidData", f"{name} is cut short, or is no gzip file. Copy it again.") from error
    except RecursionError as error:
        raise InputError("InvalidData", f"{name} nests JSON too deeply to be read. Flatten it.") from error
    except PermissionError as error:
        raise InputError("DatasetNotFound", f"{name} cannot be read by this user. Fix its permissions.") from error


def _json(path: Path, name: str) -> Iterator[tuple[str, Any]]:
    # By content, since JSON Lines is often saved as .json.
    with (gzip.open if name.lower().endswith(".gz") else open)(path, "rt", encoding="utf-8-sig") as file:
        is_array = file.read(4096).lstrip().startswith("[")
        file.seek(0)
        yield from _array(file, name) if is_array else _lines(file, name)


def _array(file: IO[str], name: str) -> Iterator[tuple[str, Any]]:
    try:
        rows = json.load(file)
    except json.JSONDecodeError as error:
        raise _broken(error, f"{name}, line {error.lineno}", "Fix that line.") from error
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def _lines(file: IO[str], name: str) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(file, 1):
        if line.strip():
            place = f"{name}, line {number}"
            try:
                yield place, json.loads(line.rstrip())
            except json.JSONDecodeError as error:
                raise _broken(error, place, "Each line must hold one whole row; fix or remove this one.") from error


def _broken(error: json.JSONDecodeError, place: str, advice: str) -> InputError:
    return InputError("InvalidData", f"not valid JSON ({error.msg}, column {error.colno}). {advice}", location=place)


def _parquet(path: Path, name: str) -> Iterator[tuple[str, Any]]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with path.open("rb") as file:
            rows = (row for batch in ParquetFile(file).iter_batches(1024) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield f"{name}, row {number}", {column: _without_nulls(value) for column, value in row.items()}
    except pyarrow.ArrowInvalid as error:
        raise InputError("InvalidData", f"{name} is no whole Parquet file: {first_line(error)}") from error


def _without_nulls(value: Any) -> Any:
    """Arrow gives every struct the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(child) for key, child in value.items() if child is not None}
    return [_without_nulls(child) for child in value] if isinstance(value, list) else value
