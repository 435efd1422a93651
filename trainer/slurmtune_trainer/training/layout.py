"""Fits the model to the GPUs that the job really has."""

from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from transformers.distributed.configuration_utils import DistributedConfig

from slurmtune_api.job_spec import Hardware, JobSpec
from slurmtune_trainer.core.records import Prepared
from slurmtune_trainer.engine.micro_batches import CPU_TOKEN_BUDGET
from slurmtune_trainer.modeling import lora
from slurmtune_trainer.modeling.device import precision
from slurmtune_trainer.modeling.expert_lora import shard_expert_adapters
from slurmtune_trainer.modeling.loading import LanguageModel, load_base
from slurmtune_trainer.modeling.mesh import Mesh
from slurmtune_trainer.planning.memory import Layout, choose_layout, leanest_layout
from slurmtune_trainer.tasks.base import task_for
from slurmtune_trainer.training.distributed import ProcessGroup
from slurmtune_trainer.training.fallback import saved_layout


def hardware_of(spec: JobSpec, group: ProcessGroup) -> Hardware:
    device = group.device
    found: dict[str, Any] = {"gpus": spec.gpus and group.world_size, "nodes": group.rank_info.nodes}
    if device.type == "cuda":
        found["memory_bytes"] = min(group.all_gather(torch.cuda.get_device_properties(device).total_memory))
        found["type"] = spec.hardware.type or group.all_gather(torch.cuda.get_device_name(device))[0]
        found["has_bf16"] = precision(device) == torch.bfloat16
    return spec.hardware.model_copy(update=found)


def layout_of(prepared: Prepared, hardware: Hardware, scratch: Path, group: ProcessGroup) -> Layout:
    """Where the estimate says that nothing fits, the leanest is tried anyway: the GPUs are allocated already."""
    saved = group.all_gather(saved_layout(scratch, hardware))[0]
    return saved or choose_layout(prepared, hardware) or leanest_layout(prepared, hardware)


def trainable_model(prepared: Prepared, layout: Layout, device: torch.device, stop_token: int) -> LanguageModel:
    recipe, start = prepared.recipe, prepared.start
    is_full = recipe.tuning == "full"
    options: dict[str, Any] = {"dtype": torch.float32} if is_full else {}  # small updates vanish in bf16
    if layout.mesh.is_sharded:
        # Each rank reads only its own part of every tensor.
        mixed = is_full and precision(device) == torch.bfloat16
        options |= {"device_map": None, "distributed_config": _distributed_config(layout.mesh, mixed_precision=mixed)}
    base = load_base(start.model, recipe, device, **options)
    embeddings = base.get_input_embeddings().weight  # now, since an adapter may have FSDP gather it
    model: LanguageModel
    if is_full:
        model = lora.freeze_towers(base)
    elif start.adapter:
        model = lora.load_adapter(base, start.adapter, trainable=True)
    else:
        shape, untrained = prepared.shape, lora.if_untrained(base, stop_token)
        config = lora.lora_config(base, recipe.lora, untrained, shape.lora_targets, shape.new_rows)
        model = lora.add_adapter(base, config, recipe.training.seed)
    for weight in model.parameters():
        if weight.requires_grad and not isinstance(weight, DTensor):
            weight.data = weight.data.float()  # small updates vanish in bf16
    if isinstance(embeddings, DTensor):
        shard_expert_adapters(model, embeddings.device_mesh, precision(device))
    return model if task_for(recipe).allows_dropout else lora.without_dropout(model)


def frozen_teacher(prepared: Prepared, mesh: Mesh, device: torch.device) -> LanguageModel:
    """It is sharded over the same ranks as the student, or else whole on each."""
    teacher, weights, options = prepared.teacher, prepared.teacher_weights, dict[str, Any]()
    assert teacher and weights
    if mesh.is_sharded and not teacher.shape.unshardable:
        config = _distributed_config(mesh._replace(experts=1), mixed_precision=False)
        options = {"device_map": None, "distributed_config": config}
    base = load_base(weights.model, teacher.recipe, device, **options).requires_grad_(False)
    return (lora.load_adapter(base, weights.adapter) if weights.adapter else base).eval()


def _distributed_config(mesh: Mesh, *, mixed_precision: bool) -> DistributedConfig:
    sizes = {"fsdp_size": mesh.shard, "dp_replicate_size": mesh.replicate, "ep_size": mesh.experts}
    used: dict[str, Any] = {name: size for name, size in sizes.items() if size > 1}  # older releases lack some
    return DistributedConfig(**used, fsdp_mixed_precision=mixed_precision)


def for_cpus(layout: Layout, prepared: Prepared) -> Layout:
    """Few tokens already fill a CPU. One row at a time also makes dropout the same on any number of ranks."""
    can_share = not {"sharedPrefix", "packing"} & prepared.shape.unsupported.keys()
    return layout._replace(token_budget=min(layout.token_budget, CPU_TOKEN_BUDGET if can_share else 0))
