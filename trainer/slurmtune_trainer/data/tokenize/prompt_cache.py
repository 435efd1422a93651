"""Loads the prompts of a prediction from the cache, tokenizing them first on a miss. Nothing is held for each row."""

import logging
import tempfile
from collections.abc import Callable
from pathlib import Path

from slurmtune_api.base import digest
from slurmtune_api.recipe import Recipe
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.core.files import atomic_write, manifest_damage, read_manifest
from slurmtune_trainer.data.prompt_store import PromptsInfo, PromptStore
from slurmtune_trainer.data.tokenize.question_spool import QuestionSpool
from slurmtune_trainer.hub import fingerprint
from slurmtune_trainer.hub.model_files import ModelFiles

log = logging.getLogger(__name__)
_CHANGE_NO_PROMPT = ("maxSkipped", "holdoutRows")


def prompts_of(
    recipe: Recipe, files: ModelFiles, positions: int | None, cache: Path, set_activity: Callable[[str], None]
) -> PromptStore:
    """`positions` is the model's hard limit on a prompt and its answer, if it has one."""
    set_activity("reading the data")
    with tempfile.TemporaryFile(dir=cache) as file:
        spool = QuestionSpool(recipe.datasets, file)
        settings = fingerprint.settings_digest(files, cache)
        data = {name: value for name, value in recipe.data.choices().items() if name not in _CHANGE_NO_PROMPT}
        content = digest([spool.digest, settings, recipe.model.chat_template_kwargs, data])
        folder = cache / "prompts" / digest([content, spool.locations_digest, spool.warnings, spool.formats])
        if not is_whole(folder):
            set_activity("tokenising")
            from slurmtune_trainer.data.tokenize.prompt_writer import PromptWriter  # only a miss needs Transformers

            with atomic_write(folder, with_manifest=True) as draft:
                PromptWriter(recipe, files, positions, spool.has_tools).write(draft, spool, content)
    store = PromptStore(folder)
    _check_enough(store.contents, recipe.data.max_skipped)
    return store


def is_whole(folder: Path) -> bool:
    return bool((manifest := read_manifest(folder)) and not manifest_damage(folder, manifest))


def _check_enough(contents: PromptsInfo, max_skipped: float) -> None:
    for cause, count in contents.skipped.items():
        log.warning("%d rows cannot be asked, the first at %s: %s", count, contents.first_skipped[cause], cause)
    rows, skipped = contents.summary.rows, contents.summary.skipped_rows
    if skipped == rows or skipped > max_skipped * rows:
        cause = max(contents.skipped, key=contents.skipped.__getitem__)
        otherwise = "" if skipped == rows else ", or raise data.maxSkipped to give them a prediction of null"
        raise InputError(
            "TooManySkippedRows",
            f"{cause}. {skipped} of {rows} rows cannot be asked, {contents.skipped[cause]} for this cause. "
            f"Fix that{otherwise}.",
            location=contents.first_skipped[cause],
        )
