"""The plan that users see."""

from typing import NamedTuple

from slurmtune_api.job_spec import Hardware, JobSpec
from slurmtune_api.recipe import is_hub_id
from slurmtune_api.results import DeviceMesh, Plan
from slurmtune_api.units import GIB
from slurmtune_trainer.core.records import PlanInputs
from slurmtune_trainer.data.sampler import rows_to_train, times_due
from slurmtune_trainer.engine.optimizations import Device, Optimizations, optimizations_for
from slurmtune_trainer.planning import memory
from slurmtune_trainer.planning.advice import explain
from slurmtune_trainer.planning.memory import Layout
from slurmtune_trainer.planning.sampling import trained_sizes
from slurmtune_trainer.planning.step_time import forward_flops_per_token, gpu_of, passes, sampling_seconds
from slurmtune_trainer.tasks.base import task_for

_MFU = 0.3  # model FLOPs utilization
_COMPILING_SECONDS, _SHARE_SAVED_BY_COMPILING = 75, 0.25  # the share is from counting a traced step's bytes
_SHARD_BYTES = 5e9  # the usual size of a file of weights
_TOKEN_BYTES = 8  # an id, its loss mask, and its share of the prompt's text


class Storage(NamedTuple):
    """Bytes at the run's peak, by the folder that holds them."""

    cache: float
    scratch: float
    results: float


def plan_of(
    inputs: PlanInputs, spec: JobSpec, layout: Layout | None = None, optimizations: Optimizations | None = None
) -> Plan:
    """If no layout fits, the plan is for the one that needs the least memory."""
    hardware = spec.hardware
    layout = layout or memory.choose_layout(inputs, hardware) or memory.leanest_layout(inputs, hardware)
    trains = inputs.recipe.trains
    peak = memory.scoring_bytes(inputs, hardware) / max(memory.scoring_gpus(inputs, hardware), 1)
    hours = _gpu_hours(inputs, hardware, layout)
    optimizations = optimizations or optimizations_of(inputs, hardware, layout)
    return Plan(
        strategy="fsdp" if layout.mesh.is_sharded and trains else "ddp",
        mesh=DeviceMesh(**layout.mesh._asdict()) if trains else None,
        why=explain(inputs, hardware, layout) if trains else "Nothing is trained.",
        trainable_parameters=inputs.shape.trainable,
        trained_layers=inputs.shape.trained_layers[:16],
        memory_per_gpu_gib=_gib(memory.gpu_bytes(inputs, layout, hardware) if trains else peak),
        checkpoint_gib=_gib(memory.state_bytes(inputs)),
        storage_gib=_gib(sum(storage_of(inputs, spec))),
        steps=inputs.total_steps,
        estimated_gpu_hours=hours and max(float(f"{hours:.2g}"), 0.001),
        savings=optimizations.used,
        skipped_savings={str(optimization): why for optimization, why in optimizations.skipped.items()},
    )


def optimizations_of(inputs: PlanInputs, hardware: Hardware, layout: Layout) -> Optimizations:
    recipe, unsupported = inputs.recipe, inputs.shape.unsupported
    trains = recipe.trains
    gpu: Device = "bf16 gpu" if hardware.has_bf16 else "fp32 gpu"
    device: Device = "cpu" if hardware.emulated or not hardware.gpus else gpu
    adapter = recipe.tuning != "full" if trains else bool(recipe.model.adapter)
    optimizations = optimizations_for(
        unsupported, device, adapter=adapter, generates=trains and bool(task_for(recipe).sampling)
    )
    if device == "cpu" or not trains:
        return optimizations
    if 3600 * _gpu_hours(inputs, hardware, layout) / hardware.gpus * _SHARE_SAVED_BY_COMPILING < _COMPILING_SECONDS:
        unsupported = {**unsupported, "compiledLayers": "the run is too short to repay it"}
    return Optimizations([*optimizations.used, "compiledLayers"], optimizations.skipped).without(unsupported)


def storage_of(inputs: PlanInputs, spec: JobSpec) -> Storage:
    recipe, shape = inputs.recipe, inputs.shape
    model, is_full = shape.size_bytes, recipe.trains_all_weights
    downloaded = is_hub_id(recipe.model.source) and not recipe.model.from_scratch
    derived = recipe.model.from_scratch or (is_full and bool(recipe.model.adapter))
    tokens = max(inputs.sizes.summary.tokens, _trained_tokens(inputs) if task_for(recipe).row_kind == "blocks" else 0)
    # The next checkpoint is complete before the oldest goes, and saving a full model makes a copy of itself.
    training, steps = recipe.training, inputs.total_steps
    saves = steps - bool(training.why_not_extensible)
    kept = spec.checkpoint.keep + (training.select == "best")
    checkpoints = min(kept + 1, max(saves, 0)) * memory.state_bytes(inputs)
    result = model if is_full else 4 * shape.trainable
    results = result * (1 + _snapshots(inputs, spec)) + (model if is_full else 2 * model if spec.output.merge else 0)
    # For new tokens, the files with the embeddings and with the LM head are written again.
    table = shape.vocabulary * shape.hidden * shape.stored_bytes
    extended = min(model, 2 * (_SHARD_BYTES + table)) if shape.new_rows else 0
    cached = model * (downloaded + derived) + extended + tokens * _TOKEN_BYTES
    if (teacher := inputs.teacher) and is_hub_id(source := teacher.recipe.model.source):
        cached += 0 if downloaded and source == recipe.model.source else teacher.shape.size_bytes
    return Storage(cached, checkpoints, results)


def _snapshots(inputs: PlanInputs, spec: JobSpec) -> int:
    if not ((every := spec.checkpoint.snapshots) and (steps := inputs.total_steps)):
        return 0
    return min(times_due(every, steps, inputs.recipe.training, inputs.sizes.summary.train_rows), steps)


def _trained_tokens(inputs: PlanInputs) -> float:
    summary = trained_sizes(inputs).summary
    if not summary.train_rows:
        return summary.tokens
    return summary.tokens * rows_to_train(inputs.recipe.training, summary.train_rows) / summary.train_rows


def _gpu_hours(inputs: PlanInputs, hardware: Hardware, layout: Layout) -> float:
    work = passes(inputs, layout) + task_for(inputs.recipe).extra_forward_passes
    flops = teraflops_of(hardware.type or "") * 1e12 * _MFU
    tokens = _trained_tokens(inputs) * (1 - inputs.first_step / max(inputs.total_steps, 1))
    sampling = (inputs.total_steps - inputs.first_step) * hardware.gpus * sampling_seconds(inputs, hardware)
    return (work * forward_flops_per_token(inputs) * tokens / flops + sampling) / 3600 if hardware.gpus else 0


def teraflops_of(name: str) -> int:
    return gpu_of(name).teraflops


def _gib(count: float) -> float:
    return round(count / GIB, 1 if count >= GIB else 4)
