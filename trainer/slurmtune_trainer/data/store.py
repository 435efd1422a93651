"""Tokenised data on disk. It is memory-mapped, so a rank reads only the rows that it trains on."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy
import pyarrow

from slurmtune_api.base import Model
from slurmtune_api.results import DataSummary
from slurmtune_trainer.data.conversation import Json

CallSyntax = Literal["native", "hermes", "json"]

_SCHEMA = pyarrow.schema(
    {
        "tokens": pyarrow.list_(pyarrow.list_(pyarrow.int32())),
        "trained": pyarrow.list_(pyarrow.list_(pyarrow.bool_())),
        "question": pyarrow.string(),
    }
)


@dataclass(frozen=True)
class Sequence:
    tokens: list[int]
    trained: list[bool]


@dataclass(frozen=True)
class Question:
    """The turn of a row that a model is asked to answer, when the row is scored."""

    prompt: str
    reference: str
    calls: list[Json]
    tools: list[Json]


@dataclass(frozen=True)
class Row:
    sequences: list[Sequence]
    question: Question


class Contents(Model):
    """contents.json"""

    format: Literal[1] = 1
    summary: DataSummary
    holdout: list[int]
    longest: int
    largest_token: int
    skipped: dict[str, int]
    """Rows by the cause for which they were skipped."""
    first_skipped: dict[str, str]
    """The place of the first row with each cause."""
    call_syntax: CallSyntax
    stop_token: str


def write_rows(folder: Path, rows: Iterable[Row]) -> None:
    remaining = iter(rows)
    with pyarrow.ipc.new_file(str(folder / "rows.arrow"), _SCHEMA) as writer:
        while batch := list(islice(remaining, 512)):
            columns = [
                [[sequence.tokens for sequence in row.sequences] for row in batch],
                [[sequence.trained for sequence in row.sequences] for row in batch],
                [json.dumps(asdict(row.question)) for row in batch],
            ]
            writer.write_batch(pyarrow.record_batch(columns, schema=_SCHEMA))


class Tokens:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tokenizer_folder = folder / "tokenizer"
        self.contents = Contents.model_validate_json((folder / "contents.json").read_bytes())
        self.summary = self.contents.summary
        self._table = pyarrow.ipc.open_file(pyarrow.memory_map(str(folder / "rows.arrow"))).read_all()
        self.train_rows = numpy.delete(numpy.arange(len(self._table)), self.contents.holdout)

    def sequences(self, rows: Iterable[int]) -> list[Sequence]:
        return [
            Sequence(tokens, trained)
            for row in rows
            for tokens, trained in zip(self._table[0][row].as_py(), self._table[1][row].as_py(), strict=True)
        ]

    def question(self, row: int) -> Question:
        return Question(**json.loads(self._table["question"][row].as_py()))
