"""menu.json: the models that an endpoint's prepare stage pinned for its serve jobs."""

from pathlib import Path
from typing import Any, Literal

from slurmtune_api.base import Model
from slurmtune_api.job_spec import JobSpec
from slurmtune_api.recipe import Recipe
from slurmtune_trainer.data.store import CallSyntax


class ServedModel(Model):
    name: str
    adapter: str | None = None
    tokenizer: str
    """A folder with the tokenizer, the template and the end tokens of training."""
    template_variables: dict[str, Any] = {}
    call_syntax: CallSyntax
    stop_token: str


class Catalog(Model):
    format: Literal[1] = 1
    model: str
    recipe: Recipe
    """Says how to load the model."""
    size_bytes: int
    served: list[ServedModel]
    vllm: list[str] = []
    """vLLM's command line, without the socket."""


def catalog_file(spec: JobSpec) -> Path:
    return Path(spec.directory, "menu.json")
