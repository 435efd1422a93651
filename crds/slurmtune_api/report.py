"""What a job tells the operator, through its Slurm Comment.

Every Slurm user can read a Comment, and the job's user can forge one. So a report holds no row's content and no
secret, and the operator takes no path from it.
"""

from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic_core import from_json

from slurmtune_api.base import Model
from slurmtune_api.comment import unpacked
from slurmtune_api.results import Check, Count, DataSummary, Failure, Plan, Progress, Scores, Usage
from slurmtune_api.score_table import ScoreTable
from slurmtune_api.text import escape_controls
from slurmtune_api.units import Source

ResultFile = Literal["adapter", "model", "report.html", "answers.jsonl", "predictions.jsonl"]
PORTS = range(18000, 19000)  # so that no forged report can lead a Service to a node's own daemons
JOB_HEADER = "X-Slurmtune-Job"  # on /health, a digest of the job's name: another job may have had the same port
_NO_RESULTS = {"progress", "usage", "warnings", "checkpointStep", "reason", "message", "failure", "recovered"}


class LedgerEntry(Model):
    """What a job wrote to disk about itself, read back after Slurm forgot it."""

    seconds: float = Field(0, ge=0)
    exit_code: Count | None = None


class Report(Model):
    v: Literal[1] = 1
    final: bool = False
    next: Literal["train", "evaluate", "serve", "done"] | None = None
    fingerprint: Annotated[str, Field(pattern="^[0-9a-f]{16}$")] | None = None
    checkpoint_step: Count | None = None
    selected_step: Count | None = None
    finished_step: Count | None = None
    data: DataSummary | None = None
    plan: Plan | None = None
    warnings: list[str] | None = None
    files: list[ResultFile] = []
    scoring_gpus: Annotated[int, Field(ge=0, le=1024)] | None = None
    """How many GPUs the evaluate stage needs."""
    progress: Progress | None = None
    usage: Usage | None = None
    scores: Scores | None = None
    score_table: ScoreTable | None = Field(None, alias="table")
    """In a Comment, this stands in for scores."""
    checks: dict[str, Check] = {}
    port: Annotated[int, Field(ge=PORTS.start, lt=PORTS.stop)] | None = None
    """Where a serve job listens, once it is ready. Its host comes from Slurm."""
    base: Source | None = None
    """From an endpoint's prepare: the name of the base model, if it is served beside the runs."""
    reason: Annotated[str, Field(pattern="^[A-Za-z]{1,48}$")] | None = None
    message: str | None = None
    failure: Failure | None = None
    recovered: LedgerEntry | None = None


def read_report(comment: str) -> Report | None:
    """As much of it as is valid: one NaN must not hide how a job ended."""
    try:
        report, damaged = Report.salvage(_printable(from_json(unpacked(comment))))
    except ValueError:
        return None
    if damaged - _NO_RESULTS:
        report.next = None  # it would mark the results as complete
    return None if "v" in damaged else report


def _printable(value: Any) -> Any:
    """kubectl prints a status as it is, terminal escapes too."""
    if isinstance(value, dict):
        return {_printable(key): _printable(child) for key, child in value.items()}
    if isinstance(value, list):
        return list(map(_printable, value))
    return escape_controls(value) if isinstance(value, str) else value
