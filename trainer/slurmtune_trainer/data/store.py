"""Tokenised data on disk. It is memory-mapped, so a rank reads only the rows that it trains on."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy
import pyarrow

from slurmtune_trainer.core.records import DataSizes
from slurmtune_trainer.data.examples import Json

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

CallSyntax = Literal["native", "hermes", "json"]
ROWS_FILE, ORDER_FILE, CONTENTS_FILE = "rows.arrow", "train_rows.npy", "contents.json"

_SCHEMA = pyarrow.schema(
    {
        "tokens": pyarrow.list_(pyarrow.list_(pyarrow.int32())),
        "trained": pyarrow.list_(pyarrow.list_(pyarrow.bool_())),
        "rejected_from": pyarrow.int32(),
        "question": pyarrow.large_string(),
    }
)


@dataclass(frozen=True)
class TokenSequence:
    tokens: list[int]
    trained: list[bool]


@dataclass(frozen=True)
class EvalPrompt:
    """The prompt that a model answers when a row is evaluated, with the reference answer."""

    prompt: str
    reference: str
    calls: list[Json]
    tools: list[Json]
    asked: str = ""
    answer: str | None = None
    """The reference as the row gives it, without thinking or the template's marks. None in tokens from 0.1.0."""


@dataclass(frozen=True)
class Row:
    sequences: list[TokenSequence]
    """For a pair, those of the chosen answer."""
    question: EvalPrompt | None = None
    """None for plain text."""
    rejected: list[TokenSequence] = field(default_factory=list)


class DataInfo(DataSizes):
    """contents.json"""

    format: Literal[1] = 1
    digest: str
    """The data's part of the fingerprint."""
    read: int
    """Rows read from the sources. For pretrain, the summary counts packed blocks instead."""
    holdout: list[int]
    largest_token: int
    skipped: dict[str, int]
    """Rows by the cause for which they were skipped."""
    first_skipped: dict[str, str]
    """The file and line of the first row with each cause."""
    call_syntax: CallSyntax
    stop_token: str
    stop_token_id: int


def write_rows(folder: Path, rows: Iterable[Row]) -> None:
    remaining = iter(rows)
    with pyarrow.ipc.new_file(str(folder / ROWS_FILE), _SCHEMA) as writer:
        while batch := list(islice(remaining, 512)):
            columns = [
                [[sequence.tokens for sequence in row.sequences + row.rejected] for row in batch],
                [[sequence.trained for sequence in row.sequences + row.rejected] for row in batch],
                [len(row.sequences) for row in batch],
                [row.question and json.dumps(vars(row.question)) for row in batch],
            ]
            writer.write_batch(pyarrow.record_batch(columns, schema=_SCHEMA))


class TokenizedData:
    def __init__(self, folder: Path, rows_file: Path | None = None) -> None:
        self.folder = folder
        self.tokenizer_folder = folder / "tokenizer"
        self.contents = DataInfo.model_validate_json((folder / CONTENTS_FILE).read_bytes())
        self.summary = self.contents.summary
        self.sizes = DataSizes.model_validate(self.contents.model_dump(include=set(DataSizes.model_fields)))
        self.train_rows = numpy.load(folder / ORDER_FILE)
        """The rows of one epoch. With shares, a row may be there several times, or not at all."""
        self._table = pyarrow.ipc.open_file(pyarrow.memory_map(str(rows_file or folder / ROWS_FILE))).read_all()

    def tokenizer(self, trust_remote_code: bool) -> "PreTrainedTokenizerBase":
        from transformers import AutoTokenizer  # takes seconds, and most readers of tokens need none

        found: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            self.tokenizer_folder, trust_remote_code=trust_remote_code
        )
        return found

    def row(self, index: int) -> Row:
        tokens, trained, rejected_from, question = (column[index].as_py() for column in self._table.columns)
        sequences = list(map(TokenSequence, tokens, trained))
        prompt = question and EvalPrompt(**json.loads(question))
        return Row(sequences[:rejected_from], prompt, sequences[rejected_from:])
