"""A prediction's files: the answers so far, saved by row so that any number of GPUs can go on, and then the result."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

from slurmtune_api.base import Model
from slurmtune_api.exits import Exit
from slurmtune_trainer.core.errors import StageError
from slurmtune_trainer.core.files import atomic_write
from slurmtune_trainer.core.json_lines import json_line
from slurmtune_trainer.core.prediction_record import DETAILS_FILE, PREDICTIONS_FILE, RECORD_FILE, PredictionRecord
from slurmtune_trainer.core.records import Prepared, load
from slurmtune_trainer.data.prompt_store import BLOCK_ROWS, PromptStore
from slurmtune_trainer.runtime.workspace import Workspace


class PreparedPrediction(Prepared):
    """recipe.json. Its tokens_path is a PromptStore, and its steps are rows."""

    max_new_tokens: int


class Answer(Model):
    text: str | None = None
    """None for a row that was not asked."""
    thinking: str | None = None
    tool_calls: str | None = None
    """As JSON, since a model's arguments may hold half a character."""
    capped: bool = False
    skipped: str | None = None


class AnswerBlock(Model):
    """checkpoints/answers-<n>.json: those of the rows from n * BLOCK_ROWS that have been answered."""

    format: Literal[1] = 1
    answers: dict[int, Answer] = {}


class Predictions:
    """Only rank 0 has one. It holds no more than the answers since the last save."""

    def __init__(self, workspace: Workspace, store: PromptStore, heartbeat: Callable[[], None]) -> None:
        self._workspace, self._store, self._heartbeat = workspace, store, heartbeat
        self._unsaved: dict[int, dict[int, Answer]] = {}
        self.saved = self.answered = sum(len(answers) for _, answers in self._blocks())

    def unanswered(self) -> Iterator[int]:
        """In rising order. A block that is lost or cut short is simply answered again."""
        return (row for rows, answers in self._blocks() for row in rows if row not in answers)

    def add(self, answers: dict[int, Answer]) -> None:
        self.answered += len(answers)
        for row, answer in answers.items():
            self._unsaved.setdefault(row // BLOCK_ROWS, {})[row] = answer

    def save(self) -> None:
        for block, answers in self._unsaved.items():
            content = AnswerBlock(answers=self._load(block) | answers).model_dump_json(exclude_defaults=True)
            with atomic_write(self._file(block), self._workspace.ownership.check) as draft:
                draft.write_text(content, encoding="utf-8")
        self._unsaved, self.saved = {}, self.answered

    def publish(self) -> None:
        """Joins each row with its answer."""
        workspace, results, capped = self._workspace, self._workspace.results, 0
        with (
            workspace.atomic_write(results / PREDICTIONS_FILE) as predictions_draft,
            workspace.atomic_write(results / DETAILS_FILE) as details_draft,
            predictions_draft.open("wb") as predictions,
            details_draft.open("wb") as details,
        ):
            for line, (fields, answer) in enumerate(zip(self._store.fields(), self._answers(), strict=True), 1):
                opening = b"{" if fields == b"{}" else fields.removesuffix(b"}") + b", "
                predictions.write(opening + b'"prediction": ' + json_line(answer.text) + b"}\n")
                if more := _details(answer):
                    details.write(json_line({"line": line} | more) + b"\n")
                capped += answer.capped
        sizes = {name: (results / name).stat().st_size for name in (PREDICTIONS_FILE, DETAILS_FILE)}
        workspace.store(results / RECORD_FILE, PredictionRecord(sizes=sizes, capped=capped))

    def _answers(self) -> Iterator[Answer]:
        for rows, answers in self._blocks():
            if len(answers) < len(rows):
                raise StageError(Exit.FILES_MISSING, "Answers that were saved have gone from storage.scratch.")
            yield from (answers[row] for row in rows)

    def _blocks(self) -> Iterator[tuple[range, dict[int, Answer]]]:
        for block, start in enumerate(range(0, self._store.row_count, BLOCK_ROWS)):
            self._heartbeat()
            yield range(start, min(start + BLOCK_ROWS, self._store.row_count)), self._load(block)

    def _load(self, block: int) -> dict[int, Answer]:
        return (load(AnswerBlock, self._file(block)) or AnswerBlock()).answers

    def _file(self, block: int) -> Path:
        return self._workspace.scratch / f"answers-{block}.json"


def _details(answer: Answer) -> dict[str, Any]:
    details = answer.model_dump(exclude={"text"}, exclude_defaults=True)
    return details | ({"toolCalls": json.loads(answer.tool_calls)} if answer.tool_calls else {})
