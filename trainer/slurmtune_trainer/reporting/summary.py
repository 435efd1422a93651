"""The headline, and what it means in plain words. The report and the model card both open with it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from slurmtune_api.evaluation import GateRule
from slurmtune_api.headline import headline_metric
from slurmtune_trainer.metrics.records import Answer
from slurmtune_trainer.reporting.comparisons import Comparison, ScoreSheet
from slurmtune_trainer.reporting.report_data import ReportData
from slurmtune_trainer.reporting.sample_answers import MarkedPair, is_right_or_wrong, marked_pairs

_TITLES = {
    "better": "The tuned model is better",
    "worse": "The tuned model is worse",
    "unclear": "No clear difference from the base model",
}
_TITLES_FOR_TOKENS = _TITLES | {
    "better": "The tuned model predicts the scored text better",
    "worse": "The tuned model predicts the scored text worse",
}
_TITLES_FOR_DISTANCE = _TITLES | {
    "better": "The student is nearer to its teacher",
    "worse": "The student is further from its teacher",
}
_UNITS = {"accuracy": "row", "teacher.kl": "answer", "preferenceAccuracy": "pair"}
_MOST_SETBACKS = 5


@dataclass(frozen=True)
class Summary:
    title: str
    tone: str
    """A verdict, or caution."""
    headline: Comparison
    sample: str
    """Such as 200 prompts."""
    findings: list[str]
    """They may become public: figures and the names of metrics and data sets, and nothing else of the user's."""
    setbacks: str
    """The other scores that got worse. Public too."""
    advice: list[str]
    """For the run's owner."""


def summarize(run: ReportData, sheets: list[ScoreSheet]) -> Summary | None:
    if not sheets or not (headline_metric(sheets[0].scores) or sheets[0].headline.definition.kind == "grader"):
        return None
    sheet, pairs = sheets[0], marked_pairs(run)
    headline = sheet.headline
    findings = list(_what_it_is_not(sheet))
    if run.has_two_models and headline.change:
        findings += [*_changed_answers(pairs), *_verdict(headline)]
    findings += _teacher(sheet)
    findings += [*_majority(sheet), *_json_fields(sheet), *_failed_marks(run, headline), *_capped(run, sheet, pairs)]
    if run.has_two_models and not sheet.scores.headline_metric:
        findings.append("An earlier release stored these scores, and did not test whether a change may be chance.")
    sample = _count(headline.samples or sheet.scores.rows, _UNITS.get(headline.metric, "prompt"))
    setbacks = _setbacks(sheets) if run.has_two_models else ""
    return Summary(*_title(run, sheet), headline, sample, findings, setbacks, list(_advice(run, sheet, pairs)))


def _title(run: ReportData, sheet: ScoreSheet) -> tuple[str, str]:
    verdict = sheet.headline.verdict
    # Every share is within 1 of the base's, so this rule breaks only where a gate would not trust the marks.
    any_score = GateRule(metric=sheet.headline.metric, worse_by_at_most=1)
    if sheet.headline.definition.kind == "grader" and any_score.breach(run.scores):
        return "The grader failed too often to tell", "caution"
    if not (run.has_two_models and verdict):
        return "The scores" if run.has_two_models else "The model's score", "unclear"
    if verdict == "better" and _loses_to_the_majority(sheet):
        return "Better than the base model, but no better than always giving one label", "caution"
    titles = {"accuracy": _TITLES_FOR_TOKENS, "teacher.kl": _TITLES_FOR_DISTANCE}
    title = titles.get(sheet.headline.metric, _TITLES)[verdict]
    if verdict == "better" and any(rule.breach(run.scores) for rule in run.gate):
        return f"{title}, but fails the gate", "caution"
    return title, verdict


def _changed_answers(pairs: list[MarkedPair]) -> Iterator[str]:
    if not (compared := [pair for pair in pairs if pair.gain is not None]):
        return
    outcomes, answers = Counter(pair.outcome for pair in compared), _count(len(compared), "answer")
    up, down = (f"{count:,}" if count else "none" for count in (outcomes["fixed"], outcomes["broken"]))
    if is_right_or_wrong(compared):
        wrong = f" It left {outcomes['wrong']:,} wrong." if outcomes["wrong"] else ""
        yield f"Of {answers}, tuning fixed {up} and broke {down}.{wrong}"
    else:
        yield f"Of {answers}, tuning raised the mark of {up} and lowered that of {down}."


def _verdict(row: Comparison) -> Iterator[str]:
    interval = f" (95% confidence interval {row.difference_range})" if row.difference_range else ""
    chance = "which may be chance" if row.verdict == "unclear" else "which chance is unlikely to give"
    yield f"The change is {row.difference}{interval}, {chance}."
    if row.smallest_gain:
        yield f"The smallest gain that this sample could show is {row.smallest_gain_text}."
    elif row.verdict == "unclear":
        yield "This sample is too small, or the models too alike, to show a gain."


def _what_it_is_not(sheet: ScoreSheet) -> Iterator[str]:
    if sheet.headline.metric == "accuracy":
        yield (
            "Token accuracy is no share of right answers. It counts the pieces of words that the model predicts when "
            "it is shown the reference up to there, so it can be high while every answer is wrong."
        )
    elif sheet.headline.metric == "preferenceAccuracy":
        yield "This counts the pairs whose chosen answer the model finds the likelier. It marks no generated answer."


def _teacher(sheet: ScoreSheet) -> Iterator[str]:
    if sheet.headline.teacher:
        yield f"The teacher scores {sheet.headline.teacher.text}."
    if (distance := sheet.rows.get("teacher.kl")) and distance is not sheet.headline:
        yield f"The distance to the teacher went from {distance.base.text} to {distance.tuned.text}."


def _loses_to_the_majority(sheet: ScoreSheet) -> bool:
    majority, exact = sheet.scores.majority, sheet.scores.tuned.exact_match
    return sheet.headline.metric == "exactMatch" and majority is not None and (exact or 0) <= majority


def _majority(sheet: ScoreSheet) -> Iterator[str]:
    majority, row = sheet.scores.majority, sheet.rows.get("exactMatch")
    if majority is None or not row:
        return
    sentence = f"Always giving the commonest label scores {majority:.1%}"
    if row is not sheet.headline:
        sentence += f" in exact match, where the model has {row.tuned.text}"
    if (row.tuned.value or 0) <= majority:
        sentence += ", so the model does not beat that"
    elif min(row.tuned.interval, default=1) <= majority:
        sentence += ", and the model's lead over that may be chance"
    yield f"{sentence}."


def _json_fields(sheet: ScoreSheet) -> Iterator[str]:
    """One wrong field, or another spacing, already fails an exact match."""
    valid, fields = sheet.rows.get("validJson"), sheet.rows.get("jsonFields")
    if valid and fields:
        yield f"{valid.tuned.text} of the answers are valid JSON, and {fields.tuned.text} of the fields are right."


def _failed_marks(run: ReportData, row: Comparison) -> Iterator[str]:
    if row.base.failed_marks or row.tuned.failed_marks:
        answers = _answers_of_each(run, row.base.failed_marks, row.tuned.failed_marks)
        yield f"The grader failed on {answers}, which the score leaves out."


def _cut_short(pairs: list[MarkedPair], metric: str) -> tuple[int, int]:
    """Each model's capped answers that lost marks, and might have kept them with more room."""

    def matters(answer: Answer, mark: float | None) -> bool:
        is_wrong_already = metric == "exactMatch" and not answer.reference.strip().startswith(answer.answer.strip())
        return answer.capped and mark is not None and mark < 1 and not is_wrong_already

    base = sum(matters(pair.base, pair.base_mark.value) for pair in pairs)
    return base, sum(matters(pair.tuned, pair.tuned_mark.value) for pair in pairs)


def _capped(run: ReportData, sheet: ScoreSheet, pairs: list[MarkedPair]) -> Iterator[str]:
    if sheet.scores.headline_metric and any(counts := _cut_short(pairs, sheet.headline.metric)):
        yield f"The length limit cut off {_answers_of_each(run, *counts)}, which may have cost marks."


def _setbacks(sheets: list[ScoreSheet]) -> str:
    """A data set is named once, and only for what all the rows together hide."""
    overall, *named = sheets
    worse = {row.metric: row for row in overall.rows.values() if row.verdict == "worse"}
    found = [(row.label, row) for row in worse.values() if row is not overall.headline]
    for sheet in named:
        own = [row for row in sheet.rows.values() if row.verdict == "worse" and row.metric not in worse]
        found += [(f"{row.label} on {sheet.dataset}", row) for row in own[:1]]
    shown = [f"{name} ({row.base.text} → {row.tuned.text})" for name, row in found[:_MOST_SETBACKS]]
    return ", ".join(shown) + (", and more" if len(found) > len(shown) else "")


def _advice(run: ReportData, sheet: ScoreSheet, pairs: list[MarkedPair]) -> Iterator[str]:
    scores, headline = sheet.scores, sheet.headline
    if headline.metric in _UNITS and scores.prompts and not run.graders:
        yield "A grader in evaluation.graders would give a share of right answers."
    if run.has_two_models and headline.verdict == "unclear":
        if headline.metric not in _UNITS and scores.prompts < scores.rows:
            yield "To show a smaller gain, raise evaluation.prompts."
        else:
            is_held_out = run.recipe.trains and not run.eval_datasets
            yield f"To show a smaller gain, {'raise data.holdoutRows' if is_held_out else 'score on more rows'}."
    if any(_capped(run, sheet, pairs)):
        yield "evaluation.maxNewTokens sets the length limit."


def _answers_of_each(run: ReportData, base: int, tuned: int) -> str:
    if not run.has_two_models:
        return _count(tuned, "answer")
    return f"{_count(base, 'answer')} of the base model and {tuned:,} of the tuned one"


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
