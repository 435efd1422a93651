"""One pass: reconcile what is due, and see to it that a job makes the next. Commands and that job both call this."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any, TypeVar

from slurmtune_operator.ports import ConflictError, Network
from slurmtune_operator.slurm.commands import CommandClient
from slurmtune_operator.slurm.protocol import JobRequest, NotedError, OutageError
from slurmtune_operator.standalone.controller_jobs import GUARD, ControllerJobs
from slurmtune_operator.standalone.memory import LEASE, Lease, LeaseLostError, Memory
from slurmtune_operator.standalone.network import DirectNetwork
from slurmtune_operator.standalone.queue_view import QueueView
from slurmtune_operator.standalone.reconciling import Listing, Reconciling, profile_document
from slurmtune_operator.standalone.records import DamagedError, StoreError
from slurmtune_operator.standalone.store import Store
from slurmtune_operator.standalone.triggers import Trigger, next_poll, triggers

PROFILE_RECORD = "profile"
_PATIENCE, _LOOK_SECONDS = timedelta(seconds=10), 0.5
_MOST_LISTINGS, _MOST_PASSES = 4, 5
_ORPHAN_AGE, _LATE_SUBMIT = timedelta(seconds=65), timedelta(minutes=5)
_Result = TypeVar("_Result")
Sleep = Callable[[float], Awaitable[None]]


class Controller:
    def __init__(
        self,
        store: Store,
        slurm: CommandClient | None = None,
        network: Network | None = None,
        sleep: Sleep = asyncio.sleep,
        own_id: int | None = None,
    ) -> None:
        """`own_id` is given in the controller's job."""
        self._store, self._slurm, self._network = store, slurm or CommandClient(), network or DirectNetwork()
        self._sleep, self._own_id, self._seen_edits = sleep, own_id, 0
        self._said: set[str] = set()
        self.is_secured = True
        """Whether the last pass left a job for all that is still to come."""
        self.must_requeue = False

    def advance(self, unless_within: float = 0) -> list[str]:
        """Makes a pass, and returns the notices that it has not returned before. It raises no error of Slurm's or of
        the store's. With no edit, a pass that any process made in the last `unless_within` seconds will do."""
        notices = [one for one in dict.fromkeys(_run(self.make_pass(unless_within))) if one not in self._said]
        self._said |= set(notices)
        return notices

    def check(self) -> JobRequest:
        """The controller's job as Slurm would take it. Raises NotedError if it would not."""
        return _run(ControllerJobs(self._store, self._slurm, Lease(self._store).memory, None).check())

    def queued_jobs(self) -> list[int]:
        """As the last pass left them."""
        return list(Lease(self._store).memory.jobs)

    async def make_pass(self, unless_within: float = 0) -> list[str]:
        notices: list[str] = []
        has_edited, self._seen_edits, self.is_secured = self._store.edits != self._seen_edits, self._store.edits, False
        try:
            self.is_secured = await self._passes(0 if has_edited else unless_within, has_edited, notices)
        except LeaseLostError:
            pass
        except OutageError as outage:
            notices.append(f"{outage} Runs are shown as they were last seen, and new work waits for the next command.")
        except StoreError as error:
            notices.append(f"Runs cannot move on: {error}.")
        if not self.is_secured and (has_edited or self._own_id):
            self.is_secured = await self._leave_to_a_job()
        return [*notices, *(f"Skipped: {problem}." for problem in self._store.damaged.values())]

    async def _passes(self, unless_within: float, has_edited: bool, notices: list[str]) -> bool:
        """Returns whether it was this process that saw to everything."""
        store, listing = self._store, Listing(self._store)
        patience = LEASE + _PATIENCE if self._own_id else _PATIENCE if has_edited else timedelta()
        give_up = store.clock() + patience
        for turn in range(_MOST_PASSES):
            lease = Lease(store)
            if not (self._own_id and not turn) and _is_done(lease.memory, listing, unless_within, store.clock()):
                return True
            while not lease.acquire():
                if store.clock() >= give_up:
                    return False
                await self._sleep(_LOOK_SECONDS)
                lease = Lease(store)
            one = _Pass(store, self._slurm, self._network, self._sleep, self._own_id, lease, notices)
            inputs = ""
            try:
                self._save_profile()
                inputs = await one.make(Listing(store, listing))
            finally:
                lease.release(inputs)
            self.must_requeue = one.jobs.must_requeue
            # A command that met the lease has left its edit to this process.
            if (listing := Listing(store, one.listing)).inputs == one.listing.inputs:
                return True
            unless_within = 0
        return False

    def _save_profile(self) -> None:
        """For the controller's job, whose node may not have the user's home."""
        content = {"profile": profile_document(self._store), "user": self._store.profile.user}
        try:
            if not self._own_id:
                self._store.records.update(PROFILE_RECORD, lambda _: content)
        except DamagedError as damaged:
            with suppress(ConflictError):
                self._store.records.write(PROFILE_RECORD, content, damaged.version)

    async def _leave_to_a_job(self) -> bool:
        """With no lease, as on a full disk. The next pass adopts that job or cancels it."""
        now = self._store.clock()
        with suppress(NotedError, StoreError):
            memory = Lease(self._store).memory
            jobs = ControllerJobs(self._store, self._slurm, memory, self._own_id)
            jobs.pending = jobs.pending_among(await self._slurm.jobs())
            memory.jobs = {}
            await jobs.guard(next_poll(memory.changed_at or now, now))
            return bool(jobs.pending)
        return False


def _is_done(memory: Memory, listing: Listing, unless_within: float, now: datetime) -> bool:
    is_at_rest = not (memory.jobs or memory.orphans_until or listing.waiting() or listing.jobs())
    if not (listing.documents or memory.changed_at or memory.holder):  # nothing was ever submitted
        return True
    is_recent = bool(memory.passed_at and 0 <= (now - memory.passed_at).total_seconds() < unless_within)
    return memory.inputs == listing.inputs and (is_at_rest or is_recent)


class _Pass:
    """Under the lease."""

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
        self._lease, self._memory, self._notices = lease, lease.memory, notices
        self.jobs = ControllerJobs(store, slurm, lease.memory, own_id)
        self._queue = QueueView(slurm, store.profile.spec.min_gpus, self.jobs.needs_gpu, self._guard, notices)
        self._is_guarded = self._is_at_limit = False
        self.listing: Listing

    async def make(self, listing: Listing) -> str:
        """Returns the inputs that it has dealt with."""
        memory, queue, now = self._memory, self._queue, self._store.clock()
        if not memory.inputs and memory.changed_at:  # the last pass was cut short, maybe in the midst of a request
            memory.orphans_until, memory.jobs = memory.orphans_until or now + _ORPHAN_AGE, dict.fromkeys(memory.jobs)
        memory.changed_at = memory.changed_at if memory.inputs in ("", listing.inputs) and memory.changed_at else now
        await queue.refresh()
        await self.jobs.survey(queue.jobs.values())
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

        A job can do without, by requeueing itself. A command gives its place up only if the limit is a single job.
        """
        is_alone = self.jobs.has_submitted and self._queue.alive <= set(self.jobs.pending)
        is_starved = not listing.jobs() and (self._is_job or is_alone)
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


def _run(work: Coroutine[Any, Any, _Result]) -> _Result:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # as in a notebook
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, work).result()
    return asyncio.run(work)
