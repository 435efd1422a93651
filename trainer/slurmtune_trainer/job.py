"""What a stage works with, whether in a Slurm job or on a laptop."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from slurmtune_api.base import digest
from slurmtune_api.order import Order
from slurmtune_api.report import Report
from slurmtune_api.results import Progress
from slurmtune_trainer.launcher.channel import Message
from slurmtune_trainer.publish.facts import public_recipe
from slurmtune_trainer.records import Prepared
from slurmtune_trainer.tracking import Trackers
from slurmtune_trainer.workspace import Workspace

_SLOWEST_BYTES_PER_SECOND, _BEAT_SECONDS = 10e6, 10


@dataclass(frozen=True)
class Seat:
    """This process's place among the job's ranks."""

    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    nodes: int = 1

    @classmethod
    def from_slurm(cls) -> "Seat":
        names = ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", "SLURM_NNODES")
        return cls(*(int(os.environ[name]) for name in names))


class Job:
    def __init__(
        self, order: Order, tell: Callable[[Message], None], seat: Seat | None = None, deadline: float = math.inf
    ) -> None:
        self.order = order
        self.seat = seat or Seat()
        self.deadline = deadline
        self.workspace = Workspace(order)
        self.stop_requested = False
        self._tell = tell
        self._last_beat = 0.0
        self._waiting = False

    def report(self, update: Report) -> None:
        """Replace the fields that `update` sets in the job's report."""
        if self.seat.rank == 0:
            self._tell({"report": update.model_dump(mode="json", include=update.model_fields_set, exclude_none=True)})
        else:
            self.beat()

    def busy(self, activity: str, progress: Progress | None = None) -> None:
        self.report(Report(progress=(progress or Progress()).model_copy(update={"activity": activity})))

    def beat(self, *, waiting: bool = False) -> None:
        """Show the watchdog that this rank is alive, and whether it now waits for the others."""
        if waiting or self._waiting or time.monotonic() - self._last_beat > 1:
            self._last_beat, self._waiting = time.monotonic(), waiting
            self._tell({"waiting": waiting})

    @contextmanager
    def moving(self, size_bytes: float) -> Iterator[None]:
        """A library reads or writes this much in silence. It counts as progress for as long as a slow disk needs."""
        done, deadline = threading.Event(), time.monotonic() + size_bytes / _SLOWEST_BYTES_PER_SECOND

        def keep_beating() -> None:
            while not done.wait(_BEAT_SECONDS) and time.monotonic() < deadline:
                self.beat()

        threading.Thread(target=keep_beating, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def trackers(self, prepared: Prepared, first_step: int | None = None) -> Trackers:
        """Only the first rank's send anything."""
        directory = Path(self.order.directory)
        return Trackers(
            self.order.tracking if self.seat.rank == 0 else [],
            name=f"{directory.parent.name}/{directory.name}",
            key=digest([self.order.directory, prepared.fingerprint]),
            folder=self.workspace.results,
            config=public_recipe(prepared.recipe).wire(),
            first_step=first_step,
        )

    @contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """Inside, a signal only sets `stop_requested`. Outside there is nothing to save, so it ends the process."""

        def request_stop(_number: int, _frame: object) -> None:
            self.stop_requested = True

        numbers = [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            numbers.append(signal.SIGHUP)
        previous = [signal.signal(number, request_stop) for number in numbers]
        try:
            yield
        finally:
            for number, handler in zip(numbers, previous, strict=True):
                signal.signal(number, handler)
