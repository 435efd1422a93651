"""One pass, under the lease: reconcile what is due, and see to it that a job makes the next."""

from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta

from slurmtune_operator.ports import Network
from slurmtune_operator.run.names import origin
from slurmtune_operator.slurm.commands import CommandClient
from slurmtune_operator.standalone.controller_jobs import GUARD, ControllerJobs
from slurmtune_operator.standalone.memory import Lease
from slurmtune_operator.standalone.queue_view import NO_JOBS_FROM_NODES, QueueView
from slurmtune_operator.standalone.reconciling import Listing, Reconciling
from slurmtune_operator.standalone.store import Store
from slurmtune_operator.standalone.triggers import NOT_FROM_A_NODE, Trigger, next_poll, triggers

_MOST_LISTINGS = 4
_ORPHAN_AGE, _LATE_SUBMIT = timedelta(seconds=65), timedelta(minutes=5)
Sleep = Callable[[float], Awaitable[None]]


class OtherClusterError(Exception):
    """The store's jobs are on another cluster, which shares its disk."""


class Pass:
    def __init__(
        self,
        store: Store,
        slurm: CommandClient,
        network: Network,
        sleep: Sleep,
        own_id: int | None,
        lease: Lease,
        notices: list[str],
    ) -> None:
        self._store, self._network, self._sleep, self._is_job = store, network, sleep, own_id is not None
        self._slurm, self._lease, self._memory, self._notices = slurm, lease, lease.memory, notices
        self.jobs = ControllerJobs(store, slurm, lease.memory, own_id)
        self._queue = QueueView(slurm, store.profile.spec.min_gpus, self.jobs, self._guard, notices)
        self._is_guarded = self._is_at_limit = False
        self.listing: Listing

    async def make(self, listing: Listing) -> str:
        """Returns the inputs that it has dealt with."""
        memory, queue, now = self._memory, self._queue, self._store.clock()
        if not memory.inputs and memory.changed_at:  # the last pass was cut short, maybe in the midst of a request
            memory.orphans_until, memory.jobs = memory.orphans_until or now + _ORPHAN_AGE, dict.fromkeys(memory.jobs)
        memory.changed_at = memory.changed_at if memory.inputs in ("", listing.inputs) and memory.changed_at else now
        await queue.refresh()
        await self._check_cluster(listing)
        await self.jobs.survey(queue.jobs.values())
        if any(one.status.reason == NOT_FROM_A_NODE for one in listing.subjects.values()) and not self._is_job:
            self._notices.append(f"A run has waited for this command. {NO_JOBS_FROM_NODES}")
        if self._is_job:
            await self._guard()
        work = Reconciling(self._store, listing, queue, self._network, self._lease.renew)
        for key in listing.waiting() if memory.inputs == listing.inputs else listing.documents:
            work.wake(key)
        await work.poll()
        await self._settle(work)
        self.listing, now = work.listing, self._store.clock()
        if _job_ids(listing) != _job_ids(self.listing):
            memory.changed_at = now
        self._lease.renew()
        await self.jobs.arrange(self._triggers(bool(work.problems), now))
        memory.passed_at = now

        repair = f" Job {self.jobs.pending[0]} takes its place." if self.jobs.pending else ""
        self._notices += [trouble + repair for trouble in self.jobs.troubles[:1]] + self.jobs.notices
        for problem in dict.fromkeys(work.problems.values()):
            names = [key.name for key, its in work.problems.items() if its == problem]
            others = f" and {len(names) - 1} more" if names[1:] else ""
            self._notices.append(f"{names[0]}{others} cannot move on now: {problem.rstrip('.')}.")
        return "" if work.problems else self.listing.inputs

    async def _check_cluster(self, listing: Listing) -> None:
        """Another cluster would take every job for lost, and start a second beside it."""
        memory, ids = self._memory, _job_ids(listing)
        if memory.cluster and any(job.id in ids and origin(job.name) for job in self._queue.jobs.values()):
            return
        here = await self._slurm.cluster_name() or memory.cluster
        if ids and memory.cluster not in ("", here):
            raise OtherClusterError(
                f"Your runs have jobs on the cluster {memory.cluster}, and this is {here}. Runs move on and edits take "
                f"effect only there. If it is gone, delete {self._store.records.folder}/controller."
            )
        memory.cluster = here

    async def _settle(self, work: Reconciling) -> None:
        """After acting on jobs it looks again, as the operator does."""
        queue = self._queue
        for listings_left in reversed(range(_MOST_LISTINGS)):
            await work.settle()
            self._is_at_limit |= queue.was_refused
            has_room = bool(listings_left) and queue.was_refused and await self._make_room(work.listing)
            if not (listings_left and (has_room or queue.acted_on)):
                return
            if self._is_job and not has_room:
                await self._sleep(1)
            await queue.refresh()
            work.wake_changed()
            for key in work.listing.waiting() if has_room else []:
                work.wake(key)

    async def _make_room(self, listing: Listing) -> bool:
        """At a limit on queued jobs the controller keeps one place, unless that leaves none for the work.

        It then goes where the limit does not hold. Where there is no such place, a job can do without, by requeueing
        itself, and a command gives its place up only if the limit is a single job.
        """
        if not listing.jobs() and await self.jobs.step_aside():
            return True
        is_alone = self._queue.alive <= set(self.jobs.pending)
        is_starved = not listing.jobs() and (self._is_job or (is_alone and await self.jobs.has_the_last_place()))
        return await self.jobs.make_room(keep=0 if is_starved else 1)

    async def _guard(self) -> None:
        if not self._is_guarded:
            self._is_guarded, now = True, self._store.clock()
            await self.jobs.guard(next_poll(self._memory.changed_at or now, now) if self._is_job else now + GUARD)

    def _triggers(self, has_problems: bool, now: datetime) -> list[Trigger]:
        memory, queue = self._memory, self._queue
        poll = next_poll(memory.changed_at or now, now)
        if queue.may_have_orphan:
            memory.orphans_until = now + _LATE_SUBMIT
        elif memory.orphans_until and memory.orphans_until <= now:
            memory.orphans_until = None
        wakes = [poll] if has_problems or queue.held or self._store.may_recover else []
        wakes += [memory.orphans_until] if memory.orphans_until else []
        running = {job.id: job.start_time for job in queue.jobs.values() if job.state == "RUNNING" and job.start_time}
        wanted = triggers(list(self.listing.subjects.values()), queue.alive, running, wakes, poll, now)
        return wanted[:1] if self._is_at_limit else wanted


def _job_ids(listing: Listing) -> set[int]:
    return {job.job_id for job in listing.jobs().values()}
