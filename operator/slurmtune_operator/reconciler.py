"""One pass over one run: observe, decide, record, act."""

import logging
from collections.abc import Callable
from datetime import datetime

from slurmtune_api.base import GROUP
from slurmtune_api.placement import EnvVar
from slurmtune_api.profile import SlurmProfile
from slurmtune_api.run import FineTuneRun
from slurmtune_api.status import JobRecord, RunStatus
from slurmtune_operator.admission import Admission
from slurmtune_operator.ports import Clusters, Kubernetes, RunKey
from slurmtune_operator.run import decide as decisions
from slurmtune_operator.run.decide import Decision, JobAction, Seen, Submit, after_submit, decide, needs_finalizer
from slurmtune_operator.run.jobs import plan_submission, variables_of
from slurmtune_operator.run.observe import is_ours, live_job
from slurmtune_operator.run.site import Site
from slurmtune_operator.run.summary import events
from slurmtune_operator.slurm.protocol import NotedError, NotYetError, OutageError

log = logging.getLogger(__name__)
FINALIZER = f"{GROUP}/job"
_SECONDS_FOR_SLURM_TO_ACT = 1.0
_UNKNOWN_CONNECTION = "UnknownConnection"


class Reconciler:
    def __init__(
        self,
        kubernetes: Kubernetes,
        clusters: Clusters,
        clock: Callable[[], datetime],
        wake: Callable[[RunKey], None] = lambda _: None,
        on_stored: Callable[[str, RunStatus, RunStatus], None] = lambda *_: None,
    ) -> None:
        self._kubernetes, self._clusters, self._clock, self._on_stored = kubernetes, clusters, clock, on_stored
        self._admission = Admission(kubernetes, wake)

    async def reconcile(self, key: RunKey) -> float | None:
        """Returns in how many seconds to look again, even if nothing happens."""
        run = await self._kubernetes.run(key)
        if not run:
            self._clusters.follow(key, None, None, None)
            self._admission.note(key, None)
            return None
        profile = await self._kubernetes.profile(run.spec.profile)
        parent_name = run.spec.model.from_run
        parent = await self._kubernetes.run(RunKey(key.namespace, parent_name)) if parent_name else None
        seen = await self._observe(run, profile)
        decision = decide(run, profile, seen, self._clock(), parent)
        if isinstance(decision.action, Submit):
            run, decision = await self._submit(run, decision, decision.action)

        # The order is the guarantee: a job is acted on, and so released, only once a stored status names it.
        run = await self._record(run, decision.status)
        self._admission.note(key, run)
        job = live_job(run.status)
        is_forged = isinstance(seen, OutageError) and seen.note.reason == _UNKNOWN_CONNECTION
        self._follow(key, run, profile, None if is_forged else job)
        wake = decision.wake_after_seconds
        if job and decision.action and not isinstance(decision.action, Submit):
            wake = await self._act(job, decision.action)
        if FINALIZER in run.metadata.finalizers and not needs_finalizer(run, run.status):
            await self._kubernetes.write_finalizers(
                run, [name for name in run.metadata.finalizers if name != FINALIZER]
            )
        return wake

    async def _observe(self, run: FineTuneRun, profile: SlurmProfile | None) -> Seen:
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

    async def _check_connection(self, run: FineTuneRun, profile: SlurmProfile | None, job: JobRecord) -> None:
        """Whoever could forge a status must not get the operator to send Slurm's key to an address of theirs."""
        assert job.open
        site = Site.of(run, profile)
        if isinstance(site, Site) and site.connection.is_like(job.open.connection):
            if site.connection != job.open.connection:  # a new certificate or Secret, without which the job is lost
                seal = await self._clusters.seal(site.connection, run.metadata.namespace)
                job.open.connection, job.open.seal = site.connection, seal
            return
        if job.open.seal != await self._clusters.seal(job.open.connection, run.metadata.namespace):
            raise OutageError(
                _UNKNOWN_CONNECTION,
                "The profile no longer names the job's endpoint and user, and their Secret has been replaced. Put the "
                "earlier profile back until the job has ended.",
            )

    async def _submit(self, run: FineTuneRun, decision: Decision, submit: Submit) -> tuple[FineTuneRun, Decision]:
        site, namespace = submit.site, run.metadata.namespace
        try:
            values = {variable.name: await self._value(namespace, variable) for variable in variables_of(run, site)}
            job = plan_submission(run, decision.status, site, submit.stage, submit.recovers, values, self._clock())
            assert job.record.open
            await self._admission.claim(run, site.tenant.limits, job.record.gpus)
            job.record.open.seal = await self._clusters.seal(site.connection, namespace)
            if FINALIZER not in run.metadata.finalizers:
                run = await self._kubernetes.write_finalizers(run, [*run.metadata.finalizers, FINALIZER])
            job.record.id = await self._clusters.client(site.connection).submit_held(job.request)
        except NotedError as error:
            return run, after_submit(run, decision, error, self._clock())
        return run, after_submit(run, decision, job, self._clock())

    async def _value(self, namespace: str, variable: EnvVar) -> str:
        if not variable.value_from:
            return variable.value or ""
        source = variable.value_from.secret_key_ref
        try:
            return (await self._kubernetes.secret(namespace, source.name, source.key)).value.decode()
        except UnicodeDecodeError:
            raise NotYetError("SecretNotText", f"{source.key} in the Secret {source.name} is not UTF-8 text.") from None

    async def _record(self, run: FineTuneRun, status: RunStatus) -> FineTuneRun:
        if status.wire() == run.status.wire():
            return run
        stored = await self._kubernetes.write_status(run, status)
        self._on_stored(run.metadata.namespace, run.status, status)
        for event in events(run.status, status):
            log.info("%s/%s: %s", run.metadata.namespace, run.metadata.name, event.message)
            await self._kubernetes.announce(stored, event)
        return stored

    def _follow(self, key: RunKey, run: FineTuneRun, profile: SlurmProfile | None, job: JobRecord | None) -> None:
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
