"""The Slurm clusters in use: a client and a poller for each endpoint and user."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from datetime import datetime

import httpx2

from slurmtune_api.profile import Connection
from slurmtune_operator.poller import Followed, Poller
from slurmtune_operator.ports import Key, Kubernetes
from slurmtune_operator.slurm.circuit_breaker import with_circuit_breaker
from slurmtune_operator.slurm.credentials import Credentials
from slurmtune_operator.slurm.native import PyslurmClient
from slurmtune_operator.slurm.protocol import UNKNOWN_CONNECTION, OutageError, SlurmClient
from slurmtune_operator.slurm.rest import RestClient, new_session

log = logging.getLogger(__name__)
# A submit whose reply was lost can turn into a job well after its run has gone.
_LINGER_SECONDS = 300


@dataclass
class _Cluster:
    credentials: Credentials
    client: SlurmClient
    poller: Poller
    wanted_until: float = 0
    polling: asyncio.Task[None] | None = None


class SlurmClusters:
    def __init__(
        self,
        kubernetes: Kubernetes,
        wake: Callable[[Key], None],
        clock: Callable[[], datetime],
        measured: Callable[[SlurmClient], SlurmClient],
    ) -> None:
        self._kubernetes, self._wake, self._clock, self._measured = kubernetes, wake, clock, measured
        self._sessions: dict[str | None, httpx2.AsyncClient] = {}
        self._closing = AsyncExitStack()
        self._clusters: dict[Connection, _Cluster] = {}

    def client(self, connection: Connection) -> SlurmClient:
        return self._cluster(connection).client

    async def seal(self, connection: Connection, namespace: str) -> str:
        return await self._cluster(connection).credentials.seal(namespace)

    def follow(self, key: Key, connection: Connection | None, job_id: int | None, state: str | None) -> None:
        for cluster in self._clusters.values():
            cluster.poller.followed.pop(key, None)
        if connection:
            cluster = self._cluster(connection)
            cluster.wanted_until = time.monotonic() + _LINGER_SECONDS
            if job_id and state:
                cluster.poller.followed[key] = Followed(job_id, state)

    async def poll(self, interval_seconds: float) -> None:
        """Each poller runs on its own, so that a dead endpoint holds up no other."""
        async with asyncio.TaskGroup() as group:
            while True:
                for cluster in self._clusters.values():
                    wanted = cluster.poller.followed or time.monotonic() < cluster.wanted_until
                    if wanted and (not cluster.polling or cluster.polling.done()):
                        cluster.polling = group.create_task(_poll_once(cluster.poller))
                await asyncio.sleep(interval_seconds)

    def _cluster(self, connection: Connection) -> _Cluster:
        if not connection.slurm:  # only a forged status names it. Slurm's commands would run as the operator itself
            raise OutageError(UNKNOWN_CONNECTION, "The job's record names no Slurm that the operator can reach.")
        if connection not in self._clusters:
            credentials = Credentials(self._kubernetes, connection)
            client = with_circuit_breaker(self._measured(self._new_client(connection, credentials)))
            poller = Poller(client, self._kubernetes, self._wake, self._clock)
            self._clusters[connection] = _Cluster(credentials, client, poller)
        return self._clusters[connection]

    def _new_client(self, connection: Connection, credentials: Credentials) -> SlurmClient:
        slurm = connection.slurm
        assert slurm
        if slurm.backend == "pyslurm":
            native = PyslurmClient(connection.user, credentials.token)
            self._closing.push_async_callback(native.close)
            return native
        assert slurm.url
        if slurm.ca_bundle not in self._sessions:
            session = self._sessions[slurm.ca_bundle] = new_session(slurm.ca_bundle)
            self._closing.push_async_callback(session.aclose)
        return RestClient(self._sessions[slurm.ca_bundle], slurm.url, connection.user, credentials.token)

    async def aclose(self) -> None:
        await self._closing.aclose()


async def _poll_once(poller: Poller) -> None:
    try:
        await poller.poll()
    except Exception as error:
        log.warning("A poll failed: %r", error, exc_info=not isinstance(error, OSError))
