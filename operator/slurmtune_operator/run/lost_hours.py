"""What an interruption cost: the job's hours, less those of the steps that the next job started from."""

from slurmtune_api.report import Report
from slurmtune_api.status import JobRecord, WorkloadStatus
from slurmtune_operator.run.failures import POLICIES, Then


def is_interruption(outcome: str | None) -> bool:
    return outcome in POLICIES and POLICIES[outcome].then is not Then.FAIL


def note_steps(status: WorkloadStatus, job: JobRecord, report: Report) -> None:
    """Only the next job knows what was saved: a preempted one can no longer report its last checkpoint."""
    usage, progress = report.usage, report.progress
    if not (usage and progress and job.stage == "train" and progress.step > usage.first_step):
        return
    job.first_step, job.step_seconds = (
        usage.first_step,
        round(usage.step_seconds / (progress.step - usage.first_step), 4),
    )
    reached = usage.first_step
    for earlier in reversed([one for one in status.jobs if one.sequence < job.sequence and one.stage == "train"]):
        if earlier.recipe != job.recipe or earlier.lost_gpu_hours is not None:
            return
        start = reached if earlier.first_step is None else min(earlier.first_step, reached)
        kept = (reached - start) * (earlier.step_seconds or 0) * earlier.gpus / 3600
        if is_interruption(earlier.outcome):
            earlier.lost_gpu_hours = round(max(earlier.gpu_hours - kept, 0), 6)
        reached = start
