"""The JSON files in a run's folder. docs/architecture.md has the layout."""

from pathlib import Path
from typing import Literal, TypeVar

from slurmtune_api.base import Model
from slurmtune_api.results import Metric, Metrics, Stage

Stored = TypeVar("Stored", bound=Model)


class Trained(Model):
    """training.json"""

    format: Literal[1] = 1
    losses: list[float] = []
    """Of each step, from step 1."""
    holdout_losses: dict[int, float] = {}
    """By the step after which they were measured."""


class Answer(Model):
    prompt: str
    """As the model saw it, with the template's marks, the system prompt and the tools."""
    asked: str
    """The last thing that the user said."""
    reference: str
    answer: str
    right: bool
    """It makes exactly the reference's calls, or rightly none. Where no tools are offered, it equals the reference."""
    capped: bool
    """It reached the length limit without ending."""


class Scored(Model):
    """scores/<key>/base.json and tuned.json"""

    format: Literal[1] = 1
    metrics: Metrics
    samples: dict[Metric, int]
    answers: list[Answer]
    own_chat: list[tuple[list[int], list[int]]] = []
    """The tokens of the bundled prompts and of this model's answers, where chatLoss needs them."""


class Attempt(Model):
    """jobs/<job name>.json: what a report needs of the ledger."""

    stage: Stage
    fingerprint: str | None = None
    started: float
    """In seconds since 1970."""
    seconds: float
    gpus: int
    price_per_hour: float | None = None
    exit_code: int | None = None
    """One of slurmtune_api.exits.Exit, or None for a job that still runs or was killed."""


def load(kind: type[Stored], path: Path) -> Stored | None:
    return kind.model_validate_json(path.read_bytes()) if path.exists() else None
