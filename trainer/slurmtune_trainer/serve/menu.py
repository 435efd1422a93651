"""menu.json: what an endpoint's prepare has pinned for its serve jobs."""

from pathlib import Path
from typing import Any, Literal

from slurmtune_api.base import Model
from slurmtune_api.order import Order
from slurmtune_api.recipe import Recipe
from slurmtune_trainer.data.store import CallSyntax


class Served(Model):
    name: str
    adapter: str | None = None
    tokenizer: str
    """A folder with the tokenizer, the template and the end tokens of training."""
    template_variables: dict[str, Any] = {}
    call_syntax: CallSyntax
    stop_token: str


class Menu(Model):
    format: Literal[1] = 1
    model: str
    recipe: Recipe
    """Says how to load the model."""
    size_bytes: int
    served: list[Served]
    vllm: list[str] = []
    """Its command, but for the socket."""


def menu_file(order: Order) -> Path:
    return Path(order.directory, "menu.json")
