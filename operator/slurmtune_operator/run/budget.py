"""GPU hours: counting them, how many a job may still use, and how many an interruption wasted."""

import math

from slurmtune_api.placement import JobPlacement
from slurmtune_api.report import Report
from slurmtune_api.status import JobRecord, WorkloadStatus
from slurmtune_operator.run.failures import POLICIES, Then

_SHORTEST_JOB_SECONDS = 5


def charge(status: WorkloadStatus, job: JobRecord, seconds: float) -> None:
    """Set how long the job has held its GPUs, and move the totals by the difference."""
    assert job.open
    hours = round(job.gpus * seconds / 3600, 6)
    extra, job.gpu_hours = hours - job.gpu_hours, hours
    status.gpu_hours = round(status.gpu_hours + extra, 6)
    status.total_gpu_hours = round(status.total_gpu_hours + extra, 6)
    if job.open.price_per_hour is not None:
        status.cost = round((status.cost or 0) + extra * job.open.price_per_hour, 6)


def seconds_left(spec: JobPlacement, status: WorkloadStatus, gpus: int) -> float:
    if spec.budget.limit is None or not gpus:
        return math.inf
    return (spec.budget.limit - status.gpu_hours) * 3600 / gpus


def is_spent(spec: JobPlacement, status: WorkloadStatus, gpus: int) -> bool:
    left = seconds_left(spec, status, gpus)
    # A job stops a little short of the budget, to save. Another for the remainder would get nothing done.
    ran_out = (spec.budget.limit or math.inf) <= (status.work.spent_budget or 0)
    return left < _SHORTEST_JOB_SECONDS or (ran_out and left < math.inf)


def was_lowered(spec: JobPlacement, job: JobRecord) -> bool:
    assert job.open
    return job.gpus > 0 and (spec.budget.limit or math.inf) < (job.open.budget or math.inf)


def whole_minutes(limit_minutes: int, seconds: float) -> int:
    """Slurm's limit is only a fallback: the launcher enforces a budget to the second."""
    return max(1, math.ceil(min(limit_minutes, seconds / 60)))


def is_interruption(outcome: str | None) -> bool:
    return outcome in POLICIES and POLICIES[outcome].then is not Then.FAIL


def update_lost_hours(status: WorkloadStatus, job: JobRecord, report: Report) -> None:
    """An interrupted job lost its hours, less those of the steps that this job resumed from.

    Only this job knows what was saved: a preempted one can no longer report its last checkpoint.
    """
    usage, progress = report.usage, report.progress
    if not (usage and progress and job.stage == "train" and progress.step > usage.first_step):
        return
    reached = job.first_step = usage.first_step
    job.step_seconds = round(usage.step_seconds / (progress.step - usage.first_step), 4)
    for earlier in reversed([one for one in status.jobs if one.sequence < job.sequence and one.stage == "train"]):
        if earlier.recipe != job.recipe or earlier.lost_gpu_hours is not None:
            return
        start = reached if earlier.first_step is None else min(earlier.first_step, reached)
        kept = (reached - start) * (earlier.step_seconds or 0) * earlier.gpus / 3600
        if is_interruption(earlier.outcome):
            earlier.lost_gpu_hours = round(max(earlier.gpu_hours - kept, 0), 6)
        reached = start
