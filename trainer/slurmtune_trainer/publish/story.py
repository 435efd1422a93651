"""All that the report and the model card tell of a finished run."""

from dataclasses import dataclass

from slurmtune_api.aftermath import GateRule
from slurmtune_api.recipe import Recipe
from slurmtune_api.results import DataSummary, Scores
from slurmtune_trainer.records import Answer, Attempt, Trained


@dataclass(frozen=True)
class Story:
    name: str
    fingerprint: str
    recipe: Recipe
    base_model: str
    """A Hub id or a path. With model.fromRun, the recipe may name none."""
    data: DataSummary
    trained: Trained | None
    """None for the task evaluate."""
    scores: Scores | None
    """None if no rows were held out."""
    answers: list[tuple[Answer, Answer]]
    """The base's and the tuned model's, for each prompt."""
    gate: list[GateRule]
    attempts: list[Attempt]
    """Oldest first."""
