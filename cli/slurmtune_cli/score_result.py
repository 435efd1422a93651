"""What `score` prints: a run's metrics, for one model."""

from collections import Counter
from collections.abc import Iterator

from slurmtune_api.base import Json
from slurmtune_api.evaluation import are_too_many_failed
from slurmtune_api.headline import headline_word
from slurmtune_cli.prompts import Prompt
from slurmtune_cli.server import Answer
from slurmtune_trainer.metrics import answer_metrics, records
from slurmtune_trainer.metrics.graders.marks import Mark
from slurmtune_trainer.metrics.observations import Marks
from slurmtune_trainer.metrics.registry import ModelOutputs, observe_all
from slurmtune_trainer.metrics.tool_calls import call_metrics


class ScoreResult:
    def __init__(self, prompts: list[Prompt], answers: list[Answer], marks: dict[str, list[Mark]]) -> None:
        self._answers, self._marks = answers, marks
        recorded = list(map(_record, prompts, answers))
        # BFCL's rows have only call metrics, and a row with no answer only graders.
        self._outputs = ModelOutputs([], [one for one in recorded if one.reference or one.reference_calls], [])
        observed = observe_all(self._outputs)
        observed |= {name: Marks([mark.value for mark in own]) for name, own in marks.items()}
        self._estimates = {name: estimate for name, one in observed.items() if (estimate := one.estimate())}
        self._estimates |= call_metrics([one.call_verdicts for one in recorded]).items()
        self._failed = Counter(name for name, own in marks.items() for mark in own if mark.error)

    @property
    def has_too_many_failed_marks(self) -> bool:
        return any(are_too_many_failed(count, self._marked(name)) for name, count in self._failed.items())

    def _marked(self, grader: str) -> int:
        return sum(mark != Mark() for mark in self._marks[grader])

    def fields(self) -> Json:
        values = {name: estimate.value for name, estimate in self._estimates.items()}
        graders = {name: values.pop(name) for name in self._marks if name in values}
        fields: Json = {"headline": self._headline(), **values}
        if self._marks:
            fields |= {"graders": graders, "failedMarks": {name: self._failed[name] for name in self._marks}}
        if labelled := self._outputs.texts_if("labels"):
            references, answers = [one.reference for one in labelled], [one.answer for one in labelled]
            matrix = answer_metrics.confusion(references, answers)
            fields["majority"] = round(answer_metrics.majority(references), 4)
            fields["confusion"] = {
                label: {"(no label)" if given is None else given: count for given, count in row.items()}
                for label, row in matrix.items()
            }
        return fields | {
            "prompts": len(self._answers),
            "samples": {name: estimate.samples for name, estimate in self._estimates.items()},
            "intervals": {name: estimate.interval for name, estimate in self._estimates.items()},
            "cappedAnswers": sum(answer.capped for answer in self._answers),
        }

    def _headline(self) -> str:
        """The first grader, or else the way of being right that most of the rows have."""
        found = self._estimates
        if not (metric := next(iter(self._marks), None)):
            rightness = [name for name in ("exactCalls", "exactMatch") if name in found and not self._is_unfair(name)]
            fallback = "falseCalls" if "falseCalls" in found else "exactMatch"
            metric = max(rightness, key=lambda name: found[name].samples, default=fallback)
        value = f"{found[metric].value:.0%}" if metric in found else "unknown"
        return f"{'false calls' if metric == 'falseCalls' else headline_word(metric)} {value}"

    def _is_unfair(self, metric: str) -> bool:
        """A long answer can be right in other words than the reference's."""
        return metric == "exactMatch" and self._outputs.kind == "long"

    def warnings(self) -> Iterator[str]:
        total = len(self._answers)
        if in_text := sum(answer.in_text for answer in self._answers):
            yield (
                f"{in_text} of {total} answers had their calls in content, and were judged from there. "
                "Other clients will miss those calls: check the server's tool parser."
            )
        if capped := sum(answer.capped for answer in self._answers):
            yield f"{capped} of {total} answers were cut off. Raise --max-new-tokens."
        for name, count in self._failed.items():
            yield f"Grader {name} failed on {count} of {self._marked(name)} answers, which its mean leaves out."
        if not self._marks and self._is_unfair("exactMatch") and not self._estimates.keys() - {"exactMatch"}:
            yield "The references are long, so exact match says little. Add a --grader, such as number or a judge."
        texts = self._outputs.texts  # a server gives calls apart from the text, which is then always empty
        if same := ModelOutputs([], texts, []).same_answers():
            yield f"The model gives the same answer to {same} of {len(texts)} prompts that need no call."


def _record(prompt: Prompt, answer: Answer) -> records.Answer:
    sample, verdicts = prompt.sample, prompt.judge(answer.parsed)
    is_exact = answer_metrics.exact_match(answer.text, sample.reference)
    return records.Answer(
        prompt=sample.prompt,
        asked=sample.prompt,
        reference=sample.reference,
        answer=answer.text,
        right=verdicts.get("exactCalls", not verdicts.get("falseCalls")) if verdicts else is_exact,
        capped=answer.capped,
        reference_calls=sample.reference_calls,
        call_verdicts=verdicts,
    )
