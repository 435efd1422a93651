"""Records how a job ended: the run moves on to its next stage, retries, or fails."""

from collections.abc import Collection
from datetime import datetime, timedelta

from slurmtune_api.exits import Exit
from slurmtune_api.kinds import Workload
from slurmtune_api.report import Report
from slurmtune_api.results import Failure
from slurmtune_api.status import JobRecord, Note, WorkloadStatus
from slurmtune_operator.run.budget import update_lost_hours
from slurmtune_operator.run.failures import POLICIES, Ending, Policy, Then, classify
from slurmtune_operator.run.workloads import behavior_of

_FIRST_BACK_OFF_SECONDS, _LONGEST_BACK_OFF_SECONDS = 10, 600
_STEADY_SERVICE = timedelta(hours=1)  # a server that crashes after this long is in no crash loop
_CAUSED_BY_SLURM = ("Preempted", "TimeLimit", "NodeFailure", "PrologFailure", "JobLost")
_CHECKPOINTS_LOST = "CheckpointsLost"
_TRAINED = 2**53  # as a step, it is past every checkpoint


def update_progress(run: Workload, status: WorkloadStatus, job: JobRecord, report: Report) -> None:
    """From a running job's report. Its results count only once it has ended."""
    behavior_of(run).update_progress(status, report)
    if report.port and job.stage == "serve":
        _reset_counts(status, _CAUSED_BY_SLURM)  # a server that starts, and then fails by itself, is in a crash loop
    update_lost_hours(status, job, report)
    if report.checkpoint_step is not None:
        _update_retry_counts(status, report.checkpoint_step)
        status.work.checkpoint_step = report.checkpoint_step


def _update_retry_counts(status: WorkloadStatus, step: int) -> None:
    """Progress resets failure counts. Steps repeated after checkpoints or the result were lost do not excuse that."""
    retry, last = status.work.setbacks, status.work.checkpoint_step
    if step > max(retry.furthest_step, last):
        _reset_counts(status, _reasons_with(Then.RESUME, Then.PREPARE))
    elif step > last:
        _reset_counts(status, _reasons_with(Then.RESUME))
    elif step < last:
        retry.counts[_CHECKPOINTS_LOST] = retry.counts.get(_CHECKPOINTS_LOST, 0) + 1
    retry.furthest_step = max(retry.furthest_step, last, step)


def settle(run: Workload, status: WorkloadStatus, job: JobRecord, ending: Ending, now: datetime) -> None:
    assert job.open
    report = ending.report or Report()
    update_progress(run, status, job, report)
    if report.next and behavior_of(run).has_finished(job, report):
        job.outcome, status.work.next = "Completed", report.next
        status.work.setbacks.last = status.work.setbacks.retry_at = status.failure = None
        if job.stage == "train":
            _update_retry_counts(status, _TRAINED)
        behavior_of(run).update_results(status, job.stage, report)
    elif job.stage == "serve" and ending.exit_code == Exit.IDLE:
        job.outcome, status.work.next = "Idle", "done"
    elif job.open.stop_requested_at and job.state != "REQUEUED":  # a requeue is an interruption like any other
        job.outcome = "Stopped"
    elif ending.exit_code == Exit.BUDGET_SPENT and job.open.budget:
        job.outcome, status.work.spent_budget = "BudgetSpent", job.open.budget
    elif job.open.shortened_for and classify(ending) == "TimeLimit":
        job.outcome, status.work.spent_budget = "BudgetSpent", job.open.shortened_for
    else:
        job.outcome = classify(ending)
        _record_failure(run, status, job, ending, now)
    job.open = None
    if status.progress:
        status.progress.activity = status.progress.eta = None


def _reasons_with(*thens: Then) -> list[str]:
    return [reason for reason, policy in POLICIES.items() if policy.then in thens]


def _reset_counts(status: WorkloadStatus, reasons: Collection[str]) -> None:
    retry = status.work.setbacks
    retry.counts = {reason: count for reason, count in retry.counts.items() if reason not in reasons}


def _record_failure(run: Workload, status: WorkloadStatus, job: JobRecord, ending: Ending, now: datetime) -> None:
    assert job.outcome
    policy, retry, report = POLICIES[job.outcome], status.work.setbacks, ending.report or Report()
    failure = (report.failure or Failure()).model_copy(update={"stage": job.stage, "exit_code": ending.exit_code})
    failure.node = ending.node if job.outcome == "NodeFailure" else failure.node or ending.node
    status.failure = failure
    if policy.blames_node and failure.node:
        retry.node_strikes[failure.node] = retry.node_strikes.get(failure.node, 0) + 1

    if report.port and job.start_time and (ending.state == "TIMEOUT" or now - job.start_time > _STEADY_SERVICE):
        retry.counts = {}
    count = retry.counts[job.outcome] = retry.counts.get(job.outcome, 0) + 1
    # The job's own message is better than the table's, but only if the job exited by itself.
    own = report if policy.then in (Then.FAIL, Then.RETRY) and job.outcome != "Cancelled" else Report()
    reason, summary = own.reason or job.outcome, own.message or _describe_ending(job, policy, failure)
    if policy.then is Then.FAIL:
        retry.fatal = Note(reason=reason, message=own.message or f"{summary} {policy.advice}".strip())
    elif retry.counts.get(_CHECKPOINTS_LOST, 0) > (lost := POLICIES[_CHECKPOINTS_LOST]).limit:
        retry.fatal = Note(reason=_CHECKPOINTS_LOST, message=f"{summary} And {lost.what}. {lost.advice}")
    elif count > (run.spec.retries if policy.then is Then.RETRY else policy.limit):
        times = "No retries are left." if policy.then is Then.RETRY else f"That is {count} times with no progress."
        retry.fatal = Note(reason=reason, message=f"{summary} {times} {policy.advice}")
    else:
        retry.last = Note(reason=reason, message=summary)
        if policy.then is Then.PREPARE:
            status.work.next = "prepare"
        if policy.then is Then.RETRY:
            pause = min(_FIRST_BACK_OFF_SECONDS * 2 ** (count - 1), _LONGEST_BACK_OFF_SECONDS)
            retry.retry_at = now + timedelta(seconds=pause)


def _describe_ending(job: JobRecord, policy: Policy, failure: Failure) -> str:
    rank = None if failure.rank is None else f"rank {failure.rank}"
    where = " on ".join(filter(None, [rank, failure.node if policy.blames_node else None]))
    details = ": ".join(filter(None, [where, failure.exception]))
    return f"The {job.stage} job {job.id} ended because {policy.what}{f' ({details})' if details else ''}."
