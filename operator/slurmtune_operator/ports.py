"""What the reconciler needs from the world. The real ones and the simulation's both fit."""

from typing import NamedTuple, Protocol

from slurmtune_api.profile import Connection, SlurmProfile
from slurmtune_api.run import FineTuneRun
from slurmtune_api.status import RunStatus
from slurmtune_operator.slurm.protocol import SlurmClient


class RunKey(NamedTuple):
    namespace: str
    name: str


class Event(NamedTuple):
    type: str
    reason: str
    message: str


class Secret(NamedTuple):
    value: bytes
    uid: str


class ConflictError(Exception):
    """The object changed, or went, after it was read."""


class Kubernetes(Protocol):
    """Writes raise ConflictError unless the run is still exactly as given."""

    async def run(self, key: RunKey) -> FineTuneRun | None: ...

    async def runs(self, namespace: str) -> list[FineTuneRun]: ...

    async def profile(self, name: str) -> SlurmProfile | None: ...

    async def secret(self, namespace: str, name: str, key: str) -> Secret:
        """Raises NotYetError if it is missing."""

    async def write_status(self, run: FineTuneRun, status: RunStatus) -> FineTuneRun: ...

    async def write_finalizers(self, run: FineTuneRun, finalizers: list[str]) -> FineTuneRun: ...

    async def announce(self, run: FineTuneRun, event: Event) -> None: ...


class Clusters(Protocol):
    def client(self, connection: Connection) -> SlurmClient: ...

    async def seal(self, connection: Connection, namespace: str) -> str: ...

    def follow(self, key: RunKey, connection: Connection | None, job_id: int | None, state: str | None) -> None:
        """Wake the run when there may be news of that job. With no connection, stop."""
