"""model.fromRun: the recipe that continues from an earlier run's result."""

import logging
from pathlib import Path

from slurmtune_api.recipe import BaseModelSpec, Lora, Recipe
from slurmtune_trainer.errors import InputError
from slurmtune_trainer.records import Prepared, load

log = logging.getLogger(__name__)


def continued(recipe: Recipe, parent_folder: str | None) -> Recipe:
    """The same recipe with the parent's model and adapter named outright."""
    own = recipe.model
    if not own.from_run:
        return recipe
    folder = Path(parent_folder or "")
    if not (parent_folder and (parent := load(Prepared, folder / "recipe.json"))):
        raise InputError(
            "ParentNotFound",
            f"The result of {own.from_run} is not at {folder}. Both runs need the same storage, or use model.adapter.",
        )
    earlier = parent.recipe
    model = {"source": earlier.model.source, "revision": parent.start.commit, "adapter": str(folder / "adapter")}
    if earlier.task == "evaluate":
        model = earlier.model.choices() | {"revision": parent.start.commit}
    elif earlier.tuning == "full":
        model = {"source": str(folder / "model")}
    if own.source and own.source not in (earlier.model.source, model["source"]):
        message = f"{own.from_run} started from {earlier.model.source}, not {own.source}. Leave model.source out."
        raise InputError("InvalidModel", message)
    settings = {
        "chatTemplateKwargs": earlier.model.chat_template_kwargs | own.chat_template_kwargs,
        "trustRemoteCode": earlier.model.trust_remote_code or own.trust_remote_code,
    }
    borrowed = {key: value for key, value in own.choices().items() if key in ("tokenizer", "chatTemplate")}
    changes: dict[str, object] = {"model": BaseModelSpec.model_validate(model | settings | borrowed)}
    if model.get("adapter"):
        if recipe.lora not in (Lora(), earlier.lora):
            log.warning("lora has no effect here: the adapter keeps the shape that %s gave it", own.from_run)
        changes["lora"] = earlier.lora
        if earlier.tuning == "qlora" and recipe.tuning == "lora" and not recipe.method:
            changes["method"] = "qlora"
    return recipe.model_copy(update=changes)
