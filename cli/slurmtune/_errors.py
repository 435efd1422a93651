"""The exceptions of the Python layer."""

from collections.abc import Iterator
from contextlib import contextmanager

from slurmtune_api.exits import Exit
from slurmtune_api.status import Standing
from slurmtune_api.sweep import SweepStatus
from slurmtune_cli.cluster.errors import CommandError
from slurmtune_trainer.core.errors import as_stage_error


class Error(Exception):
    """Every expected failure. The message gives the cause, and what to do."""

    def __init__(self, message: str, reason: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason
        """One word for the cause, if there is one, as docs/troubleshooting.md lists them."""


class InputError(Error):
    """The manifest, the data or an argument is wrong, so the same call would fail again."""


class ClusterError(Error):
    """The cluster or its files are out of reach, or do not have what was asked for."""


class RunError(Error):
    """The work has failed, is suspended, or waits for a run that is."""

    def __init__(self, name: str, status: Standing | SweepStatus) -> None:
        super().__init__(f"{name} is {status.state}. {status.message}", status.reason)
        self.name, self.status = name, status
        """After a failed gate, the status has the scores and the paths."""

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.name, self.status)


@contextmanager
def public_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not (known := as_stage_error(error)):
            raise
        kind = (
            InputError if known.code == Exit.WRONG_INPUT else ClusterError if isinstance(known, CommandError) else Error
        )
        raise kind(str(known), known.reason) from None
