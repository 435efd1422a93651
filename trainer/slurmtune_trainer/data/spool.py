"""The one pass over the sources. It checks every row and digests it, and keeps a copy that cannot change."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO

from slurmtune_api.recipe import Dataset
from slurmtune_trainer.data.conversation import Conversation, MalformedRowError
from slurmtune_trainer.data.formats import to_conversation
from slurmtune_trainer.data.sources import rows_of
from slurmtune_trainer.errors import InputError


@dataclass(frozen=True)
class Spool:
    file: IO[str]
    digest: str
    has_tools: bool

    def __iter__(self) -> Iterator[tuple[str, Conversation]]:
        self.file.seek(0)
        for line in self.file:
            place, messages, tools = json.loads(line)
            yield place, Conversation(messages, tools)


def spool_conversations(datasets: Sequence[Dataset], file: IO[str]) -> Spool:
    content, has_tools = hashlib.sha256(), False
    for dataset in datasets:
        before = file.tell()
        for place, row in rows_of(dataset):
            try:
                conversation = to_conversation(row, dataset.format)
                # What is learned, not how it was saved: line ends, other columns and the file's kind do not count.
                learned = json.dumps([conversation.messages, conversation.tools], ensure_ascii=False, allow_nan=False)
                content.update(learned.encode())
            except MalformedRowError as error:
                raise InputError("InvalidData", f"{error}. Fix or remove this row.", location=place) from error
            except (ValueError, TypeError) as error:
                advice = "the row holds half a character, or a value that JSON lacks, such as NaN. Fix or remove it."
                raise InputError("InvalidData", advice, location=place) from error
            file.write(json.dumps([place, conversation.messages, conversation.tools]) + "\n")
            has_tools |= bool(conversation.tools) or any(turn["role"] == "tool" for turn in conversation.messages)
        if file.tell() == before:
            raise InputError("InvalidData", f"{dataset.source} has no rows in {dataset.split}. Check file and split.")
    return Spool(file, content.hexdigest(), has_tools)
