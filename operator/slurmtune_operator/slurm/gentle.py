"""Spares a Slurm that is down, overloaded or at a limit: it is asked once in a while, not once for each run."""

import time
from collections.abc import Awaitable, Callable, Hashable
from copy import copy
from dataclasses import dataclass
from typing import Any, cast

from slurmtune_operator.slurm.protocol import JobRequest, NotedError, NotYetError, OutageError, SlurmClient

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 8
_EVERYTHING = ()


@dataclass
class _Hold:
    answer: NotedError
    pause: float
    until: float


class _Gentle:
    def __init__(self, client: SlurmClient, clock: Callable[[], float]) -> None:
        self._client, self._clock = client, clock
        self._holds: dict[Hashable, _Hold] = {}

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        method = getattr(self._client, name)
        return lambda *arguments: self._unless_held(_EVERYTHING, OutageError, lambda: method(*arguments))

    async def submit_held(self, request: JobRequest) -> Any:
        """Slurm's limits on submissions differ by these."""
        like_it = (request.account, request.scheduling.qos, *request.scheduling.partitions, request.gpus)
        return await self._unless_held(like_it, NotYetError, lambda: self.__getattr__("submit_held")(request))

    async def _unless_held(self, what: Hashable, kind: type[NotedError], call: Callable[[], Awaitable[Any]]) -> Any:
        if hold := self._holds.get(what):
            if self._clock() < hold.until:
                raise copy(hold.answer)
            hold.until = self._clock() + _LONGEST_PAUSE_SECONDS  # this call finds out for all
        try:
            result = await call()
        except kind as error:
            pause = min(2 * hold.pause, _LONGEST_PAUSE_SECONDS) if hold else _FIRST_PAUSE_SECONDS
            self._holds[what] = _Hold(error, pause, self._clock() + max(pause, error.retry_after_seconds))
            raise
        except NotedError:
            self._holds.pop(what, None)
            raise
        self._holds.pop(what, None)
        return result


def gentle(client: SlurmClient, clock: Callable[[], float] = time.monotonic) -> SlurmClient:
    return cast(SlurmClient, _Gentle(client, clock))
