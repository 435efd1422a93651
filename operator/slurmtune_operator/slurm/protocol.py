"""The interface to Slurm, which the clients for slurmrestd, pyslurm and Slurm's commands implement."""

from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Protocol

from slurmtune_api.placement import Scheduling
from slurmtune_api.status import Note

# A job's Comment from its submission to its release, which clears it in the same request.
AWAITING_RELEASE = "held by slurmtune until its id is recorded"
UNKNOWN_CONNECTION = "UnknownConnection"
_ALIVE = ("PENDING", "RUNNING", "SUSPENDED", "COMPLETING")


@dataclass(frozen=True)
class JobRequest:
    name: str
    script: str = field(repr=False)
    environment: dict[str, str] = field(repr=False)
    log_pattern: str
    account: str | None
    gpus: int
    nodes: int
    tasks: int
    cpus_per_task: int
    memory_per_cpu_mib: int
    time_limit_minutes: int | None
    """None takes the partition's and the QoS's own."""
    warning_seconds: int | None
    scheduling: Scheduling


@dataclass(frozen=True)
class SlurmJob:
    id: int
    name: str
    user: str
    state: str
    """COMPLETING while processes of an ended job run on, and only then the state that it ended in."""
    submit_time: datetime
    reason: str = ""
    partition: str = ""
    comment: str = ""
    from_accounting: bool = False
    start_time: datetime | None = None
    """While the job waits, Slurm's estimate."""
    end_time: datetime | None = None
    run_seconds: float = 0
    time_limit_minutes: int | None = None
    gpus: int | None = None
    nodes: str = ""
    failed_node: str = ""
    exit_code: int | None = None
    signal: int | None = None
    restarts: int = 0
    cancelled_by_user: bool = False
    gpu_limit: int | None = None
    """The QoS's cap on GPUs, while the job waits because of it."""

    @property
    def alive(self) -> bool:
        return self.state in _ALIVE

    @property
    def awaits_release(self) -> bool:
        return self.state == "PENDING" and self.comment == AWAITING_RELEASE

    async def with_canceller(self, client: "SlurmClient") -> "SlurmJob":
        """A job whose prolog failed looks like one that a person cancelled at once. Only accounting knows which."""
        if self.state != "CANCELLED" or not self.nodes or self.comment:
            return self
        past = [record for record in await client.past_jobs(self.id) if record.name == self.name]
        return replace(self, cancelled_by_user=any(record.cancelled_by_user for record in past))


@dataclass(frozen=True)
class Versions:
    slurm: str
    api: str


class NotedError(Exception):
    """An error with a reason and a message for status."""

    def __init__(self, reason: str, message: str, retry_after_seconds: float = 0) -> None:
        super().__init__(reason, message, retry_after_seconds)
        self.note, self.retry_after_seconds = Note(reason=reason, message=message), retry_after_seconds

    def __str__(self) -> str:
        return self.note.message


class OutageError(NotedError):
    """Slurm could not be asked. That says nothing about a job, and a submit may still have made one."""


class NotYetError(NotedError):
    """The job cannot be submitted now, and may be later with no edit to the run."""


class RejectedError(NotedError):
    """Slurm will never take the job as it is."""


class SlurmClient(Protocol):
    """Acts as one user. Every method may raise OutageError. Acting on a job that has ended does nothing."""

    async def versions(self) -> Versions: ...

    async def states(self) -> dict[int, str]:
        """Every job that the controller holds, in one cheap request."""

    async def job(self, job_id: int) -> SlurmJob | None:
        """From the controller. Ids are reused, so the job may be someone else's."""

    async def past_jobs(self, job_id: int) -> list[SlurmJob]:
        """Ended jobs with this id from accounting, or none where there is no accounting to ask."""

    async def node_address(self, node: str) -> str:
        """Its NodeAddr, or its name if Slurm keeps that to itself."""

    async def submit_held(self, request: JobRequest) -> int: ...

    async def release(self, job_id: int, time_limit_minutes: int | None) -> None: ...

    async def release_with_mail(self, job_id: int, address: str) -> None:
        """In one request, so that Slurm mails the job's end if and only if it was released."""

    async def shorten(self, job_id: int, time_limit_minutes: int) -> None: ...

    async def ask_to_stop(self, job_id: int) -> None:
        """Signal the launcher alone, so that the ranks save first."""

    async def cancel(self, job_id: int) -> None: ...
