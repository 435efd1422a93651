"""Sends a result mail that is due, through a job that is submitted held, recorded, and only then released.

Slurm mails once for a job, however it ends. The release is what asks for that mail, so an orphan sends none.
"""

from collections.abc import Callable
from datetime import datetime, timedelta

from slurmtune_api.kinds import Workload
from slurmtune_api.status import Note, ResultMail, WorkloadStatus
from slurmtune_operator.mail.due import has_ended, is_unsent
from slurmtune_operator.mail.job import requests_for
from slurmtune_operator.ports import Clusters, Event, Kubernetes
from slurmtune_operator.run.decide import needs_finalizer
from slurmtune_operator.run.names import mail_job_name
from slurmtune_operator.run.observe import runs_as
from slurmtune_operator.run.site import Site
from slurmtune_operator.slurm.protocol import AWAITING_RELEASE, NotYetError, OutageError, RejectedError
from slurmtune_operator.status import store_status
from slurmtune_operator.submission import FINALIZER

_POLL_SECONDS, _RETRY_SECONDS = 2.0, 15.0
_LONGEST_QUEUE = timedelta(seconds=30)
_LONGEST_WAIT = timedelta(days=1)


class Mailer:
    def __init__(self, kubernetes: Kubernetes, clusters: Clusters, clock: Callable[[], datetime]) -> None:
        self._kubernetes, self._clusters, self._clock = kubernetes, clusters, clock

    async def advance(self, run: Workload) -> float | None:
        """Takes the oldest unsent mail one step on. Returns after how many seconds to come back, if at all."""
        mail = next(filter(is_unsent, run.status.mails or []), None)
        if not (mail and needs_finalizer(run, run.status)):  # deleting a run drops the mails that have no job
            return None
        site = await self._site(run, mail)
        if isinstance(site, Note):
            problem = f"The SlurmProfile {mail.profile} is gone, is not valid, or no longer lists the namespace."
            return await self._store(run, mail, state="NotSent", message=problem)
        if mail.job_id is None:
            return await self._submit(run, mail, site)
        try:
            return await self._follow(run, mail, mail.job_id, site)
        except OutageError as outage:
            await self._store(run, mail, message=outage.note.message)
            return _RETRY_SECONDS

    async def _site(self, run: Workload, mail: ResultMail) -> Site | Note:
        """From the profile, so that a forged status can name no address."""
        profile = await self._kubernetes.profile(mail.profile)
        readable = None if profile and profile.unreadable else profile
        return Site.named(run.metadata.namespace, run.metadata.name, mail.profile, readable)

    async def _submit(self, run: Workload, mail: ResultMail, site: Site) -> float:
        if FINALIZER not in run.metadata.finalizers:
            await self._kubernetes.write_finalizers(run, [*run.metadata.finalizers, FINALIZER])
            return 0  # the next pass starts the poller that finds an orphan
        refusal = ""
        for request in requests_for(run, site, mail):
            try:
                job_id = await self._clusters.client(site.connection).submit_held(request)
            except RejectedError as error:
                refusal = error.note.message
            except (OutageError, NotYetError) as error:
                state = "NotSent" if self._clock() > mail.time + _LONGEST_WAIT else "Waiting"
                await self._store(run, mail, state=state, message=error.note.message)
                return _RETRY_SECONDS
            else:
                return await self._store(run, mail, state="Sending", job_id=job_id, message=None)
        return await self._store(run, mail, state="NotSent", message=refusal)

    async def _follow(self, run: Workload, mail: ResultMail, job_id: int, site: Site) -> float:
        client = self._clusters.client(site.connection)
        seen = await client.job(job_id)
        if not (seen and seen.name == mail_job_name(run, mail) and runs_as(site.tenant.user, seen)):
            return await self._store(run, mail, state="Sent", message=None)  # Slurm forgets only a job that has ended
        if not seen.alive and seen.comment == AWAITING_RELEASE:  # cancelled before it could send anything
            return await self._store(run, mail, state="Waiting", job_id=None, message=None)
        if not seen.alive:
            return await self._store(run, mail, state="Sent", message=None)
        is_in_the_way = run.metadata.deletion_timestamp or not has_ended(run.status)
        if seen.awaits_release:
            await client.release_with_mail(job_id, mail.user)
        elif seen.state == "PENDING" and (is_in_the_way or self._clock() > seen.submit_time + _LONGEST_QUEUE):
            await client.cancel(job_id)  # that is an end too, so the mail need not wait for a free node
        return _POLL_SECONDS

    async def _store(self, run: Workload, mail: ResultMail, **changes: object) -> float:
        mails = [one.model_copy(update=changes) if one is mail else one for one in run.status.mails or []]
        await store_status(self._kubernetes, run, run.status, run.status.model_copy(update={"mails": mails}), _events)
        return 0


def _events(before: WorkloadStatus, after: WorkloadStatus) -> list[Event]:
    changed = [mail for mail in after.mails or [] if mail not in (before.mails or []) and not is_unsent(mail)]
    return [
        Event("Normal", "MailSent", f"Job {mail.job_id} had Slurm mail the result: {mail.result}.")
        if mail.state == "Sent"
        else Event("Warning", "MailNotSent", f"The result was not mailed. {mail.message}")
        for mail in changed
    ]
