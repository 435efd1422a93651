"""DPO's reference: the margins of the model as it was before step 1.

They are worked out once, ahead of training, so no second model is ever held and later epochs pay nothing. They are
saved in parts, so an interruption loses little and every attempt trains against the very same numbers.
"""

from pathlib import Path
from typing import Any

import numpy
import torch

from slurmtune_api.exits import Exit
from slurmtune_trainer.data.store import Tokens
from slurmtune_trainer.errors import StageError
from slurmtune_trainer.job import Job
from slurmtune_trainer.train.objectives import margins, pair_of
from slurmtune_trainer.train.passes import Passes

_STEPS_A_PART = 8


def reference_margins(job: Job, passes: Passes, tokens: Tokens, rows: list[int], batch_size: int) -> dict[int, float]:
    ranks, size = passes.ranks, _STEPS_A_PART * batch_size
    known: dict[int, float] = {}
    for first in range(0, len(rows), size):
        part, file = rows[first : first + size], job.workspace.scratch / "reference" / f"{first}.npy"
        values = ranks.gathered(_saved(file) if ranks.is_first else None)[0]
        if values is None:
            job.busy(f"measuring the reference model, {first} of {len(rows)} pairs")
            values = passes.measured([pair_of(tokens, row) for row in part], margins).to("cpu", torch.float32).numpy()
            if ranks.is_first:
                with job.workspace.publishing(file) as draft:
                    numpy.save(draft, values)
            if ranks.total(job.stop_requested):
                raise StageError(Exit.STOPPED, "Stopped before step 1.")
        known.update(zip(part, values.tolist(), strict=True))
    return known


def _saved(file: Path) -> Any:
    try:
        return numpy.load(file)
    except (FileNotFoundError, EOFError, ValueError):  # the last two: it is cut short
        return None
