"""The rows of a prediction on disk: each row's own fields, and its prompt as tokens. Both are read in small parts."""

import json
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy
import pyarrow
from numpy.typing import NDArray

from slurmtune_trainer.core.records import DataSizes
from slurmtune_trainer.data.examples import Json
from slurmtune_trainer.data.store import CONTENTS_FILE, CallSyntax

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

FIELDS_FILE, PROMPTS_FILE = "fields.jsonl", "prompts.arrow"
BLOCK_ROWS = 1024
_SCHEMA = pyarrow.schema(
    {"tokens": pyarrow.large_list(pyarrow.int32()), "tools": pyarrow.large_string(), "skipped": pyarrow.string()}
)


class Prompt(NamedTuple):
    tokens: NDArray[numpy.int32]
    tools: list[Json]
    skipped: str | None = None
    """Why the row cannot be asked."""


class PromptsInfo(DataSizes):
    """contents.json"""

    format: Literal[1] = 1
    digest: str
    """The data's part of the fingerprint."""
    largest_token: int
    skipped: dict[str, int]
    """Rows by the cause for which they cannot be asked."""
    first_skipped: dict[str, str]
    """The file and line of the first row with each cause."""
    call_syntax: CallSyntax
    stop_token: str


def write_prompts(folder: Path, prompts: Iterable[Prompt]) -> None:
    remaining = ((prompt.tokens, json.dumps(prompt.tools), prompt.skipped) for prompt in prompts)
    with pyarrow.ipc.new_file(str(folder / PROMPTS_FILE), _SCHEMA) as writer:
        while block := list(islice(remaining, BLOCK_ROWS)):
            writer.write_batch(pyarrow.record_batch(list(zip(*block, strict=True)), schema=_SCHEMA))


class PromptStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.contents = PromptsInfo.model_validate_json((folder / CONTENTS_FILE).read_bytes())
        self.sizes = DataSizes.model_validate(self.contents.model_dump(include=set(DataSizes.model_fields)))
        self.row_count = self.contents.summary.rows

    def tokenizer(self, trust_remote_code: bool) -> "PreTrainedTokenizerBase":
        from transformers import AutoTokenizer  # takes seconds, which a prepare with all in the cache can save

        folder = self.folder / "tokenizer"
        found: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        return found

    def prompts(self, rows: Iterable[int]) -> Iterator[Prompt]:
        """Quick for rows in rising order. The file is not mapped, or all that was read would count as memory."""
        with pyarrow.OSFile(str(self.folder / PROMPTS_FILE)) as file:
            reader, loaded = pyarrow.ipc.open_file(file), None
            for block, offset in (divmod(row, BLOCK_ROWS) for row in rows):
                if block != loaded:
                    loaded, (tokens, tools, skipped) = block, reader.get_batch(block).columns
                ids = numpy.array(tokens[offset].values, numpy.int32)
                yield Prompt(ids, json.loads(tools[offset].as_py()), skipped[offset].as_py())

    def fields(self) -> Iterator[bytes]:
        """Each row's own fields, as a JSON object."""
        with (self.folder / FIELDS_FILE).open("rb") as file:
            yield from (line.removesuffix(b"\n") for line in file)
