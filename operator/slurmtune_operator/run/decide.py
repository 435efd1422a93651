"""The operator's one decision: given a run or an endpoint and what Slurm says, the next status and action.

Pure: no clock, network or Kubernetes, and no change to an argument. `decide` copies the status, and hands the copy to
the `update_` steps; the predicates only read it. The reconciler stores the status before it acts on a job.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta

from slurmtune_api.kinds import UNREADABLE, Workload
from slurmtune_api.profile import SlurmProfile
from slurmtune_api.results import Stage
from slurmtune_api.run import ABANDON_ANNOTATION, FineTuneRun
from slurmtune_api.status import JobRecord, Note, RetryState, Work, WorkloadStatus
from slurmtune_operator.ports import Address
from slurmtune_operator.run import budget
from slurmtune_operator.run.jobs import Submission, gpus_of, record_submission
from slurmtune_operator.run.lineage import pin_earlier_runs, staleness, why_no_parent
from slurmtune_operator.run.observe import abandon_recovery, live_job, unexplained_job, update_job
from slurmtune_operator.run.site import Site, with_capped_budget
from slurmtune_operator.run.summary import Situation, update_summary
from slurmtune_operator.run.waiting import why_never
from slurmtune_operator.run.workloads import behavior_of, inputs_of
from slurmtune_operator.slurm.protocol import NotedError, OutageError, RejectedError, SlurmJob

_RETRY_SECONDS = 5.0
_TENANT_LIMIT_REQUEUE_SECONDS = 300.0  # only a fallback: admission wakes a run when its turn comes
_SECONDS_TO_STOP = 15
# No placement could have prevented these outcomes, so an edit made before them does not trigger a retry.
_BEYOND_PLACEMENT = ("Cancelled", "LossNotFinite", "Idle")


@dataclass(frozen=True)
class Submit:
    site: Site
    stage: Stage
    recovers: JobRecord | None = None


@dataclass(frozen=True)
class Release:
    time_limit_minutes: int | None


@dataclass(frozen=True)
class Shorten:
    time_limit_minutes: int


@dataclass(frozen=True)
class AskToStop:
    """Signal the launcher, so that training saves a checkpoint and exits."""


@dataclass(frozen=True)
class Cancel:
    """As scancel does."""


JobAction = Release | Shorten | AskToStop | Cancel
# None: there is no live job to ask about, or Slurm has answered that it knows none.
Observation = SlurmJob | OutageError | None


@dataclass(frozen=True)
class Decision:
    status: WorkloadStatus
    action: Submit | JobAction | None = None
    wake_after_seconds: float | None = None


@dataclass(frozen=True)
class _Stop:
    unschedulable: Note | None = None
    spent_budget: float | None = None


def decide(
    run: Workload,
    profile: SlurmProfile | None,
    seen: Observation,
    now: datetime,
    runs: Mapping[str, FineTuneRun],
    probe: Address | Note | None = None,
) -> Decision:
    """`runs` are those that its spec names. `probe` is where an endpoint's job answers, or why it does not."""
    status = run.status.model_copy(deep=True)
    run = with_capped_budget(run, profile.spec.tenant(run.metadata.namespace) if profile else None)
    if isinstance(seen, OutageError):
        situation = Situation(outage=seen.note, stale=staleness(run, runs, status), probe=probe)
        return Decision(update_summary(run, status, situation, now), None, _RETRY_SECONDS)
    behavior, situation = behavior_of(run), Situation(probe=probe, gpu_type=profile.spec.gpus.type if profile else None)
    if not run.unreadable:
        status.work.served = behavior.served_results(runs, status.work)
        situation.obstacle = behavior.why_not_servable(runs, status.work)
    if job := live_job(status):
        update_job(run, status, job, seen, now)
        if job.outcome in _BEYOND_PLACEMENT and status.observed_generation == run.metadata.generation:
            wanted = inputs_of(run, status.work)
            status.work.inputs.placement, status.work.inputs.evaluation = wanted.placement, wanted.evaluation

    action: Submit | JobAction | None = None
    if seen and (job := live_job(status)):
        action = _update_live_job(run, status, job, seen, now)
    elif not (run.metadata.deletion_timestamp or run.unreadable):
        action = _update_between_jobs(run, profile, runs, status, situation, now)
    situation.stale = staleness(run, runs, status)
    retry_at = status.work.setbacks.retry_at
    wake = (retry_at - now).total_seconds() if retry_at and retry_at > now else None
    wake = wake or (_RETRY_SECONDS if isinstance(probe, Note) else None)
    return Decision(update_summary(run, status, situation, now), action, wake)


def after_submit(run: Workload, decision: Decision, result: Submission | NotedError, now: datetime) -> Decision:
    """The same decision, once it is known how its Submit went."""
    assert isinstance(decision.action, Submit)
    status, situation = decision.status.model_copy(deep=True), Situation()
    status.conditions = run.status.conditions  # the decision's own were never stored
    retry, wake = status.work.setbacks, _RETRY_SECONDS
    if isinstance(result, Submission):
        record_submission(status, result)
        wake = 0
    elif isinstance(result, OutageError):
        situation.outage = result.note
    elif not isinstance(result, RejectedError) or decision.action.recovers:
        situation.obstacle = result.note
        wake = _TENANT_LIMIT_REQUEUE_SECONDS if result.note.reason == "TenantLimit" else wake
    elif retry.node_strikes:
        retry.node_strikes, wake = {}, 0  # the job may need the very nodes that were left out
    else:
        retry.fatal = result.note
    return Decision(update_summary(run, status, situation, now), None, wake)


def needs_finalizer(run: Workload, status: WorkloadStatus) -> bool:
    mails = {mail.state for mail in status.mails or []}
    has_job = live_job(status) is not None or "Sending" in mails
    if run.metadata.deletion_timestamp:
        return has_job and ABANDON_ANNOTATION not in run.metadata.annotations
    return has_job or "Waiting" in mails or any(condition.type == "Reconciling" for condition in status.conditions)


def _update_live_job(
    run: Workload, status: WorkloadStatus, job: JobRecord, seen: SlurmJob, now: datetime
) -> JobAction | None:
    """Returns what to do with the job, and records a stop or a shorter time limit."""
    assert job.open
    if not job.open.stop_requested_at and (stop := _why_stop(run, status, job, seen)):
        job.open.stop_requested_at = now
        _update_for_stop(status.work, stop)
    if seen.state == "COMPLETING":
        return None
    if job.open.stop_requested_at:
        overdue = now > job.open.stop_requested_at + timedelta(seconds=job.open.stop_grace_seconds)
        return AskToStop() if seen.state == "RUNNING" and not overdue else Cancel()

    limit = math.inf if seen.time_limit_minutes is None else seen.time_limit_minutes
    if seen.awaits_release:
        return Release(job.open.time_limit_minutes if limit > job.open.time_limit_minutes else None)
    if budget.was_lowered(run.spec, job):
        # The launcher knows only the old budget. Slurm ends a job up to a minute late, and warns it by TERM.
        minutes = max(1, round(seen.run_seconds + budget.seconds_left(run.spec, status, job.gpus)) // 60 - 1)
        if limit > minutes:
            job.open.shortened_for = run.spec.budget.limit
            return Shorten(minutes)
    return None


def _why_stop(run: Workload, status: WorkloadStatus, job: JobRecord, seen: SlurmJob) -> _Stop | None:
    assert job.open
    wanted, done, is_queued = inputs_of(run, status.work), status.work.inputs, seen.state == "PENDING"
    if run.metadata.deletion_timestamp or seen.restarts or (is_queued and wanted.placement != job.open.placement):
        return _Stop()
    if job.open.recovers:
        return _Stop() if why_never(job, seen) else None
    if never := why_never(job, seen):
        return _Stop(unschedulable=never)
    # A stage that needs no GPU goes on when the budget is spent, also where Slurm made it take one.
    seconds_left = budget.seconds_left(run.spec, status, gpus_of(run.spec, status.work, job.stage) and job.gpus)
    if budget.was_lowered(run.spec, job) and seconds_left <= _SECONDS_TO_STOP:
        return _Stop(spent_budget=run.spec.budget.limit)
    is_outdated = job.stage in behavior_of(run).stopped_by_evaluation_edit and wanted.evaluation != done.evaluation
    is_outdated = is_outdated or (wanted.recipe, wanted.rerun) != (done.recipe, done.rerun)
    is_outdated = is_outdated or behavior_of(run).is_overtaken_by_finish(status, job.stage, wanted)
    return _Stop() if behavior_of(run).is_suspended or is_outdated or seconds_left <= 0 else None


def _update_for_stop(work: Work, stop: _Stop) -> None:
    work.spent_budget = stop.spent_budget or work.spent_budget
    if stop.unschedulable:  # with nodes excluded, it gets one more try with all of them
        retry = work.setbacks
        retry.fatal, retry.node_strikes = None if retry.node_strikes else stop.unschedulable, {}


def _update_between_jobs(
    run: Workload,
    profile: SlurmProfile | None,
    runs: Mapping[str, FineTuneRun],
    status: WorkloadStatus,
    situation: Situation,
    now: datetime,
) -> Submit | None:
    """Returns the job to submit, if any. Edits apply only here, so a job's hours always belong to the recipe shown."""
    unreadable = profile.unreadable if profile else None
    site = Note(reason=UNREADABLE, message=unreadable) if unreadable else Site.of(run, profile)
    if lost := unexplained_job(status):
        if isinstance(site, Note):
            situation.obstacle = site
            return None
        if site.key == status.work.site:
            return Submit(site, "prepare", recovers=lost)
        abandon_recovery(run, status, lost, now)

    if (wanted := inputs_of(run, status.work)) != status.work.inputs:
        behavior_of(run).update_for_edit(status, wanted)
        status.work.inputs, status.work.setbacks, status.failure = wanted, RetryState(), None
    work = status.work
    if work.next == "done" or work.setbacks.fatal or behavior_of(run).is_suspended:
        situation.obstacle = None
        return None
    if isinstance(site, Note):
        situation.obstacle = site
        return None
    situation.obstacle = situation.obstacle or (situation.probe if isinstance(situation.probe, Note) else None)
    if not situation.obstacle:
        pin_earlier_runs(run, runs, work)
        situation.obstacle = why_no_parent(run, runs, work)
    if situation.obstacle:
        return None
    if site.key != work.site:
        work.next = "prepare"  # what was prepared elsewhere may not be here
    situation.out_of_budget = budget.is_spent(run.spec, status, gpus_of(run.spec, work, work.next))
    backing_off = work.setbacks.retry_at and work.setbacks.retry_at > now
    return None if situation.out_of_budget or backing_off else Submit(site, work.next)
