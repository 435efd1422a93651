"""Leader election under a Lease. It only saves work: two leaders at once would still run no job twice."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import aiohttp
from kubernetes.aio.client import ApiClient
from kubernetes.aio.leaderelection.electionconfig import Config
from kubernetes.aio.leaderelection.leaderelection import LeaderElection
from kubernetes.aio.leaderelection.leaderelectionrecord import LeaderElectionRecord
from kubernetes.aio.leaderelection.resourcelock.leaselock import LeaseLock

log = logging.getLogger(__name__)
LEASE = "slurmtune-operator"


class _Election(LeaderElection):
    async def try_acquire_or_renew(self) -> bool:
        """The library sets no timeout, and lets a refused connection end the election."""
        with suppress(TimeoutError, aiohttp.ClientError):
            return await asyncio.wait_for(super().try_acquire_or_renew(), self.election_config.renew_deadline)
        return False


async def lead(api: ApiClient, namespace: str, seconds: int, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Do `work` whenever this process holds the Lease. Losing it, as in an outage, only pauses the work."""
    lock = LeaseLock(LEASE, namespace, f"{socket.gethostname()}-{os.getpid()}", api)
    crash: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    terms: list[asyncio.Task[Any] | None] = []

    async def term() -> None:
        log.info("Leading as %s", lock.identity)
        terms[:] = [asyncio.current_task()]
        try:
            await work()
        except Exception as error:
            crash.set_exception(error)  # the library never awaits this task

    async def lost() -> None:
        log.warning("Lost the Lease; standing by")

    async def campaign() -> None:
        while True:
            await _Election(Config(lock, seconds, seconds * 2 / 3, max(1, seconds / 7), term, lost)).run()

    try:
        await asyncio.gather(campaign(), crash)
    finally:
        for task in filter(None, terms):
            task.cancel()
        await _resign(lock)


async def _resign(lock: LeaseLock) -> None:
    """With the Lease gone, the next process leads at once."""
    with suppress(Exception):
        async with asyncio.timeout(3):
            found, record = await lock.get(lock.name, lock.namespace)
            if found and isinstance(record, LeaderElectionRecord) and record.holder_identity == lock.identity:
                await lock.api_instance.delete_namespaced_lease(lock.name, lock.namespace)
