"""How each metric follows from a model's outputs. Its name, unit and direction are in the API's results.py."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from slurmtune_api.evaluation import Evaluation
from slurmtune_api.recipe import BaseModelSpec
from slurmtune_api.results import Metric
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.core.records import Answer, EvalSet
from slurmtune_trainer.data.store import EvalPrompt, Row, TokenizedData
from slurmtune_trainer.metrics.statistics import Estimate, per_token, proportion, share_of_tokens
from slurmtune_trainer.metrics.tool_calls import call_metrics


class RowTotals(NamedTuple):
    """Sums over the answer tokens of one row."""

    loss: float
    correct: float
    tokens: int

    @property
    def mean_loss(self) -> float:
        return self.loss / self.tokens


class ModelOutputs(NamedTuple):
    rows: list[RowTotals]
    pairs: list[tuple[RowTotals, RowTotals]]
    """The chosen and the rejected answer."""
    chat: list[RowTotals]
    answers: list[Answer]
    call_verdicts: list[dict[Metric, bool]]


class MetricDefinition(NamedTuple):
    label: str
    description: str
    compute: Callable[[ModelOutputs], Estimate | None]
    needs: str = "a row"
    """For the message when a gate names the metric and `is_measurable` says no."""
    is_measurable: Callable[[list[Row], list[EvalPrompt]], bool] = lambda rows, _: bool(rows)


def _mean_loss(rows: list[RowTotals]) -> Estimate | None:
    return per_token([row.loss for row in rows], [row.tokens for row in rows]) if rows else None


def _preference_accuracy(outputs: ModelOutputs) -> Estimate | None:
    wins = [chosen.mean_loss < rejected.mean_loss for chosen, rejected in outputs.pairs]
    return proportion(wins) if wins else None


METRICS: dict[Metric, MetricDefinition] = {
    "loss": MetricDefinition("Loss", "Per answer token, given the reference", lambda outputs: _mean_loss(outputs.rows)),
    "accuracy": MetricDefinition(
        "Token accuracy",
        "Answer tokens predicted right, given the reference",
        lambda outputs: share_of_tokens([row.correct for row in outputs.rows], [row.tokens for row in outputs.rows]),
    ),
    "validCalls": MetricDefinition(
        "Valid calls",
        "Answers that parse, name offered tools and fit their schemas",
        lambda outputs: call_metrics(outputs.call_verdicts).get("validCalls"),
        "a prompt that needs a call",
        lambda _, prompts: any(prompt.calls for prompt in prompts),
    ),
    "exactCalls": MetricDefinition(
        "Exact calls",
        "Answers whose calls equal the reference",
        lambda outputs: call_metrics(outputs.call_verdicts).get("exactCalls"),
        "a prompt that needs a call",
        lambda _, prompts: any(prompt.calls for prompt in prompts),
    ),
    "falseCalls": MetricDefinition(
        "False calls",
        "Calls made where none was needed",
        lambda outputs: call_metrics(outputs.call_verdicts).get("falseCalls"),
        "a prompt that offers tools and needs none",
        lambda _, prompts: any(prompt.tools and not prompt.calls for prompt in prompts),
    ),
    "chatLoss": MetricDefinition(
        "Chat loss",
        "Loss on plain conversation, which shows forgetting",
        lambda outputs: _mean_loss(outputs.chat),
        "a conversation",
        lambda rows, prompts: bool(prompts) or any(map(is_plain_chat, rows)),
    ),
    "preferenceAccuracy": MetricDefinition(
        "Preference accuracy",
        "Pairs whose chosen answer is the likelier",
        _preference_accuracy,
        "a pair of answers",
        lambda rows, _: any(row.rejected for row in rows),
    ),
}


def prompts_of(rows: list[Row], evaluation: Evaluation) -> list[EvalPrompt]:
    return [row.question for row in rows if row.question][: evaluation.prompts]


def is_plain_chat(row: Row) -> bool:
    return bool(row.question and not row.question.tools)


def check_gate(evaluation: Evaluation, eval_set: EvalSet, model: BaseModelSpec) -> None:
    """A rule on a metric that these rows cannot give would fail the run only after all its GPU hours."""
    if not evaluation.gate:
        return
    tokens = TokenizedData(Path(eval_set.tokens_path))
    rows = [tokens.row(index) for index in tokens.contents.holdout]
    questions = prompts_of(rows, evaluation)
    for rule in evaluation.gate:
        if not METRICS[rule.metric].is_measurable(rows, questions):
            raise InputError(
                "InvalidGate",
                f"The gate's {rule.metric} needs {METRICS[rule.metric].needs}, and the {len(rows)} rows to score, with "
                f"{len(questions)} prompts, have none. Remove the rule, or add such rows to evaluation.datasets.",
            )
    if any(rule.metric.endswith("Calls") for rule in evaluation.gate):
        from slurmtune_trainer.metrics.call_parsers import choose_parser

        contents, tokenizer = tokens.contents, tokens.tokenizer(model.trust_remote_code)
        if not choose_parser(contents.call_syntax, tokenizer, contents.stop_token, questions):
            advice = "No parser fits this model's calls, so the gate cannot judge them. Set data.toolFormat to json."
            raise InputError("InvalidGate", advice)
