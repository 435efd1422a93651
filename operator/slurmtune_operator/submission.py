"""Submits a job, held. It runs only once a stored status names it."""

from collections.abc import Callable
from datetime import datetime

from slurmtune_api.base import GROUP
from slurmtune_api.kinds import Workload
from slurmtune_api.placement import EnvVar
from slurmtune_operator.admission import Admission
from slurmtune_operator.ports import Clusters, Kubernetes
from slurmtune_operator.run.decide import Decision, Submit, after_submit
from slurmtune_operator.run.job_spec import variables_of
from slurmtune_operator.run.jobs import plan_submission
from slurmtune_operator.slurm.protocol import NotedError, NotYetError

FINALIZER = f"{GROUP}/job"


class Submitter:
    def __init__(
        self, kubernetes: Kubernetes, clusters: Clusters, admission: Admission, clock: Callable[[], datetime]
    ) -> None:
        self._kubernetes, self._clusters, self._admission, self._clock = kubernetes, clusters, admission, clock

    async def submit(self, run: Workload, decision: Decision, submit: Submit) -> tuple[Workload, Decision]:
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
