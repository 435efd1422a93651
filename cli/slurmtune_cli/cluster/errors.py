"""What keeps a command from its work on a cluster."""

from slurmtune_api.exits import Exit
from slurmtune_trainer.core.errors import StageError


class CommandError(StageError):
    """Nothing is wrong with the input, but the command cannot do its work."""

    def __init__(self, message: str) -> None:
        super().__init__(Exit.CRASHED, message)


class UnreachableError(CommandError):
    """The cluster does not answer, which may pass."""
