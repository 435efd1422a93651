"""What each tracker's module provides."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

DEFAULT_PROJECT = "slurmtune"


@dataclass(frozen=True)
class TrackedRun:
    name: str
    key: str
    """The same for all jobs that work on one result."""
    folder: Path
    config: dict[str, Any]
    first_step: int | None


class Entry(NamedTuple):
    step: int
    time: float
    values: dict[str, float]


class Backend(ABC):
    """An open run in one tracker. Any method may fail or hang."""

    @staticmethod
    @abstractmethod
    def check() -> None:
        """Raise InputError if the environment lacks what this tracker needs."""

    @abstractmethod
    def __init__(self, run: TrackedRun) -> None: ...

    @abstractmethod
    def holds(self, step: int, name: str) -> bool:
        """Whether an earlier attempt logged this metric up to this step. A repeated step has the same rows, and so the
        same values, so a tracker that cannot overwrite may keep the first."""

    @abstractmethod
    def write(self, entries: list[Entry]) -> None: ...

    @abstractmethod
    def close(self, *, failed: bool) -> None: ...
