"""The work queue, as in client-go: a key waits in it at most once, and is never reconciled twice at a time."""

import asyncio
import logging
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from slurmtune_operator.ports import BusyError, ConflictError, Key
from slurmtune_operator.slurm.protocol import OutageError

log = logging.getLogger(__name__)
Handler = Callable[[Key], Awaitable[float | None]]
_LONGEST_BACK_OFF_SECONDS = 15
_REQUEUES_PER_SECOND = 10


@dataclass
class _Pool:
    """Serves namespaces round-robin, so that a flood in one holds up no other."""

    queues: dict[str, deque[Key]] = field(default_factory=dict)
    busy: int = 0

    def take(self) -> Key:
        queue = self.queues.pop(namespace := next(iter(self.queues)))
        key = queue.popleft()
        if queue:
            self.queues[namespace] = queue
        return key


class WorkQueue:
    def __init__(self, pool_of: Callable[[Key], str] = lambda _: "") -> None:
        """Each pool has workers of its own, so that a Slurm that hangs holds up no other."""
        self._pool_of = pool_of
        self._pools: dict[str, _Pool] = defaultdict(_Pool)
        self._wakeup = asyncio.Event()
        self._dirty: set[Key] = set()
        self._active: set[Key] = set()
        self._timers: dict[Key, asyncio.TimerHandle] = {}
        self._errors: dict[Key, int] = {}
        self._pause = 0.0

    def depth(self) -> int:
        return len(self._dirty)

    def add(self, key: Key) -> None:
        if key not in self._dirty:
            self._dirty.add(key)
            if key not in self._active:
                self._enqueue(key)

    def _enqueue(self, key: Key) -> None:
        self._pools[self._pool_of(key)].queues.setdefault(key.namespace, deque()).append(key)
        self._wakeup.set()

    async def serve(self, handle: Handler, workers: int) -> None:
        """`handle` returns in how many seconds its key is due again, if at all. Cancelling this loses no key."""
        async with asyncio.TaskGroup() as group:
            while True:
                pause, self._pause = self._pause, 0
                await asyncio.sleep(pause)
                self._wakeup.clear()
                for pool in self._pools.values():
                    while pool.queues and pool.busy < workers:
                        self._start(group, pool, handle)
                await self._wakeup.wait()

    def _start(self, group: asyncio.TaskGroup, pool: _Pool, handle: Handler) -> None:
        self._dirty.discard(key := pool.take())
        self._active.add(key)
        pool.busy += 1
        if timer := self._timers.pop(key, None):
            timer.cancel()

        def finish(task: asyncio.Task[float | None]) -> None:
            self._active.discard(key)
            pool.busy -= 1
            self._wakeup.set()
            if key in self._dirty:
                self._enqueue(key)
            elif (delay := 0 if task.cancelled() else task.result()) is not None:
                self._timers[key] = asyncio.get_running_loop().call_later(delay, self.add, key)

        group.create_task(self._work(key, handle)).add_done_callback(finish)

    async def _work(self, key: Key, handle: Handler) -> float | None:
        try:
            delay = await handle(key)
        except ConflictError:
            return 0.1
        except BusyError as busy:
            self._pause = busy.seconds
            return busy.seconds
        except Exception as error:
            self._errors[key] = self._errors.get(key, 0) + 1
            pause: int = min(2 ** min(self._errors[key] - 1, 10), _LONGEST_BACK_OFF_SECONDS)
            is_outage = isinstance(error, OSError | OutageError)
            log.warning("%s: %r. Trying again in %d s", key, error, pause, exc_info=not is_outage)
            return pause
        self._errors.pop(key, None)
        return delay


class RequeueLimiter:
    """The more runs of a namespace wait for the same reason, the less often each is requeued."""

    def __init__(self) -> None:
        self._reasons: dict[Key, str] = {}
        self._sizes: Counter[tuple[str, str]] = Counter()

    def forget(self, key: Key) -> None:
        if key in self._reasons:
            self._sizes[key.namespace, self._reasons.pop(key)] -= 1

    def delay(self, key: Key, reason: str, seconds: float) -> float:
        """Counts the key as waiting until `forget`, and returns its requeue delay."""
        self._reasons[key] = reason
        self._sizes[key.namespace, reason] += 1
        return max(seconds, self._sizes[key.namespace, reason] / _REQUEUES_PER_SECOND)
