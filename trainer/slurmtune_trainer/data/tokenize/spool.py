"""Reads the sources once: validates and hashes every row, and copies it to a temporary file that cannot change."""

import hashlib
import json
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO

from slurmtune_api.recipe import Dataset
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.data.examples import Document, Example, Pair
from slurmtune_trainer.data.sources.dataset import examples_of


@dataclass(frozen=True)
class Spool:
    file: IO[bytes]
    digest: str
    has_tools: bool
    counts: list[int]
    """Rows of each source."""

    def __iter__(self) -> Iterator[tuple[int, str, Example]]:
        """Each row's source index, location and example."""
        self.file.seek(0)
        for source, count in enumerate(self.counts):
            for _ in range(count):
                location, example = pickle.load(self.file)
                yield source, location, example


def spool_examples(
    datasets: Sequence[Dataset], file: IO[bytes], *, prefer_pairs: bool = False, need_pairs: bool = False
) -> Spool:
    content, has_tools, counts = hashlib.sha256(), False, [0] * len(datasets)
    for source, dataset in enumerate(datasets):
        for location, example in examples_of(dataset, prefer_pairs=prefer_pairs):
            if need_pairs and not isinstance(example, Pair):
                advice = "the task dpo needs a chosen and a rejected answer in each row. Name them with columns."
                raise InputError("InvalidData", advice, location=location)
            # Hashes the example, not the file: line ends, other columns and the file type do not count.
            content.update(json.dumps(list(vars(example).values()), ensure_ascii=False).encode())
            pickle.dump((location, example), file)
            has_tools = has_tools or uses_tools(example)
            counts[source] += 1
    return Spool(file, content.hexdigest(), has_tools, counts)


def uses_tools(example: Example) -> bool:
    if isinstance(example, Document):
        return False
    messages = example.prompt + example.chosen + example.rejected if isinstance(example, Pair) else example.messages
    return bool(example.tools) or any(turn["role"] == "tool" for turn in messages)
