"""Reads the sources once: validates and hashes every row, and copies it to a temporary file that cannot change."""

import hashlib
import json
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, NamedTuple

from slurmtune_api.recipe import Dataset
from slurmtune_trainer.core.records import RowKind
from slurmtune_trainer.data.examples import Document, Example, Pair
from slurmtune_trainer.data.prompting import Prompting
from slurmtune_trainer.data.sources.dataset import items_of
from slurmtune_trainer.data.sources.findings import Findings
from slurmtune_trainer.data.store import item_line
from slurmtune_trainer.data.tokenize.thinking import thinks


class Spooled(NamedTuple):
    source: int
    location: str
    example: Example | str
    """Or the cause for which the row is skipped."""
    item: bytes
    """The row as in its file, as a line of the store's items."""


@dataclass(frozen=True)
class Spool:
    file: IO[bytes]
    digest: str
    """Of the examples, and what rewards read: line ends, other columns and the file type do not count."""
    items_digest: str
    """Of all else that a folder of tokens keeps: the rows as in their files, and their locations."""
    has_tools: bool
    has_thinking: bool
    counts: list[int]
    """Examples of each source."""
    findings: list[Findings]

    def __iter__(self) -> Iterator[tuple[int, Spooled]]:
        """Each row with its offset."""
        offset, end = 0, self.file.seek(0, 2)
        while offset < end:
            row, following = self.at(offset), self.file.tell()
            yield offset, row
            offset = following

    def at(self, offset: int) -> Spooled:
        self.file.seek(offset)
        return Spooled(*pickle.load(self.file))


def spool_examples(
    datasets: Sequence[Dataset],
    file: IO[bytes],
    kind: RowKind = "conversations",
    *,
    prefer_pairs: bool = False,
    prompting: Prompting | None = None,
) -> Spool:
    content, items, counts = hashlib.sha256(), hashlib.sha256(), [0] * len(datasets)
    has_tools = has_thinking = False

    def skip(location: str, cause: str) -> None:
        items.update(json.dumps([location, cause]).encode())
        pickle.dump((source, location, cause, b""), file)

    findings = [Findings(dataset, skip) for dataset in datasets]
    for source, dataset in enumerate(datasets):
        rows = items_of(dataset, kind, prefer_pairs=prefer_pairs, findings=findings[source], prompting=prompting)
        for location, row, example in rows:
            content.update(json.dumps(list(vars(example).values()), ensure_ascii=False).encode())
            if prompting:
                content.update(item_line(0, "", prompting.graded_part(row)))
            items.update(item := item_line(source, location, row))
            pickle.dump((source, location, example, item), file)
            has_tools = has_tools or uses_tools(example)
            has_thinking = has_thinking or thinks(example)
            counts[source] += 1
    return Spool(file, content.hexdigest(), items.hexdigest(), has_tools, has_thinking, counts, findings)


def uses_tools(example: Example) -> bool:
    if isinstance(example, Document):
        return False
    messages = example.prompt + example.chosen + example.rejected if isinstance(example, Pair) else example.messages
    return bool(example.tools) or any(turn["role"] == "tool" for turn in messages)
