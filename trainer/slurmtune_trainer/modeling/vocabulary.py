"""Rows for new tokens in a model's tables: its embeddings and its LM head.

A table with spare rows keeps its size. Any other grows by exactly the rows that are needed, and an adapter holds all of
those. So `resize_token_embeddings` is all that it needs of the original model, whatever that fills them with.
"""

import json
from collections.abc import Collection
from copy import deepcopy
from pathlib import Path

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from slurmtune_api.recipe import Recipe
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.modeling.loading import from_config

_MOST_UNUSED_IDS = 64  # Gemma 3's tokenizer, for one, has an image token that its smallest model has no row for


def vocabulary_of(model: PreTrainedModel) -> int:
    return int(model.config.get_text_config().vocab_size)


def token_tables(model: PreTrainedModel) -> dict[str, torch.nn.Module]:
    """The modules that have a row for each token, by name. Gemma 4 has a third, with an input for each layer."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    return {name: part for name, part in model.named_modules() if part in ends or name.endswith("tokens_per_layer")}


def rows_for_tokens(model: PreTrainedModel, ids: Collection[int], of_adapter: Collection[int] = ()) -> list[int]:
    """These, and any that the tables gain below them."""
    size = max([vocabulary_of(model), *(row + 1 for row in of_adapter)])
    if ids and min(ids) > size + _MOST_UNUSED_IDS:
        found = f"The tokenizer has {min(ids)} tokens before model.addTokens, and the model has only {size} embeddings."
        raise InputError("InvalidModel", f"{found} Use the tokenizer that belongs to the model.")
    return sorted({*ids, *range(vocabulary_of(model), max([size, *(one + 1 for one in ids)]))})


def trained_rows(adapter: Path) -> list[set[int]]:
    """For each table that it holds rows of."""
    indices = json.loads((adapter / "adapter_config.json").read_bytes()).get("trainable_token_indices") or []
    return [set(rows) for rows in (indices.values() if isinstance(indices, dict) else [indices]) if rows]


def rows_for_adapter(model: PreTrainedModel, adapter: Path) -> list[int]:
    """The rows that the tables must gain for it. Empty unless it holds them all, for the LM head too."""
    by_table = trained_rows(adapter)
    rows = range(vocabulary_of(model), max(map(max, by_table), default=0) + 1)
    needed = len({part.weight for part in token_tables(model).values()}) if rows else 0
    return list(rows) if sum(all(row in held for row in rows) for held in by_table) >= needed else []


def grow(model: PreTrainedModel, rows: Collection[int]) -> None:
    """As the model card's code does. What the new rows hold is not defined."""
    if (size := max(rows, default=0) + 1) > vocabulary_of(model):
        model.resize_token_embeddings(size, mean_resizing=False)


def grown_config(config: PreTrainedConfig, rows: Collection[int]) -> PreTrainedConfig:
    """Changes it in place."""
    text = config.get_text_config()
    if rows and (size := max(rows) + 1) > text.vocab_size:
        text.vocab_size = size
        if hasattr(text, "vocab_size_per_layer_input"):
            text.vocab_size_per_layer_input = size
    return config


def check_takes_rows(empty: PreTrainedModel, rows: Collection[int], recipe: Recipe) -> None:
    """`empty` is on the meta device, and is grown by this."""
    config, cause = deepcopy(empty.config), None
    if config.model_type.startswith("gemma3n"):
        cause = "it takes every token after its own for sound or a picture"
    elif not all(_is_plain_table(part, vocabulary_of(empty)) for part in token_tables(empty).values()):
        cause = "its embeddings and its LM head are no plain tables with a row for each token"
    else:
        with torch.device("meta"):
            grow(empty, rows)
            if _shapes(empty) != _shapes(from_config(grown_config(config, rows), recipe)):
                cause = "Transformers cannot resize all of its weights that depend on the vocabulary"
    if cause:
        raise InputError("InvalidModel", f"{recipe.model.source} cannot take new tokens: {cause}. Use another model.")


def _is_plain_table(part: torch.nn.Module, size: int) -> bool:
    return isinstance(part, torch.nn.Embedding | torch.nn.Linear) and len(part.weight) == size


def _shapes(model: PreTrainedModel) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in model.state_dict().items()}
