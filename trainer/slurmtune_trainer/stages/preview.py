"""What prepare would find, for `slurmtune plan`: the same checks, without fetching the weights."""

import logging
import math
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from slurmtune_api.job_spec import JobSpec
from slurmtune_api.recipe import Recipe
from slurmtune_api.results import DataSummary, Plan
from slurmtune_trainer.data.store import TokenizedData, TokenSequence
from slurmtune_trainer.data.tokenize.blocks import blocks_needed
from slurmtune_trainer.hub import model_files
from slurmtune_trainer.metrics.registry import check_gate
from slurmtune_trainer.planning.checks import check_quota, check_scoring_fits, check_training_fits
from slurmtune_trainer.planning.plan import plan_of
from slurmtune_trainer.planning.token_estimate import guessed_sizes
from slurmtune_trainer.stages import resolve
from slurmtune_trainer.tasks.base import task_for

log = logging.getLogger(__name__)
_SAMPLED_BLOCKS = 2000


class Preview(NamedTuple):
    data: DataSummary
    plan: Plan
    rows: list[str]


def preview(spec: JobSpec, show: int) -> Preview:
    recipe, cache = spec.recipe, Path(spec.cache)
    files = model_files.find(recipe.model)
    # Steps that are counted in blocks need no more than a sample to be planned.
    sample = _SAMPLED_BLOCKS if task_for(recipe).row_kind == "blocks" and recipe.training.max_steps else None
    if sample and (blocks_needed(recipe) or 0) > sample:
        log.warning("data describes a sample of at most %d blocks from each source. The plan is for all steps.", sample)
    rows = []
    if model_files.has_tokenizer(files.tokenizer) or show:
        inputs, tokens = resolve.plan_inputs_of(recipe, files, cache, log.info, sample)
        eval_set = resolve.pin_eval_set(spec.evaluation, inputs, tokens, cache, log.info)
        check_gate(spec.evaluation, eval_set, recipe.model)
        scored = eval_set.plan_inputs(inputs)
        rows = _as_the_model_sees_them(tokens, recipe, show) if show else []
    else:
        log.warning("%s has no tokenizer, so tokens are guessed from the text. Set model.tokenizer.", files.tokenizer)
        sizes = guessed_sizes(recipe, sample or math.inf)
        inputs = scored = resolve.plan_inputs_from(recipe, resolve.shape_of(recipe, files, cache), sizes)
    check_training_fits(inputs, spec.hardware)
    check_scoring_fits(scored, spec.hardware)
    check_quota(inputs, spec)
    return Preview(inputs.sizes.summary, plan_of(inputs, spec), rows)


def _as_the_model_sees_them(tokens: TokenizedData, recipe: Recipe, count: int) -> list[str]:
    tokenizer = tokens.tokenizer(recipe.model.trust_remote_code)

    def marked(sequence: TokenSequence) -> str:
        runs = groupby(zip(sequence.tokens, sequence.trained, strict=True), key=lambda pair: pair[1])
        texts = ((trained, tokenizer.decode([token for token, _ in run])) for trained, run in runs)
        return "".join(f"⟦{text}⟧" if trained else str(text) for trained, text in texts)

    rows = [tokens.row(index) for index in range(min(count, tokens.summary.rows - tokens.summary.skipped_rows))]
    return [
        "\n(then)\n".join(map(marked, row.sequences)) + "".join(f"\n(rejected)\n{marked(s)}" for s in row.rejected)
        for row in rows
    ]
