"""GPU hours: counting them, and how many a job may still use."""

import math

from slurmtune_api.placement import JobPlacement
from slurmtune_api.status import JobRecord, WorkloadStatus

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
    """Slurm's limit is only the backstop: the launcher keeps a budget to the second."""
    return max(1, math.ceil(min(limit_minutes, seconds / 60)))
