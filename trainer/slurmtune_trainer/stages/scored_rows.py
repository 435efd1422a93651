"""Rows from other sources than those of training: data.validation and evaluation.datasets."""

from collections.abc import Callable, Collection
from pathlib import Path

from slurmtune_api.recipe import Dataset, Recipe
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.core.records import ModelShape, PlanInputs
from slurmtune_trainer.data.overlap import overlap_warnings
from slurmtune_trainer.data.prompting import Prompting
from slurmtune_trainer.data.store import TokenizedData
from slurmtune_trainer.data.tokenize.cache import tokenized
from slurmtune_trainer.hub.model_files import ModelFiles
from slurmtune_trainer.metrics.graders.columns_read import prompting_for
from slurmtune_trainer.planning.checks import check_capacity
from slurmtune_trainer.stages.lineage import earlier_training
from slurmtune_trainer.tasks.base import task_for

SetActivity = Callable[[str], None]


def without_validation(recipe: Recipe) -> Recipe:
    """The recipe of the training rows alone. Given other rows to validate on, it holds out none."""
    if not recipe.data.validation:
        return recipe
    return recipe.model_copy(update={"data": recipe.data.model_copy(update={"validation": [], "holdout_rows": 0})})


def prompting_of(recipe: Recipe, shape: ModelShape | None = None) -> Prompting | None:
    """None for a task that needs answers."""
    if task_for(recipe).needs_answers:
        return None
    return prompting_for(task_for(recipe).rewards, (shape.positions or shape.context) if shape else None)


def for_scoring(
    datasets: list[Dataset], inputs: PlanInputs, trained: TokenizedData, cache: Path, set_activity: SetActivity
) -> TokenizedData:
    """Through the tokenizer of training, which holds the template as it was trained."""
    files = ModelFiles(trained.tokenizer_folder, trained.tokenizer_folder)
    recipe = without_validation(inputs.recipe).model_copy(update={"datasets": datasets})
    kind, has_thinking = task_for(recipe).row_kind, trained.contents.has_thinking
    prompting = prompting_of(recipe, inputs.shape)
    found = tokenized(
        recipe, kind, files, cache, set_activity, scoring_only=True, has_thinking=has_thinking, prompting=prompting
    )
    check_capacity(inputs.shape, found.contents)
    return found


def with_validation(inputs: PlanInputs, trained: TokenizedData, cache: Path, set_activity: SetActivity) -> PlanInputs:
    recipe = inputs.recipe
    if not recipe.data.validation:
        if recipe.trains and recipe.training.depends_on_validation and not trained.summary.holdout_rows:
            raise InputError(
                "NoValidationRows",
                "training.select best and training.patience need the held-out loss, and no row is held out. Set "
                "data.validation, or raise data.holdoutRows.",
            )
        return inputs
    rows = for_scoring(recipe.data.validation, inputs, trained, cache, set_activity)
    if task_for(recipe).row_kind == "pairs" and not all(rows.row(index).rejected for index in rows.contents.holdout):
        message = f"The loss of {recipe.task} is over pairs, and data.validation has rows with no rejected answer."
        raise InputError("InvalidData", f"{message} Give it pairs, and list other rows in evaluation.datasets.")
    if not (task_for(recipe).needs_answers or all(rows.row(index).prompt for index in rows.contents.holdout)):
        message = f"The task {recipe.task} answers prompts, and data.validation has plain text."
        raise InputError("InvalidData", f"{message} List that in evaluation.datasets.")
    sizes = inputs.sizes.model_copy(deep=True)
    sizes.longest_prompt = max(sizes.longest_prompt, rows.sizes.longest_prompt)
    sizes.summary.holdout_rows = rows.summary.holdout_rows
    sizes.warnings += warnings_about("data.validation", rows, trained)
    return inputs.model_copy(update={"sizes": sizes, "validation_path": str(rows.folder)})


def warnings_about(subject: str, scored: TokenizedData, trained: TokenizedData) -> list[str]:
    overlap = overlap_warnings(f"rows of {subject}", scored, trained, ", so the scores may flatter the tuned model.")
    return overlap + [f"In {subject}: {warning}" for warning in scored.sizes.warnings]


def inherited_overlap(scored: Collection[TokenizedData], recipe: Recipe) -> list[str]:
    """A run holds out rows by its own data alone, so an earlier run in its line may have trained on them."""
    return [
        warning
        for name, trained in earlier_training(recipe.model)
        for part in scored
        for warning in overlap_warnings("scored rows", part, trained, f" of {name}, so the scores may flatter.")
    ]
