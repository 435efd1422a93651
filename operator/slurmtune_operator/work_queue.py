"""The one work queue: a key waits in it at most once, and is never worked on twice at a time."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from slurmtune_operator.ports import ConflictError
from slurmtune_operator.slurm.protocol import OutageError

log = logging.getLogger(__name__)
Key = TypeVar("Key", bound=Hashable)
_LONGEST_BACK_OFF_SECONDS = 15


class WorkQueue(Generic[Key]):
    def __init__(self) -> None:
        self._ready: asyncio.Queue[Key] = asyncio.Queue()
        self._wanted: set[Key] = set()
        self._active: set[Key] = set()
        self._timers: dict[Key, asyncio.TimerHandle] = {}
        self._errors: dict[Key, int] = {}

    def depth(self) -> int:
        return len(self._wanted)

    def add(self, key: Key) -> None:
        if key not in self._wanted:
            self._wanted.add(key)
            if key not in self._active:
                self._ready.put_nowait(key)

    async def serve(self, handle: Callable[[Key], Awaitable[float | None]], workers: int) -> None:
        """`handle` returns in how many seconds its key is due again, if at all. Cancelling this loses no key."""
        async with asyncio.TaskGroup() as group:
            for _ in range(workers):
                group.create_task(self._work(handle))

    async def _work(self, handle: Callable[[Key], Awaitable[float | None]]) -> None:
        while True:
            key = await self._ready.get()
            self._wanted.discard(key)
            self._active.add(key)
            if timer := self._timers.pop(key, None):
                timer.cancel()
            delay: float | None = 0
            try:
                delay = await handle(key)
                self._errors.pop(key, None)
            except ConflictError:
                delay = 0.1
            except Exception as error:
                self._errors[key] = self._errors.get(key, 0) + 1
                delay = min(2 ** min(self._errors[key] - 1, 10), _LONGEST_BACK_OFF_SECONDS)
                log.warning("%s: %r. Trying again in %d s", key, error, delay, exc_info=not _is_outage(error))
            finally:
                self._active.discard(key)
                if key in self._wanted:
                    self._ready.put_nowait(key)
                elif delay is not None:
                    self._timers[key] = asyncio.get_running_loop().call_later(delay, self.add, key)


def _is_outage(error: Exception) -> bool:
    return isinstance(error, OSError | OutageError)
