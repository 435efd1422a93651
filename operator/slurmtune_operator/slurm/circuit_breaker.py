"""A circuit breaker for a Slurm that is down, overloaded or at a limit: one call for each back-off, not each run."""

import time
from collections.abc import Awaitable, Callable, Hashable
from copy import copy
from dataclasses import dataclass
from typing import Any, cast

from slurmtune_operator.slurm.protocol import JobRequest, NotedError, NotYetError, OutageError, SlurmClient

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 8
_ALL_CALLS = ()


@dataclass
class _OpenCircuit:
    error: NotedError
    pause: float
    until: float


class _CircuitBreaker:
    def __init__(self, client: SlurmClient, clock: Callable[[], float]) -> None:
        self._client, self._clock = client, clock
        self._open: dict[Hashable, _OpenCircuit] = {}

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        method = getattr(self._client, name)
        return lambda *arguments: self._guarded(_ALL_CALLS, OutageError, lambda: method(*arguments))

    async def submit_held(self, request: JobRequest) -> Any:
        """Slurm's submit limits differ by account, QoS, partition and size, so each of those has its own circuit."""
        scope = (request.account, request.scheduling.qos, *request.scheduling.partitions, request.gpus)
        return await self._guarded(scope, NotYetError, lambda: self.__getattr__("submit_held")(request))

    async def _guarded(self, scope: Hashable, kind: type[NotedError], call: Callable[[], Awaitable[Any]]) -> Any:
        if circuit := self._open.get(scope):
            if self._clock() < circuit.until:
                raise copy(circuit.error)
            circuit.until = self._clock() + _LONGEST_PAUSE_SECONDS  # half-open: only this call goes through
        try:
            result = await call()
        except kind as error:
            pause = min(2 * circuit.pause, _LONGEST_PAUSE_SECONDS) if circuit else _FIRST_PAUSE_SECONDS
            self._open[scope] = _OpenCircuit(error, pause, self._clock() + max(pause, error.retry_after_seconds))
            raise
        except NotedError:
            self._open.pop(scope, None)
            raise
        self._open.pop(scope, None)
        return result


def with_circuit_breaker(client: SlurmClient, clock: Callable[[], float] = time.monotonic) -> SlurmClient:
    return cast(SlurmClient, _CircuitBreaker(client, clock))
