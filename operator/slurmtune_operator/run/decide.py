"""The operator's one decision: given a run or an endpoint and what Slurm says, the next status and action.

Pure: no clock, network or Kubernetes. The reconciler stores the status before it acts on a job.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta

from slurmtune_api.endpoint import FineTuneEndpoint
from slurmtune_api.kinds import UNREADABLE, Workload
from slurmtune_api.profile import SlurmProfile
from slurmtune_api.results import Stage
from slurmtune_api.run import ABANDON_ANNOTATION, FineTuneRun
from slurmtune_api.status import JobRecord, Note, WorkloadStatus
from slurmtune_operator.endpoint import serving
from slurmtune_operator.ports import Address
from slurmtune_operator.run import budget
from slurmtune_operator.run.edits import apply_edits, inputs_of
from slurmtune_operator.run.jobs import Submission, gpus_of, record_submission
from slurmtune_operator.run.lineage import pin_parent, staleness
from slurmtune_operator.run.observe import abandon_recovery, live_job, observe, unexplained_job
from slurmtune_operator.run.site import Site
from slurmtune_operator.run.summary import Situation, summarise
from slurmtune_operator.run.tenant import with_capped_budget
from slurmtune_operator.run.waiting import why_never
from slurmtune_operator.slurm.protocol import NotedError, OutageError, RejectedError, SlurmJob

_RETRY_SECONDS = 5.0
_SECONDS_IN_LINE = 300.0  # only a backstop: a run is woken when its turn comes
_SECONDS_TO_STOP = 15
# No placement could have prevented these, so an edit made before them is no request to try again.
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
    pass


@dataclass(frozen=True)
class Cancel:
    pass


JobAction = Release | Shorten | AskToStop | Cancel
# None: there is no live job to ask about, or Slurm has answered that it knows none.
Seen = SlurmJob | OutageError | None


@dataclass(frozen=True)
class Decision:
    status: WorkloadStatus
    action: Submit | JobAction | None = None
    wake_after_seconds: float | None = None


def decide(
    run: Workload,
    profile: SlurmProfile | None,
    seen: Seen,
    now: datetime,
    runs: Mapping[str, FineTuneRun],
    reach: Address | Note | None = None,
) -> Decision:
    """`runs` are those that its spec names. `reach` is where an endpoint's job answers, or why it does not."""
    status = run.status.model_copy(deep=True)
    run = with_capped_budget(run, profile.spec.tenant(run.metadata.namespace) if profile else None)
    if isinstance(seen, OutageError):
        situation = Situation(outage=seen.note, stale=staleness(run, runs, status), reach=reach)
        return Decision(summarise(run, status, situation, now), None, _RETRY_SECONDS)
    waiting = (
        serving.pin_results(run, runs, status.work)
        if isinstance(run, FineTuneEndpoint) and not run.unreadable
        else None
    )
    if job := live_job(status):
        observe(status, job, seen, run.spec.retries, now)
        if job.outcome in _BEYOND_PLACEMENT and status.observed_generation == run.metadata.generation:
            wanted = inputs_of(run, status.work)
            status.work.inputs.placement, status.work.inputs.evaluation = wanted.placement, wanted.evaluation

    situation = Situation(obstacle=waiting, reach=reach, gpu_type=profile.spec.gpus.type if profile else None)
    action: Submit | JobAction | None = None
    if seen and (job := live_job(status)):
        action = _steer(run, status, job, seen, now)
    elif not (run.metadata.deletion_timestamp or run.unreadable):
        action = _plan(run, profile, runs, status, situation, now)
    situation.stale = staleness(run, runs, status)
    retry_at = status.work.setbacks.retry_at
    wake = (retry_at - now).total_seconds() if retry_at and retry_at > now else None
    wake = wake or (_RETRY_SECONDS if isinstance(reach, Note) else None)
    return Decision(summarise(run, status, situation, now), action, wake)


def after_submit(run: Workload, decision: Decision, result: Submission | NotedError, now: datetime) -> Decision:
    """The same decision, once it is known how its Submit went."""
    assert isinstance(decision.action, Submit)
    status, situation = decision.status.model_copy(deep=True), Situation()
    status.conditions = run.status.conditions  # the decision's own were never stored
    setbacks, wake = status.work.setbacks, _RETRY_SECONDS
    if isinstance(result, Submission):
        record_submission(status, result)
        wake = 0
    elif isinstance(result, OutageError):
        situation.outage = result.note
    elif not isinstance(result, RejectedError) or decision.action.recovers:
        situation.obstacle = result.note
        wake = _SECONDS_IN_LINE if result.note.reason == "TenantLimit" else wake
    elif setbacks.node_strikes:
        setbacks.node_strikes, wake = {}, 0  # the job may need the very nodes that were left out
    else:
        setbacks.fatal = result.note
    return Decision(summarise(run, status, situation, now), None, wake)


def needs_finalizer(run: Workload, status: WorkloadStatus) -> bool:
    if run.metadata.deletion_timestamp:
        return live_job(status) is not None and ABANDON_ANNOTATION not in run.metadata.annotations
    return live_job(status) is not None or any(condition.type == "Reconciling" for condition in status.conditions)


def _steer(run: Workload, status: WorkloadStatus, job: JobRecord, seen: SlurmJob, now: datetime) -> JobAction | None:
    """What to do with a job that is alive."""
    assert job.open
    if not job.open.stop_requested_at and _must_stop(run, status, job, seen):
        job.open.stop_requested_at = now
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


def _must_stop(run: Workload, status: WorkloadStatus, job: JobRecord, seen: SlurmJob) -> bool:
    assert job.open
    wanted, done = inputs_of(run, status.work), status.work.inputs
    if run.metadata.deletion_timestamp or seen.restarts:
        return True
    if seen.state == "PENDING" and wanted.placement != job.open.placement:
        return True
    if job.open.recovers:
        return why_never(job, seen) is not None
    if never := why_never(job, seen):
        setbacks = status.work.setbacks
        setbacks.fatal, setbacks.node_strikes = None if setbacks.node_strikes else never, {}
        return True
    if budget.was_lowered(run.spec, job) and budget.seconds_left(run.spec, status, job.gpus) <= _SECONDS_TO_STOP:
        status.work.spent_budget = run.spec.budget.limit
        return True
    return (
        run.spec.suspend
        or (wanted.recipe, wanted.rerun) != (done.recipe, done.rerun)
        or ((job.stage == "evaluate" or isinstance(run, FineTuneEndpoint)) and wanted.evaluation != done.evaluation)
        or budget.seconds_left(run.spec, status, job.gpus) <= 0
    )


def _plan(
    run: Workload,
    profile: SlurmProfile | None,
    runs: Mapping[str, FineTuneRun],
    status: WorkloadStatus,
    situation: Situation,
    now: datetime,
) -> Submit | None:
    """What to do when no job is alive."""
    site = (
        Note(reason=UNREADABLE, message=profile.unreadable) if profile and profile.unreadable else Site.of(run, profile)
    )
    if lost := unexplained_job(status):
        if isinstance(site, Note):
            situation.obstacle = site
            return None
        if site.key == status.work.site:
            return Submit(site, "prepare", recovers=lost)
        abandon_recovery(status, lost, run.spec.retries, now)

    apply_edits(status, inputs_of(run, status.work))
    work = status.work
    if work.next == "done" or work.setbacks.fatal or run.spec.suspend:
        situation.obstacle = None
        return None
    if isinstance(site, Note):
        situation.obstacle = site
        return None
    unroutable = situation.reach if isinstance(situation.reach, Note) else None
    if waiting := situation.obstacle or unroutable or pin_parent(run, runs, status):
        situation.obstacle = waiting
        return None
    if site.key != work.site:
        work.next = "prepare"  # what was prepared elsewhere may not be here
    situation.out_of_budget = budget.is_spent(run.spec, status, gpus_of(run.spec, work, work.next))
    backing_off = work.setbacks.retry_at and work.setbacks.retry_at > now
    return None if situation.out_of_budget or backing_off else Submit(site, work.next)
