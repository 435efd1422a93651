"""Derives what users read (state, reason, message, conditions, events) from status.work. Nothing branches on it."""

from dataclasses import dataclass
from datetime import datetime

from slurmtune_api.display import display
from slurmtune_api.kinds import UNREADABLE, Workload
from slurmtune_api.meta import Condition, condition
from slurmtune_api.run import ABANDON_ANNOTATION
from slurmtune_api.status import JobRecord, Note, State, WorkloadStatus
from slurmtune_operator.endpoint import serving
from slurmtune_operator.ports import Address, Event
from slurmtune_operator.run.observe import live_job, unexplained_job
from slurmtune_operator.run.waiting import why_waiting
from slurmtune_operator.run.workloads import RUNNING_STATES, Headline, behavior_of
from slurmtune_operator.status import headline_events, standard_conditions

_WAITING: dict[str, State] = RUNNING_STATES | {"train": "Queued", "serve": "Queued"}
_HARMLESS_OUTCOMES = ("Completed", "Stopped", "BudgetSpent", "Idle")


@dataclass
class Situation:
    """What this reconcile found that the status does not store."""

    outage: Note | None = None
    obstacle: Note | None = None
    stale: Note | None = None
    probe: Address | Note | None = None
    out_of_budget: bool = False
    gpu_type: str | None = None


def update_summary(run: Workload, status: WorkloadStatus, situation: Situation, now: datetime) -> WorkloadStatus:
    job = live_job(status)
    headline = _of_job(run, status, job, situation) if job else _between_jobs(run, status, situation, now)
    status.state, status.reason, status.message = headline
    if run.unreadable:
        goes_on = f" Job {job.id} goes on, unless you set spec.suspend or delete this." if job else ""
        status.state, status.reason = status.state if job else "Failed", UNREADABLE
        status.message = run.unreadable + ("" if job and job.open and job.open.stop_requested_at else goes_on)
    if situation.outage and job:
        way_out = f" To leave its job, use slurmtune delete --abandon, or annotate it with {ABANDON_ANNOTATION}=true."
        status.reason = situation.outage.reason
        status.message = f"{situation.outage.message} Job {job.id} is left alone."
        status.message += way_out if run.metadata.deletion_timestamp else ""
    if situation.stale and status.state == "Succeeded":
        status.reason, status.message = situation.stale.reason, f"{status.message} {situation.stale.message}"
    behavior_of(run).update_address(status, str(situation.probe))
    behavior_of(run).update_headline(status)
    status.conditions = _conditions(status, situation, now)
    status.observed_generation = run.metadata.generation
    status.display = display(status)
    return status


def _of_job(run: Workload, status: WorkloadStatus, job: JobRecord, situation: Situation) -> Headline:
    assert job.open
    waits, last = job.state == "PENDING", status.work.setbacks.last
    state = _WAITING[job.stage] if waits else behavior_of(run).state_while(job.stage)
    if job.open.stop_requested_at:
        saving = " at a checkpoint" if job.stage == "train" and not waits else ""
        return state, "Stopping", f"Stopping job {job.id}{saving}."
    if job.open.recovers:
        queue = f" {why_waiting(job)}" if waits else ""
        return state, "Recovering", f"Reading from disk how the last job ended, since Slurm no longer says.{queue}"
    if waits:
        message = f"{last.message + ' ' if last else ''}{why_waiting(job)}"
        return state, job.reason or (last.reason if last else None), message
    if job.state != "RUNNING":
        return state, job.state.title(), f"Job {job.id} is {job.state.lower()} in Slurm."
    if isinstance(situation.probe, Note):
        return state, situation.probe.reason, situation.probe.message
    if situation.probe:
        note = situation.obstacle
        return "Serving", note.reason if note else None, f"Job {job.id} answers. {note.message if note else ''}".strip()
    progress = status.progress
    if progress and progress.activity:
        return state, None, f"{progress.activity[0].upper()}{progress.activity[1:]}."
    if progress and progress.eta and job.stage == "train":
        gpus = " ".join(filter(None, [str(job.gpus), situation.gpu_type, "GPU" if job.gpus == 1 else "GPUs"]))
        message = f"{progress.sentence()}, on {gpus if job.gpus else 'CPUs'}. {progress.warning or ''}"
        return state, None, message.strip()
    return state, None, f"The {job.stage} job {job.id} is running."


def _between_jobs(run: Workload, status: WorkloadStatus, situation: Situation, now: datetime) -> Headline:
    work, retry = status.work, status.work.setbacks
    kept = behavior_of(run).resume_point(work)
    if blocker := situation.outage or situation.obstacle:
        under_way = situation.outage and work.attempts and work.next != "done"
        under_way = under_way or (blocker.reason == "TenantLimit" and work.next != "prepare")
        state: State = "Failed" if blocker.reason == serving.DIFFERENT_BASES else "Pending"
        return _WAITING[work.next] if under_way else state, blocker.reason, blocker.message
    if work.next == "done":
        return behavior_of(run).headline_when_done(status)
    if retry.fatal:
        return "Failed", retry.fatal.reason, retry.fatal.message
    if behavior_of(run).is_suspended and not unexplained_job(status):
        return "Suspended", "Suspended", f"Suspended{kept}. To go on, use slurmtune resume or unset spec.suspend."
    if situation.out_of_budget:
        spent = f"{status.gpu_hours:.4g} of {run.spec.budget.limit:g} GPU hours are spent"
        is_own = run.spec.budget.limit == run.spec.budget.gpu_hours
        advice = "Raise budget.gpuHours" if is_own else "Ask the profile's admin to raise maxRunGpuHours"
        return "Suspended", "BudgetSpent", f"Suspended{kept}: {spent}. {advice} to go on."
    if retry.last and retry.retry_at and retry.retry_at > now:
        when = f"Retry {retry.counts['Crashed']} of {run.spec.retries} is at {retry.retry_at:%H:%M:%S} UTC."
        return _WAITING[work.next], retry.last.reason, f"{retry.last.message} {when}"
    return status.state or "Pending", None, "No job is running."


def _conditions(status: WorkloadStatus, situation: Situation, now: datetime) -> list[Condition]:
    facts = standard_conditions(status)
    if situation.stale:
        facts.append(("Stale", True, situation.stale.reason, situation.stale.message))
    if situation.outage:
        facts.append(("SlurmReachable", False, situation.outage.reason, situation.outage.message))
    elif status.jobs:
        facts.append(("SlurmReachable", True, "Answered", ""))
    return [condition(*fact, status.conditions, now) for fact in facts]


def events(before: WorkloadStatus, after: WorkloadStatus) -> list[Event]:
    """The Kubernetes events for a status change that has been stored."""
    earlier = {job.sequence: job for job in before.jobs}
    found = []
    for job in after.jobs:
        was = earlier.get(job.sequence)
        if not was:
            found.append(Event("Normal", "Submitted", f"Submitted job {job.id}: {job.stage}, attempt {job.attempt}."))
        elif was.open and not job.open and job.outcome and job.outcome not in _HARMLESS_OUTCOMES:
            found.append(Event("Warning", job.outcome, f"The {job.stage} job {job.id} ended: {job.outcome}."))
    if (warning := after.progress and after.progress.warning) and not (before.progress and before.progress.warning):
        found.append(Event("Warning", "SlowTraining", warning))
    says_only_that_it_queues = after.reason is None and after.jobs and after.jobs[-1].sequence not in earlier
    return found + ([] if says_only_that_it_queues else headline_events(before, after))
