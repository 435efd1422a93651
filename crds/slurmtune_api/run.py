"""FineTuneRun: one recipe, trained and scored on a Slurm cluster."""

from typing import Annotated, Literal

from slurmtune_api.base import API_VERSION, GROUP, Model, matching
from slurmtune_api.meta import Metadata
from slurmtune_api.placement import Placement
from slurmtune_api.recipe import Evaluation, Recipe
from slurmtune_api.status import RunStatus

RERUN_ANNOTATION = f"{GROUP}/rerun"
ABANDON_ANNOTATION = f"{GROUP}/abandon"


class RunSpec(Placement, Recipe):
    evaluation: Evaluation = Evaluation()
    """How the base and the tuned model are scored. An edit here scores again without training again."""
    suspend: bool = False
    """Stops the run at a checkpoint and frees its GPUs. Set it back to false to go on."""


class FineTuneRun(Model):
    """Fine-tunes a language model on a Slurm cluster, and scores it against the base model."""

    api_version: Annotated[str, matching(API_VERSION, f"must be {API_VERSION}")] = API_VERSION
    kind: Literal["FineTuneRun"] = "FineTuneRun"
    metadata: Metadata
    spec: RunSpec
    """The recipe, its evaluation and its placement. All of it can be edited."""
    status: RunStatus = RunStatus()
    """What has happened so far."""
