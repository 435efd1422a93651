"""Refuses a plan that the GPUs or the disks cannot hold, and says what would fit."""

from pathlib import Path
from shutil import disk_usage

from slurmtune_api.order import Hardware, Order
from slurmtune_api.units import format_size
from slurmtune_trainer.errors import InputError
from slurmtune_trainer.planning import memory
from slurmtune_trainer.planning.plan import Storage, storage_of
from slurmtune_trainer.planning.study import Study

_MOST_GPUS = 1024


def check_training_fits(study: Study, hardware: Hardware) -> None:
    if study.recipe.task == "evaluate":
        return
    if hardware.strategy == "fsdp" and hardware.gpus > 1 and study.shape.unshardable:
        raise InputError("CannotShard", f"FSDP cannot shard {study.shape.unshardable}. Use the strategy auto.")
    if not memory.choose_layout(study, hardware):
        needed, room = format_size(memory.least_bytes(study, hardware)), format_size(hardware.memory_bytes or 0)
        raise InputError(
            "ModelTooLarge",
            f"{study.recipe.model.source} with method {study.recipe.tuning} needs {needed} on each GPU, and the run "
            f"has {hardware.gpus} of {room}. {_remedies(study, hardware)}",
        )


def check_scoring_fits(study: Study, hardware: Hardware) -> None:
    if study.sizes.summary.holdout_rows and memory.scoring_gpus(study, hardware) > hardware.per_node:
        needed = format_size(memory.scoring_bytes(study, hardware))
        raise InputError(
            "ModelTooLarge",
            f"Scoring {study.recipe.model.source} needs {needed} in one node, which "
            f"has {hardware.per_node} GPUs of {format_size(hardware.memory_bytes or 0)}. Use qlora, or score no rows.",
        )


def check_quota(study: Study, order: Order) -> None:
    needed = storage_of(study, order)
    if order.quota_bytes and sum(needed) > order.quota_bytes:
        raise _no_room(sum(needed), f"storage.quota is {format_size(order.quota_bytes)}", needed)


def check_free_space(needed: Storage, order: Order) -> None:
    """`needed` leaves out what is on disk already."""
    disks: dict[int, tuple[Path, float]] = {}
    for folder, size in zip((order.cache, order.scratch, order.directory), needed, strict=True):
        there = next(path for path in (Path(folder), *Path(folder).parents) if path.exists())
        first, so_far = disks.get(there.stat().st_dev, (there, 0))
        disks[there.stat().st_dev] = (first, so_far + size)
    for folder_there, size in disks.values():
        if size > (free := disk_usage(folder_there).free):
            raise _no_room(size, f"the disk of {folder_there} has {format_size(free)} free", needed)


def _no_room(size: float, limit: str, needed: Storage) -> InputError:
    return InputError(
        "NotEnoughStorage",
        f"The run needs {format_size(size)} at its peak, and {limit}. Checkpoints take {format_size(needed.scratch)}. "
        "Lower checkpoint.keep, make room, or train an adapter.",
    )


def _remedies(study: Study, hardware: Hardware) -> str:
    said = []
    if study.recipe.tuning == "lora":
        quantised = study.model_copy(update={"recipe": study.recipe.model_copy(update={"method": "qlora"})})
        alone = hardware.model_copy(update={"strategy": "ddp"})
        verdict = "would fit" if memory.choose_layout(quantised, alone) else "would not fit either"
        said.append(f"method: qlora {verdict}, at {format_size(memory.least_bytes(quantised, alone))}.")
    counts = range(hardware.gpus, _MOST_GPUS + 1)
    options = (hardware.model_copy(update={"gpus": gpus, "strategy": "auto"}) for gpus in counts)
    if enough := next((option.gpus for option in options if memory.choose_layout(study, option)), None):
        said.append(f"{enough} GPUs would fit, with FSDP.")
    else:
        cause = f"FSDP cannot shard {study.shape.unshardable}" if study.shape.unshardable else "one row is too large"
        said.append(f"More GPUs would not help: {cause}. Lower data.maxLength, or use larger GPUs.")
    return " ".join(said)
