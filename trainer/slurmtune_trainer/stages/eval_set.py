"""Pins what a run is scored on, and finds before any GPU hour what could not be measured on it."""

import math
from collections.abc import Sequence
from pathlib import Path

from slurmtune_api.base import digest
from slurmtune_api.evaluation import Evaluation
from slurmtune_api.recipe import BaseModelSpec, Recipe
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.core.records import DataSizes, ModelShape, PlanInputs
from slurmtune_trainer.data.store import TokenizedData
from slurmtune_trainer.metrics import benchmarks
from slurmtune_trainer.metrics.graders import grading
from slurmtune_trainer.metrics.questions import Questions, samples_of
from slurmtune_trainer.metrics.records import EvalPart, EvalSet, RowTotals, ScoredRow
from slurmtune_trainer.metrics.registry import METRICS, ModelOutputs, observe_all
from slurmtune_trainer.runtime.reporter import Reporter
from slurmtune_trainer.stages.scored_rows import SetActivity, for_scoring, inherited_overlap, warnings_about
from slurmtune_trainer.tasks.base import task_for

_SCORING_VERSION = 2  # 0.1.0 measured chatLoss on the task's own rows, and its scores may still be in the cache
_ANY_TOTALS = RowTotals(1, 1, 1)


def pin_eval_set(
    evaluation: Evaluation, inputs: PlanInputs, tokens: TokenizedData, cache: Path, set_activity: SetActivity
) -> EvalSet:
    own = TokenizedData(Path(inputs.validation_path)) if inputs.validation_path else tokens
    by_name: dict[str | None, TokenizedData] = {} if evaluation.datasets and inputs.recipe.trains else {None: own}
    warnings = []
    for name in dict.fromkeys(dataset.name for dataset in evaluation.datasets):
        datasets = [dataset for dataset in evaluation.datasets if dataset.name == name]
        by_name[name] = part = for_scoring(datasets, inputs, tokens, cache, set_activity)
        warnings += warnings_about(f"the data set {name}" if name else "evaluation.datasets", part, tokens)
    warnings[:0] = inherited_overlap(by_name.values(), inputs.recipe)
    parts = [EvalPart(name=name, tokens_path=str(part.folder)) for name, part in by_name.items()]
    asked = [row for part in parts for row in Questions(part, evaluation.prompts).source_rows]
    _check_there_is_something_to_score(
        without_rewards(evaluation, inputs.recipe),
        sum(part.summary.holdout_rows for part in by_name.values()),
        len(asked),
    )

    contents, how = [part.contents.digest for part in by_name.values()], [evaluation.prompts, evaluation.max_new_tokens]
    if sampled_tokens := task_for(inputs.recipe).max_new_tokens:
        how.append(sampled_tokens)
    fetched = {one.task: benchmarks.fetch(one, cache, set_activity) for one in evaluation.benchmarks}
    graders = [(grader.name, grading.identity(grader)) for grader in evaluation.graders]
    return EvalSet(
        key=digest([_SCORING_VERSION, list(by_name), contents, how]),
        tokens_path=parts[0].tokens_path,
        sizes=_sizes(by_name, warnings, evaluation.max_new_tokens or sampled_tokens, inputs.shape),
        parts=parts,
        released_key=None if graders or fetched or evaluation.dataset_names else digest([*contents, *how]),
        verdict_key=digest([graders, fetched, [source.row for source in asked] if graders else None]),
        asked=asked,
        benchmarks=fetched,
        sampled_tokens=sampled_tokens,
        has_teacher=bool(inputs.teacher),
    )


def without_rewards(evaluation: Evaluation, recipe: Recipe) -> Evaluation:
    """A reward need not apply to the scored rows, and has checks of its own."""
    rewards = {reward.name for reward in task_for(recipe).rewards}
    return evaluation.model_copy(update={"graders": [one for one in evaluation.graders if one.name not in rewards]})


def _check_there_is_something_to_score(evaluation: Evaluation, rows: int, prompts: int) -> None:
    if evaluation.graders and not prompts:
        advice = (
            "Hold out conversations with data.holdoutRows or evaluation.datasets, and keep evaluation.prompts above 0."
        )
        raise InputError("InvalidGrader", f"The graders would have no answer to mark. {advice}")
    if evaluation.benchmarks and not rows:
        advice = "Set data.holdoutRows above 0, or evaluation.datasets."
        raise InputError("InvalidBenchmark", f"Benchmarks stand beside the run's own scores, and it has none. {advice}")


def _sizes(by_name: dict[str | None, TokenizedData], warnings: list[str], room: int, shape: ModelShape) -> DataSizes:
    parts = [part.sizes for part in by_name.values()]
    rows = sum(part.summary.holdout_rows for part in parts)
    limit = shape.positions or shape.context or math.inf
    answered = [int(min(part.longest_prompt + room, limit)) for part in parts if part.longest_prompt]
    return DataSizes(
        summary=parts[0].summary.model_copy(update={"holdout_rows": rows}),
        longest=max([*answered, *(part.longest for part in parts)]),
        longest_answer=max(part.longest_answer for part in parts),
        warnings=warnings,
    )


def check_graders(
    evaluation: Evaluation, eval_set: EvalSet, cache: Path, reporter: Reporter, secret_variables: Sequence[str]
) -> list[str]:
    """Tries each on the references. Returns warnings."""
    if not evaluation.graders:
        return []
    reporter.set_activity("trying the graders")
    answers = [answer for part in eval_set.parts for answer in Questions(part, evaluation.prompts).perfect_answers()]
    samples = samples_of(answers, eval_set.asked)
    return [
        warning
        for grader in evaluation.graders
        for warning in grading.check(grader, samples, cache, reporter.heartbeat, secret_variables)
    ]


def check_gate(evaluation: Evaluation, eval_set: EvalSet, model: BaseModelSpec) -> None:
    """A rule on a metric that these rows cannot give would fail the run only after all its GPU hours."""
    required = evaluation.required_scores
    needs_calls = any(grader.type == "calls" for grader in evaluation.graders)
    if not (required or needs_calls):
        return
    parts = [Questions(part, evaluation.prompts) for part in eval_set.parts]
    for dataset in dict.fromkeys(dataset for dataset, _ in required):
        own = [part for part in parts if dataset in (None, part.dataset)]
        measurable = _measurable(evaluation, own, is_named=dataset is not None)
        if eval_set.has_teacher and (
            "loss" in measurable or (eval_set.sampled_tokens and any(one.prompts for one in own))
        ):
            measurable.add("teacher.kl")
        if metric := next((name for where, name in required if where == dataset and name not in measurable), None):
            raise _unmeasurable(evaluation, metric, dataset, own)
    if needs_calls or any(metric in METRICS and metric.endswith("Calls") for _, metric in required):
        _check_calls_parse(parts, model)


def _measurable(evaluation: Evaluation, parts: list[Questions], *, is_named: bool) -> set[str]:
    rows = [row for part in parts for row in part.rows]
    answers = [answer for part in parts for answer in part.perfect_answers()]
    scored = [
        ScoredRow(answer=_ANY_TOTALS if row.sequences else None, rejected=_ANY_TOTALS if row.rejected else None)
        for row in rows
    ]
    chat = [_ANY_TOTALS] if not is_named and any(part.has_conversations for part in parts) else []
    found = {name for name, observed in observe_all(ModelOutputs(scored, answers, chat)).items() if observed.estimate()}
    samples = samples_of(answers, [row for part in parts for row in part.source_rows])
    found |= {one.name for one in evaluation.graders if any(grading.applies(one, sample) for sample in samples)}
    return found if is_named else found | {benchmark.task for benchmark in evaluation.benchmarks}


def _unmeasurable(evaluation: Evaluation, metric: str, dataset: str | None, parts: list[Questions]) -> InputError:
    if any(benchmark.task == metric for benchmark in evaluation.benchmarks):
        return InputError(
            "InvalidGate", f"The benchmark {metric} has its own questions. Leave dataset out of its rule."
        )
    needs = next((one.needs for name, one in METRICS.items() if name == metric), "a reference that it applies to")
    rows, prompts = sum(len(part.rows) for part in parts), sum(len(part.prompts) for part in parts)
    return InputError(
        "InvalidGate",
        f"The gate's {metric} needs {needs}, and the {rows} rows {f'of {dataset}' if dataset else 'to score'}, with "
        f"{prompts} prompts, have none. Remove the rule, or add such rows to evaluation.datasets.",
    )


def _check_calls_parse(parts: list[Questions], model: BaseModelSpec) -> None:
    from slurmtune_trainer.metrics.call_parsers import choose_parser

    tokenizer = parts[0].tokens.tokenizer(model.trust_remote_code)
    for part in parts:
        contents = part.tokens.contents
        if not choose_parser(
            contents.call_syntax, tokenizer, contents.stop_token, part.prompts, model.chat_template_kwargs
        ):
            advice = "No parser fits this model's calls, so they cannot be judged. Set data.toolFormat to json."
            raise InputError("InvalidGate", advice)
