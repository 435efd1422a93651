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
from slurmtune_api.job_spec import Hardware, JobSpec
from slurmtune_trainer.core.errors import StageError
from slurmtune_trainer.core.files import write_text
from slurmtune_trainer.core.records import Prepared
from slurmtune_trainer.engine.micro_batches import CPU_TOKEN_BUDGET
from slurmtune_trainer.modeling import lora
from slurmtune_trainer.modeling.device import precision
from slurmtune_trainer.modeling.loading import LanguageModel, load_base
from slurmtune_trainer.modeling.mesh import Mesh
from slurmtune_trainer.planning.memory import Layout, choose_layout, layouts
from slurmtune_trainer.tasks.base import task_for
from slurmtune_trainer.training.distributed import ProcessGroup
from slurmtune_trainer.training.micro_batch_runner import MicroBatchRunner


def hardware_of(spec: JobSpec, group: ProcessGroup) -> Hardware:
    device = group.device
    found: dict[str, int] = {"gpus": spec.gpus and group.world_size}
    if device.type == "cuda":
        found["memory_bytes"] = min(group.all_gather(torch.cuda.get_device_properties(device).total_memory))
        found["has_bf16"] = precision(device) == torch.bfloat16
    return spec.hardware.model_copy(update=found)


def layout_of(prepared: Prepared, hardware: Hardware, scratch: Path, group: ProcessGroup) -> Layout:
    """Where the estimate says that nothing fits, the leanest is tried anyway: the GPUs are allocated already."""
    saved = None
    with suppress(FileNotFoundError, ValueError):
        saved = json.loads(_layout_file(scratch, hardware).read_bytes())
    if learned := group.all_gather(saved)[0]:
        mesh = Mesh(shard=group.world_size) if learned["sharded"] else Mesh(replicate=group.world_size)
        return Layout(mesh, learned["token_budget"], learned["recompute"])
    return choose_layout(prepared, hardware) or layouts(prepared, hardware)[-1]


def trainable_model(prepared: Prepared, layout: Layout, device: torch.device, stop_token: int) -> LanguageModel:
    recipe, start = prepared.recipe, prepared.start
    is_full = recipe.tuning == "full"
    options: dict[str, Any] = {"dtype": torch.float32} if is_full else {}  # small updates vanish in bf16
    if layout.mesh.is_sharded:
        # Each rank reads only its own part of every tensor.
        mixed = is_full and precision(device) == torch.bfloat16
        options |= {
            "device_map": None,
            "distributed_config": DistributedConfig(fsdp_size=layout.mesh.shard, fsdp_mixed_precision=mixed),
        }
    base = load_base(start.model, recipe, device, **options)
    model: LanguageModel
    if is_full:
        model = lora.freeze_towers(base)
    elif start.adapter:
        model = lora.load_adapter(base, start.adapter, trainable=True)
    else:
        config = lora.lora_config(base, recipe.lora, lora.if_untrained(base, stop_token), prepared.shape.lora_targets)
        model = lora.add_adapter(base, config, recipe.training.seed)
    for weight in model.parameters():
        if weight.requires_grad and not isinstance(weight, DTensor):
            weight.data = weight.data.float()  # small updates vanish in bf16
    return model if task_for(recipe).allows_dropout else lora.without_dropout(model)


def for_cpus(layout: Layout, prepared: Prepared) -> Layout:
    """Few tokens already fill a CPU. One row at a time also makes dropout the same on any number of ranks."""
    can_share = not {"sharedPrefix", "packing"} & prepared.shape.unsupported.keys()
    return layout._replace(token_budget=min(layout.token_budget, CPU_TOKEN_BUDGET if can_share else 0))


@contextmanager
def leaner_after_oom(prepared: Prepared, hardware: Hardware, scratch: Path, runner: MicroBatchRunner) -> Iterator[None]:
    """Saves a layout that needs less memory for the next job: FSDP ranks are in lockstep, and cannot retry alone."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        leanest = layouts(prepared, hardware)[-1]
        fsdp_fallback = leanest if leanest.mesh.is_sharded else None
        if not (leaner := runner.leaner_layout() if runner.layout.mesh.is_sharded else fsdp_fallback):
            raise
        saved = {"sharded": leaner.mesh.is_sharded, "token_budget": leaner.token_budget}
        text = json.dumps(saved | {"recompute": leaner.checkpointed_share})
        write_text(_layout_file(scratch, hardware), text)  # several ranks may do so at once
        raise StageError(Exit.GPU_MEMORY_TIGHT, f"Out of GPU memory. The next attempt uses {leaner}.") from error


def _layout_file(scratch: Path, hardware: Hardware) -> Path:
    return scratch / f"layout-{max(hardware.gpus, 1)}-{hardware.strategy}.json"
