"""Fits the model to the GPUs that the job really has, and remembers a layout that proved too large for them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from transformers.distributed.configuration_utils import DistributedConfig

from slurmtune_api.exits import Exit
from slurmtune_api.order import Hardware
from slurmtune_trainer.adapters import (
    add_adapter,
    freeze_towers,
    if_untrained,
    load_adapter,
    lora_config,
    without_dropout,
)
from slurmtune_trainer.errors import StageError
from slurmtune_trainer.files import write_text
from slurmtune_trainer.job import Job
from slurmtune_trainer.models import LanguageModel, load_base, precision
from slurmtune_trainer.planning.memory import CPU_MICRO_BATCH, Layout, choose_layout, layouts
from slurmtune_trainer.records import Prepared
from slurmtune_trainer.train.passes import Passes
from slurmtune_trainer.train.ranks import Ranks


def hardware_of(job: Job, ranks: Ranks) -> Hardware:
    device = ranks.device
    found: dict[str, int] = {"gpus": job.order.gpus and ranks.count}
    if device.type == "cuda":
        found["memory_bytes"] = min(ranks.gathered(torch.cuda.get_device_properties(device).total_memory))
        found["has_bf16"] = precision(device) == torch.bfloat16
    return job.order.hardware.model_copy(update=found)


def layout_of(job: Job, prepared: Prepared, ranks: Ranks) -> Layout:
    """Where the estimate says that nothing fits, the leanest is tried all the same: the GPUs are held already."""
    saved = None
    with suppress(FileNotFoundError, ValueError):
        saved = json.loads(_lesson_file(job).read_bytes())
    if learned := ranks.gathered(saved)[0]:
        return Layout(**learned)
    return choose_layout(prepared, job.order.hardware) or layouts(prepared, job.order.hardware)[-1]


def trainable_model(prepared: Prepared, layout: Layout, ranks: Ranks, stop_token: int) -> LanguageModel:
    recipe, start, device = prepared.recipe, prepared.start, ranks.device
    is_full = recipe.tuning == "full"
    options: dict[str, Any] = {"dtype": torch.float32} if is_full else {}  # small updates vanish in bf16
    if layout.sharded:
        # Each rank reads only its own part of every tensor.
        mixed = is_full and precision(device) == torch.bfloat16
        options |= {
            "device_map": None,
            "distributed_config": DistributedConfig(fsdp_size=ranks.count, fsdp_mixed_precision=mixed),
        }
    base = load_base(start.model, recipe, device, **options)
    model: LanguageModel
    if is_full:
        model = freeze_towers(base)
    elif start.adapter:
        model = load_adapter(base, start.adapter, trainable=True)
    else:
        model = add_adapter(base, lora_config(base, recipe.lora, if_untrained(base, stop_token)), recipe.training.seed)
    for weight in model.parameters():
        if weight.requires_grad and not isinstance(weight, DTensor):
            weight.data = weight.data.float()  # small updates vanish in bf16
    return without_dropout(model) if recipe.task == "dpo" else model


def for_cpus(layout: Layout, prepared: Prepared) -> Layout:
    """Few tokens already fill a CPU. One row at a time also makes dropout the same on any number of ranks."""
    budget = 0 if "sharedPrefix" in prepared.shape.misfits or "packing" in prepared.shape.misfits else CPU_MICRO_BATCH
    return layout._replace(token_budget=min(layout.token_budget, budget))


@contextmanager
def leaner_next_time(job: Job, prepared: Prepared, passes: Passes) -> Iterator[None]:
    """Sharded ranks work in lockstep, so one that runs out of memory cannot try again alone. The next job does."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        leanest = layouts(prepared, job.order.hardware)[-1]
        leaner = passes.leaner() if passes.layout.sharded else leanest if leanest.sharded else None
        if not leaner:
            raise
        write_text(_lesson_file(job), json.dumps(leaner._asdict()))  # several ranks may, at once
        raise StageError(Exit.GPU_MEMORY_TIGHT, f"Out of GPU memory. The next attempt uses {leaner}.") from error


def _lesson_file(job: Job) -> Path:
    return job.workspace.scratch / f"layout-{job.seat.ranks}-{job.order.hardware.strategy}.json"
