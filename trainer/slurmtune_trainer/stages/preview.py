"""What prepare would find, for `slurmtune plan`: the same checks, without fetching the weights."""

import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from slurmtune_api.evaluation import Evaluation
from slurmtune_api.job_spec import JobSpec
from slurmtune_api.recipe import Recipe
from slurmtune_api.results import DataSummary, Plan
from slurmtune_trainer.data.store import TokenizedData, shown_row
from slurmtune_trainer.data.tokenize.blocks import blocks_needed
from slurmtune_trainer.hub import model_files
from slurmtune_trainer.metrics.records import EvalSet
from slurmtune_trainer.planning.advice import batch_warnings
from slurmtune_trainer.planning.checks import check_quota, check_scoring_fits, check_training_fits
from slurmtune_trainer.planning.plan import plan_of
from slurmtune_trainer.planning.token_estimate import guessed_sizes
from slurmtune_trainer.runtime.reporter import Reporter
from slurmtune_trainer.runtime.workspace import warnings_of
from slurmtune_trainer.stages import predict_prepare, resolve
from slurmtune_trainer.stages.eval_set import check_gate, check_graders, pin_eval_set, without_rewards
from slurmtune_trainer.stages.reward_checks import RewardChecks
from slurmtune_trainer.stages.scored_rows import prompting_of, without_validation
from slurmtune_trainer.stages.teacher import compare_tokenizers, find_teacher, with_teacher
from slurmtune_trainer.tasks.base import task_for

log = logging.getLogger(__name__)
_SAMPLED_BLOCKS = 2000


class Preview(NamedTuple):
    data: DataSummary
    plan: Plan
    rows: list[str]
    warnings: list[str]


def preview(spec: JobSpec, show: int, *, stand_ins: bool = False) -> Preview:
    """With `stand_ins`, the recipe names the base model of an earlier run in place of its result."""
    if spec.recipe.predicts:
        return Preview(*predict_prepare.preview(spec, show))
    recipe, cache = spec.recipe, Path(spec.cache)
    files = model_files.find(recipe.model)
    teacher = find_teacher(recipe, files, None, None, cache, stand_ins=stand_ins)
    # Steps that are counted in blocks need no more than a sample to be planned.
    sample = _SAMPLED_BLOCKS if task_for(recipe).row_kind == "blocks" and recipe.training.max_steps else None
    if sample and (blocks_needed(recipe) or 0) > sample:
        log.warning("data describes a sample of at most %d blocks from each source. The plan is for all steps.", sample)
    rows, eval_set = [], None
    if model_files.has_tokenizer(files.tokenizer) or show:
        inputs, tokens = resolve.plan_inputs_of(recipe, files, cache, log.info, sample)
        # A stand-in lacks the tokens that its run will add.
        student = replace(files, add_tokens=()) if stand_ins else files
        inputs = with_teacher(inputs, teacher and compare_tokenizers(teacher, recipe, student, tokens), cache)
        eval_set = pin_eval_set(spec.evaluation, inputs, tokens, cache, log.info)
        rewards = RewardChecks(inputs, cache, Reporter(lambda _: None), [], asks_judges=False)
        eval_set.sizes.warnings[:0] = rewards.run(tokens, eval_set)
        check_gate(spec.evaluation, eval_set, recipe.model)
        eval_set.sizes.warnings += _try_graders(without_rewards(spec.evaluation, recipe), eval_set, cache)
        scored = eval_set.plan_inputs(inputs)
        rows = _as_the_model_sees_them(tokens, recipe, show) if show else []
    else:
        log.warning("%s has no tokenizer, so tokens are guessed from the text. Set model.tokenizer.", files.tokenizer)
        sizes = guessed_sizes(without_validation(recipe), sample or math.inf, prompting_of(recipe))
        inputs = resolve.plan_inputs_from(recipe, resolve.shape_of(recipe, files, cache), sizes)
        inputs = scored = with_teacher(inputs, teacher, cache)
    check_training_fits(inputs, spec.hardware)
    check_scoring_fits(scored, spec.hardware)
    check_quota(inputs, spec)
    warnings = warnings_of(inputs, eval_set) + batch_warnings(inputs, spec.hardware)
    return Preview(inputs.sizes.summary, plan_of(inputs, spec), rows, warnings)


def _as_the_model_sees_them(tokens: TokenizedData, recipe: Recipe, count: int) -> list[str]:
    tokenizer = tokens.tokenizer(recipe.model.trust_remote_code)
    kept = tokens.summary.rows - tokens.summary.skipped_rows
    return [shown_row(tokens, tokenizer, index) for index in range(min(count, kept))]


def _try_graders(evaluation: Evaluation, eval_set: EvalSet, cache: Path) -> list[str]:
    """Not the judges, which this machine may be unable to reach."""
    graders = [grader for grader in evaluation.graders if grader.type != "judge"]
    return check_graders(
        evaluation.model_copy(update={"graders": graders}), eval_set, cache, Reporter(lambda _: None), []
    )
