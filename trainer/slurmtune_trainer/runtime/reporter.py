"""A rank's two links to the launcher: the reports and heartbeats that it sends, and the signal to stop."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from slurmtune_api.report import Report
from slurmtune_api.results import Progress
from slurmtune_trainer.launcher.channel import Message

SendMessage = Callable[[Message], None]
_SLOWEST_BYTES_PER_SECOND, _HEARTBEAT_SECONDS = 10e6, 10


class Reporter:
    def __init__(self, send: SendMessage, rank: int = 0) -> None:
        self._send, self._rank = send, rank
        self._last_heartbeat, self._waiting = 0.0, False

    def report(self, update: Report) -> None:
        """Replace the fields that `update` sets in the job's report."""
        if self._rank == 0:
            self._send({"report": update.model_dump(mode="json", include=update.model_fields_set, exclude_none=True)})
        else:
            self.heartbeat()

    def set_activity(self, activity: str, progress: Progress | None = None) -> None:
        self.report(Report(progress=(progress or Progress()).model_copy(update={"activity": activity})))

    def heartbeat(self, *, waiting: bool = False) -> None:
        """Show the watchdog that this rank is alive, and whether it now waits for the others."""
        if waiting or self._waiting or time.monotonic() - self._last_heartbeat > 1:
            self._last_heartbeat, self._waiting = time.monotonic(), waiting
            self._send({"waiting": waiting})

    @contextmanager
    def slow_io(self, size_bytes: float) -> Iterator[None]:
        """Sends heartbeats while a library reads or writes this much, for at most as long as a slow disk needs."""
        done, deadline = threading.Event(), time.monotonic() + size_bytes / _SLOWEST_BYTES_PER_SECOND

        def send_heartbeats() -> None:
            while not done.wait(_HEARTBEAT_SECONDS) and time.monotonic() < deadline:
                self.heartbeat()

        threading.Thread(target=send_heartbeats, daemon=True).start()
        try:
            yield
        finally:
            done.set()


class StopSignal:
    requested = False

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Inside, a signal only sets `requested`. Outside there is nothing to save, so it ends the process."""

        def request_stop(_number: int, _frame: object) -> None:
            self.requested = True

        numbers = [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            numbers.append(signal.SIGHUP)
        if threading.current_thread() is not threading.main_thread():  # only that one may set a handler
            numbers = []
        previous = [signal.signal(number, request_stop) for number in numbers]
        try:
            yield
        finally:
            for number, handler in zip(numbers, previous, strict=True):
                signal.signal(number, handler)
