"""Reads the sources of a prediction once: checks and hashes every row, and copies it to a file that cannot change."""

import hashlib
import pickle
from collections.abc import Iterator, Sequence
from typing import IO

from slurmtune_api.recipe import Dataset
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.core.json_lines import json_line
from slurmtune_trainer.data.examples import Conversation, Document, Example, Json, Pair
from slurmtune_trainer.data.sources.dataset import items_of
from slurmtune_trainer.data.sources.findings import Findings, warnings_of
from slurmtune_trainer.data.tokenize.spool import uses_tools

Question = Conversation | Document
_RENAMED = "The rows have a field prediction already. It is kept as previous_prediction."


class QuestionSpool:
    def __init__(self, datasets: Sequence[Dataset], file: IO[bytes]) -> None:
        self._file, self.count, self.has_tools = file, 0, False
        self._has_renamed = False
        content, locations = hashlib.sha256(), hashlib.sha256()
        findings = [Findings(dataset, _refuse) for dataset in datasets]
        for dataset, found in zip(datasets, findings, strict=True):
            for location, row, example in items_of(dataset, need_answer=False, findings=found):
                fields, question = json_line(self._own_fields(row)), _question(example)
                content.update(fields + json_line(vars(question)))
                locations.update(json_line(location))
                pickle.dump((location, fields, question), file)
                self.count, self.has_tools = self.count + 1, self.has_tools or uses_tools(question)
        self.digest, self.locations_digest = content.hexdigest(), locations.hexdigest()
        self.formats = [found.format for found in findings]
        self.warnings = [_RENAMED] * self._has_renamed + warnings_of(findings)

    def __iter__(self) -> Iterator[tuple[str, bytes, Question]]:
        """Each row's location, its own fields as JSON, and what it asks."""
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self.count))

    def _own_fields(self, row: Json) -> Json:
        if "prediction" not in row:
            return row
        self._has_renamed = True
        chain = ["prediction"]  # the field of a still earlier run moves up too
        while chain[-1] in row:
            chain.append(f"previous_{chain[-1]}")
        return {f"previous_{name}" if name in chain else name: value for name, value in row.items()}


def _refuse(location: str, cause: str) -> None:
    """A row that the reader passed over would shift every later line of the result."""
    raise InputError("InvalidData", f"{cause}. Fix or remove this row.", location=location)


def _question(example: Example) -> Question:
    """The row without its last answer."""
    if isinstance(example, Document):
        return example
    messages = list(example.prompt if isinstance(example, Pair) else example.messages)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    return Conversation(messages, example.tools)
