"""Rows from CSV text, as spreadsheets save it. Cells stay text."""

import csv
from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import IO

from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.data.examples import MalformedRowError
from slurmtune_trainer.data.formats.row_limits import MAX_ROW_CHARACTERS, check_size

_SEPARATORS = ",\t;|"
_HEADER_WITHIN_LINES = 20
_MAX_HEADER_CHARACTERS = 65_536


def csv_rows(file: IO[str], name: str, known_columns: Collection[str]) -> Iterator[tuple[str, dict[str, str]]]:
    """`known_columns`, in lower case, tell the header from a title above it."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines, line = _Lines(file), 1
    try:
        top = list(islice(lines, _HEADER_WITHIN_LINES))
        above, separator = _find_header(top, known_columns, "\t" if ".tsv" in name.lower()[-8:] else ",")
        # Elsewhere a cell's first space is kept: a completion may need it.
        spaced = bool(top) and f"{separator} " in top[above]
        reader = csv.reader(chain(top[above:], lines), delimiter=separator, strict=True, skipinitialspace=spaced)
        header: list[str] = []
        line += above
        for cells in reader:
            if not header:
                header = _header(cells)
            elif any(map(str.strip, cells)) and [cell.strip().lstrip("\ufeff") for cell in cells] != header:
                yield f"{name}, line {line}", _row(header, cells)
            line, lines.characters = above + reader.line_num + 1, 0
    except csv.Error as error:
        advice = f'not valid CSV ({error}). Put the cell in double quotes, and write each " inside it twice.'
        raise InputError("InvalidData", advice, location=f"{name}, line {line}") from error
    except MalformedRowError as error:
        raise InputError("InvalidData", f"{error}. Fix that line.", location=f"{name}, line {line}") from error


class _Lines:
    """Counts characters until told that a row has ended, since one row may span any number of lines."""

    def __init__(self, file: IO[str]) -> None:
        self.characters = 0
        self._file = file

    def __iter__(self) -> Iterator[str]:
        while line := self._file.readline(MAX_ROW_CHARACTERS + 1):
            self.characters += len(line)
            check_size(self.characters)
            yield line


def _find_header(top: list[str], known_columns: Collection[str], usual: str) -> tuple[int, str]:
    """The number of lines above the header, and the separator."""
    first, widest = None, 0
    for above, line in enumerate(top):
        readings = []
        for separator in usual + _SEPARATORS:
            cells = next(csv.reader([line[:_MAX_HEADER_CHARACTERS]], delimiter=separator), [])
            filled = [cell.strip().lower() for cell in cells if cell.strip()]
            readings.append((sum(cell in known_columns for cell in filled), len(filled), separator))
        known, width, separator = max(readings, key=lambda reading: reading[:2])
        # A row of data may hold one known word too, but is no wider than the header above it.
        if known > 1 or (known and (width > widest or first is None)):
            return above, separator
        if line.strip(_SEPARATORS + ' "\n') and (first is None or widest == 1 < width):
            first = above, separator
        widest = max(widest, width) if first else 0
    return first or (0, usual)


def _header(cells: list[str]) -> list[str]:
    header = [cell.strip() for cell in cells]
    if len(set(filter(None, header))) < len(list(filter(None, header))):
        raise MalformedRowError("two columns have the same name")
    return header


def _row(header: list[str], cells: list[str]) -> dict[str, str]:
    if any(header[len(cells) :]) or any(map(str.strip, cells[len(header) :])):
        raise MalformedRowError(
            f"the row has {len(cells)} cells and the header has {len(header)}. The header must come first, and a "
            "cell that holds the separator or a line break needs double quotes"
        )
    row: dict[str, str] = {}
    for number, (column, cell) in enumerate(zip(header, cells, strict=False), 1):
        # pandas writes its index first, under an empty name. A later column with no name must not go unseen.
        if column or (row and cell.strip()):
            row[column or f"column {number}"] = cell
    return row
