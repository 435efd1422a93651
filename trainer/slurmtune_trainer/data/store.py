"""Tokenised data on disk. It is memory-mapped, so a rank reads only the rows that it trains on."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

import numpy
import pyarrow
from numpy.typing import NDArray

from slurmtune_trainer.core.records import DataSizes
from slurmtune_trainer.data.examples import Json

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

CallSyntax = Literal["native", "hermes", "json"]
ROWS_FILE, ORDER_FILE, CONTENTS_FILE = "rows.arrow", "train_rows.npy", "contents.json"
ITEMS_FILE, PROMPT_KEYS_FILE, SKIPPED_FILE = "holdout_items.jsonl", "prompt_keys.npy", "skipped.jsonl"

_ITEM_JSON = json.JSONEncoder(default=str)  # Parquet has dates, decimals and bytes
_SCHEMA = pyarrow.schema(
    {
        "tokens": pyarrow.list_(pyarrow.list_(pyarrow.int32())),
        "trained": pyarrow.list_(pyarrow.list_(pyarrow.bool_())),
        "rejected_from": pyarrow.int32(),
        "question": pyarrow.large_string(),
    }
)
_PROMPTED_SCHEMA = pyarrow.schema(
    [*_SCHEMA, ("prompt", pyarrow.list_(pyarrow.int32())), ("item", pyarrow.large_binary())]
)


@dataclass(frozen=True)
class TokenSequence:
    tokens: list[int]
    trained: list[bool]

    @classmethod
    def answering(cls, prompt: list[int], answer: list[int]) -> "TokenSequence":
        return cls(prompt + answer, [False] * len(prompt) + [True] * len(answer))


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
    """For a pair, those of the chosen answer. Empty where only a prompt is needed, and no answer is there or fits."""
    question: EvalPrompt | None = None
    """None for plain text."""
    rejected: list[TokenSequence] = field(default_factory=list)
    prompt: list[int] = field(default_factory=list)
    """The question's prompt as scoring encodes it. Only for a task that needs no answers."""


class Item(NamedTuple):
    """A row as in its file, with every column."""

    source: int
    location: str
    row: Json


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
    has_thinking: bool = False
    """Whether the template was chosen for answers that think."""
    first_row: str = ""
    """The first row as the model sees it, cut short. It is the user's text, so no job reports it."""


def item_line(source: int, location: str, row: Json) -> bytes:
    return _ITEM_JSON.encode([source, location, row]).encode() + b"\n"


def write_rows(folder: Path, rows: Iterable[tuple[Row, bytes]], *, with_prompts: bool) -> None:
    """Each row comes with its `item_line`, which is kept only beside a prompt."""
    remaining, schema = iter(rows), _PROMPTED_SCHEMA if with_prompts else _SCHEMA
    with pyarrow.ipc.new_file(str(folder / ROWS_FILE), schema) as writer:
        while pairs := list(islice(remaining, 512)):
            batch = [row for row, _ in pairs]
            columns = [
                [[sequence.tokens for sequence in row.sequences + row.rejected] for row in batch],
                [[sequence.trained for sequence in row.sequences + row.rejected] for row in batch],
                [len(row.sequences) for row in batch],
                [row.question and json.dumps(vars(row.question)) for row in batch],
                [row.prompt for row in batch],
                [item for _, item in pairs],
            ]
            writer.write_batch(pyarrow.record_batch(columns[: len(schema)], schema=schema))


class Rows(Protocol):
    def row(self, index: int) -> Row: ...

    def item(self, index: int) -> Json:
        """The row as in its file. Only for a task that needs no answers."""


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
        tokens, trained, rejected_from, question, *ids = (column[index].as_py() for column in self._table.columns[:5])
        sequences = list(map(TokenSequence, tokens, trained))
        prompt = question and EvalPrompt(**json.loads(question))
        return Row(sequences[:rejected_from], prompt, sequences[rejected_from:], *ids)

    def item(self, index: int) -> Json:
        return Item(*json.loads(self._table["item"][index].as_py())).row

    def holdout_items(self) -> list[Item] | None:
        """In the order of `contents.holdout`. None for packed blocks, and in tokens from 0.1.0."""
        if not (self.folder / ITEMS_FILE).exists():
            return None
        with (self.folder / ITEMS_FILE).open("rb") as lines:
            return [Item(*json.loads(line)) for line in lines]

    def trained_prompt_keys(self) -> NDArray[numpy.uint64] | None:
        """For each row of an epoch, a hash of its user messages. None in tokens from 0.1.0."""
        return self._prompt_keys(self.train_rows)

    def holdout_prompt_keys(self) -> NDArray[numpy.uint64] | None:
        return self._prompt_keys(numpy.array(self.contents.holdout, int))

    def _prompt_keys(self, rows: NDArray[numpy.int_]) -> NDArray[numpy.uint64] | None:
        file = self.folder / PROMPT_KEYS_FILE
        return numpy.load(file)[rows] if file.exists() else None


def shown_row(tokens: TokenizedData, tokenizer: "PreTrainedTokenizerBase", index: int) -> str:
    return as_the_model_sees_it(tokens.row(index), tokenizer)


def as_the_model_sees_it(row: Row, tokenizer: "PreTrainedTokenizerBase") -> str:
    """Trained text stands in ⟦ ⟧."""
    if row.prompt and row.question:
        reference = row.question.reference
        return str(tokenizer.decode(row.prompt)) + (f"\n(reference)\n{reference}" if reference else "")

    def marked(sequence: TokenSequence) -> str:
        runs = groupby(zip(sequence.tokens, sequence.trained, strict=True), key=lambda pair: pair[1])
        texts = ((trained, tokenizer.decode([token for token, _ in run])) for trained, run in runs)
        return "".join(f"⟦{text}⟧" if trained else str(text) for trained, text in texts)

    return "\n(then)\n".join(map(marked, row.sequences)) + "".join(f"\n(rejected)\n{marked(s)}" for s in row.rejected)
