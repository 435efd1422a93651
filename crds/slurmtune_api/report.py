"""What a job tells the operator, through its Slurm Comment.

Every Slurm user can read a Comment, and the job's user can forge one. So a report holds no row's content and no
secret, and the operator takes no path from it.
"""

from typing import Annotated, Literal

from pydantic import Field, ValidationError

from slurmtune_api.base import Model
from slurmtune_api.comment import unpacked
from slurmtune_api.results import Check, Count, DataSummary, Failure, Plan, Progress, Scores, Usage
from slurmtune_api.units import Source

ResultFile = Literal["adapter", "model", "report.html"]
PORTS = range(18000, 19000)  # so that no forged report can lead a Service to a node's own daemons
JOB_HEADER = "X-Slurmtune-Job"  # on /health, a digest of the job's name: another job may have had the same port


class LedgerEntry(Model):
    """What a job wrote to disk about itself, read back after Slurm forgot it."""

    seconds: float = Field(0, ge=0)
    exit_code: int | None = None


class Report(Model):
    v: Literal[1] = 1
    final: bool = False
    next: Literal["train", "evaluate", "serve", "done"] | None = None
    fingerprint: Annotated[str, Field(pattern="^[0-9a-f]{16}$")] | None = None
    checkpoint_step: Count | None = None
    data: DataSummary | None = None
    plan: Plan | None = None
    files: list[ResultFile] = []
    scoring_gpus: Annotated[int, Field(ge=0, le=1024)] | None = None
    """How many GPUs the evaluate stage needs."""
    progress: Progress | None = None
    usage: Usage | None = None
    scores: Scores | None = None
    checks: dict[str, Check] = {}
    port: Annotated[int, Field(ge=PORTS.start, lt=PORTS.stop)] | None = None
    """Where a serve job listens, once it is ready. Its host is Slurm's to say."""
    base: Source | None = None
    """From an endpoint's prepare: the name of the base model, if it is served beside the runs."""
    reason: Annotated[str, Field(pattern="^[A-Za-z]{1,48}$")] | None = None
    message: str | None = None
    failure: Failure | None = None
    recovered: LedgerEntry | None = None


def read_report(comment: str) -> Report | None:
    try:
        return Report.model_validate_json(unpacked(comment))
    except ValidationError:
        return None
