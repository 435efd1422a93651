"""After running out of GPU memory where a rank cannot retry alone, leaves the next job a leaner layout."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from pydantic import Field

from slurmtune_api.base import Model
from slurmtune_api.exits import Exit
from slurmtune_api.job_spec import Hardware
from slurmtune_trainer.core.errors import StageError
from slurmtune_trainer.core.files import write_text
from slurmtune_trainer.core.records import Prepared, load
from slurmtune_trainer.modeling.mesh import Mesh
from slurmtune_trainer.planning.memory import Layout, gpu_bytes, layouts, leaner_layouts
from slurmtune_trainer.training.micro_batch_runner import PassTooLargeError


class _SavedLayout(Model):
    """layout-*.json"""

    sharded: bool
    token_budget: int = Field(alias="token_budget")
    recompute: float
    selective: bool = False
    mesh: Mesh | None = None
    """0.1.0 had none: it sharded over all ranks or none."""


def saved_layout(scratch: Path, hardware: Hardware) -> Layout | None:
    if not (saved := load(_SavedLayout, _file(scratch, hardware))):
        return None
    ranks = max(hardware.gpus, 1)
    mesh = saved.mesh or (Mesh(shard=ranks) if saved.sharded else Mesh(replicate=ranks))
    return Layout(mesh, saved.token_budget, saved.recompute, saved.selective)


@contextmanager
def leaner_after_oom(prepared: Prepared, hardware: Hardware, scratch: Path, layout: Layout) -> Iterator[None]:
    try:
        yield
    except PassTooLargeError as error:
        _go_on_with(leaner_layouts(prepared, hardware, error.layout), _file(scratch, hardware), error.cause)
    except (torch.OutOfMemoryError, StageError) as error:
        if isinstance(error, StageError) and error.code != Exit.GPU_OUT_OF_MEMORY:
            raise
        # The weights or the optimizer's state do not fit, or no micro-batch is small enough. Only more shards help.
        most = gpu_bytes(prepared, layout, hardware)
        more_shards = [other for other in layouts(prepared, hardware) if other.mesh.shard > layout.mesh.shard]
        leaner = [other for other in more_shards if gpu_bytes(prepared, other, hardware) <= most] or more_shards[-1:]
        _go_on_with(leaner, _file(scratch, hardware), error)


def _go_on_with(leaner: list[Layout], file: Path, cause: Exception) -> None:
    """`leaner` has the fastest first."""
    if not leaner:
        raise cause from None
    mesh, token_budget, share, selective = leaner[0]
    saved = _SavedLayout(
        sharded=mesh.is_sharded, token_budget=token_budget, recompute=share, selective=selective, mesh=mesh
    )
    write_text(file, saved.model_dump_json(by_alias=True))  # several ranks may do so at once
    raise StageError(Exit.GPU_MEMORY_TIGHT, f"Out of GPU memory. The next attempt uses {leaner[0]}.") from cause


def _file(scratch: Path, hardware: Hardware) -> Path:
    """Named by the settings, so that an edit of any of them starts afresh."""
    experts = f"-{hardware.expert_parallel}" if hardware.expert_parallel else ""
    return scratch / f"layout-{max(hardware.gpus, 1)}-{hardware.strategy}{experts}.json"
