"""Asks Slurm what has changed, in one request a round however many runs there are, and wakes the runs concerned."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime

from slurmtune_operator.ports import Key, Kubernetes, workload
from slurmtune_operator.run.names import is_orphan, origin
from slurmtune_operator.slurm.protocol import OutageError, SlurmClient

log = logging.getLogger(__name__)
# The list of states has no reasons and no names. Those cost a request a job, so each round gets only so many.
# That also bounds how often progress is written.
_UNCHANGED_JOBS_PER_ROUND = {"PENDING": 10, "RUNNING": 50}
_UNKNOWN_JOBS_PER_ROUND = 20


@dataclass(frozen=True)
class Followed:
    job_id: int
    state: str


class Poller:
    """For one user on one endpoint, since Slurm may show users only their own jobs."""

    def __init__(
        self,
        client: SlurmClient,
        kubernetes: Kubernetes,
        wake: Callable[[Key], None],
        clock: Callable[[], datetime],
        *,
        polls_once: bool = False,
    ) -> None:
        self._polls_once = polls_once  # it cannot watch a held job age, so it goes by Slurm's clock
        self.followed: dict[Key, Followed] = {}
        self._client, self._kubernetes, self._wake, self._clock = client, kubernetes, wake, clock
        self._turns: Counter[str] = Counter()
        self._down = False
        self._harmless: set[int] = set()
        self._suspects: dict[int, datetime] = {}

    async def poll(self) -> None:
        try:
            states = await self._client.states()
            self._wake_runs(lambda job: self._down or states.get(job.job_id) != job.state)
            self._down = False
            await self._cancel_orphans(states)
        except OutageError as outage:
            if not self._down:
                log.warning("%s", outage)
            # Later rounds still wake some runs: a run may have had an answer between two that had none.
            self._wake_runs(lambda _: not self._down)
            self._down = True

    def _wake_runs(self, has_changed: Callable[[Followed], bool]) -> None:
        """Runs whose job has changed at once, and the others round-robin."""
        unchanged = defaultdict(list)
        for key, job in self.followed.items():
            if job.state in _UNCHANGED_JOBS_PER_ROUND and not has_changed(job):
                unchanged[job.state].append(key)
            else:
                self._wake(key)
        for state, keys in unchanged.items():
            for _ in range(min(len(keys), _UNCHANGED_JOBS_PER_ROUND[state])):
                self._turns[state] += 1
                self._wake(keys[self._turns[state] % len(keys)])

    async def _cancel_orphans(self, states: dict[int, str]) -> None:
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
            since = self._suspects.setdefault(job_id, job.submit_time if self._polls_once else self._clock())
            try:
                run = await workload(self._kubernetes, source.run)
            except PermissionError:  # that namespace is another operator's
                self._harmless.add(job_id)
                continue
            if is_orphan(job, run, self._clock() - since):
                log.info("Cancelling job %d (%s), which was never recorded", job_id, job.name)
                await self._client.cancel(job_id)
                self._harmless.add(job_id)  # if it is another user's, Slurm refuses, and asking again is no use
