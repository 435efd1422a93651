"""What tuning did to each answer by the headline's metric, and the answers that the report shows for it."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Literal

from slurmtune_api.headline import headline_metric
from slurmtune_trainer.metrics.answer_metrics import exact_match
from slurmtune_trainer.metrics.graders.marks import Mark
from slurmtune_trainer.metrics.records import Answer
from slurmtune_trainer.reporting.report_data import ReportData

Outcome = Literal["fixed", "broken", "wrong", "right", "failed", "unmarked"]
# For each: its title where answers are right or wrong, its title where marks lie between, and how many are shown.
_GROUPS: dict[Outcome, tuple[str, str, int]] = {
    "fixed": ("Fixed", "Marked higher", 10),
    "broken": ("Broken", "Marked lower", 25),
    "wrong": ("Still wrong", "Marked the same", 10),
    "right": ("Right before and after", "Full marks before and after", 3),
    "failed": ("The grader failed", "The grader failed", 5),
    "unmarked": ("Not counted in the headline", "Not counted in the headline", 10),
}
_FOR_ONE_MODEL: dict[Outcome, tuple[str, str]] = {
    "wrong": ("Wrong", "Short of full marks"),
    "right": ("Right", "Full marks"),
}


@dataclass(frozen=True)
class MarkedPair:
    """Both models' answers to one prompt."""

    index: int
    base: Answer
    tuned: Answer
    base_mark: Mark
    tuned_mark: Mark

    @property
    def gain(self) -> float | None:
        was, now = self.base_mark.value, self.tuned_mark.value
        return None if was is None or now is None else now - was

    @property
    def outcome(self) -> Outcome:
        if self.gain is None:
            return "failed" if self.base_mark.error or self.tuned_mark.error else "unmarked"
        if self.gain:
            return "fixed" if self.gain > 0 else "broken"
        return "right" if self.tuned_mark.value == 1 else "wrong"


@dataclass(frozen=True)
class AnswerGroup:
    title: str
    total: int
    shown: list[MarkedPair]
    is_right_or_wrong: bool


def marked_pairs(run: ReportData) -> list[MarkedPair]:
    if not run.scores:
        return []
    # Answers from 0.1.0 say only whether they are right.
    metric = (headline_metric(run.scores) or next(iter(run.marks), "")) if run.scores.headline_metric else None
    own = run.marks.get(metric or "") or [(_mark(base, metric), _mark(tuned, metric)) for base, tuned in run.answers]
    return [MarkedPair(index, *both, *marks) for index, (both, marks) in enumerate(zip(run.answers, own, strict=True))]


def is_right_or_wrong(pairs: list[MarkedPair]) -> bool:
    return all(mark.value in (None, 0, 1) for pair in pairs for mark in (pair.base_mark, pair.tuned_mark))


def sample_answers(run: ReportData) -> list[AnswerGroup]:
    pairs, by_outcome = marked_pairs(run), defaultdict(list)
    for pair in pairs:
        by_outcome[pair.outcome].append(pair)
    is_binary, groups = is_right_or_wrong(pairs), []
    for outcome, (*titles, most) in _GROUPS.items():
        if own := by_outcome[outcome]:
            binary, graded = titles if run.has_two_models else _FOR_ONE_MODEL.get(outcome, titles)
            title = "Samples" if outcome == "unmarked" and own == pairs else binary if is_binary else graded
            groups.append(AnswerGroup(title, len(own), _most_telling_first(own)[:most], is_binary))
    return groups


def _mark(answer: Answer, metric: str | None) -> Mark:
    match metric:
        case None:
            return Mark(value=float(answer.right))
        case "exactMatch" if answer.has_reference and not answer.reference_calls:
            return Mark(value=float(exact_match(answer.answer, answer.reference)))
        case "exactCalls" if "exactCalls" in answer.call_verdicts:
            return Mark(value=float(answer.call_verdicts["exactCalls"]))
    return Mark()


def _most_telling_first(pairs: list[MarkedPair]) -> list[MarkedPair]:
    """The largest changes, then the lowest marks, from each data set in turn."""
    ranked = sorted(pairs, key=lambda pair: (-abs(pair.gain or 0), pair.tuned_mark.value or 0, pair.tuned.right))
    seen: Counter[str | None] = Counter()

    def turn(pair: MarkedPair) -> int:
        seen[pair.tuned.dataset] += 1
        return seen[pair.tuned.dataset]

    return [pair for _, pair in sorted([(turn(pair), pair) for pair in ranked], key=lambda entry: entry[0])]
