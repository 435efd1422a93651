"""What a grader is given, and what it gives back."""

import logging
from dataclasses import dataclass, field

from slurmtune_api.base import Json, Model

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sample:
    """One generated answer, with its row. Calls have the shape {name, arguments}."""

    prompt: str = ""
    output_text: str = ""
    """What the answer says to the user, without thinking."""
    output_tools: list[Json] = field(default_factory=list)
    """An attempted call that does not parse is `{}`, so that it cannot pass for no call."""
    reference: str = ""
    reference_calls: list[Json] = field(default_factory=list)
    item: Json = field(default_factory=dict)
    """The row as in its file."""


class Mark(Model):
    """With neither field, the grader does not apply to the row."""

    value: float | None = None
    """From 0 to 1."""
    error: str | None = None
    """Why the grader failed on this answer: a short phrase that quotes no row, and so may go in status."""


class GraderError(Exception):
    """The message is a Mark's error. `detail` may quote a row, and so is only for the log."""

    def __init__(self, message: str, detail: str = "") -> None:
        super().__init__(message)
        self.detail = detail

    def log_detail(self, grader_name: str) -> None:
        # The launcher reads a job's log, and would take its own prefix there for a message.
        detail = self.detail[-2000:].rstrip().replace("@slurmtune ", "@slurmtune_")
        log.warning("Grader %s: %s%s", grader_name, self, f":\n{detail}" if detail else ".")


class TimeLimitError(GraderError):
    """The grader did not finish with an answer in time."""
