"""Resolves a recipe to files: first all that needs no weights, then the weights that training starts from."""

import hashlib
from collections.abc import Callable, Iterator
from functools import cache as memoized
from importlib import resources
from importlib.metadata import version
from importlib.resources.abc import Traversable
from pathlib import Path

from slurmtune_api.base import digest
from slurmtune_api.recipe import Dpo, Recipe, Training, is_hub_id
from slurmtune_trainer import fingerprint
from slurmtune_trainer.data.build import tokens_of
from slurmtune_trainer.data.store import Sizes, Tokens
from slurmtune_trainer.files import publishing, write_text
from slurmtune_trainer.integrity import is_whole
from slurmtune_trainer.model_checks import check_capacity, check_whole
from slurmtune_trainer.origin import Origin, fetch_weights, settings_files, weight_files
from slurmtune_trainer.planning.study import Shape, Study
from slurmtune_trainer.records import Start, load
from slurmtune_trainer.train.batches import total_steps

Busy = Callable[[str], None]


def study_of(
    recipe: Recipe, origin: Origin, cache: Path, busy: Busy, most_blocks: int | None = None
) -> tuple[Study, Tokens]:
    cache.mkdir(parents=True, exist_ok=True)
    busy("checking the model")
    shape = shape_of(recipe, origin, cache)
    tokens = tokens_of(recipe, origin, cache, busy, most_blocks=most_blocks)
    check_capacity(shape, tokens.contents)
    return study_from(recipe, shape, tokens.sizes), tokens


def study_from(recipe: Recipe, shape: Shape, sizes: Sizes) -> Study:
    steps = 0 if recipe.task == "evaluate" else total_steps(recipe.training, sizes.summary.train_rows)
    return Study(recipe=recipe, shape=shape, sizes=sizes, total_steps=steps)


def shape_of(recipe: Recipe, origin: Origin, cache: Path) -> Shape:
    """Cached, because importing torch would be most of the time of a prepare that finds all else in the cache."""
    # The dry run sees only the recipe that is in the key. What it lacks is left out so that a sweep's runs share one.
    training = Training(optimizer=recipe.training.optimizer)
    recipe = recipe.model_copy(update={"datasets": [], "dpo": Dpo(), "training": training})
    adapter = origin.adapter and fingerprint.stamp(origin.adapter)
    file = _check_file(origin, cache, recipe.choices(Recipe), adapter).with_suffix(".json")
    if not (shape := load(Shape, file)):
        from slurmtune_trainer.planning.dry_run import dry_run

        if origin.adapter:
            check_whole(origin.adapter)
        write_text(file, (shape := dry_run(origin, recipe)).model_dump_json())
    return shape


def _check_file(origin: Origin, cache: Path, *arguments: object) -> Path:
    """Where a check of this model is cached. The code that checks is one of its inputs."""
    settings = fingerprint.content_digest(settings_files(origin.model, origin.runs_code), cache)
    return cache / "checked" / digest([settings, origin.runs_code, arguments, _code_digest()])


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


def has_weights(recipe: Recipe, origin: Origin) -> bool:
    """Whether the run's start can be named without a download."""
    return recipe.model.from_scratch or not is_hub_id(recipe.model.source) or bool(weight_files(origin.model))


def weights_digest(recipe: Recipe, origin: Origin, cache: Path) -> str:
    if recipe.model.from_scratch:
        return digest(["random", recipe.training.seed, fingerprint.settings_digest(origin, cache)])
    fetch_weights(recipe.model, origin)
    check_whole(origin.model)
    shape_of(recipe, origin, cache)  # an adapter from the Hub has only now brought its weights
    found = fingerprint.weights_digest(origin, cache)
    if not (passed := _check_file(origin, cache, found)).exists():
        from slurmtune_trainer.models import load_weights

        load_weights(origin.model, recipe, device_map="meta")  # compares the names and shapes, and reads no more
        write_text(passed, "")
    return found


def start_of(recipe: Recipe, origin: Origin, content: str, cache: Path) -> Start:
    """Random weights, and an adapter that full tuning continues from, become a plain model here, with no GPU held."""
    model, adapter = origin.model, origin.adapter
    if recipe.model.from_scratch or (adapter and recipe.trains_all_weights):
        model, adapter = cache / "models" / digest([content, fingerprint.settings_digest(origin, cache)]), None
        if not is_whole(model, "weights"):
            from slurmtune_trainer.weights import write_merged, write_random

            with publishing(model, with_manifest=True) as draft:
                if origin.adapter:
                    write_merged(origin.model, origin.adapter, recipe, draft, in_16_bits=False)
                else:
                    write_random(origin.model, recipe, draft)
    return Start(
        model=str(model),
        adapter=str(adapter) if adapter else None,
        commit=origin.model.name if is_hub_id(recipe.model.source) else None,
        digest=content,
        stamp=fingerprint.stamp(*filter(None, [model, adapter])),
    )
