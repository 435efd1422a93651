"""The confusion matrix of the tuned model, where the references are labels."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple

from slurmtune_trainer.metrics.answer_metrics import confusion
from slurmtune_trainer.reporting.report_data import ReportData

MOST_LABELS_IN_A_TABLE = 12
_ROOM_FOR_HEADINGS = 48  # characters, at a desk's width


class LabelRow(NamedTuple):
    label: str
    answered: list[int]
    """How often the tuned model gave each label, in the rows' order, and last how often it gave none."""
    base_right: int
    tuned_right: int

    @property
    def total(self) -> int:
        return sum(self.answered)

    @property
    def recall(self) -> float:
        return self.tuned_right / self.total


class Mistake(NamedTuple):
    reference: str
    answer: str
    is_label: bool
    times: int


@dataclass(frozen=True)
class ConfusionMatrix:
    rows: list[LabelRow]
    """The commonest label first."""
    mistakes: list[Mistake]
    """The commonest first."""
    base_gave_no_label: int

    @property
    def fits_a_table(self) -> bool:
        return len(self.rows) <= MOST_LABELS_IN_A_TABLE

    @property
    def headings(self) -> Literal["short", "named", "numbered"]:
        """Labels head the columns on any screen, on a wide one, or on none. Numbers for 0 or A would only mislead."""
        lengths = [len(row.label) for row in self.rows]
        return "short" if max(lengths) <= 3 else "named" if sum(lengths) <= _ROOM_FOR_HEADINGS else "numbered"

    def mistakes_for(self, label: str) -> list[Mistake]:
        return [mistake for mistake in self.mistakes if mistake.reference == label]

    @property
    def tuned_gave_no_label(self) -> int:
        return sum(row.answered[-1] for row in self.rows)


def confusion_matrix(run: ReportData, dataset: str | None) -> ConfusionMatrix | None:
    """None unless these rows were scored as labels, and for a data set that has all the rows."""
    scores = run.scores.of(dataset) if run.scores else None
    own = [(base, tuned) for base, tuned in run.answers if dataset in (None, tuned.dataset)]
    if not (scores and scores.majority is not None) or (dataset and len(own) == len(run.answers)):
        return None
    texts = [
        (tuned.reference, base.answer, tuned.answer)
        for base, tuned in own
        if tuned.has_reference and not tuned.reference_calls
    ]
    references, base_answers, tuned_answers = zip(*texts, strict=True)
    before, after = confusion(references, base_answers), confusion(references, tuned_answers)
    rows = [
        LabelRow(label, [row.get(given, 0) for given in (*after, None)], before[label].get(label, 0), row.get(label, 0))
        for label, row in after.items()
    ]
    given = Counter((reference.strip(), answer.strip()) for reference, _, answer in texts)
    mistakes = [Mistake(*pair, pair[1] in after, times) for pair, times in given.most_common() if pair[0] != pair[1]]
    return ConfusionMatrix(rows, mistakes, sum(row.get(None, 0) for row in before.values()))
