"""Checks of a model's files that need neither torch nor a GPU."""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open

from slurmtune_trainer.data.store import Contents
from slurmtune_trainer.errors import InputError
from slurmtune_trainer.origin import weight_files
from slurmtune_trainer.planning.study import Shape


def check_capacity(shape: Shape, data: Contents) -> None:
    if data.largest_token >= shape.vocabulary:
        raise InputError(
            "InvalidModel",
            f"The tokenizer gives token {data.largest_token}, and the model has only {shape.vocabulary} "
            "embeddings. Use the tokenizer that belongs to the model.",
        )
    if shape.positions and data.longest > shape.positions:
        raise InputError(
            "InvalidData",
            f"A row has {data.longest} tokens, and the model has only {shape.positions} positions. "
            f"Set data.maxLength to {shape.positions}.",
        )


def check_whole(model: Path) -> None:
    weights = weight_files(model)
    if not weights:
        return
    names = {path.name for path in weights}
    for index in model.glob(f"*model{weights[0].suffix}.index.json"):
        if missing := sorted(set(json.loads(index.read_bytes())["weight_map"].values()) - names):
            raise InputError("InvalidModel", f"{model / missing[0]} is missing. Copy the model again.")
    for path in weights:
        if path.suffix == ".safetensors":
            try:
                with safe_open(path, "numpy"):
                    pass
            except SafetensorError as error:
                raise InputError("InvalidModel", f"{path} is cut short or damaged. Copy it again.") from error
