"""What one pass leaves for the next, and the lease that keeps passes apart.

Runs are safe without the lease. It spares duplicate jobs, keeps a namespace's limits, and lets one pass at a time
arrange the controller's job.
"""

import os
import socket
from contextlib import suppress
from datetime import datetime, timedelta

from pydantic import ValidationError

from slurmtune_api.base import Model
from slurmtune_operator.ports import ConflictError
from slurmtune_operator.slurm.gpu_minimum import GpuMinimum
from slurmtune_operator.standalone.records import DamagedError
from slurmtune_operator.standalone.store import Store
from slurmtune_operator.standalone.triggers import Trigger

LEASE = timedelta(seconds=90)
_RECORD = "controller"


class Holder(Model):
    host: str
    pid: int
    until: datetime

    def is_gone(self, now: datetime) -> bool:
        if not now <= self.until <= now + 2 * LEASE:
            return True
        try:
            if self.host == socket.gethostname():
                os.kill(self.pid, 0)
        except OSError:  # another user's process has that id by now, or none has
            return True
        return False


class Memory(Model):
    holder: Holder | None = None
    inputs: str = ""
    """A digest of the profile and of all edits, as the last whole pass saw them."""
    passed_at: datetime | None = None
    changed_at: datetime | None = None
    """When a job last came or went, or something was edited."""
    orphans_until: datetime | None = None
    """Until then, a submit that had no answer may still turn into a job."""
    jobs: dict[int, Trigger | None] = {}
    """The controller's jobs that have yet to make a pass."""
    cluster: str = ""
    """The Slurm cluster that the last jobs went to."""
    launch: str = ""
    """A digest of how those jobs start."""
    avoided: list[str] = []
    """Digests of the placements in which one could never start."""
    gpu_minimum: GpuMinimum | None = None
    """This and `avoided` are found anew after each time at rest."""


class LeaseLostError(Exception):
    """Another pass has taken over."""


class Lease:
    def __init__(self, store: Store) -> None:
        self._store, self._version, self.memory = store, "", Memory()
        self._is_damaged = False
        try:
            if record := store.records.read(_RECORD):
                self._version = record.version
                self.memory = Memory.model_validate(record.content)
        except DamagedError as error:  # it is all found again in the statuses and in Slurm
            self._version, self._is_damaged = error.version, not error.version
        except ValidationError:
            pass

    def acquire(self) -> bool:
        """Until `release` gives them again, the stored inputs say that a pass was cut short."""
        if self.memory.holder and not self.memory.holder.is_gone(self._store.clock()):
            return False
        with suppress(LeaseLostError, ConflictError):
            if self._is_damaged:
                self._store.records.clear(_RECORD)
            self._hold()
            return True
        return False

    def renew(self) -> None:
        assert self.memory.holder
        if self.memory.holder.until - self._store.clock() < LEASE * 2 / 3:
            self._hold()

    def release(self, inputs: str) -> None:
        self.memory.holder = None
        self._write(inputs)

    def _hold(self) -> None:
        self.memory.holder = Holder(host=socket.gethostname(), pid=os.getpid(), until=self._store.clock() + LEASE)
        self._write("")

    def _write(self, inputs: str) -> None:
        try:
            self._version = self._store.records.write(_RECORD, self.memory.wire() | {"inputs": inputs}, self._version)
        except ConflictError:
            raise LeaseLostError from None
