"""Settling an ended job: the run moves on, tries again, or gives up."""

from collections.abc import Collection
from datetime import datetime, timedelta

from slurmtune_api.exits import Exit
from slurmtune_api.report import Report
from slurmtune_api.results import Failure
from slurmtune_api.status import JobRecord, Note, RunStatus, WorkloadStatus
from slurmtune_operator.run.edits import adopt_fingerprint
from slurmtune_operator.run.failures import POLICIES, Ending, Policy, Then, classify
from slurmtune_operator.run.lost_hours import note_steps

_MAY_FOLLOW = {"prepare": ("train", "evaluate", "done"), "train": ("evaluate", "done"), "evaluate": ("done",)}
_FIRST_BACK_OFF_SECONDS, _LONGEST_BACK_OFF_SECONDS = 10, 600
_STEADY_SERVICE = timedelta(hours=1)  # a server that crashes after this long is in no loop
_CAUSED_BY_SLURM = ("Preempted", "TimeLimit", "NodeFailure", "PrologFailure", "JobLost")
_CHECKPOINTS_LOST = "CheckpointsLost"
_TRAINED = 2**53  # as a step, it is past every checkpoint


def take_progress(status: WorkloadStatus, job: JobRecord, report: Report) -> None:
    """What a job says on its way. Its results count only once it has ended."""
    if isinstance(status, RunStatus):
        status.absorb(Report(progress=report.progress, plan=report.plan, checks=report.checks), "")
    else:
        status.progress = report.progress
    if report.port and job.stage == "serve":
        _forgive(status, _CAUSED_BY_SLURM)  # a server that starts, and then fails by itself, is in a loop
    note_steps(status, job, report)
    if report.checkpoint_step is not None:
        _note_progress(status, report.checkpoint_step)
        status.work.checkpoint_step = report.checkpoint_step


def _note_progress(status: WorkloadStatus, step: int) -> None:
    """Steps that are taken again, after checkpoints or the result were lost, never excuse that loss."""
    setbacks, last = status.work.setbacks, status.work.checkpoint_step
    if step > max(setbacks.furthest_step, last):
        _forgive(status, _having(Then.RESUME, Then.PREPARE))
    elif step > last:
        _forgive(status, _having(Then.RESUME))
    elif step < last:
        setbacks.counts[_CHECKPOINTS_LOST] = setbacks.counts.get(_CHECKPOINTS_LOST, 0) + 1
    setbacks.furthest_step = max(setbacks.furthest_step, last, step)


def settle(status: WorkloadStatus, job: JobRecord, ending: Ending, retries: int, now: datetime) -> None:
    assert job.open
    report = ending.report or Report()
    take_progress(status, job, report)
    if _finished(status, job, report):
        job.outcome = "Completed"
        _advance(status, job, report)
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
        _suffer(status, job, ending, retries, now)
    job.open = None
    if status.progress:
        status.progress.activity = status.progress.eta = None


def _finished(status: WorkloadStatus, job: JobRecord, report: Report) -> bool:
    """By its report, not its state: a job that is preempted in its last second has still done the work."""
    if isinstance(status, RunStatus):
        return report.next in _MAY_FOLLOW.get(job.stage, ()) and report.fingerprint is not None
    return (job.stage, report.next) == ("prepare", "serve")


def _advance(status: WorkloadStatus, job: JobRecord, report: Report) -> None:
    assert report.next
    status.work.next = report.next
    status.work.setbacks.last = status.work.setbacks.retry_at = status.failure = None
    if isinstance(status, RunStatus):
        _take_results(status, job, report)
    else:
        status.work.base = report.base


def _take_results(status: RunStatus, job: JobRecord, report: Report) -> None:
    assert report.fingerprint and status.work.directory
    status.work.pinned = True
    if job.stage == "prepare":
        adopt_fingerprint(status, report.fingerprint)
        if report.next == "train" and status.work.checkpoint_step:
            report = report.model_copy(update={"progress": None})  # it knows nothing of checkpoints
    elif job.stage == "train":
        _note_progress(status, _TRAINED)
    status.absorb(report.model_copy(update={"fingerprint": None}), status.work.directory)


def _having(*thens: Then) -> list[str]:
    return [reason for reason, policy in POLICIES.items() if policy.then in thens]


def _forgive(status: WorkloadStatus, reasons: Collection[str]) -> None:
    setbacks = status.work.setbacks
    setbacks.counts = {reason: count for reason, count in setbacks.counts.items() if reason not in reasons}


def _suffer(status: WorkloadStatus, job: JobRecord, ending: Ending, retries: int, now: datetime) -> None:
    assert job.outcome
    policy, setbacks, report = POLICIES[job.outcome], status.work.setbacks, ending.report or Report()
    failure = (report.failure or Failure()).model_copy(update={"stage": job.stage, "exit_code": ending.exit_code})
    failure.node = ending.node if job.outcome == "NodeFailure" else failure.node or ending.node
    status.failure = failure
    if policy.blames_node and failure.node:
        setbacks.node_strikes[failure.node] = setbacks.node_strikes.get(failure.node, 0) + 1

    if report.port and job.start_time and (ending.state == "TIMEOUT" or now - job.start_time > _STEADY_SERVICE):
        setbacks.counts = {}
    count = setbacks.counts[job.outcome] = setbacks.counts.get(job.outcome, 0) + 1
    # The job's own words are better than the table's, but only if it ended of its own accord.
    own = report if policy.then in (Then.FAIL, Then.RETRY) and job.outcome != "Cancelled" else Report()
    reason, account = own.reason or job.outcome, own.message or _account(job, policy, failure)
    if policy.then is Then.FAIL:
        setbacks.fatal = Note(reason=reason, message=own.message or f"{account} {policy.advice}".strip())
    elif setbacks.counts.get(_CHECKPOINTS_LOST, 0) > (lost := POLICIES[_CHECKPOINTS_LOST]).limit:
        setbacks.fatal = Note(reason=_CHECKPOINTS_LOST, message=f"{account} And {lost.what}. {lost.advice}")
    elif count > (retries if policy.then is Then.RETRY else policy.limit):
        times = "No retries are left." if policy.then is Then.RETRY else f"That is {count} times with no progress."
        setbacks.fatal = Note(reason=reason, message=f"{account} {times} {policy.advice}")
    else:
        setbacks.last = Note(reason=reason, message=account)
        if policy.then is Then.PREPARE:
            status.work.next = "prepare"
        if policy.then is Then.RETRY:
            pause = min(_FIRST_BACK_OFF_SECONDS * 2 ** (count - 1), _LONGEST_BACK_OFF_SECONDS)
            setbacks.retry_at = now + timedelta(seconds=pause)


def _account(job: JobRecord, policy: Policy, failure: Failure) -> str:
    rank = None if failure.rank is None else f"rank {failure.rank}"
    where = " on ".join(filter(None, [rank, failure.node if policy.blames_node else None]))
    details = ": ".join(filter(None, [where, failure.exception]))
    return f"The {job.stage} job {job.id} ended because {policy.what}{f' ({details})' if details else ''}."
