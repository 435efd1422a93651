"""Writes the model that a run with new tokens starts from, so that every stage and mesh loads the same initial rows.

Only the files that hold a table of tokens are written again. The others are links, and keep their storage format.
"""

import shutil
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion

from slurmtune_api.recipe import Recipe
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.hub.model_files import weight_files
from slurmtune_trainer.modeling.export import copy_settings
from slurmtune_trainer.modeling.loading import from_config, read_config, read_weights
from slurmtune_trainer.modeling.vocabulary import grown_config, token_tables

_Pieces = Mapping[int, list[int]]


def write_extended(model: Path, pieces: _Pieces, recipe: Recipe, to: Path) -> None:
    """`pieces` has, for each new row, the tokens that used to spell it."""
    to.mkdir()
    config = read_config(model, recipe)
    with torch.device("meta"):
        empty = from_config(config, recipe)
    tables: dict[str, torch.Tensor] = {
        f"{name}.{key}": weight
        for name, part in token_tables(empty).items()
        for key, weight in part.named_parameters(recurse=False)
    }
    # A checkpoint may have Transformers' names or the published ones, and with or without their prefix.
    kinds = {(_ending(name), one.shape) for name, one in (tables | revert_weight_conversion(empty, tables)).items()}
    changed = 0
    for file in weight_files(model):
        weights = dict(read_weights(str(file)))
        if not (own := [name for name, weight in weights.items() if (_ending(name), weight.shape) in kinds]):
            (to / file.name).symlink_to(file.resolve())
            continue
        changed += sum(weights[name].is_floating_point() and weights[name].itemsize > 1 for name in own)
        weights |= {name: _with_rows(weights[name], pieces) for name in own}
        if file.suffix == ".safetensors":
            save_file(weights, to / file.name, metadata={"format": "pt"})
        else:
            torch.save(weights, to / file.name)
    if changed < len(set(tables.values())):
        found = f"The files of {recipe.model.source} do not hold its embeddings and its LM head as plain numbers"
        raise InputError("InvalidModel", f"{found}, so it cannot take new tokens. Use a 16-bit copy of the model.")
    for index in model.glob("*model*.index.json"):
        shutil.copyfile(index, to / index.name)
    grown_config(config, pieces).save_pretrained(to)
    copy_settings(model, to)
    for path in weight_files(to):  # safetensors writes for the owner alone, whatever the umask
        if not path.is_symlink():
            shutil.copymode(to / "config.json", path)


def _ending(name: str) -> tuple[str, ...]:
    return tuple(name.split(".")[-2:])


def _with_rows(table: torch.Tensor, pieces: _Pieces) -> torch.Tensor:
    """Each is the mean of its pieces: it means about what they did, and never scores higher than the best of them."""
    size = len(table)
    extended = table.new_zeros(max(size, max(pieces) + 1), *table.shape[1:])
    extended[:size] = table
    if table.ndim == 1:  # an adapter does not hold the LM head's bias, which resize_token_embeddings pads with zeros
        return extended
    of_all = torch.stack([part.double().sum(0) for part in table.split(4096)]).sum(0) / size
    for row, ids in pieces.items():
        known = [one for one in ids if one < size and one not in pieces]
        extended[row] = table[known].double().mean(0) if known else of_all
    return extended
