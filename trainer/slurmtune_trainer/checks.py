"""Checks of a model that need neither torch nor a GPU."""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open

from slurmtune_api.base import Model
from slurmtune_trainer.data.store import Contents
from slurmtune_trainer.errors import InputError


class Capacity(Model):
    vocabulary: int
    positions: int | None
    """Only for a model that looks its positions up in a table, and so crashes past its end."""

    def check(self, data: Contents) -> None:
        if data.largest_token >= self.vocabulary:
            raise InputError(
                "InvalidModel",
                f"The tokenizer gives token {data.largest_token}, and the model has only {self.vocabulary} "
                "embeddings. Save the model again with the tokenizer that belongs to it.",
            )
        if self.positions and data.longest > self.positions:
            raise InputError(
                "InvalidData",
                f"A row has {data.longest} tokens, and the model has only {self.positions} positions. "
                f"Set data.maxLength to {self.positions}.",
            )


def check_whole(model: Path, weights: list[Path]) -> None:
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
