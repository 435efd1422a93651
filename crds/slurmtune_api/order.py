"""What the operator tells a job. It travels as JSON in an environment variable, so no user text meets a shell."""

from slurmtune_api.base import Model
from slurmtune_api.placement import Checkpoint
from slurmtune_api.recipe import Evaluation, Recipe
from slurmtune_api.results import Stage


class Order(Model):
    job: str
    """A name that no other job has."""
    stage: Stage
    recipe: Recipe
    evaluation: Evaluation = Evaluation()
    checkpoint: Checkpoint = Checkpoint()
    fingerprint: str | None = None
    """Given to prepare, it means: resolve nothing, and say what the disk holds."""
    recovers: str | None = None
    """The name of a job whose ledger entry is to be reported, in place of running a stage."""

    directory: str
    scratch: str
    cache: str

    ranks: int = 1
    cpus_per_rank: int | None = None
    cuda: bool = False
    gpu_memory_bytes: int | None = None
    stop_grace_seconds: int = 300
    hang_timeout_seconds: int = 1200
    budget_seconds: float | None = None
    """How long the job may hold its GPUs before the run's budget is spent."""
    secret_variables: list[str] = []
    """Variables whose values must never reach a report or a log."""
