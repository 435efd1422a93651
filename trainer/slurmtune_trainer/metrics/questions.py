"""The rows of an eval set, the prompts that are asked, and the record of an answer to one."""

import json
from functools import cached_property
from pathlib import Path

from slurmtune_api.base import Json
from slurmtune_api.results import Metric
from slurmtune_trainer.data.store import EvalPrompt, TokenizedData
from slurmtune_trainer.metrics.answer_metrics import exact_match
from slurmtune_trainer.metrics.graders.marks import Sample
from slurmtune_trainer.metrics.records import Answer, EvalPart, SourceRow
from slurmtune_trainer.metrics.tool_calls import ParsedCalls, judge


class Questions:
    """Those of one part of an eval set."""

    def __init__(self, part: EvalPart, most: int) -> None:
        self.dataset, self.tokens = part.name, TokenizedData(Path(part.tokens_path))
        self.rows = [self.tokens.row(index) for index in self.tokens.contents.holdout]
        asked = [(place, row.question) for place, row in enumerate(self.rows) if row.question][:most]
        self._places, self.prompts = [place for place, _ in asked], [prompt for _, prompt in asked]

    @property
    def has_conversations(self) -> bool:
        return any(row.question for row in self.rows)

    @property
    def fitting_references(self) -> list[str]:
        """Without those that are too long for a row."""
        return [one.reference for at, one in zip(self._places, self.prompts, strict=True) if self.rows[at].sequences]

    @cached_property
    def source_rows(self) -> list[SourceRow]:
        items = self.tokens.holdout_items()
        return [
            SourceRow(location=items[at].location, row=items[at].row) if items else SourceRow() for at in self._places
        ]

    def perfect_answers(self) -> list[Answer]:
        """The references as answers. They show, before any training, what can be measured."""
        answers = [perfect_answer(prompt, self.tokens.contents.stop_token) for prompt in self.prompts]
        return [answer.model_copy(update={"dataset": self.dataset}) for answer in answers]


def _reference_of(prompt: EvalPrompt, stop_token: str) -> str:
    return prompt.reference.removesuffix(stop_token) if prompt.calls or prompt.answer is None else prompt.answer


def perfect_answer(prompt: EvalPrompt, stop_token: str) -> Answer:
    parsed = ParsedCalls(bool(prompt.calls), prompt.calls)
    return answer_record(prompt, _reference_of(prompt, stop_token), parsed, stop_token)


def answer_record(prompt: EvalPrompt, text: str, parsed: ParsedCalls | None, stop_token: str) -> Answer:
    """`parsed` is None where no parser fits the model's calls."""
    reference, has_reference = _reference_of(prompt, stop_token), bool(prompt.reference)
    # A row with no answer does not say that a call would be false.
    verdicts: dict[Metric, bool] = judge(parsed, prompt.calls, prompt.tools) if parsed and has_reference else {}
    right = verdicts.get("exactCalls", not verdicts.get("falseCalls")) if verdicts else exact_match(text, reference)
    return Answer(
        prompt=prompt.prompt,
        asked=prompt.asked,
        reference=reference,
        answer=text,
        right=bool(right) and has_reference,
        capped=False,
        calls=json.dumps(parsed.calls or [{}] * parsed.attempted if parsed else []),
        reference_calls=prompt.calls,
        call_verdicts=verdicts,
        has_reference=has_reference,
    )


def sample_of(answer: Answer, item: Json) -> Sample:
    """What a grader is given."""
    calls = json.loads(answer.calls)
    return Sample(answer.asked, answer.answer, calls, answer.reference, answer.reference_calls, item)


def samples_of(answers: list[Answer], rows: list[SourceRow]) -> list[Sample]:
    return [sample_of(answer, source.row) for answer, source in zip(answers, rows, strict=True)]
