"""Reconciles one run or endpoint: observe, decide, record, act."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime

from slurmtune_api.kinds import Workload
from slurmtune_api.profile import SlurmProfile
from slurmtune_api.report import Report
from slurmtune_api.run import FineTuneRun
from slurmtune_api.status import JobRecord, WorkloadStatus
from slurmtune_operator.admission import Admission
from slurmtune_operator.endpoint.exposure import Exposure
from slurmtune_operator.mail.due import has_ended, with_mail_due
from slurmtune_operator.mail.mailer import Mailer
from slurmtune_operator.ports import Clusters, Key, Kubernetes, Network, workload
from slurmtune_operator.run import decide as decisions
from slurmtune_operator.run.decide import Decision, JobAction, Observation, Submit, decide, needs_finalizer
from slurmtune_operator.run.observe import is_ours, live_job, settle_from_ledger
from slurmtune_operator.run.site import Site
from slurmtune_operator.run.summary import events
from slurmtune_operator.run.workloads import behavior_of
from slurmtune_operator.slurm.protocol import UNKNOWN_CONNECTION, OutageError
from slurmtune_operator.status import store_status
from slurmtune_operator.submission import FINALIZER, Submitter
from slurmtune_operator.work_queue import RequeueLimiter

_SECONDS_FOR_SLURM_TO_ACT = 1.0


class Reconciler:
    def __init__(
        self,
        kubernetes: Kubernetes,
        clusters: Clusters,
        network: Network,
        clock: Callable[[], datetime],
        wake: Callable[[Key], None] = lambda _: None,
        on_stored: Callable[[str, WorkloadStatus, WorkloadStatus], None] = lambda *_: None,
        read_ledger: Callable[[str, str], Report | None] = lambda *_: None,
    ) -> None:
        """`read_ledger` takes a run's folder and a job's name, where the cluster's files are in reach."""
        self._read_ledger = read_ledger
        self._kubernetes, self._clusters, self._clock, self._on_stored = kubernetes, clusters, clock, on_stored
        self._admission, self._exposure = Admission(kubernetes, wake), Exposure(network, clusters)
        self._limiter = RequeueLimiter()
        self._submitter = Submitter(kubernetes, clusters, self._admission, clock)
        self._mailer = Mailer(kubernetes, clusters, clock)

    async def reconcile(self, key: Key) -> float | None:
        """Returns after how many seconds to requeue the key, if at all."""
        self._limiter.forget(key)
        if not (run := await workload(self._kubernetes, key)):
            self._clusters.follow(key, None, None, None)
            self._admission.observe(key, None)
            self._exposure.forget(key)
            return None
        run, wake = await self._pass(key, run)
        if wake == 0:  # a job was submitted, and can be released with no wait in the queue
            run, wake = await self._pass(key, run)
        # Last, so that a mail never holds up the work.
        wakes = (wake, await self._mailer.advance(run))
        return min((seconds for seconds in wakes if seconds is not None), default=None)

    async def _pass(self, key: Key, run: Workload) -> tuple[Workload, float | None]:
        profile, runs = await self._kubernetes.profile(run.spec.profile), await self._dependencies(run)
        before, run = run.status, run.model_copy(update={"status": await self._reconnected(run, profile)})
        seen = await self._observe(run, profile)
        probe = await self._exposure.sync(endpoint, seen) if (endpoint := behavior_of(run).needs_service()) else None
        decision = decide(run, profile, seen, self._clock(), runs, probe)
        if recovered := self._recovered(run, decision):
            decision = decide(recovered, profile, None, self._clock(), runs, probe)
        was_under_way = not has_ended(before) or isinstance(decision.action, Submit)
        if isinstance(decision.action, Submit):
            run, decision = await self._submitter.submit(run, decision, decision.action)
        status = with_mail_due(run, profile, self._exposure.with_url(decision.status), was_under_way, self._clock())

        # The order is the guarantee: a job is acted on, and so released, only once a stored status names it.
        run = await store_status(self._kubernetes, run, before, status, events)
        self._on_stored(key.namespace, before, run.status)
        self._admission.observe(key, run)
        job, wake = live_job(run.status), decision.wake_after_seconds
        is_forged = isinstance(seen, OutageError) and seen.note.reason == UNKNOWN_CONNECTION
        self._follow(key, run, profile, None if is_forged else job)
        if job and decision.action and not isinstance(decision.action, Submit):
            wake = await self._act(job, decision.action)
        elif wake and run.status.reason:
            wake = self._limiter.delay(key, run.status.reason, wake)
        if FINALIZER in run.metadata.finalizers and not needs_finalizer(run, run.status):
            others = [name for name in run.metadata.finalizers if name != FINALIZER]
            run = await self._kubernetes.write_finalizers(run, others)
        return run, wake

    def _recovered(self, run: Workload, decision: Decision) -> Workload | None:
        """The run with its lost job settled, if that takes no recovery job."""
        if not (isinstance(submit := decision.action, Submit) and submit.recovers):
            return None
        if not ((report := self._read_ledger(submit.site.directory, submit.recovers.name)) and report.recovered):
            return None
        status = decision.status.model_copy(deep=True)
        status.conditions = run.status.conditions  # the decision's own were never stored
        settle_from_ledger(run, status, report, self._clock())
        return run.model_copy(update={"status": status})

    async def _dependencies(self, run: Workload) -> dict[str, FineTuneRun]:
        """For a run that waits, also the runs that its parent waits for, to detect a fromRun cycle."""
        behavior = behavior_of(run)
        found, names = dict[str, FineTuneRun](), list(behavior.dependencies())
        for name in names:
            if name not in found and (other := await self._kubernetes.get(FineTuneRun, run.metadata.namespace, name)):
                found[name] = other
                if behavior.can_be_parent and not other.status.work.pinned:
                    names += behavior_of(other).dependencies()
        return found

    async def _reconnected(self, run: Workload, profile: SlurmProfile | None) -> WorkloadStatus:
        """The status, with the profile's new certificate or Secret, without which its live job would be lost."""
        job, site = live_job(run.status), Site.of(run, profile)
        if not (job and job.open and isinstance(site, Site)):
            return run.status
        if site.connection == job.open.connection or not site.connection.is_like(job.open.connection):
            return run.status
        status = run.status.model_copy(deep=True)
        with suppress(OutageError):  # the new Secret is missing, so the old one has to do
            seal = await self._clusters.seal(site.connection, run.metadata.namespace)
            renewed = job.open.model_copy(update={"connection": site.connection, "seal": seal})
            status.jobs[run.status.jobs.index(job)].open = renewed
        return status

    async def _observe(self, run: Workload, profile: SlurmProfile | None) -> Observation:
        if not (job := live_job(run.status)):
            return None
        assert job.open
        try:
            await self._check_connection(run, profile, job)
            client = self._clusters.client(job.open.connection)
            if (seen := await client.job(job.id)) and is_ours(job, seen):
                return seen
            return next((past for past in await client.past_jobs(job.id) if is_ours(job, past)), None)
        except OutageError as outage:
            return outage

    async def _check_connection(self, run: Workload, profile: SlurmProfile | None, job: JobRecord) -> None:
        """Whoever could forge a status must not get the operator to send Slurm's key to an address of theirs."""
        assert job.open
        site = Site.of(run, profile)
        if isinstance(site, Site) and site.connection == job.open.connection:
            return
        if job.open.seal != await self._clusters.seal(job.open.connection, run.metadata.namespace):
            problem = "The profile no longer names the job's endpoint and user, and their Secret has been replaced."
            raise OutageError(UNKNOWN_CONNECTION, f"{problem} Put the earlier profile back until the job has ended.")

    def _follow(self, key: Key, run: Workload, profile: SlurmProfile | None, job: JobRecord | None) -> None:
        if job and job.open:
            self._clusters.follow(key, job.open.connection, job.id, job.state)
        else:
            # With no job on record there may still be a held one, which only that cluster's poller can find.
            site = Site.of(run, profile) if FINALIZER in run.metadata.finalizers else None
            self._clusters.follow(key, site.connection if isinstance(site, Site) else None, None, None)

    async def _act(self, job: JobRecord, action: JobAction) -> float | None:
        assert job.open
        client = self._clusters.client(job.open.connection)
        match action:
            case decisions.Release(minutes):
                await client.release(job.id, minutes)
            case decisions.Cancel():
                await client.cancel(job.id)
            case decisions.Shorten(minutes):
                await client.shorten(job.id, minutes)
                return None
            case decisions.AskToStop():
                await client.ask_to_stop(job.id)
                return None
        return _SECONDS_FOR_SLURM_TO_ACT
