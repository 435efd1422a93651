"""Leader election under a Lease. It only saves work: two leaders at once would still run no job twice.

The client library has an election, but it cannot create a Lease, sets no timeout, and ends at a refused connection.
"""

import asyncio
import logging
import os
import socket
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import aiohttp
from kubernetes.aio import client
from kubernetes.aio.client.exceptions import ApiException, ConflictException, NotFoundException

log = logging.getLogger(__name__)
_NAME = "slurmtune-operator"


class Lease:
    def __init__(self, api: client.ApiClient, namespace: str, seconds: int) -> None:
        self._leases, self._namespace, self._seconds = client.CoordinationV1Api(api), namespace, seconds
        self.identity = f"{socket.gethostname()}-{os.getpid()}"
        self._pause = seconds / 8
        self._version: str | None = None
        self._changed_at = 0.0

    async def lead(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Do `work` whenever this process holds the Lease. Losing it, as in an outage, only pauses the work."""
        while True:
            while not await self._claim(self.identity):
                await asyncio.sleep(self._pause)
            log.info("Leading as %s", self.identity)
            try:
                async with asyncio.TaskGroup() as group:
                    term = group.create_task(work())
                    await self._renew()
                    term.cancel()
            except asyncio.CancelledError:
                await self._claim(None)  # the next process then leads at once
                raise
            log.warning("Lost the Lease; standing by")

    async def _renew(self) -> None:
        renewed = time.monotonic()
        while time.monotonic() - renewed < self._seconds * 2 / 3:
            await asyncio.sleep(self._pause)
            if await self._claim(self.identity):
                renewed = time.monotonic()

    async def _claim(self, holder: str | None) -> bool:
        """Set the holder, unless another process holds the Lease and keeps renewing it."""
        spec = client.V1LeaseSpec(
            holder_identity=holder, lease_duration_seconds=self._seconds, renew_time=datetime.now(UTC)
        )
        try:
            with suppress(ConflictException):
                return await asyncio.wait_for(self._write(spec), self._seconds / 3)
        except (ApiException, aiohttp.ClientError, TimeoutError) as error:
            cause = getattr(error, "reason", repr(error))
            log.warning("Cannot reach the Lease %s/%s: %s", self._namespace, _NAME, cause)
        return False

    async def _write(self, spec: client.V1LeaseSpec) -> bool:
        try:
            lease = await self._leases.read_namespaced_lease(_NAME, self._namespace)
        except NotFoundException:
            lease = client.V1Lease(metadata=client.V1ObjectMeta(name=_NAME), spec=spec)
            await self._leases.create_namespaced_lease(self._namespace, lease)
            return True
        assert lease.metadata and lease.spec
        # By this process's own clock, since two machines' clocks may differ.
        if lease.metadata.resource_version != self._version:
            self._version, self._changed_at = lease.metadata.resource_version, time.monotonic()
        is_fresh = time.monotonic() - self._changed_at < (lease.spec.lease_duration_seconds or 0)
        if is_fresh and lease.spec.holder_identity not in (None, self.identity):
            return False
        lease.spec = spec
        await self._leases.replace_namespaced_lease(_NAME, self._namespace, lease)
        return True
