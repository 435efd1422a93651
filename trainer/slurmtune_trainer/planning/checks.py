"""Refuses a plan that the GPUs or the disks cannot hold, and says what would fit."""

from pathlib import Path
from shutil import disk_usage

from slurmtune_api.job_spec import Hardware, JobSpec
from slurmtune_api.units import format_size
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.core.records import DataSizes, ModelShape, PlanInputs
from slurmtune_trainer.data.store import DataInfo
from slurmtune_trainer.planning import memory
from slurmtune_trainer.planning.plan import Storage, storage_of
from slurmtune_trainer.tasks.base import task_for

_MAX_GPUS = 1024


def check_training_fits(inputs: PlanInputs, hardware: Hardware) -> None:
    if not inputs.recipe.trains:
        return
    if hardware.strategy == "fsdp" and hardware.gpus > 1 and inputs.shape.unshardable:
        raise InputError("CannotShard", f"FSDP cannot shard {inputs.shape.unshardable}. Use the strategy auto.")
    _check_expert_parallel(inputs, hardware)
    if not memory.choose_layout(inputs, hardware):
        needed, room = format_size(memory.least_bytes(inputs, hardware)), format_size(hardware.memory_bytes or 0)
        raise InputError(
            "ModelTooLarge",
            f"{inputs.recipe.model.source} with method {inputs.recipe.tuning}{_with_teacher(inputs)} needs {needed} on "
            f"each GPU, and the run has {hardware.gpus} of {room}. {_remedies(inputs, hardware)}",
        )


def _with_teacher(inputs: PlanInputs) -> str:
    teacher = inputs.second_model
    return f", beside a teacher of {teacher.parameters / 1e9:.3g}B parameters," if teacher else ""


def _check_expert_parallel(inputs: PlanInputs, hardware: Hardware) -> None:
    shape, source, asked = inputs.shape, inputs.recipe.model.source, hardware.expert_parallel or 1
    experts, advice = shape.spreadable_experts, "Leave it out."
    if asked == 1:
        return
    if not (experts or shape.expert_parameters):
        cause = f"{source} is no mixture of experts"
    elif shape.unshardable:
        cause = f"that shards the model, and FSDP cannot shard {shape.unshardable}"
    elif not experts:
        cause = f"the experts of {source} cannot be spread, as this recipe trains them"
    elif experts % asked:
        cause = f"that does not divide the {experts} experts of {source}"
        if counts := [str(count) for count in range(2, experts + 1) if not (experts % count or hardware.gpus % count)]:
            advice = f"Set it to {' or '.join(counts)}, or leave it out."
    else:
        return
    raise InputError("CannotShard", f"resources.expertParallel is {asked}, but {cause}. {advice}")


def check_scoring_fits(inputs: PlanInputs, hardware: Hardware) -> None:
    if inputs.sizes.summary.holdout_rows and memory.scoring_gpus(inputs, hardware) > hardware.per_node:
        needed = format_size(memory.scoring_bytes(inputs, hardware))
        raise InputError(
            "ModelTooLarge",
            f"Scoring {inputs.recipe.model.source}{_with_teacher(inputs)} needs {needed} in one node, which "
            f"has {hardware.per_node} GPUs of {format_size(hardware.memory_bytes or 0)}. Use qlora, or score no rows.",
        )


def check_quota(inputs: PlanInputs, spec: JobSpec) -> None:
    needed = storage_of(inputs, spec)
    if spec.quota_bytes and sum(needed) > spec.quota_bytes:
        raise _no_room(sum(needed), f"storage.quota is {format_size(spec.quota_bytes)}", needed)


def check_free_space(needed: Storage, spec: JobSpec) -> None:
    """`needed` leaves out what is on disk already."""
    disks: dict[int, tuple[Path, float]] = {}
    for folder, size in zip((spec.cache, spec.scratch, spec.directory), needed, strict=True):
        existing = next(path for path in (Path(folder), *Path(folder).parents) if path.exists())
        first, so_far = disks.get(existing.stat().st_dev, (existing, 0))
        disks[existing.stat().st_dev] = (first, so_far + size)
    for disk, size in disks.values():
        if size > (free := disk_usage(disk).free):
            raise _no_room(size, f"the disk of {disk} has {format_size(free)} free", needed)


def _no_room(size: float, limit: str, needed: Storage) -> InputError:
    return InputError(
        "NotEnoughStorage",
        f"The run needs {format_size(size)} at its peak, and {limit}. Checkpoints take {format_size(needed.scratch)}. "
        "Lower checkpoint.keep, make room, or train an adapter.",
    )


def _remedies(inputs: PlanInputs, hardware: Hardware) -> str:
    remedies = []
    if inputs.recipe.tuning == "lora":
        quantised = inputs.model_copy(update={"recipe": inputs.recipe.model_copy(update={"method": "qlora"})})
        alone = hardware.model_copy(update={"strategy": "ddp"})
        verdict = "would fit" if memory.choose_layout(quantised, alone) else "would not fit either"
        remedies.append(f"method: qlora {verdict}, at {format_size(memory.least_bytes(quantised, alone))}.")
    counts = range(hardware.gpus, _MAX_GPUS + 1)
    free = {"strategy": "auto", "nodes": None, "expert_parallel": None}
    options = (hardware.model_copy(update=free | {"gpus": gpus}) for gpus in counts)
    room = hardware.memory_bytes or 0
    if enough := next((option.gpus for option in options if memory.least_bytes(inputs, option) <= room), None):
        unset = " and no resources.expertParallel" if hardware.expert_parallel else ""
        remedies.append(f"{enough} GPUs would fit, with FSDP{unset}.")
    else:
        cause = f"FSDP cannot shard {inputs.shape.unshardable}" if inputs.shape.unshardable else "one row is too large"
        if (teacher := inputs.second_model) and teacher.unshardable and not inputs.shape.unshardable:
            cause = f"FSDP cannot shard the teacher, which is {teacher.unshardable}"
        limits = "data.maxLength or maxNewTokens" if task_for(inputs.recipe).sampling else "data.maxLength"
        remedies.append(f"More GPUs would not help: {cause}. Lower {limits}, or use larger GPUs.")
    if inputs.second_model:
        sharded = ", or set distill.onPolicy to false, which lets GPUs share it" * bool(
            task_for(inputs.recipe).sampling
        )
        remedies.append(f"Or choose a smaller teacher{sharded}.")
    return " ".join(remedies)


def check_capacity(shape: ModelShape, data: DataInfo) -> None:
    if data.largest_token >= shape.vocabulary:
        raise InputError(
            "InvalidModel",
            f"The tokenizer gives token {data.largest_token}, and the model has only {shape.vocabulary} "
            "embeddings. Use the tokenizer that belongs to the model.",
        )
    if shape.positions and data.longest > shape.positions:
        message = f"A row has {data.longest} tokens, and the model has only {shape.positions} positions."
        raise InputError("InvalidData", f"{message} Set data.maxLength to {shape.positions}.")


def context_warnings(shape: ModelShape, sizes: DataSizes) -> list[str]:
    """A model with rotary positions takes rows of any length, and is poor beyond the length that it was made for."""
    if not shape.context or sizes.longest <= shape.context:
        return []
    found = f"The longest row has {sizes.longest} tokens, and the model's context is {shape.context}."
    return [f"{found} Set data.maxLength to {shape.context}."]
