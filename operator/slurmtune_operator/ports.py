"""The reconcilers' interfaces to Kubernetes, the network and Slurm. The simulation implements them too."""

from typing import NamedTuple, Protocol

from slurmtune_api.base import Model
from slurmtune_api.endpoint import FineTuneEndpoint
from slurmtune_api.kinds import Stored, Workload
from slurmtune_api.meta import Resource
from slurmtune_api.profile import Connection, SlurmProfile
from slurmtune_api.run import FineTuneRun
from slurmtune_operator.slurm.protocol import SlurmClient


class Key(NamedTuple):
    namespace: str
    name: str
    kind: str = FineTuneRun.__name__

    @classmethod
    def of(cls, subject: Resource) -> "Key":
        return cls(subject.metadata.namespace, subject.metadata.name, subject.kind)

    def __str__(self) -> str:
        return f"{self.kind} {self.namespace}/{self.name}"


class Event(NamedTuple):
    type: str
    reason: str
    message: str


class Secret(NamedTuple):
    value: bytes
    uid: str


class Address(NamedTuple):
    ip: str
    port: int

    def __str__(self) -> str:
        return f"[{self.ip}]:{self.port}" if ":" in self.ip else f"{self.ip}:{self.port}"


class ConflictError(Exception):
    """The object changed, or went, after it was read."""


class InvalidObjectError(OSError):
    """The API server, or one of its admission webhooks, does not take the object."""


class BusyError(ConnectionError):
    """The API server asks for a pause."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"Kubernetes asks to wait {seconds:g} s")
        self.seconds = seconds


class Kubernetes(Protocol):
    """Writes raise ConflictError unless the object's resourceVersion is still the one given."""

    async def get(self, kind: type[Stored], namespace: str, name: str) -> Stored | None: ...

    async def all(self, kind: type[Stored], namespace: str, sweep: str | None = None) -> list[Stored]: ...

    async def profile(self, name: str) -> SlurmProfile | None: ...

    async def secret(self, namespace: str, name: str, key: str) -> Secret:
        """Raises NotYetError if it is missing."""

    async def write_status(self, subject: Stored, status: Model) -> Stored: ...

    async def write_finalizers(self, subject: Stored, finalizers: list[str]) -> Stored: ...

    async def write_run(self, run: FineTuneRun, *, dry_run: bool = False) -> None:
        """Its spec, annotations and owners. One that has no resource version is created."""

    async def delete_run(self, run: FineTuneRun) -> None: ...

    async def emit_event(self, subject: Resource, event: Event) -> None: ...


class Network(Protocol):
    has_services: bool
    """Without them, clients go to the job's own address."""

    async def find(self, host: str, port: int, job: str) -> Address | None:
        """The address at which that job, and no other, answers the health probe."""

    async def route(self, endpoint: FineTuneEndpoint, address: Address | None) -> None:
        """Point its Service at the address. Raises NotYetError if a Service that it does not own has its name."""


class Clusters(Protocol):
    def client(self, connection: Connection) -> SlurmClient: ...

    async def seal(self, connection: Connection, namespace: str) -> str: ...

    def follow(self, key: Key, connection: Connection | None, job_id: int | None, state: str | None) -> None:
        """Enqueue the key when that job may have changed. With no connection, stop."""


async def workload(kubernetes: Kubernetes, key: Key) -> Workload | None:
    if key.kind == FineTuneEndpoint.__name__:
        return await kubernetes.get(FineTuneEndpoint, key.namespace, key.name)
    return await kubernetes.get(FineTuneRun, key.namespace, key.name)
