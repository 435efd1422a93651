"""When the controller's job has to run next. Pure, and from stored statuses alone."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime, timedelta

from slurmtune_api.base import Model
from slurmtune_api.kinds import Subject, Workload
from slurmtune_api.status import JobRecord
from slurmtune_api.sweep import SWEEP_LABEL, FineTuneSweep
from slurmtune_operator.mail.due import is_unsent
from slurmtune_operator.run.observe import live_job

NOT_FROM_A_NODE = "NotFromANode"
# These waits end with a command, or with the end of a job that is waited for anyway.
_NO_TIMER = ("WaitingForRun", "FromRunCycle", "TenantLimit", "SecretNotFound", "SecretNotText", NOT_FROM_A_NODE)
_MINUTE, _LONGEST_POLL, _LONGEST_QUEUE_CHECK = timedelta(minutes=1), timedelta(minutes=15), timedelta(hours=6)
_MAIL_QUEUE = timedelta(seconds=35)
_SOON = timedelta(minutes=10)


class Trigger(Model):
    """Whichever comes first."""

    ends: list[int] = []
    """The end of one of these jobs."""
    starts: list[int] = []
    """A minute after the start of one of these."""
    at: datetime | None = None
    anchor: tuple[int, datetime] | None = None
    """A running job and its start. Slurm ANDs a begin time with a dependency, so `at` is counted from there."""

    @property
    def dependency(self) -> str:
        terms = [*(f"afterany:{job}" for job in self.ends), *(f"after:{job}+1" for job in self.starts)]
        if self.at and self.anchor:
            terms.append(f"after:{self.anchor[0]}+{max(1, math.ceil((self.at - self.anchor[1]) / _MINUTE))}")
        return "?".join(terms)

    def begin(self, now: datetime) -> str:
        """Relative, since Slurm's clock and zone may not be this host's."""
        return f"now+{max(0, math.ceil((self.at - now).total_seconds())) if self.at and not self.ends else 0}"

    def covers(self, wanted: "Trigger") -> bool:
        """To run too early does no harm, and saves a request on each pass."""
        is_in_time = self.at <= wanted.at if self.at and wanted.at else self.at == wanted.at
        return is_in_time and (self.ends, self.starts) == (wanted.ends, wanted.starts)


def next_poll(changed_at: datetime, now: datetime) -> datetime:
    """For what no job's end announces. The longer nothing has changed, the less often."""
    return now + _clamped((now - changed_at) / 2, _LONGEST_POLL)


def triggers(
    subjects: Sequence[Subject],
    alive: Collection[int],
    running: Mapping[int, datetime],
    wakes: Sequence[datetime],
    poll: datetime,
    now: datetime,
) -> list[Trigger]:
    """One for each job that the controller needs: none, one, or two with the more important first."""
    sweeps = [one for one in subjects if isinstance(one, FineTuneSweep)]
    stops_early = {(one.metadata.namespace, one.metadata.name) for one in sweeps if one.spec.early_stopping}
    ends, starts, times = set[int](), set[int](), list(wakes)
    for run in (one for one in subjects if not isinstance(one, FineTuneSweep)):
        may_be_stopped = (run.metadata.namespace, run.metadata.labels.get(SWEEP_LABEL)) in stops_early
        job = live_job(run.status)
        is_watched = bool(job and (job.stage == "serve" or (job.stage == "train" and may_be_stopped)))
        mail_jobs = [mail.job_id for mail in run.status.mails or [] if is_unsent(mail)]
        for job_id in [*([job.id] if job else []), *mail_jobs]:
            if job_id and job_id in alive:
                ends.add(job_id)
            else:  # a dependency on it would hold at once, again and again
                times.append(poll)
        if job and job.id in alive and job.state == "PENDING" and is_watched:
            starts.add(job.id)
        times += [now + _MAIL_QUEUE] * any(mail_job in alive and mail_job not in running for mail_job in mail_jobs)
        times += _while_alive(run, job, is_watched, poll, now) if job else _between_jobs(run, poll, now)

    at = min(times, default=None)
    watch, timer = Trigger(ends=sorted(ends), starts=sorted(starts)), Trigger(at=at)
    if not (ends and at):
        return [watch] if ends else [timer] if at else []
    if anchor := min(ends & running.keys(), default=None):
        return [watch.model_copy(update={"at": at, "anchor": (anchor, running[anchor])})]
    return [timer, watch] if at < now + _SOON else [watch, timer]


def _while_alive(run: Workload, job: JobRecord, is_watched: bool, poll: datetime, now: datetime) -> Iterator[datetime]:
    assert job.open
    if any((one.type, one.status) == ("SlurmReachable", "False") for one in run.status.conditions):
        yield poll
    if job.open.stop_requested_at:
        overdue = job.open.stop_requested_at + timedelta(seconds=job.open.stop_grace_seconds + 1)
        yield overdue if overdue > now and job.state == "RUNNING" else poll
    elif job.state == "PENDING":  # Slurm says only later that a job can never start
        yield now + _clamped(4 * (now - job.submit_time), _LONGEST_QUEUE_CHECK)
    elif is_watched and run.status.state != "Serving":
        yield now + _clamped((now - (job.start_time or now)) / (2 if job.stage == "serve" else 10), _LONGEST_POLL)


def _between_jobs(run: Workload, poll: datetime, now: datetime) -> Iterator[datetime]:
    if run.is_at_rest or run.status.reason in _NO_TIMER:
        return
    retry_at = run.status.work.setbacks.retry_at
    yield retry_at if retry_at and retry_at > now else poll


def _clamped(pause: timedelta, longest: timedelta) -> timedelta:
    return max(_MINUTE, min(pause, longest))
