"""Brings a job's record up to date with what Slurm says of it."""

from datetime import datetime, timedelta

from slurmtune_api.exits import Exit
from slurmtune_api.kinds import Workload
from slurmtune_api.report import Report, read_report
from slurmtune_api.status import JobRecord, WorkloadStatus
from slurmtune_operator.run.budget import charge
from slurmtune_operator.run.failures import Ending
from slurmtune_operator.run.outcomes import settle, update_progress
from slurmtune_operator.slurm.protocol import AWAITING_RELEASE, SlurmJob

_LONGEST_PROLOG_SECONDS = 300
_SAME_START = timedelta(minutes=10)
_RECOVERY_TRIES, _INTERRUPTED_RECOVERY_TRIES = 3, 12
# A job that exits with one of these has written a last report, with its results or the cause of its failure.
_EXITS_WITH_A_REPORT = set(Exit) - {Exit.NO_PYTHON, Exit.NO_SLURM_COMMANDS, Exit.FILES_MISSING, Exit.NOT_WRITABLE}


def is_ours(job: JobRecord, seen: SlurmJob) -> bool:
    """Ids are reused, a job's user can rename it, and slurmrestd gives no user name if it cannot look one up."""
    assert job.open
    return runs_as(job.user, seen) and (seen.name == job.name or seen.submit_time == job.open.slurm_submit_time)


def runs_as(user: str, seen: SlurmJob) -> bool:
    """A directory may spell its users otherwise than the profile: in another case, or without the domain."""
    return seen.user.casefold().partition("@")[0] in (user.casefold().partition("@")[0], "")


def live_job(status: WorkloadStatus) -> JobRecord | None:
    """The job that Slurm may still be running."""
    return next((job for job in status.jobs if job.open and not job.outcome), None)


def unexplained_job(status: WorkloadStatus) -> JobRecord | None:
    """A job that has ended, whose ledger entry is still to be read."""
    return next((job for job in status.jobs if job.open and job.outcome), None)


def update_job(run: Workload, status: WorkloadStatus, job: JobRecord, seen: SlurmJob | None, now: datetime) -> None:
    """`seen` is None only when Slurm has answered that it knows no such job."""
    assert job.open
    report = read_report(seen.comment) if seen else None
    if seen:
        _copy_slurm_fields(status, job, seen)
    else:
        job.state, job.reason, job.expected_start_time = "LOST", None, None
    if report and not job.open.recovers:
        update_progress(run, status, job, report)

    if seen and seen.alive:
        return
    if job.open.recovers:
        _end_recovery(run, status, job, seen, now)
    elif seen and not seen.restarts and not _lacks_last_report(seen, report):
        settle(run, status, job, _ending(seen, report), now)
    else:
        job.outcome, job.open.exit_code = "Unknown", seen.exit_code if seen and not seen.restarts else None


def abandon_recovery(run: Workload, status: WorkloadStatus, lost: JobRecord, now: datetime) -> None:
    """The job's ledger entry on disk cannot be read, so the job keeps the hours that were last seen."""
    settle(run, status, lost, Ending("LOST", _exit_code(lost, None)), now)


def settle_from_ledger(run: Workload, status: WorkloadStatus, report: Report, now: datetime) -> None:
    lost, entry = unexplained_job(status), report.recovered
    assert lost and lost.open and entry
    if lost.state in ("LOST", "REQUEUED") and lost.gpus:
        # A tenant can forge the ledger: it cannot go below what was seen, or above what was possible.
        possible = min((now - lost.submit_time).total_seconds(), (lost.open.time_limit_minutes + 1) * 60)
        charge(status, lost, max(lost.gpu_hours * 3600 / lost.gpus, min(entry.seconds, possible)))
    settle(run, status, lost, Ending("LOST", _exit_code(lost, entry.exit_code), report=report), now)


def _exit_code(lost: JobRecord, in_ledger: int | None) -> int | None:
    """Slurm's exit code comes first: on a full disk, the ledger never got the job's end."""
    assert lost.open
    return 0 if lost.state == "COMPLETED" else lost.open.exit_code or in_ledger


def _copy_slurm_fields(status: WorkloadStatus, job: JobRecord, seen: SlurmJob) -> None:
    assert job.open
    waits = seen.state == "PENDING"
    job.state = "REQUEUED" if seen.restarts and not seen.alive else seen.state
    job.open.slurm_submit_time = seen.submit_time
    job.reason = seen.reason if waits and seen.reason not in ("", "None") and not seen.awaits_release else None
    job.expected_start_time = _expected_start(job, seen.start_time) if waits and seen.start_time else None
    job.end_time = seen.end_time
    # A requeue starts Slurm's clock again, and must not wipe out the hours that were counted.
    if seen.nodes and not waits and not seen.restarts:
        job.start_time, job.nodes = seen.start_time, seen.nodes
        job.gpus = job.gpus if seen.gpus is None else seen.gpus
        charge(status, job, seen.run_seconds)


def _expected_start(job: JobRecord, estimate: datetime) -> datetime:
    """Slurm's estimate creeps with the clock, which is not worth a write for each waiting job each minute."""
    shown = job.expected_start_time
    return shown if shown and abs(estimate - shown) < _SAME_START else estimate.replace(second=0)


def _lacks_last_report(seen: SlurmJob, report: Report | None) -> bool:
    """Accounting drops a Comment by default, and the controller may have been down at the job's end."""
    ended_itself = seen.state in ("COMPLETED", "FAILED") and not seen.signal and seen.exit_code in _EXITS_WITH_A_REPORT
    return ended_itself and not (report and report.final)


def _ending(seen: SlurmJob, report: Report | None) -> Ending:
    only_node = seen.nodes if seen.nodes and not set(seen.nodes) & set("[,") else None
    # A failed prolog looks like a cancel, except that the job got nodes and its launcher never reported.
    # Accounting keeps no Comment, so there the job's age has to tell.
    never_reported = seen.run_seconds < _LONGEST_PROLOG_SECONDS if seen.from_accounting else not seen.comment
    return Ending(
        state=seen.state,
        exit_code=seen.exit_code,
        signal=seen.signal,
        report=report,
        node=seen.failed_node or only_node,
        was_released=seen.comment != AWAITING_RELEASE,
        died_in_prolog=bool(seen.nodes) and never_reported and not seen.cancelled_by_user,
    )


def _end_recovery(run: Workload, status: WorkloadStatus, job: JobRecord, seen: SlurmJob | None, now: datetime) -> None:
    report = read_report(seen.comment) if seen else None
    entry, lost = report.recovered if report else None, unexplained_job(status)
    had_its_chance = seen and seen.state in ("COMPLETED", "FAILED") and not seen.from_accounting
    job.outcome = "Completed" if entry else "NoReport" if had_its_chance else "Interrupted"
    job.open = None
    assert lost and lost.open
    if report and entry:
        settle_from_ledger(run, status, report, now)
        return
    tries = [later.outcome for later in status.jobs if later.sequence > lost.sequence]
    if tries.count("NoReport") >= _RECOVERY_TRIES or len(tries) >= _INTERRUPTED_RECOVERY_TRIES:
        abandon_recovery(run, status, lost, now)
