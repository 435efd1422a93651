"""The rows that a run is scored on, pinned in prepare, and which metrics they can give."""

from pathlib import Path

from slurmtune_api.aftermath import Evaluation
from slurmtune_api.base import digest
from slurmtune_api.recipe import BaseModelSpec
from slurmtune_api.results import Metric
from slurmtune_trainer.data.build import tokens_of
from slurmtune_trainer.data.store import Question, Row, Tokens
from slurmtune_trainer.errors import InputError
from slurmtune_trainer.inputs import Busy
from slurmtune_trainer.model_checks import check_capacity
from slurmtune_trainer.origin import Origin
from slurmtune_trainer.planning.study import Study
from slurmtune_trainer.records import Exam

_NEEDS: dict[Metric, str] = {
    "loss": "a row",
    "accuracy": "a row",
    "validCalls": "a prompt that needs a call",
    "exactCalls": "a prompt that needs a call",
    "falseCalls": "a prompt that offers tools and needs none",
    "chatLoss": "a conversation",
    "preferenceAccuracy": "a pair of answers",
}


def set_exam(evaluation: Evaluation, study: Study, tokens: Tokens, cache: Path, busy: Busy) -> Exam:
    if evaluation.datasets:
        # Through the tokenizer of training, which holds the template as it was trained.
        origin = Origin(tokens.tokenizer_folder, tokens.tokenizer_folder)
        recipe = study.recipe.model_copy(update={"datasets": evaluation.datasets})
        tokens = tokens_of(recipe, origin, cache, busy, scoring_only=True)
        check_capacity(study.shape, tokens.contents)
    key = digest([tokens.contents.digest, evaluation.prompts, evaluation.max_new_tokens])
    return Exam(key=key, tokens_path=str(tokens.folder), sizes=tokens.sizes)


def questions_of(rows: list[Row], evaluation: Evaluation) -> list[Question]:
    return [row.question for row in rows if row.question][: evaluation.prompts]


def is_plain_chat(row: Row) -> bool:
    return bool(row.question and not row.question.tools)


def check_gate(evaluation: Evaluation, exam: Exam, model: BaseModelSpec) -> None:
    """A rule on a metric that these rows cannot give would fail the run only after all its GPU hours."""
    if not evaluation.gate:
        return
    tokens = Tokens(Path(exam.tokens_path))
    rows = [tokens.row(index) for index in tokens.contents.holdout]
    questions = questions_of(rows, evaluation)
    calls = any(question.calls for question in questions)
    possible: dict[Metric, bool] = {
        "validCalls": calls,
        "exactCalls": calls,
        "falseCalls": any(question.tools and not question.calls for question in questions),
        "chatLoss": bool(questions) or any(map(is_plain_chat, rows)),
        "preferenceAccuracy": any(row.rejected for row in rows),
    }
    for rule in evaluation.gate:
        if not possible.get(rule.metric, bool(rows)):
            raise InputError(
                "InvalidGate",
                f"The gate's {rule.metric} needs {_NEEDS[rule.metric]}, and the {len(rows)} rows to score, with "
                f"{len(questions)} prompts, have none. Remove the rule, or add such rows to evaluation.datasets.",
            )
    if any(rule.metric.endswith("Calls") for rule in evaluation.gate):
        from slurmtune_trainer.evaluate.readers import choose_reader

        contents, tokenizer = tokens.contents, tokens.tokenizer(model.trust_remote_code)
        if not choose_reader(contents.call_syntax, tokenizer, contents.stop_token, questions):
            advice = "No parser fits this model's calls, so the gate cannot judge them. Set data.toolFormat to json."
            raise InputError("InvalidGate", advice)
