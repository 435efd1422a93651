"""How long an endpoint has served with no request. The count goes on from job to job, but not while one queues."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from slurmtune_api.order import Order
from slurmtune_trainer.files import write_text


def idle_file(order: Order) -> Path:
    return Path(order.directory, "idle-seconds")


class Idleness:
    def __init__(self, file: Path) -> None:
        self._file, self._open_requests, self._since = file, 0, time.monotonic()
        with suppress(OSError, ValueError):
            self._since -= float(file.read_text(encoding="utf-8"))

    @property
    def seconds(self) -> float:
        return 0 if self._open_requests else time.monotonic() - self._since

    @contextmanager
    def request(self) -> Iterator[None]:
        self._open_requests += 1
        try:
            yield
        finally:
            self._open_requests, self._since = self._open_requests - 1, time.monotonic()

    def store(self) -> None:
        with suppress(OSError):  # a full disk is no reason to stop answering
            write_text(self._file, f"{self.seconds:.0f}")
