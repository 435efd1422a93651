"""What prepare would find, for `slurmtune plan`: the same checks, short of the weights."""

import logging
import math
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from slurmtune_api.order import Order
from slurmtune_api.recipe import Recipe
from slurmtune_api.results import DataSummary, Plan
from slurmtune_trainer import inputs, origin
from slurmtune_trainer.data.blocks import blocks_needed
from slurmtune_trainer.data.store import Sequence, Tokens
from slurmtune_trainer.evaluate.exam import check_gate, set_exam
from slurmtune_trainer.planning.guess import guessed_sizes
from slurmtune_trainer.planning.limits import check_quota, check_scoring_fits, check_training_fits
from slurmtune_trainer.planning.plan import plan_of

log = logging.getLogger(__name__)
_SAMPLED_BLOCKS = 2000


class Preview(NamedTuple):
    data: DataSummary
    plan: Plan
    rows: list[str]


def preview(order: Order, show: int) -> Preview:
    recipe, cache = order.recipe, Path(order.cache)
    files = origin.find(recipe.model)
    # Steps that are counted in blocks need no more than a sample to be planned.
    sample = _SAMPLED_BLOCKS if recipe.task == "pretrain" and recipe.training.max_steps else None
    if sample and (blocks_needed(recipe) or 0) > sample:
        log.warning("data describes a sample of at most %d blocks from each source. The plan is for all steps.", sample)
    rows = []
    if origin.has_tokenizer(files.tokenizer) or show:
        study, tokens = inputs.study_of(recipe, files, cache, log.info, sample)
        exam = set_exam(order.evaluation, study, tokens, cache, log.info)
        check_gate(order.evaluation, exam, recipe.model)
        scored = exam.sized(study)
        rows = _as_the_model_sees_them(tokens, recipe, show) if show else []
    else:
        log.warning("%s has no tokenizer, so tokens are guessed from the text. Set model.tokenizer.", files.tokenizer)
        sizes = guessed_sizes(recipe, sample or math.inf)
        study = scored = inputs.study_from(recipe, inputs.shape_of(recipe, files, cache), sizes)
    check_training_fits(study, order.hardware)
    check_scoring_fits(scored, order.hardware)
    check_quota(study, order)
    return Preview(study.sizes.summary, plan_of(study, order), rows)


def _as_the_model_sees_them(tokens: Tokens, recipe: Recipe, count: int) -> list[str]:
    tokenizer = tokens.tokenizer(recipe.model.trust_remote_code)

    def marked(sequence: Sequence) -> str:
        runs = groupby(zip(sequence.tokens, sequence.trained, strict=True), key=lambda pair: pair[1])
        texts = ((trained, tokenizer.decode([token for token, _ in run])) for trained, run in runs)
        return "".join(f"⟦{text}⟧" if trained else str(text) for trained, text in texts)

    rows = [tokens.row(index) for index in range(min(count, tokens.summary.rows - tokens.summary.skipped_rows))]
    return [
        "\n(then)\n".join(map(marked, row.sequences)) + "".join(f"\n(rejected)\n{marked(s)}" for s in row.rejected)
        for row in rows
    ]
