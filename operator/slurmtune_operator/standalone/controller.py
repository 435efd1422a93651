"""What commands and the controller's job both call: it takes the lease, makes a pass, and says what went wrong."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any, TypeVar

from slurmtune_operator.ports import Network
from slurmtune_operator.slurm.commands import CommandClient
from slurmtune_operator.slurm.protocol import JobRequest, NotedError, OutageError
from slurmtune_operator.standalone.controller_jobs import ControllerJobs
from slurmtune_operator.standalone.memory import LEASE, Lease, LeaseLostError, Memory
from slurmtune_operator.standalone.network import DirectNetwork
from slurmtune_operator.standalone.one_pass import OtherClusterError, Pass, Sleep
from slurmtune_operator.standalone.profile import save_profile, saved_profile
from slurmtune_operator.standalone.reconciling import Listing
from slurmtune_operator.standalone.records import StoreError
from slurmtune_operator.standalone.store import Store
from slurmtune_operator.standalone.triggers import next_poll

_PATIENCE, _LOOK_SECONDS = timedelta(seconds=10), 0.5
_MOST_PASSES = 5
_Result = TypeVar("_Result")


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
        self.requeue_with: list[str] = []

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
        except OtherClusterError as error:
            notices.append(str(error))
            self.is_secured, self.requeue_with = True, []  # by the jobs there
        except OutageError as outage:
            notices.append(f"{outage} Runs are shown as they were last seen.")
        except StoreError as error:
            notices.append(f"Runs cannot move on: {error}.")
        if not self.is_secured and (has_edited or self._own_id):
            self.is_secured = await self._leave_to_a_job()
            if has_edited and not self.is_secured:
                notices.append("The change is stored, but may take effect only with the next slurmtune command.")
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
            one = Pass(store, self._slurm, self._network, self._sleep, self._own_id, lease, notices)
            inputs = ""
            try:
                if self._own_id:
                    store.profile = saved_profile(store.records) or store.profile
                else:
                    save_profile(store.records, store.profile)
                inputs = await one.make(Listing(store, listing))
            finally:
                lease.release(inputs)
            self.requeue_with = one.jobs.requeue_with
            # A command that met the lease has left its edit to this process.
            if (listing := Listing(store, one.listing)).inputs == one.listing.inputs:
                return True
            unless_within = 0
        return False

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


def _run(work: Coroutine[Any, Any, _Result]) -> _Result:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # as in a notebook
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, work).result()
    return asyncio.run(work)
