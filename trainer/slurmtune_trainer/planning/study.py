"""What can be known of a run without its weights."""

from slurmtune_api.base import Model
from slurmtune_api.recipe import Recipe
from slurmtune_api.results import Saving
from slurmtune_trainer.data.store import Sizes


class Shape(Model):
    """A model's sizes, as the recipe would train it."""

    parameters: int
    stored_bytes: int
    """Of one parameter, in the model's files."""
    trainable: int
    trained_layers: list[str]
    quantisable: int
    """Parameters that QLoRA holds in 4 bits. Embeddings and fused experts are not among them."""
    active: int
    """Parameters that one token is multiplied with. Only some of the experts are."""
    largest_layer: int
    layers: int
    hidden: int
    queries: int
    keys: int
    feed_forward: int
    """The width that one token passes through."""
    vocabulary: int
    positions: int | None = None
    """Only for a model that looks its positions up in a table, and so crashes past its end."""
    unshardable: str | None = None
    """What keeps the model from being sharded."""
    misfits: dict[Saving, str] = {}
    """The savings that its structure rules out."""

    @property
    def size_bytes(self) -> int:
        return self.parameters * self.stored_bytes


class Study(Model):
    recipe: Recipe
    """With model.fromRun resolved to what it stands for."""
    shape: Shape
    sizes: Sizes
    total_steps: int
