"""Asks Slurm what has changed, in one request a round however many runs there are, and wakes the runs concerned."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime

from slurmtune_operator.ports import Kubernetes, RunKey
from slurmtune_operator.run.names import origin
from slurmtune_operator.run.strays import is_stray
from slurmtune_operator.slurm.protocol import OutageError, SlurmClient

log = logging.getLogger(__name__)
# The list of states has no reasons and no names. Those cost a request a job, so each round gets only so many.
_WAITING_JOBS_PER_ROUND = 10
_UNKNOWN_JOBS_PER_ROUND = 20


@dataclass(frozen=True)
class Followed:
    job_id: int
    state: str


class Poller:
    """For one user on one endpoint, since Slurm may show users only their own jobs."""

    def __init__(
        self, client: SlurmClient, kubernetes: Kubernetes, wake: Callable[[RunKey], None], clock: Callable[[], datetime]
    ) -> None:
        self.followed: dict[RunKey, Followed] = {}
        self._client, self._kubernetes, self._wake, self._clock = client, kubernetes, wake, clock
        self._turn = 0
        self._down = False
        self._harmless: set[int] = set()
        self._suspects: dict[int, datetime] = {}

    async def poll(self) -> None:
        try:
            states = await self._client.states()
            self._down = False
            self._wake_runs(states)
            await self._cancel_strays(states)
        except OutageError as outage:
            if not self._down:
                log.warning("%s", outage)
            self._down = True
            for key in self.followed:
                self._wake(key)

    def _wake_runs(self, states: dict[int, str]) -> None:
        waiting = []
        for key, job in self.followed.items():
            if states.get(job.job_id) == job.state == "PENDING":
                waiting.append(key)
            else:
                self._wake(key)  # it changed, or it runs and so has new progress and hours
        for _ in range(min(len(waiting), _WAITING_JOBS_PER_ROUND)):
            self._turn += 1
            self._wake(waiting[self._turn % len(waiting)])

    async def _cancel_strays(self, states: dict[int, str]) -> None:
        pending = {job_id for job_id, state in states.items() if state == "PENDING"}
        self._harmless &= pending
        self._suspects = {job_id: since for job_id, since in self._suspects.items() if job_id in pending}
        unknown = pending - self._harmless - {job.job_id for job in self.followed.values()}
        for job_id in sorted(unknown, reverse=True)[:_UNKNOWN_JOBS_PER_ROUND]:
            job = await self._client.job(job_id)
            source = origin(job.name) if job and job.awaits_release else None
            if not (job and source):
                self._harmless.add(job_id)
                continue
            since = self._suspects.setdefault(job_id, self._clock())
            try:
                run = await self._kubernetes.run(source.run)
            except PermissionError:  # that namespace is another operator's
                self._harmless.add(job_id)
                continue
            if is_stray(job, run, self._clock() - since):
                log.info("Cancelling job %d (%s), which was never recorded", job_id, job.name)
                await self._client.cancel(job_id)
                self._harmless.add(job_id)  # if it is another user's, Slurm refuses, and asking again is no use
