"""Values for each row under the initial weights, such as the margins of DPO's reference.

They are saved in parts, so an interruption loses little and every attempt trains against the very same numbers.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import torch

from slurmtune_api.exits import Exit
from slurmtune_trainer.core.errors import StageError
from slurmtune_trainer.runtime.reporter import Reporter, StopSignal
from slurmtune_trainer.runtime.workspace import Workspace
from slurmtune_trainer.tasks.base import LossFunction, Sample
from slurmtune_trainer.training.micro_batch_runner import MicroBatchRunner

_STEPS_PER_FILE = 8


@dataclass
class Precomputer:
    rows: list[int]
    batch_size: int
    runner: MicroBatchRunner
    workspace: Workspace
    reporter: Reporter
    stop: StopSignal

    def __call__(
        self, name: str, samples_of: Callable[[Iterable[int]], list[Sample]], function: LossFunction
    ) -> dict[int, float]:
        group, size = self.runner.group, _STEPS_PER_FILE * self.batch_size
        by_row: dict[int, float] = {}
        for first in range(0, len(self.rows), size):
            part, file = self.rows[first : first + size], self.workspace.scratch / name / f"{first}.npy"
            values = group.all_gather(_load(file) if group.is_main else None)[0]
            if values is None:
                self.reporter.set_activity(f"measuring the {name} model, {first} of {len(self.rows)} rows")
                values = self.runner.evaluate(samples_of(part), function).to("cpu", torch.float32).numpy()
                if group.is_main:
                    with self.workspace.atomic_write(file) as draft:
                        numpy.save(draft, values)
                if group.any_rank(self.stop.requested):
                    raise StageError(Exit.STOPPED, "Stopped before step 1.")
            by_row.update(zip(part, values.tolist(), strict=True))
        return by_row


def _load(file: Path) -> Any:
    try:
        return numpy.load(file)
    except (FileNotFoundError, EOFError, ValueError):  # the last two: it is cut short
        return None
