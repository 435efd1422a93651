"""model.fromRun: the recipe that continues from an earlier run's result."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from slurmtune_api.recipe import BaseModelSpec, Lora, Recipe
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.core.integrity import is_intact
from slurmtune_trainer.core.records import Prepared, load
from slurmtune_trainer.data.store import TokenizedData
from slurmtune_trainer.hub.fingerprint import weights_digest, weights_intact
from slurmtune_trainer.hub.model_files import ModelFiles, check_result
from slurmtune_trainer.runtime.result_files import ResultAt

log = logging.getLogger(__name__)


def continued(recipe: Recipe, parent_folder: str | None, cache: Path) -> Recipe:
    """The same recipe with the parent's model and adapter named explicitly."""
    own = recipe.model
    if not own.from_run:
        return recipe
    folder = Path(parent_folder or "")
    if not (parent_folder and (parent := load(Prepared, ResultAt(folder).recipe_file))):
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
        return inherit_from_parent(recipe, earlier, {"source": str(folder / "model")})
    if not (start.commit or weights_intact(start)):  # the Hub can give a commit again
        base = Path(start.original or start.model)
        files = ModelFiles(base, base, adapter=Path(start.adapter) if start.adapter else None)
        folders = [*filter(None, [files.model, files.adapter])]
        for one in folders:
            check_result(one)
        has_lost_adapter = files.adapter and not (files.adapter / "adapter_config.json").exists()
        if has_lost_adapter or weights_digest(files, cache) != start.digest:
            what = " or ".join(map(str, folders))
            message = f"{what} has changed since {own.from_run} was trained on it. Put it back, or rerun that."
            raise InputError("InputsChanged", message)
    own_adapter = {"source": earlier.model.source, "adapter": str(folder / "adapter")}
    model = earlier.model.choices() if not earlier.trains else own_adapter
    return inherit_from_parent(recipe, earlier, model | {"revision": start.commit})


def earlier_training(model: BaseModelSpec) -> Iterator[tuple[str, TokenizedData]]:
    """The name and the tokens of each run that led to this model, as far as the cache still has them."""
    seen = set()
    with suppress(OSError, ValueError):  # another user's folder, or another program's recipe.json
        while (weights := Path(model.adapter or model.source or "")).is_absolute() and weights not in seen:
            seen.add(weights)
            if not (earlier := load(Prepared, ResultAt(weights.parent).recipe_file)):
                return
            if earlier.recipe.trains and is_intact(tokens := Path(earlier.tokens_path), "tokens"):
                yield weights.parent.parent.name, TokenizedData(tokens)
            model = earlier.recipe.model


def inherit_from_parent(recipe: Recipe, earlier: Recipe, model: dict[str, object]) -> Recipe:
    """With `model` as the start, and the settings that a run inherits from its parent."""
    own = recipe.model
    settings: dict[str, object] = {
        "chatTemplateKwargs": earlier.model.chat_template_kwargs | own.chat_template_kwargs,
        "trustRemoteCode": earlier.model.trust_remote_code or own.trust_remote_code,
    }
    # Only a plan finds the parent's tokens in `model`. A real result has them in its tokenizer.
    planned = BaseModelSpec.model_validate(model).add_tokens
    settings["addTokens"] = [*planned, *own.add_tokens] if recipe.trains else []
    overrides = {key: value for key, value in own.choices().items() if key in ("tokenizer", "chatTemplate")}
    changes: dict[str, object] = {"model": BaseModelSpec.model_validate(model | settings | overrides)}
    if earlier.data.tool_format == "json" and not overrides:
        changes["data"] = recipe.data.model_copy(update={"tool_format": "json"})
    if earlier.tuning != "full" and (earlier.trains or earlier.model.adapter):
        if recipe.lora not in (Lora(), earlier.lora):
            log.warning("lora has no effect here: the adapter keeps the shape that %s gave it", own.from_run)
        changes |= {"lora": earlier.lora, "method": recipe.method or ("qlora" if earlier.tuning == "qlora" else None)}
    return recipe.model_copy(update=changes)
