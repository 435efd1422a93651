"""Resolves a recipe to files: first all that needs no weights, then the weights that training starts from."""

import hashlib
from collections.abc import Iterator
from functools import cache as memoized
from importlib import resources
from importlib.metadata import version
from importlib.resources.abc import Traversable
from pathlib import Path

from slurmtune_api.base import digest
from slurmtune_api.recipe import Dpo, Recipe, Training, is_hub_id
from slurmtune_trainer.core.files import atomic_write, write_text
from slurmtune_trainer.core.integrity import is_intact
from slurmtune_trainer.core.records import DataSizes, InitialWeights, ModelShape, PlanInputs, load
from slurmtune_trainer.data.sampler import total_steps
from slurmtune_trainer.data.store import TokenizedData
from slurmtune_trainer.data.tokenize.cache import tokenized
from slurmtune_trainer.hub import fingerprint
from slurmtune_trainer.hub.model_files import ModelFiles, check_weights, config_files, fetch_weights, weight_files
from slurmtune_trainer.planning.checks import check_capacity
from slurmtune_trainer.stages.scored_rows import SetActivity, prompting_of, with_validation, without_validation
from slurmtune_trainer.tasks.base import task_for


def plan_inputs_of(
    recipe: Recipe, files: ModelFiles, cache: Path, set_activity: SetActivity, max_blocks: int | None = None
) -> tuple[PlanInputs, TokenizedData]:
    cache.mkdir(parents=True, exist_ok=True)
    set_activity("checking the model")
    shape = shape_of(recipe, files, cache)
    kind, prompting = task_for(recipe).row_kind, prompting_of(recipe, shape)
    tokens = tokenized(
        without_validation(recipe), kind, files, cache, set_activity, max_blocks=max_blocks, prompting=prompting
    )
    check_capacity(shape, tokens.contents)
    return with_validation(plan_inputs_from(recipe, shape, tokens.sizes), tokens, cache, set_activity), tokens


def plan_inputs_from(recipe: Recipe, shape: ModelShape, sizes: DataSizes) -> PlanInputs:
    steps = total_steps(recipe.training, sizes.summary.train_rows) if recipe.trains else 0
    return PlanInputs(recipe=recipe, shape=shape, sizes=sizes, total_steps=steps)


def shape_of(recipe: Recipe, files: ModelFiles, cache: Path) -> ModelShape:
    """Cached, because importing torch would be most of the time of a prepare that finds all else in the cache."""
    # The dry run sees only the recipe that is in the key. The other fields are reset, so a sweep's runs share it.
    training = Training(optimizer=recipe.training.optimizer)
    recipe = without_validation(recipe).model_copy(update={"datasets": [], "dpo": Dpo(), "training": training})
    adapter = files.adapter and fingerprint.stamp(files.adapter)
    tokenizer = files.add_tokens and fingerprint.settings_digest(files, cache)  # it gives new tokens their ids
    file = _check_file(files, cache, recipe.choices(Recipe), adapter, tokenizer).with_suffix(".json")
    if not (shape := load(ModelShape, file)):
        from slurmtune_trainer.planning.dry_run import dry_run

        if files.adapter:
            check_weights(files.adapter)
        write_text(file, (shape := dry_run(files, recipe)).model_dump_json())
    return shape


def _check_file(files: ModelFiles, cache: Path, *arguments: object) -> Path:
    """Where a check of this model is cached. The code that checks is one of its inputs."""
    settings = fingerprint.content_digest(config_files(files.model, files.runs_code), cache)
    return cache / "checked" / digest([settings, files.runs_code, arguments, _code_digest()])


@memoized
def _code_digest() -> str:
    def sources(folder: Traversable) -> Iterator[bytes]:
        for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
            if entry.is_dir():
                yield from sources(entry)
            elif entry.name.endswith(".py"):
                yield entry.read_bytes()

    own = hashlib.sha256(b"".join(sources(resources.files("slurmtune_trainer")))).hexdigest()
    return digest([own, *map(version, ("torch", "transformers", "peft"))])


def has_weights(recipe: Recipe, files: ModelFiles) -> bool:
    """Whether the initial weights can be fingerprinted without a download."""
    return recipe.model.from_scratch or not is_hub_id(recipe.model.source) or bool(weight_files(files.model))


def weights_digest(recipe: Recipe, files: ModelFiles, cache: Path) -> str:
    if recipe.model.from_scratch:
        return digest(["random", recipe.training.seed, fingerprint.settings_digest(files, cache)])
    fetch_weights(recipe.model, files)
    check_weights(files.model)
    found = fingerprint.weights_digest(files, cache)
    if not (passed := _check_file(files, cache, found)).exists():
        from slurmtune_trainer.modeling.loading import load_weights

        load_weights(files.model, recipe, device_map="meta")  # compares the names and shapes, and reads no more
        write_text(passed, "")
    return found


def start_of(recipe: Recipe, files: ModelFiles, content: str, cache: Path) -> InitialWeights:
    """Random weights, new tokens' rows and an adapter that full tuning continues are written here, with no GPU held."""
    model, adapter, original = files.model, files.adapter, None
    plain = cache / "models" / digest([content, fingerprint.settings_digest(files, cache)])
    if recipe.model.from_scratch and not is_intact(model := plain, "weights"):
        from slurmtune_trainer.modeling.export import write_random

        with atomic_write(plain, with_manifest=True) as draft:
            write_random(files.model, recipe, draft)
    if (files.add_tokens or adapter) and (rows := shape_of(recipe, files, cache).new_rows):
        model, original = _extended(model, rows, recipe, files, cache), model
    if adapter and recipe.trains_all_weights:
        if not is_intact(plain, "weights"):
            from slurmtune_trainer.modeling.merge import write_merged

            with atomic_write(plain, with_manifest=True) as draft:
                write_merged(model, adapter, recipe, draft, in_16_bits=False)
        model, adapter, original = plain, None, None
    return InitialWeights(
        model=str(model),
        adapter=str(adapter) if adapter else None,
        original=str(original) if original else None,
        commit=files.model.name if is_hub_id(recipe.model.source) else None,
        digest=content,
        stamp=fingerprint.stamp(*filter(None, [model, adapter, original])),
    )


def _extended(model: Path, rows: list[int], recipe: Recipe, files: ModelFiles, cache: Path) -> Path:
    """It links to the model's files, so their paths and dates are in its name."""
    folder = cache / "models" / digest([fingerprint.stamp(model), fingerprint.settings_digest(files, cache), rows])
    if not is_intact(folder, "weights"):
        from slurmtune_trainer.data.tokenize.added_tokens import pieces_of
        from slurmtune_trainer.data.tokenize.chat_template import tokenizer_of
        from slurmtune_trainer.modeling.extended_model import write_extended

        with atomic_write(folder, with_manifest=True) as draft:
            write_extended(model, pieces_of(tokenizer_of(files, recipe.model), rows), recipe, draft)
    return folder
