"""The rows of an eval set, the prompts that are asked, and the record of an answer to one."""

import json
from functools import cached_property
from pathlib import Path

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

    @cached_property
    def source_rows(self) -> list[SourceRow]:
        items = self.tokens.holdout_items()
        return [
            SourceRow(location=items[at].location, row=items[at].row) if items else SourceRow() for at in self._places
        ]

    def reference_of(self, prompt: EvalPrompt) -> str:
        if prompt.calls or prompt.answer is None:
            return prompt.reference.removesuffix(self.tokens.contents.stop_token)
        return prompt.answer

    def perfect_answers(self) -> list[Answer]:
        """The references as answers. They show, before any training, what can be measured."""
        return [
            self.record(prompt, self.reference_of(prompt), ParsedCalls(bool(prompt.calls), prompt.calls))
            for prompt in self.prompts
        ]

    def record(self, prompt: EvalPrompt, text: str, parsed: ParsedCalls | None, *, capped: bool = False) -> Answer:
        """`parsed` is None where no parser fits the model's calls."""
        reference = self.reference_of(prompt)
        verdicts: dict[Metric, bool] = judge(parsed, prompt.calls, prompt.tools) if parsed else {}
        right = verdicts.get("exactCalls", not verdicts.get("falseCalls")) if verdicts else exact_match(text, reference)
        return Answer(
            prompt=prompt.prompt,
            asked=prompt.asked,
            reference=reference,
            answer=text,
            right=bool(right),
            capped=capped,
            dataset=self.dataset,
            calls=json.dumps(parsed.calls or [{}] * parsed.attempted if parsed else []),
            reference_calls=prompt.calls,
            call_verdicts=verdicts,
        )


def samples_of(answers: list[Answer], rows: list[SourceRow]) -> list[Sample]:
    """What graders are given."""
    return [
        Sample(one.asked, one.answer, json.loads(one.calls), one.reference, one.reference_calls, source.row)
        for one, source in zip(answers, rows, strict=True)
    ]
