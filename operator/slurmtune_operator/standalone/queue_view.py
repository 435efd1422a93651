"""Slurm as one pass sees it. A single listing of the caller's jobs answers the poller and most reconciles."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, cast

from slurmtune_api.profile import Connection
from slurmtune_operator.ports import Key
from slurmtune_operator.run.names import origin
from slurmtune_operator.slurm.circuit_breaker import with_circuit_breaker
from slurmtune_operator.slurm.commands import CommandClient
from slurmtune_operator.slurm.protocol import (
    JobRequest,
    NotYetError,
    OutageError,
    RejectedError,
    SlurmClient,
    SlurmJob,
)
from slurmtune_operator.standalone.controller_jobs import ControllerJobs
from slurmtune_operator.standalone.triggers import NOT_FROM_A_NODE

_ACTIONS = ("release", "release_with_mail", "shorten", "ask_to_stop", "cancel")
_HOLDS_A_GPU = (
    "Slurm starts no job there without a GPU, so stages that need none hold one. If another partition takes them, "
    "name it in the profile's prepare.scheduling.partitions."
)
NO_JOBS_FROM_NODES = (
    "Slurm takes no such job from a compute node, so it needs a slurmtune command on a login node. If other nodes may "
    "submit jobs, name them in the profile's controller.scheduling."
)


class QueueView:
    """It is both the reconcilers' `Clusters` and the one client in there."""

    def __init__(
        self,
        slurm: CommandClient,
        min_gpus: int,
        controllers: ControllerJobs,
        before_submit: Callable[[], Awaitable[None]],
        notices: list[str],
    ) -> None:
        self._slurm, self._min_gpus, self._controllers = slurm, min_gpus, controllers
        self._before_submit, self._notices = before_submit, notices
        self.jobs: dict[int, SlurmJob] = {}
        self.submitted: set[int] = set()
        """Since the listing, as is `acted_on`."""
        self.acted_on: set[int] = set()
        self.was_refused = self.may_have_orphan = False
        self._guarded: SlurmClient = slurm

    async def refresh(self) -> None:
        self.jobs = {job.id: job for job in await self._slurm.jobs()}
        self.submitted, self.acted_on, self.was_refused = set(), set(), False
        # With a clock that stands still, one outage or refusal answers for all runs until the next listing.
        self._guarded = with_circuit_breaker(self._slurm, clock=lambda: 0)

    @property
    def alive(self) -> set[int]:
        return {job.id for job in self.jobs.values() if job.alive} | self.submitted

    @property
    def held(self) -> set[int]:
        """Jobs that were neither released nor cancelled."""
        listed = {job.id for job in self.jobs.values() if job.awaits_release and origin(job.name)}
        return (listed | self.submitted) - self.acted_on

    def client(self, connection: Connection | None = None) -> SlurmClient:
        return cast(SlurmClient, self)

    async def seal(self, connection: Connection, namespace: str) -> str:
        """Nobody but the caller can write a status."""
        return "own"

    def follow(self, key: Key, connection: Connection | None, job_id: int | None, state: str | None) -> None:
        """Each poll takes the jobs to follow from the store."""

    async def states(self) -> dict[int, str]:
        return {job.id: job.state for job in self.jobs.values() if origin(job.name)}

    async def job(self, job_id: int) -> SlurmJob | None:
        listed = None if job_id in self.acted_on else self.jobs.get(job_id)
        # The client looks further into a job that has ended, or that waits for a limit on GPUs.
        return listed if listed and listed.alive and "GRES" not in listed.reason else await self._guarded.job(job_id)

    async def submit_held(self, request: JobRequest) -> int:
        await self._before_submit()
        try:
            job_id = await self._submit(replace(request, gpus=max(request.gpus, self._min_gpus)))
        except NotYetError:
            self.was_refused = True
            raise
        except RejectedError as error:
            if await self._controllers.blames_this_node(error):
                raise NotYetError(NOT_FROM_A_NODE, f"{NO_JOBS_FROM_NODES} {error}") from error
            raise
        except OutageError:
            self.may_have_orphan = True
            raise
        self.submitted.add(job_id)
        return job_id

    async def _submit(self, request: JobRequest) -> int:
        if request.gpus:
            return await self._guarded.submit_held(request)
        refusal = None
        if not await self._controllers.needs_gpu(request):
            try:
                return await self._guarded.submit_held(request)
            except RejectedError as error:  # a site's plugin says so in its own words, so only a second try can tell
                refusal = error
        try:
            job_id = await self._guarded.submit_held(replace(request, gpus=1))
        except RejectedError as error:
            raise refusal or error from None
        self._notices.append(_HOLDS_A_GPU)
        return job_id

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        async def call(subject: Any, *arguments: Any) -> Any:
            result = await getattr(self._guarded, name)(subject, *arguments)
            if name in _ACTIONS:
                self.acted_on.add(subject)
            return result

        return call
