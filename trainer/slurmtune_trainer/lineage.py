"""model.fromRun: the recipe that continues from an earlier run's result."""

import logging
from pathlib import Path

from slurmtune_api.recipe import BaseModelSpec, Lora, Recipe
from slurmtune_trainer.errors import InputError
from slurmtune_trainer.fingerprint import weights_digest
from slurmtune_trainer.origin import Origin, check_result
from slurmtune_trainer.records import Prepared, load

log = logging.getLogger(__name__)


def continued(recipe: Recipe, parent_folder: str | None, cache: Path) -> Recipe:
    """The same recipe with the parent's model and adapter named outright."""
    own = recipe.model
    if not own.from_run:
        return recipe
    folder = Path(parent_folder or "")
    if not (parent_folder and (parent := load(Prepared, folder / "recipe.json"))):
        raise InputError(
            "ParentNotFound",
            f"The result of {own.from_run} is not at {folder}, or has lost its recipe.json. Both runs need the same "
            f"storage. If they have it, rerun {own.from_run}.",
        )
    earlier, start = parent.recipe, parent.start
    if own.source and own.source != earlier.model.source:
        message = f"{own.from_run} started from {earlier.model.source}, not {own.source}. Leave model.source out."
        raise InputError("InvalidModel", message)
    if earlier.trains_all_weights:
        return inheriting(recipe, earlier, {"source": str(folder / "model")})
    if not (start.commit or start.intact()):  # the Hub can give a commit again
        files = Origin(Path(start.model), Path(start.model), adapter=Path(start.adapter) if start.adapter else None)
        folders = [*filter(None, [files.model, files.adapter])]
        for one in folders:
            check_result(one)
        has_lost_adapter = files.adapter and not (files.adapter / "adapter_config.json").exists()
        if has_lost_adapter or weights_digest(files, cache) != start.digest:
            what = " or ".join(map(str, folders))
            message = f"{what} has changed since {own.from_run} was trained on it. Put it back, or rerun that."
            raise InputError("InputsChanged", message)
    own_adapter = {"source": earlier.model.source, "adapter": str(folder / "adapter")}
    model = earlier.model.choices() if earlier.task == "evaluate" else own_adapter
    return inheriting(recipe, earlier, model | {"revision": start.commit})


def inheriting(recipe: Recipe, earlier: Recipe, model: dict[str, object]) -> Recipe:
    """With `model` as the start, and what else a child takes over from its parent."""
    own = recipe.model
    settings = {
        "chatTemplateKwargs": earlier.model.chat_template_kwargs | own.chat_template_kwargs,
        "trustRemoteCode": earlier.model.trust_remote_code or own.trust_remote_code,
    }
    borrowed = {key: value for key, value in own.choices().items() if key in ("tokenizer", "chatTemplate")}
    changes: dict[str, object] = {"model": BaseModelSpec.model_validate(model | settings | borrowed)}
    if earlier.data.tool_format == "json" and not borrowed:
        changes["data"] = recipe.data.model_copy(update={"tool_format": "json"})
    if earlier.tuning != "full" and (earlier.task != "evaluate" or earlier.model.adapter):
        if recipe.lora not in (Lora(), earlier.lora):
            log.warning("lora has no effect here: the adapter keeps the shape that %s gave it", own.from_run)
        changes |= {"lora": earlier.lora, "method": recipe.method or ("qlora" if earlier.tuning == "qlora" else None)}
    return recipe.model_copy(update=changes)
